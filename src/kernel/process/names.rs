//! What a process's name says of its part in a write.

pub use crate::model::owner::is_shell;
pub use crate::owners::processes::is_oneshot;

/// Prefixes, because the kernel keeps 15 bytes of a name.
const FIREWALL_PREFIXES: [&str; 5] = ["iptables", "ip6tables", "xtables-", "ebtables", "arptables"];
const FIREWALL_TOOLS: &str = "nft ipset ipvsadm ipvsadm-restore ipvsadm-save";
const OTHER_TOOLS: &str = "ip route ifconfig sysctl conntrack";
const WRAPPERS: &str = "nsenter unshare chroot env timeout flock sudo doas su runuser setpriv \
    setsid nohup nice ionice chrt taskset stdbuf prlimit xargs time strace ltrace busybox";

fn among(list: &str, name: &str) -> bool {
    list.split(' ').any(|word| word == name)
}

/// A tool that starts no program of the user's choosing, so that a shell which replaces it can
/// only be the interpreter of a script by that name.
pub fn is_firewall_tool(name: &str) -> bool {
    FIREWALL_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) || among(FIREWALL_TOOLS, name)
}

/// Whether it only ever acts for whoever started it.
pub fn is_go_between(name: &str) -> bool {
    // systemd puts a unit's command in brackets while it prepares to run it.
    let launcher = name.starts_with('(') && name.ends_with(')');
    is_firewall_tool(name) || among(OTHER_TOOLS, name) || among(WRAPPERS, name) || launcher
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tools_and_wrappers_are_looked_through_but_not_shells() {
        for name in ["ip6tables-resto", "xtables-nft-mul", "nft", "ip", "sudo", "(nft)"] {
            assert!(is_go_between(name), "{name}");
        }
        for name in ["sh", "bash", "kube-proxy", "nftlb", "ipfs", ""] {
            assert!(!is_go_between(name), "{name}");
        }
    }
}
