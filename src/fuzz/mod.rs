//! Every decoder of outside bytes, by name, for `scripts/fuzz` and for a quick seeded test.

#[cfg(test)]
mod seeds;

use crate::kernel::{conntrack, ipset, ipvs, nftables, process, route, xtables};
use crate::model::key::Key;
use crate::model::object::{Object, Ruleset};
use crate::{cluster, cni, config, report, rules, standby, watch};

type Entry = fn(&[u8]);

pub const TARGETS: [(&str, Entry); 14] = [
    ("cni", cni::fuzz),
    ("config", config::file::fuzz),
    ("conntrack", conntrack::fuzz),
    ("ipset", ipset::fuzz),
    ("ipvs", ipvs::fuzz),
    ("journal", report::journal::fuzz),
    ("kubernetes", cluster::objects::fuzz),
    ("nftables", nftables::fuzz),
    ("process", process::fuzz),
    ("route", route::fuzz),
    ("rule", rules::fuzz),
    ("ruleset", ruleset),
    ("state", watch::state_file::fuzz),
    ("xtables", xtables::fuzz),
];

/// Many objects at once, so that jumps and lookups lead somewhere.
fn ruleset(data: &[u8]) {
    let Ok(objects) = postcard::from_bytes::<Vec<(Key, Object)>>(data) else { return };
    let all: Ruleset = objects.into_iter().map(|(key, object)| (key, object.into())).collect();
    rules::fuzz_paths(&all);
    standby::fuzz(&all);
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;
    use std::{env, fs, panic};

    use super::*;

    /// Makes each target's share of the test about equally long.
    const BYTES_PER_TARGET: usize = 1 << 20;

    fn mutated(rng: &mut fastrand::Rng, seed: &[u8]) -> Vec<u8> {
        let mut data = seed.to_vec();
        for _ in 0..rng.usize(1..5) {
            // Small numbers are lengths, types and registers.
            data[rng.usize(..seed.len())] = if rng.bool() { rng.u8(..24) } else { rng.u8(..) };
        }
        data.truncate(if rng.u8(..8) == 0 { rng.usize(..seed.len()) } else { seed.len() });
        data
    }

    /// With `NFMEND_SEEDS`, it also leaves the seeds in that directory.
    #[test]
    fn no_decoder_panics_on_mutated_seeds() {
        let (mut all, mut rng) = (seeds::all(), fastrand::Rng::with_seed(7));
        for (name, entry) in TARGETS {
            let seeds = Vec::from_iter(all.remove(name).unwrap_or_default());
            assert!(!seeds.is_empty(), "{name} has no seeds");
            if let Some(folder) = env::var_os("NFMEND_SEEDS").map(PathBuf::from) {
                fs::create_dir_all(folder.join(name)).unwrap();
                for (number, seed) in seeds.iter().enumerate() {
                    fs::write(folder.join(format!("{name}/{number}")), seed).unwrap();
                }
            }
            let mean = seeds.iter().map(Vec::len).sum::<usize>() / seeds.len();
            for seed in seeds.iter().cycle().take((BYTES_PER_TARGET / mean).min(3000)) {
                let data = mutated(&mut rng, seed);
                assert!(panic::catch_unwind(|| entry(&data)).is_ok(), "{name}: {data:02x?}");
            }
        }
    }
}
