//! A repair waits for the program that did the damage, for as long as that keeps working.

use serde_json::Value;

use crate::cli::{guard, host, is_whole};
use crate::scenario::*;
use crate::support::*;

in_modes!([iptables legacy nftables]:
    any_writer_ends_as_without_nfmend,
    a_script_finishes_first_and_a_lone_command_is_repaired_at_once,
    a_config_reload_just_before_a_flush_loses_nothing,
);
in_modes!([iptables legacy]: a_foreign_rule_that_comes_back_is_ahead_again);

/// Longer than nfmend waits for a writer that has no flushed chains to delete.
const PAUSE_SECONDS: f64 = 1.5;

/// Stopped, kube-proxy neither repairs nor gets in a writer's way.
fn guarded(cluster: &Cluster) -> (Daemon, Rules) {
    let daemon = Daemon::start(cluster);
    cluster.proxy().signal(Signal::STOP);
    (daemon, cluster.kube_rules())
}

/// A default-deny firewall, one command a line. A repair at any point before the last deletion
/// makes that deletion fail.
fn firewall(mode: Mode) -> Vec<String> {
    let mut commands = Vec::new();
    for family in ["ip", "ip6"] {
        let (tool, steps) = if mode == Mode::Nftables {
            let steps = "flush table % kube-proxy, flush map % kube-proxy service-ips, \
                flush map % kube-proxy service-nodeports, delete chain % kube-proxy services, \
                delete set % kube-proxy cluster-ips, delete table % kube-proxy, add table % own, \
                flush table % own, add chain % own logins, add rule % own logins tcp dport 22 accept";
            ("nft".into(), steps.replace('%', family))
        } else {
            let steps = "-P INPUT DROP, -F, -X, -t nat -F, -t nat -X, -N logins, \
                -A logins -j ACCEPT, -A INPUT -i lo -j ACCEPT, -A INPUT -p tcp --dport 22 -j logins";
            (format!("{family}tables -w"), steps.into())
        };
        commands.extend(steps.split(", ").map(|step| format!("{tool} {step}")));
    }
    commands
}

/// Programs that run their arguments as commands, and stop at the first that fails.
const WRITERS: [[&str; 3]; 6] = [
    ["sh", "-ec", "for command in \"$0\" \"$@\"; do $command; done"],
    ["sh", "-ec", "for command in \"$0\" \"$@\"; do out=$($command); sleep 0.05; done"],
    ["perl", "-e", "system(split) == 0 or die $_ for @ARGV"],
    [
        "perl",
        "-e",
        "for (@ARGV) { system(\"$_ 2>&1\") == 0 or die $_; select(undef, undef, undef, 0.05) }",
    ],
    [
        "python3",
        "-c",
        "import subprocess, sys\nfor c in sys.argv[1:]: subprocess.check_call(c.split())",
    ],
    [
        "python3",
        "-c",
        "import os, sys, time\nfor c in sys.argv[1:]: assert not os.system(c); time.sleep(0.05)",
    ],
];

/// The incidents after the first `seen`, less the reports of a DROP policy, which is no damage.
fn damage_since(daemon: &Daemon, seen: usize) -> Vec<Value> {
    let mut incidents = daemon.incidents().split_off(seen);
    incidents.retain(|one| one["outcome"] != "reported" || !has_kind(one, "obstructed"));
    incidents
}

/// Deletes 60 of kube-proxy's rules, one command each.
fn purge(mode: Mode) -> &'static str {
    if mode == Mode::Nftables {
        r#"nft --handle list table ip kube-proxy |
          awk '$1 == "chain" { chain = $2; next } chain && /# handle/ { print chain, $NF }' >rules
        test "$(wc -l <rules)" -ge 60
        head -n 60 rules | while read -r chain handle; do
          nft delete rule ip kube-proxy "$chain" handle "$handle"
        done"#
    } else {
        r#"iptables -w -t nat -S | awk '$1 == "-A" { print $2 }' >rules
        test "$(wc -l <rules)" -ge 60
        head -n 60 rules | while read -r chain; do iptables -w -t nat -D "$chain" 1; done"#
    }
}

fn any_writer_ends_as_without_nfmend(mode: Mode) {
    let cluster = Cluster::with_shapes(mode);
    let ((daemon, before), twin) = (guarded(&cluster), Twin::of(&cluster));
    let commands = firewall(mode);
    let commands: Vec<_> = commands.iter().map(String::as_str).collect();
    let mut operations: Vec<_> = WRITERS.map(|writer| [&writer[..], &commands].concat()).into();
    operations.push(vec!["sh", "-ec", purge(mode)]);

    for (done, argv) in operations.iter().enumerate() {
        let (what, seen) = (argv[..3].join(" "), daemon.incidents().len());
        twin.run_on_both(argv);
        cluster.wait_for_kube_rules(&before, &what);
        daemon.wait_for_incident(seen, |incident| incident["outcome"] == "repaired");
        daemon.wait_in_sync();
        twin.assert_same_foreign_rules(&what);
        let incidents = damage_since(&daemon, 0);
        assert_eq!(incidents.len(), done + 1, "one incident for {what}: {:#?}", &incidents[done..]);
    }
    daemon.never_breaks("one incident each", || damage_since(&daemon, 0).len() == operations.len());
    assert_shapes_answer(&cluster);
}

/// Flushes, and goes on with `rest` once the file `go` is there.
fn pausing(flush: &str, rest: &str) -> String {
    format!("{flush}; echo flushed; until [ -e go ]; do sleep 0.05; done; {rest}")
}

fn a_script_finishes_first_and_a_lone_command_is_repaired_at_once(mode: Mode) {
    let cluster = Cluster::start(mode);
    let (daemon, before) = guarded(&cluster);
    let answers = || cluster.client.get(V4.node_port(NODE_PORT)).is_some();

    // Were the prompt taken for a script, the standby would let it hold the repair for 10 minutes.
    let mut prompt = cluster.resident("prompt");
    prompt.sh(mode.flush());
    daemon.wait_for_incident(0, |one| one["outcome"] == "repaired");

    let (flush, delete) = match mode {
        Mode::Nftables => ("nft flush table ip kube-proxy", "nft delete table ip kube-proxy"),
        _ => ("iptables -w -t nat -F", "iptables -w -t nat -X"),
    };
    let rest = format!("{delete}; echo deleted; sleep 600");
    let mut script = cluster.spawn_as("firewall", &pausing(flush, &rest));
    wait_until("the flush", || script.log().contains("flushed"));
    wait_until("the standby", answers);
    holds_for(PAUSE_SECONDS, "traffic, and no repair", || {
        answers() && daemon.incidents().len() == 1
    });
    cluster.write("go", "");
    wait_until("the deletion", || script.log().contains("deleted"));
    cluster.wait_for_kube_rules(&before, "a repair once the chains are deleted");
    assert_eq!(script.exited(), None, "{}", script.log());
}

/// Each pause outlasts the wait for a writer that has no flushed chains left to delete.
#[test]
fn a_slow_script_that_goes_table_by_table_is_not_taken_for_a_fight() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let (_daemon, before) = guarded(&cluster);
    cluster.sh(&format!(
        "for tool in iptables ip6tables; do for table in filter nat; do
           $tool -t $table -F; sleep 0.3; $tool -t $table -X; sleep {PAUSE_SECONDS}
         done; done"
    ));
    cluster.wait_for_kube_rules(&before, "a repair of each table");
}

/// The two wait side by side. Each has flushed a table, and neither goes on.
#[test]
fn a_pause_is_cut_short_only_where_the_standby_does_not_carry_the_traffic() {
    let [(carried, carried_daemon, _script), (dark, dark_daemon, mut wrap)] =
        [false, true].map(|is_dark| {
            let cluster = Cluster::start(Mode::IptablesNft);
            cluster.sh(if is_dark { "iptables -P FORWARD DROP" } else { "true" });
            let (daemon, _) = guarded(&cluster);
            let (program, script) =
                (daemon::binary(), pausing("iptables -w -F; iptables -w -t nat -F", "true"));
            let wrapper = if is_dark { vec![&*program, "wrap", "--"] } else { Vec::new() };
            let process =
                cluster.spawn("script", &[&wrapper[..], &["sh", "-ec", &script]].concat());
            wait_until("the flush", || process.log().contains("flushed"));
            (cluster, daemon, process)
        });
    dark_daemon.wait_for_incident(0, |one| one["outcome"] == "repaired");
    assert_eq!(wrap.exited(), None, "{}", wrap.log());
    assert!(!dark.rules().lines("ip filter FORWARD").is_empty());

    assert_eq!(carried_daemon.incidents(), [] as [Value; 0]);
    assert!(carried.client.get(V4.node_port(NODE_PORT)).is_some());
    assert!(carried_daemon.status()["warnings"].to_string().contains("a repair waits for sh"));
    carried.write("go", "");
    carried_daemon.wait_for_incident(0, |one| one["outcome"] == "repaired");
}

/// The order is: the flush, a status that shows it, the `-X`, the repair. Without the quiet time,
/// nfmend would repair in the turn that reads the flush, and no status could show it. A busy machine
/// can outlast the quiet time, so a round may be repeated.
#[test]
fn an_unknown_writer_is_given_a_quiet_time() {
    let host = host();
    let daemon = guard(&host).in_pid_namespace().start();
    wait::within(120.0, "a status and a deletion ahead of the repair", || {
        host.run(&["iptables", "-F"]);
        let status = daemon.status();
        let deletion = host.try_run(&["iptables", "-X"]);
        daemon.wait_in_sync();
        assert!(is_whole(&host));
        let is_in_order = status["in_sync"] == false && deletion.success();
        if is_in_order { Ok(()) } else { Err(format!("{deletion:?} after {status}")) }
    });
}

#[test]
fn an_unknown_writers_script_finishes_ahead_of_the_repair_of_kube_proxys_rules() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let daemon = Daemon::on(&cluster).api(&cluster).in_pid_namespace().start();
    cluster.proxy().signal(Signal::STOP);
    let before = cluster.kube_rules();
    for tool in ["iptables", "ip6tables"] {
        wait::within(120.0, "the script to finish", || {
            let seen = daemon.incidents().len();
            let script = cluster.try_sh(&format!("{tool} -t nat -F; sleep 0.08; {tool} -t nat -X"));
            cluster.wait_for_kube_rules(&before, tool);
            daemon.wait_for_incident(seen, |one| one["outcome"] == "repaired");
            if script.success() { Ok(()) } else { Err(script.stderr) }
        });
    }
}

/// Flushes under the id of a process that has just ended, pauses, and deletes the chains.
const FLUSH_UNDER_A_REUSED_ID: &str = "
import ctypes, os, signal, subprocess, time
CLONE3 = 435
ended = subprocess.Popen('true')
ended.wait()
pid = ctypes.c_int(ended.pid)
arguments = (ctypes.c_uint64 * 10)(0, 0, 0, 0, signal.SIGCHLD, 0, 0, 0, ctypes.addressof(pid), 1)
if ctypes.PyDLL(None).syscall(CLONE3, arguments, ctypes.c_size_t(ctypes.sizeof(arguments))) == 0:
    os.execvp('iptables', ['iptables', '-t', 'nat', '-F'])
assert os.waitpid(ended.pid, 0)[1] == 0
time.sleep(1.5)
subprocess.check_call(['iptables', '-t', 'nat', '-X'])";

#[test]
fn a_script_finishes_first_although_its_tool_has_a_reused_id() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let (daemon, before) = guarded(&cluster);
    cluster.run(&["python3", "-c", FLUSH_UNDER_A_REUSED_ID]);
    cluster.wait_for_kube_rules(&before, "a repair after the script");
    daemon.wait_for_incident(0, |one| one["outcome"] == "repaired");
}

/// Legacy iptables names no writer, so two programs that write between two reads are both suspects.
#[test]
fn a_script_finishes_first_although_an_owner_wrote_at_the_same_time() {
    let cluster = Cluster::start(Mode::IptablesLegacy);
    let (daemon, before) = guarded(&cluster);
    daemon.signal(Signal::STOP);
    let owners_write =
        "printf '%s\\n' '*filter' '-A OUTPUT -p sctp' COMMIT | iptables-restore -w --noflush";
    assert_eq!(cluster.spawn_as("kube-proxy", owners_write).wait(), 0);
    let mut script = cluster.spawn_as("firewall", &pausing("iptables -w -F", "iptables -w -X"));
    wait_until("the flush", || script.log().contains("flushed"));
    daemon.signal(Signal::CONT);
    holds_for(PAUSE_SECONDS, "no repair", || daemon.incidents().is_empty());
    cluster.write("go", "");
    assert_eq!(script.wait(), 0, "{}", script.log());
    cluster.wait_for_kube_rules(&before, "a repair after the script");
}

fn a_foreign_rule_that_comes_back_is_ahead_again(mode: Mode) {
    let cluster = Cluster::start(mode);
    let (ahead, behind) = ("FORWARD -s 203.0.113.8 -j DROP", "FORWARD -s 203.0.113.9 -j DROP");
    cluster.sh(&format!("iptables -I {ahead}; iptables -A {behind}"));
    let (daemon, _) = guarded(&cluster);
    let before = cluster.rules().lines("ip filter FORWARD").to_vec();
    let wait_for_order = |what: &str| {
        eventually(what, || {
            let found = cluster.rules().lines("ip filter FORWARD").to_vec();
            if found == before { Ok(()) } else { Err(found.join("\n")) }
        });
        daemon.wait_in_sync();
    };

    let append = format!("iptables -w -A {ahead}; iptables -w -A {behind}");
    for reload in [
        format!("iptables -w -F; {append}"),
        format!("printf '%s\\n' '*filter' '-A {ahead}' '-A {behind}' COMMIT | iptables-restore -w"),
    ] {
        cluster.sh_as("firewall", &reload);
        wait_for_order(&reload);
    }

    // A firewall that is stopped, and started only after the repair.
    heals(&cluster, &daemon, "iptables -w -F");
    cluster.sh_as("firewall", &append);
    wait_for_order("a late start");
    daemon.never_breaks("the order", || cluster.rules().lines("ip filter FORWARD") == before);
}

fn a_config_reload_just_before_a_flush_loses_nothing(mode: Mode) {
    let cluster = Cluster::start(mode);
    let daemon = Daemon::on(&cluster).config("").args(&["--standby"]).start();
    wait_until("the standby", || daemon.status()["standby"]["state"] == "active");
    let standby_tables = || cluster.sh("nft --handle list ruleset | grep '^table.*nfmend'");
    let (before, tables) = (cluster.kube_rules(), standby_tables());
    cluster.proxy().signal(Signal::STOP);

    for round in 0..6 {
        // Stopped, nfmend finds the reload and the flush waiting together.
        let is_stopped = round % 2 == 0;
        if is_stopped {
            daemon.signal(Signal::STOP);
        }
        cluster.write("config.toml", format!("proxy_lag = \"{}s\"\n", 20 + round));
        let damage = format!("nft add table ip other{round}; {}", mode.flush());
        cluster.sh_as("firewall", &format!("kill -HUP {}; {damage}", daemon.pid()));
        daemon.signal(Signal::CONT);
        cluster.wait_for_kube_rules(&before, "the repair after a reload");
        let incident = daemon.wait_for_incident(round, |_| true);
        assert!(
            incident["outcome"] == "repaired" && incident["writer"] == "firewall",
            "{incident}"
        );
    }
    assert_eq!(standby_tables(), tables, "a reload lifted the standby");
}
