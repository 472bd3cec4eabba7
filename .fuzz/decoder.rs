//! Feeds libFuzzer's input to the decoder that `NFMEND_FUZZ` names.

#![no_main]

use std::sync::LazyLock;

use nfmend::FUZZ_TARGETS;

static ENTRY: LazyLock<fn(&[u8])> = LazyLock::new(|| {
    let wanted = std::env::var("NFMEND_FUZZ").unwrap_or_default();
    let Some((_, entry)) = FUZZ_TARGETS.into_iter().find(|(name, _)| *name == wanted) else {
        eprintln!("set NFMEND_FUZZ to one of: {}", FUZZ_TARGETS.map(|(name, _)| name).join(" "));
        std::process::exit(2);
    };
    entry
});

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&ENTRY); }, |data: &[u8]| ENTRY(data));
