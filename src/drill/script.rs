//! The firewall scripts of the scenario `firewall-script`. No I/O.
//!
//! They set no DROP policy and load no rule that drops, so they cannot lock an admin out.

use super::call::{Call, iptables_program};
use crate::model::key::{Key, Kind, Scope};

/// The iptables chain and the nftables table that hold a script's own rules.
const CHAIN: &str = "NFMEND-DRILL";
const TABLE: &str = "nfmend-drill";

/// Whether a script made this object, which must be gone after the round.
pub fn has_loaded(key: &Key) -> bool {
    key.scope.table == *TABLE || key.kind == Kind::Chain && key.name == *CHAIN
}

/// `-X` fails if a repair has put a jump back since `-F`, which is what the scenario tests.
pub fn iptables(filter: &Scope, tables: &[Scope]) -> Call {
    let program = iptables_program(filter);
    let mut commands = Vec::new();
    for scope in tables {
        commands.push(format!("-t {} -F", scope.table));
        commands.push(format!("-t {} -X", scope.table));
    }
    commands.push(format!("-N {CHAIN}"));
    commands.push(format!("-A {CHAIN} -i lo -j RETURN"));
    commands.push(format!("-A INPUT -j {CHAIN}"));
    let lines = commands.iter().map(|command| format!("{program} -w 5 {command}")).collect();
    Call::Script { tool: program.into(), lines }
}

pub fn nftables() -> Call {
    let hook = "{ type filter hook input priority 0; policy accept; }";
    let lines = vec![
        "nft flush ruleset".into(),
        format!("nft add table inet {TABLE}"),
        format!("nft add chain inet {TABLE} input \"{hook}\""),
        format!("nft add rule inet {TABLE} input iif lo accept"),
    ];
    Call::Script { tool: "nft".into(), lines }
}
