//! `nfmend demo`, started from a node that stands for the user's machine.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::daemon::binary;
use crate::support::{Iptables, Netns, Output, Signal, wait_for, wait_until};

fn host() -> Netns {
    let host = Netns::new(Iptables::Nft);
    host.sh("iptables -t nat -N MINE; iptables -t nat -A OUTPUT -j MINE");
    host
}

#[track_caller]
fn assert_shows_a_repair(output: Output) {
    let text = output.expect("nfmend demo");
    let (without, with) = text.split_once("With nfmend").expect(&text);
    let strip = |part: &str| {
        let mut lines = part.lines().skip_while(|line| !line.contains("v iptables"));
        lines.nth(1).expect(&text).trim().to_owned()
    };
    assert!(strip(without).starts_with('.') && strip(without).ends_with('X'), "{text}");
    assert!(strip(with).starts_with('.') && strip(with).ends_with('.'), "{text}");
    assert!(with.contains("Connections lost: 0 of ") && with.contains("Recovery time: "), "{text}");
}

#[test]
fn shows_both_timelines_and_leaves_the_host_alone() {
    let host = host();
    let (rules, links) = (host.rules(), host.sh("ip -o link"));
    assert_shows_a_repair(host.nfmend(&["demo"]));
    rules.assert_same(&host.rules(), "the host's rules changed");
    assert_eq!(host.sh("ip -o link"), links);
    assert!(!host.state_dir().exists());
}

#[test]
fn needs_no_root() {
    let host = host();
    fs::set_permissions(host.dir(), fs::Permissions::from_mode(0o755)).unwrap();
    host.run(&["install", &binary(), "nfmend"]);
    let nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
    assert_shows_a_repair(host.try_sh(&format!("{nobody} env PATH=/usr/bin:/bin ./nfmend demo")));
}

#[test]
fn nothing_outlives_a_kill() {
    let host = host();
    let mut demo = host.spawn("demo", &[binary().as_str(), "demo"]);
    let field = |pid: &str, label: &str| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| Some(line.strip_prefix(label)?.trim().to_owned()))
    };
    let children = wait_for("the demo's daemon and kube-proxy", || {
        let pids =
            fs::read_dir("/proc").ok()?.filter_map(|e| e.ok()?.file_name().into_string().ok());
        let children: Vec<_> =
            pids.filter(|pid| field(pid, "PPid:") == Some(demo.pid().to_string())).collect();
        let names: BTreeSet<_> = children.iter().filter_map(|pid| field(pid, "Name:")).collect();
        (demo.log().contains("With nfmend") && names.contains("kube-proxy")).then_some(children)
    });
    assert!(children.len() >= 2, "{children:?}");
    demo.stop(Signal::KILL);
    wait_until("the demo's children to end", || {
        children.iter().all(|pid| field(pid, "State:").is_none_or(|state| state.starts_with('Z')))
    });
}
