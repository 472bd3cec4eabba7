//! How the built-in owners show among the node's processes and sockets.

/// The dummy link to which kube-proxy binds Service addresses in IPVS mode.
pub const IPVS_LINK: &str = "kube-ipvs0";

/// kube-proxy's health and metrics ports.
pub const KUBE_PROXY_PORTS: [u16; 2] = [10256, 10249];

/// Whether these arguments make a resident program do one job and leave.
pub fn is_oneshot(arguments: &[&[u8]]) -> bool {
    const FLAGS: [&str; 5] = ["cleanup", "cleanup-iptables", "version", "help", "init-only"];
    const SUBCOMMANDS: [&[u8]; 4] = [b"kubectl", b"crictl", b"ctr", b"etcd-snapshot"];
    const FALSE: [&str; 6] = ["false", "False", "FALSE", "f", "F", "0"];
    let is_set = |argument: &&[u8]| {
        let flag = str::from_utf8(argument).ok().and_then(|text| text.strip_prefix("--"));
        let (name, value) =
            flag.map_or(("", ""), |flag| flag.split_once('=').unwrap_or((flag, "")));
        FLAGS.contains(&name) && !FALSE.contains(&value)
    };
    arguments.iter().skip(1).any(is_set)
        || arguments.get(1).is_some_and(|first| SUBCOMMANDS.contains(first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cleanup_is_one_shot_unless_it_is_switched_off() {
        let is_oneshot =
            |line: &str| is_oneshot(&line.split(' ').map(str::as_bytes).collect::<Vec<_>>());
        assert!(is_oneshot("kube-proxy --v=2 --cleanup"));
        assert!(is_oneshot("kube-proxy --cleanup=true"));
        assert!(is_oneshot("k3s kubectl get pods"));
        assert!(!is_oneshot("kube-proxy --cleanup=false"));
        assert!(!is_oneshot("kube-proxy --cleanup-ipvs"));
    }
}
