//! `nfmend wrap`: the hold on repairs, and the command's streams, signals and exit status.

use crate::cli::{flush_and_see_it_healed, guard, host, is_whole};
use crate::support::daemon::binary;
use crate::support::*;

/// Wraps a script that flushes the pinned chain and then waits for the file `go`.
fn wrapped_flush(host: &Netns, flags: &[&str]) -> Process {
    let script = "iptables -F SITE; echo flushed; until [ -e go ]; do sleep 0.1; done";
    let program = binary();
    let wrap = host.spawn("wrap", &[&[&program, "wrap"], flags, &["sh", "-c", script]].concat());
    wait_until("the flush", || wrap.log().contains("flushed"));
    wrap
}

#[test]
fn without_a_daemon_the_command_runs_as_from_a_shell() {
    let host = Netns::new(Iptables::Nft);
    let echo = [&binary(), "wrap", "--", "sh", "-c", "cat; echo \"$0\"; exit 7", "--state-dir"];
    let output = host.output(host.command(&echo), "in\n");
    assert_eq!((output.code, &*output.stdout), (7, "in\n--state-dir\n"));
    assert!(output.stderr.contains("warning") && output.stderr.contains("no daemon"), "{output:?}");
    assert_eq!(host.nfmend(&["wrap", "--", "sh", "-c", "kill -TERM $$"]).code, 143);
    assert_eq!(host.nfmend(&["wrap", "--", "./absent"]).code, 127);
    host.write("plain", "");
    assert_eq!(host.nfmend(&["wrap", "--", "./plain"]).code, 126);
    assert_eq!(host.nfmend(&["wrap"]).code, 2);
    let masks = ["grep", "^Sig[BI]", "/proc/self/status"];
    assert_eq!(host.nfmend(&[&["wrap"], &masks[..]].concat()).stdout, host.run(&masks));
}

#[test]
fn signals_reach_the_command() {
    let host = Netns::new(Iptables::Nft);
    let script = "trap 'echo reload' HUP; trap 'exit 9' TERM; echo up; while :; do sleep 0.1; done";
    // Under `nohup` the shell would inherit an ignored SIGHUP, which it cannot trap.
    let command = ["env", "--default-signal=HUP", &binary(), "wrap", "--", "sh", "-c", script];
    let mut wrap = host.spawn("wrap", &command);
    wait_until("the traps", || wrap.log().contains("up\n"));
    wrap.signal(Signal::HUP);
    wait_until("the first signal", || wrap.log().contains("reload"));
    assert_eq!(wrap.stop(Signal::TERM), 9);
}

#[test]
fn repairs_wait_for_the_last_command_and_are_done_when_it_returns() {
    let host = host();
    let daemon = guard(&host).start();
    let mut outer = wrapped_flush(&host, &[]);
    host.nfmend(&["wrap", "--", "true"]).expect("a second wrap");
    holds_for(2.0, "no repair", || !is_whole(&host));
    host.write("go", "");
    assert_eq!((outer.wait(), outer.log().as_str()), (0, "flushed\n"));
    assert!(is_whole(&host));

    // The tool is wrap's own child here, and its change is damage like anyone's.
    host.nfmend(&["wrap", "--", "iptables", "-A", "SITE", "-j", "ACCEPT"]).expect("wrap");
    assert!(!host.sh("iptables -S SITE").contains("ACCEPT"));
    daemon.wait_for_incident(0, |one| one["outcome"] == "repaired" && one["writer"] == "nfmend");
}

#[test]
fn the_hold_ends_when_wrap_is_killed_or_its_time_is_up() {
    let host = host();
    let _daemon = guard(&host).start();
    let mut killed = wrapped_flush(&host, &[]);
    killed.stop(Signal::KILL);
    wait_until("the repair", || is_whole(&host));

    let mut late = wrapped_flush(&host, &["--max-hold", "1s"]);
    wait_until("the repair", || is_whole(&host));
    flush_and_see_it_healed(&host);
    host.write("go", "");
    assert_eq!(late.wait(), 0);
    assert!(late.log().contains("--max-hold"), "{}", late.log());
}

#[test]
fn many_holds_leave_room_for_other_commands() {
    let host = host();
    let daemon = guard(&host).start();
    let argv = [&binary(), "wrap", "--", "sh", "-c", "echo up; exec sleep 600"];
    let wraps: Vec<_> = (0..33).map(|_| host.spawn("wrap", &argv)).collect();
    wait_until("every command", || wraps.iter().all(|wrap| wrap.log().contains("up\n")));
    assert_eq!(wraps.iter().filter(|wrap| wrap.log().contains("wrapped already")).count(), 1);
    assert_eq!(daemon.status()["in_sync"], true);
    drop(wraps);
    flush_and_see_it_healed(&host);
}

#[test]
fn a_slow_firewall_script_loads_while_the_standby_carries_the_traffic() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let daemon = Daemon::start(&cluster);
    let before = cluster.kube_rules();
    let script = "iptables -t nat -F; echo flushed; until [ -e go ]; do sleep 0.1; done
                  iptables -t nat -X; exit 7";
    let mut wrap = cluster.spawn("wrap", &[&binary(), "wrap", "--", "sh", "-ec", script]);
    wait_until("the flush", || wrap.log().contains("flushed"));
    holds_for(2.0, "traffic", || cluster.client.get(V4.node_port(NODE_PORT)).is_some());
    cluster.write("go", "");
    assert_eq!(wrap.wait(), 7, "{}", wrap.log());
    eventually("the rules", || before.same_as(&cluster.kube_rules()));
    let incident = daemon.wait_for_incident(0, |it| it["outcome"] == "repaired");
    assert_eq!(incident["outage_seconds"], 0.0, "{incident}");
}
