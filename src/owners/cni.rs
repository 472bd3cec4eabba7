//! The reference CNI plugins: `bridge` and `ptp` masquerading, and `portmap`'s hostPorts.

use crate::cni::attachment;
use crate::model::key::Backend;
use crate::model::owner::*;

/// The owner's name.
pub const NAME: &str = "cni";

/// The plugins as an owner. Every claim is an exact form, since other plugins use `CNI-` too.
pub fn owner() -> Owner {
    let marks = ["CNI-HOSTPORT-SETMARK", "CNI-HOSTPORT-MASQ"].map(Claim::chains);
    let shared = marks.clone().into_iter().chain([Claim::chains("CNI-HOSTPORT-DNAT")]);
    let chains = shared.chain(attachment::pods_chains()).map(|claim| claim.in_table("nat"));
    let tables = attachment::TABLES.map(|name| Claim::table(None, name));
    let [host_ports, masquerade] = attachment::TABLES;
    let hooks = [(host_ports, "prerouting"), (host_ports, "output"), (masquerade, "postrouting")]
        .map(|(table, chain)| Claim::named(Backend::Nftables, chain).in_table(table));
    Owner {
        name: NAME.into(),
        writers: ["bridge", "ptp", "portmap"].map(String::from).into(),
        co_writers: Vec::new(),
        claims: chains.chain(tables).collect(),
        profile: WriteProfile {
            style: Style::Edits,
            direct: true,
            static_objects: marks.into_iter().chain(hooks).collect(),
            ..WriteProfile::default()
        },
    }
}
