//! What a process's name says of its part in a write.

pub use crate::model::owner::is_shell;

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

/// Whether these arguments make a resident program do one job and leave.
pub fn is_oneshot(arguments: &[&[u8]]) -> bool {
    const FLAGS: [&str; 5] = ["cleanup", "cleanup-iptables", "version", "help", "init-only"];
    const SUBCOMMANDS: [&[u8]; 4] = [b"kubectl", b"crictl", b"ctr", b"etcd-snapshot"];
    let is_set = |argument: &&[u8]| {
        let flag = str::from_utf8(argument).ok().and_then(|text| text.strip_prefix("--"));
        let (name, value) =
            flag.map_or(("", ""), |flag| flag.split_once('=').unwrap_or((flag, "")));
        FLAGS.contains(&name) && !among("false False FALSE f F 0", value)
    };
    arguments.iter().skip(1).any(is_set)
        || arguments.get(1).is_some_and(|first| SUBCOMMANDS.contains(first))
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

    #[test]
    fn a_cleanup_is_an_errand_unless_it_is_switched_off() {
        let is_oneshot =
            |line: &str| is_oneshot(&line.split(' ').map(str::as_bytes).collect::<Vec<_>>());
        assert!(is_oneshot("kube-proxy --v=2 --cleanup"));
        assert!(is_oneshot("kube-proxy --cleanup=true"));
        assert!(is_oneshot("k3s kubectl get pods"));
        assert!(!is_oneshot("kube-proxy --cleanup=false"));
        assert!(!is_oneshot("kube-proxy --cleanup-ipvs"));
    }
}
