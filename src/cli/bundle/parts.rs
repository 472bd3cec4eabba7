//! The files in a bundle.

use std::path::PathBuf;

use super::MAX_PART_BYTES;
use crate::config::{Config, Options, describe};
use crate::daemon::control::client;
use crate::kernel::{ipset, ipvs, nftables, xtables};
use crate::model::decoder::RuleDecoder;
use crate::model::object::Ruleset;
use crate::report::journal::Tail;
use crate::rules::NftDecoder;
use crate::rules::ipvs::IpvsDecoder;
use crate::rules::ipvs::ipset::IpsetDecoder;
use crate::rules::legacy::LegacyDecoder;

type Collect = fn(&Source<'_>) -> anyhow::Result<String>;

pub const ALL: [(&str, Collect); 11] = [
    ("version.txt", version),
    ("config.toml", config),
    ("status.json", |from| Ok(serde_json::to_string_pretty(&client::status(&from.state_dir)?)?)),
    ("check.json", |from| Ok(serde_json::to_string_pretty(&client::check(&from.state_dir)?)?)),
    ("doctor.json", |from| {
        Ok(serde_json::to_string_pretty(&crate::doctor::examine(from.options))?)
    }),
    ("metrics.txt", |from| Ok(client::metrics(&from.state_dir)?)),
    ("journal.jsonl", journal),
    ("rules/nf_tables.txt", |_| Ok(list(&NftDecoder, &nftables::read()?))),
    ("rules/iptables-legacy.txt", |_| Ok(list(&LegacyDecoder, &xtables::read()?))),
    ("rules/ipvs.txt", |_| Ok(list(&IpvsDecoder, &ipvs::read()?))),
    ("rules/ipset.txt", |_| Ok(list(&IpsetDecoder, &ipset::read()?))),
];

/// Where the parts come from.
pub struct Source<'a> {
    options: &'a Options,
    state_dir: PathBuf,
}

impl<'a> Source<'a> {
    pub fn new(options: &'a Options) -> Self {
        let config = options.load().unwrap_or_else(|_| options.over(Config::default()));
        Self { options, state_dir: config.settings.state_dir }
    }
}

fn version(_: &Source<'_>) -> anyhow::Result<String> {
    let system = rustix::system::uname();
    let [node, release, machine] =
        [system.nodename(), system.release(), system.machine()].map(|it| it.to_string_lossy());
    Ok(format!("nfmend {}\nLinux {release} {machine} on {node}", env!("CARGO_PKG_VERSION")))
}

/// The daemon may have been started with flags that this command was not given.
fn config(from: &Source<'_>) -> anyhow::Result<String> {
    Ok(match client::config(&from.state_dir) {
        Ok(text) => format!("# In force in the daemon.\n{text}"),
        Err(_) => format!(
            "# The daemon did not say, so this is what it would start with.\n{}",
            describe(&from.options.load()?)
        ),
    })
}

/// Read and written again rather than copied, since an older release kept command lines whole.
fn journal(from: &Source<'_>) -> anyhow::Result<String> {
    let mut text = String::new();
    for record in Tail::new(&from.state_dir).more_records()? {
        text += &(serde_json::to_string(&record)? + "\n");
    }
    Ok(text)
}

fn list(decoder: &dyn RuleDecoder, rules: &Ruleset) -> String {
    let mut objects: Vec<_> = rules.iter().collect();
    objects.sort_by_key(|(key, _)| *key);
    let mut text = String::new();
    for (key, object) in objects {
        text += &format!("# {key}\n{}\n", decoder.show_object(key, object));
        for item in &object.items {
            if text.len() > MAX_PART_BYTES {
                return text;
            }
            text += &(decoder.show_item(key, object, item) + "\n");
        }
    }
    text
}
