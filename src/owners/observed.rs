//! What pod networks and host-network pods were seen to write, beyond what their names give away.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::model::key::{Backend, Key, Kind};
use crate::model::owner::{Claim, Mode, Owner, Pattern, WriteProfile};

/// The most pods that are owners at one time.
pub const MAX_PODS: usize = 16;
/// The most objects, and the most rules, that are remembered of one owner.
pub const MAX_ITEMS: usize = 1024;
/// This many names with one prefix show that the owner makes one for each pod or policy.
const NAMES_TO_A_PREFIX: usize = 4;
/// Names that start like one of these are not one program's.
const SHARED_PREFIXES: [&str; 3] = ["KUBE-PROXY-CANARY", "KUBE-KUBELET-CANARY", "CNI-"];
const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;

/// Each owner's record, by its name.
pub type Records = BTreeMap<String, Record>;

/// What one owner has written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// `None` for an owner that nfmend knows by name.
    pub pod: Option<Pod>,
    /// Its chains, nftables tables and ipsets.
    pub objects: BTreeSet<Key>,
    /// The starts of the names of further chains and ipsets.
    prefixes: BTreeSet<(Kind, String)>,
    /// Its rules in built-in chains that jump nowhere, by chain and fingerprint.
    pub rules: BTreeMap<(Key, u64), String>,
    /// The cluster's pod addresses. The routes there are its own.
    pub pod_ranges: BTreeSet<String>,
}

/// One container of a host-network pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pod {
    /// What the container that replaces it has in common with it.
    pub identity: String,
    /// The container's id and its main process, while it runs.
    pub running: Option<(String, u32)>,
}

impl Record {
    /// Adds a chain, a table or an ipset.
    pub fn add(&mut self, key: Key) {
        let Some(name) = plain_name(&key) else { return };
        if self.objects.len() >= MAX_ITEMS || name.ends_with("-CANARY") {
            return;
        }
        let prefix = name.rfind(['-', '_', ':']).map(|at| name[..=at].to_owned());
        self.objects.insert(key.clone());
        let Some(prefix) = prefix.filter(|it| key.kind != Kind::Table && is_distinct(it)) else {
            return;
        };
        let alike = self.objects.iter().filter(|it| has_prefix(it, key.kind, &prefix));
        if BTreeSet::from_iter(alike.map(|it| &it.name)).len() >= NAMES_TO_A_PREFIX {
            self.objects.retain(|it| !has_prefix(it, key.kind, &prefix));
            self.prefixes.insert((key.kind, prefix));
        }
    }

    fn add_claims_to(&self, owner: &mut Owner) {
        for key in &self.objects {
            let Some(name) = plain_name(key) else { continue };
            let family = Some(key.scope.family);
            owner.claims.push(match key.kind {
                Kind::Table => Claim::table(family, name),
                Kind::Set => Claim::ipsets(name),
                _ => Claim { family, ..Claim::chains(name) }.in_table(&key.scope.table.to_string()),
            });
        }
        for (kind, prefix) in &self.prefixes {
            let claim = if *kind == Kind::Set { Claim::ipsets } else { Claim::chains };
            owner.claims.push(claim(&format!("{prefix}*")));
        }
        for range in self.pod_ranges.iter().filter_map(|it| it.parse::<IpNet>().ok()) {
            owner
                .claims
                .push(Claim::routes(Pattern::Route { to: Some(range), table: Some(MAIN_TABLE) }));
        }
        owner.plain_rules.extend(self.rules.values().cloned());
    }
}

/// A name that can stand in a claim for itself alone.
fn plain_name(key: &Key) -> Option<&str> {
    str::from_utf8(key.name.as_bytes()).ok().filter(|name| !name.contains(['*', '?']))
}

fn has_prefix(key: &Key, kind: Kind, prefix: &str) -> bool {
    key.kind == kind && key.name.as_bytes().starts_with(prefix.as_bytes())
}

fn is_distinct(prefix: &str) -> bool {
    prefix.len() >= 4 && !SHARED_PREFIXES.iter().any(|shared| shared.starts_with(prefix))
}

/// Gives the detected owners what they were seen to write, and adds the pods as owners.
pub fn extend(owners: &mut Vec<Owner>, records: &Records) {
    for (name, record) in records {
        let known = owners.iter_mut().find(|owner| owner.name == *name);
        match (known, &record.pod) {
            (Some(owner), None) if owner.is_detected => record.add_claims_to(owner),
            (None, Some(pod)) => owners.push(pod_owner(name, pod, record)),
            _ => {}
        }
    }
}

/// Between two containers a pod claims only its routes. Its chains are then nobody's, so whatever
/// the next container has made of them is taken as it is.
fn pod_owner(name: &str, pod: &Pod, record: &Record) -> Owner {
    let mut owner = Owner {
        name: name.to_owned(),
        main_process: pod.running.as_ref().map(|&(_, pid)| pid),
        claims: vec![Claim::paths_of(name)],
        mode: Some(Mode::RestoreOnly),
        is_detected: true,
        profile: WriteProfile { resident: true, ..WriteProfile::default() },
        ..Owner::default()
    };
    if pod.running.is_some() {
        record.add_claims_to(&mut owner);
    }
    owner
}

/// Whether a chain or table can become an owner's: iptables' own tables cannot.
pub fn may_be_owned(key: &Key) -> bool {
    match key.kind {
        Kind::Table => key.scope.backend == Backend::Nftables,
        Kind::Chain => key.scope.backend != Backend::Nftables,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::key::{Family, Scope};
    use crate::model::owner::covered;

    fn chain(name: &str) -> Key {
        Scope::new(Backend::IptablesNft, Family::Ipv4, "filter").key(Kind::Chain, name)
    }

    #[test]
    fn many_names_become_a_prefix_unless_kubernetes_shares_it() {
        let pod = Pod { identity: String::new(), running: Some((String::new(), 7)) };
        let mut record = Record { pod: Some(pod), ..Record::default() };
        for prefix in ["ACME-POD-", "KUBE-"] {
            (0..NAMES_TO_A_PREFIX).for_each(|n| record.add(chain(&format!("{prefix}{n}"))));
        }
        ["KUBE-PROXY-CANARY", "*"].into_iter().for_each(|name| record.add(chain(name)));
        let mut owners = Vec::new();
        extend(&mut owners, &[("pod-acme".into(), record)].into());
        for (name, is_claimed) in [
            ("ACME-POD-new", true),
            ("KUBE-0", true),
            ("KUBE-new", false),
            ("KUBE-PROXY-CANARY", false),
        ] {
            assert_eq!(covered(&owners[0].claims, &chain(name)), is_claimed, "{name}");
        }
    }
}
