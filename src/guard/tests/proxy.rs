//! kube-proxy's way of writing: partial syncs, one commit per table, a full sync after a failure.

use std::collections::{BTreeMap, BTreeSet};

use super::kernel::{Kernel, texts};
use crate::model::key::{Backend, Family, Key, Kind, Scope};

/// Each Service's pods.
pub type Services = BTreeMap<u8, BTreeSet<u8>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Iptables,
    /// The same rules, with no handles and no events.
    Legacy,
    Nftables,
}

pub fn key(table: &str, kind: Kind, name: &str) -> Key {
    let backend = if table == "kube-proxy" { Backend::Nftables } else { Backend::IptablesNft };
    Scope::new(backend, Family::Ipv4, table).key(kind, name)
}

pub fn chain(table: &str, name: &str) -> Key {
    key(table, Kind::Chain, name)
}

/// In the order in which it puts them first.
const JUMPS: [(&str, &str, &str); 3] = [
    ("filter", "FORWARD", "KUBE-SERVICES"),
    ("filter", "FORWARD", "KUBE-FORWARD"),
    ("nat", "PREROUTING", "KUBE-SERVICES"),
];

/// One commit of a sync.
#[derive(Clone, Debug)]
pub enum Write {
    /// Makes the chain, and then looks for the jump.
    Ensure(usize),
    Jump(usize),
    Filter,
    Nat,
    Table,
}

pub struct Sync {
    pub services: Services,
    /// What the last sync wrote, for a partial one.
    pub earlier: Option<Services>,
}

impl Sync {
    /// The commits, last first.
    pub fn writes(&self, mode: Mode) -> Vec<Write> {
        let ensures = (0..JUMPS.len()).rev().filter(|_| self.earlier.is_none()).map(Write::Ensure);
        match mode {
            Mode::Iptables | Mode::Legacy => {
                [Write::Nat, Write::Filter].into_iter().chain(ensures).collect()
            }
            Mode::Nftables => vec![Write::Table],
        }
    }

    pub fn lacks_jump(kernel: &Kernel, index: usize) -> bool {
        let (table, from, to) = JUMPS[index];
        !texts(kernel.rules.get(&chain(table, from))).contains(&format!(">{to}").as_str())
    }

    pub fn write(&self, write: &Write, kernel: &mut Kernel) -> Result<(), Key> {
        match *write {
            Write::Ensure(index) => kernel.ensure(&chain(JUMPS[index].0, JUMPS[index].2)),
            Write::Jump(index) => {
                let (table, from, to) = JUMPS[index];
                kernel.insert(&chain(table, from), 0, &format!(">{to}"));
            }
            Write::Filter => {
                kernel.refill(
                    &chain("filter", "KUBE-FORWARD"),
                    &["accept".into(), "established".into()],
                );
                kernel.refill(&chain("filter", "KUBE-SERVICES"), &rejects(&self.services));
            }
            Write::Nat => {
                let dispatch = [dispatch(&self.services), vec!["node ports".into()]].concat();
                kernel.refill(&chain("nat", "KUBE-SERVICES"), &dispatch);
                self.write_services("nat", kernel);
            }
            Write::Table => return self.write_table(kernel),
        }
        Ok(())
    }

    fn write_table(&self, kernel: &mut Kernel) -> Result<(), Key> {
        type Elements = fn(&Services) -> Vec<String>;
        for (name, elements) in
            [("service-ips", dispatch as Elements), ("no-endpoint-services", rejects)]
        {
            let (set, wanted) = (key("kube-proxy", Kind::Set, name), elements(&self.services));
            let Some(earlier) = self.earlier.as_ref().map(elements) else {
                kernel.refill(&set, &wanted);
                continue;
            };
            let present: Vec<_> = texts(Some(kernel.rules.get(&set).ok_or(set.clone())?))
                .into_iter()
                .map(String::from)
                .collect();
            for gone in earlier.iter().filter(|element| !wanted.contains(element)) {
                present.contains(gone).then_some(()).ok_or(set.clone())?;
                kernel.edit(&set, |set| set.items.retain(|item| *item.body != *gone.as_bytes()));
            }
            wanted
                .iter()
                .filter(|element| !earlier.contains(element))
                .for_each(|new| kernel.insert(&set, 0, new));
        }
        if self.earlier.is_none() {
            kernel.refill(
                &chain("kube-proxy", "services"),
                &["@service-ips".into(), "@no-endpoint-services".into()],
            );
            kernel.refill(&chain("kube-proxy", "nat-prerouting"), &[">services".into()]);
        }
        self.write_services("kube-proxy", kernel);
        Ok(())
    }

    /// Refills the chains of the Services that changed, and deletes the stale ones that it finds.
    fn write_services(&self, table: &str, kernel: &mut Kernel) {
        let mut active = BTreeSet::new();
        for (service, pods) in self.services.iter().filter(|(_, pods)| !pods.is_empty()) {
            let names: Vec<_> = pods.iter().map(|pod| format!("KUBE-SEP-{service}{pod}")).collect();
            let mut chains = vec![(
                format!("KUBE-SVC-{service}"),
                names.iter().map(|name| format!(">{name}")).collect(),
            )];
            chains.extend(
                names
                    .into_iter()
                    .map(|name| (name.clone(), vec!["mark".into(), format!("dnat {name}")])),
            );
            for (name, rules) in chains {
                if self.earlier.as_ref().is_none_or(|earlier| earlier.get(service) != Some(pods)) {
                    kernel.refill(&chain(table, &name), &rules);
                }
                active.insert(chain(table, &name));
            }
        }
        let is_stale = |key: &Key| {
            let name = key.name.as_bytes();
            key.scope.table == *table
                && (name.starts_with(b"KUBE-SVC-") || name.starts_with(b"KUBE-SEP-"))
                && !active.contains(key)
        };
        kernel.rules.retain(|key, _| !is_stale(key));
    }
}

fn dispatch(services: &Services) -> Vec<String> {
    let served = services.iter().filter(|(_, pods)| !pods.is_empty());
    served.map(|(service, _)| format!("s{service} >KUBE-SVC-{service}")).collect()
}

fn rejects(services: &Services) -> Vec<String> {
    services
        .iter()
        .filter(|(_, pods)| pods.is_empty())
        .map(|(service, _)| format!("s{service} reject"))
        .collect()
}
