//! The daemon's process and its commands, on a host with one pinned chain and no Kubernetes.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::support::daemon::{Launch, binary};
use crate::support::*;

pub const PINNED: &str = "[[owner]]\nname = \"site\"\nchains = [\"SITE\"]\n";
pub const AS_NOBODY: [&str; 4] = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"];

/// A host with the chain that [`PINNED`] guards.
pub fn host() -> Netns {
    let host = Netns::new(Iptables::Nft);
    host.sh(
        "iptables -N SITE; iptables -A SITE -s 198.51.100.7 -j DROP; iptables -A INPUT -j SITE",
    );
    host
}

pub fn guard(host: &Netns) -> Launch {
    Daemon::on(host).config(PINNED)
}

pub fn is_whole(host: &Netns) -> bool {
    host.sh("iptables -S SITE").contains("198.51.100.7")
}

#[track_caller]
pub fn flush_and_see_it_healed(host: &Netns) {
    host.sh_as("vandal", "iptables -F SITE");
    wait_until("the repair", || is_whole(host));
}

/// Runs nfmend as a user without privileges, from a copy that such a user can reach.
pub fn as_nobody(host: &Netns, args: &[&str]) -> Output {
    host.sh(&format!("chmod 755 .; [ -e copy ] || install '{}' copy", binary()));
    host.try_run(&[&AS_NOBODY[..], &["./copy"], args].concat())
}

#[track_caller]
fn assert_trouble(output: Output, words: &str) {
    assert!(output.code == 2 && output.stderr.contains(words), "wanted {words:?} in {output:?}");
}

#[test]
fn commands_say_what_stands_in_their_way() {
    let host = Netns::new(Iptables::Nft);
    for command in [&["status"][..], &["check"], &["accept"], &["resume"], &["pause", "--for=1m"]] {
        assert_trouble(host.nfmend(command), "no daemon is running");
    }
    assert_trouble(host.nfmend(&["incidents"]), "--state-dir");
    assert_trouble(host.nfmend(&["pause", "--for", "10"]), "has no unit");
    assert_trouble(host.nfmend(&["run", "--config", "absent.toml"]), "absent.toml");
    assert_trouble(host.nfmend(&["run", "--kubeconfig", "absent"]), "kubeconfig absent");
    host.write("typo.toml", "\naudti = true\n");
    assert_trouble(host.nfmend(&["run", "--config", "typo.toml"]), "line 2: unknown key `audti`");
    assert_trouble(as_nobody(&host, &["run"]), "CAP_NET_ADMIN");
    let _taken = host.enter(|| std::net::TcpListener::bind("127.0.0.1:10293")).unwrap();
    assert_trouble(host.nfmend(&["run"]), "--listen");
}

#[test]
fn a_host_that_never_had_kube_proxy_raises_no_alarm() {
    let host = Netns::new(Iptables::Nft);
    host.set_sysctl("net.ipv4.ip_forward", "1");
    let daemon = Daemon::on(&host).config("stand_down_after = '1ms'").start();
    assert!(host.nfmend(&["status"]).expect("status").contains("Nothing to guard yet"));
    assert_eq!(daemon.metric("nfmend_stood_down", &[]), 0.0);
}

#[test]
fn a_flag_beats_the_environment_which_beats_the_file() {
    let host = Netns::new(Iptables::Nft);
    host.write("c.toml", "listen = \":1\"\naudit = true\n");
    let shown = |env: &str, flags: &str| {
        host.sh(&format!("{env} '{}' run --config c.toml --check-config {flags}", binary()))
    };
    let env = "NFMEND_LISTEN=:2 NFMEND_AUDIT=no";
    assert!(shown("", "").contains(":1\"\naudit = true"));
    assert!(shown(env, "").contains(":2\"\naudit = false"));
    assert!(shown(env, "--listen :3 --audit").contains(":3\"\naudit = true"));
}

#[test]
fn the_standby_is_auto_unless_the_file_the_environment_or_a_flag_says_otherwise() {
    let host = Netns::new(Iptables::Nft);
    host.write("none.toml", "");
    host.write("off.toml", "standby = false");
    for (env, flags, mode) in [
        ("", "--config none.toml", "\"auto\""),
        ("", "--config off.toml", "false"),
        ("NFMEND_STANDBY=on-demand", "--config off.toml", "\"on-demand\""),
        ("NFMEND_STANDBY=no", "--config none.toml", "false"),
        ("NFMEND_STANDBY=no", "--standby --config off.toml", "true"),
        ("", "--standby on-demand --config off.toml", "\"on-demand\""),
        ("", "--standby=false --config none.toml", "false"),
    ] {
        let shown = host.sh(&format!("{env} '{}' run --check-config {flags}", binary()));
        assert!(shown.contains(&format!("standby = {mode}\n")), "{env} {flags}: {shown}");
    }
    assert_trouble(host.nfmend(&["run", "--check-config", "--standby=always"]), "on-demand");
}

#[test]
fn one_daemon_per_namespace_and_per_directory_and_only_for_its_user() {
    let host = host();
    let mut first = guard(&host).start();
    let elsewhere = ["run", "--state-dir", "other", "--listen", "127.0.0.1:1"];
    assert_trouble(host.nfmend(&elsewhere), "already running in this network namespace");
    assert_trouble(host.sibling().nfmend(&["run"]), "already running with the state directory");
    first.wait_in_sync();

    let socket = host.state_dir().join("control.sock");
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    host.sh("chmod 755 state");
    assert_trouble(as_nobody(&host, &["status"]), "permission denied");

    // Neither lock outlives a crash, and a path too long for a socket's address works.
    first.stop(Signal::KILL);
    let deep = ["--state-dir", &format!("{0}/{0}", "d".repeat(120))];
    let mut second = guard(&host).args(&deep).start();
    assert!(host.nfmend(&[&["status"], &deep[..]].concat()).expect("status").contains("site on"));
    let before = host.rules();
    assert_eq!(second.stop(Signal::INT), 0);
    before.assert_same(&host.rules(), "the rules after an exit");
}

#[test]
fn an_incident_reaches_the_log_the_journal_and_a_follower() {
    let host = host();
    let mut daemon = guard(&host).start();
    let follow = format!("'{}' incidents --follow --json | head -n1", binary());
    let mut follower = host.spawn("follower", &["sh", "-c", &follow]);
    host.sh_as("van\ndal", "iptables -F SITE");
    assert_eq!(follower.wait(), 0);
    let incident: serde_json::Value = serde_json::from_str(&follower.log()).unwrap();
    assert_eq!(incident["outcome"], "repaired");
    assert_eq!(daemon.owner("site", "iptables-nft")["last_incident"], incident);

    assert_eq!(daemon.stop(Signal::TERM), 0);
    let log = daemon.log();
    let lines: Vec<_> = log.lines().filter(|line| line.contains("incident")).collect();
    assert_eq!(lines.len(), 1, "{log}");
    for field in ["writer=\"van", " pid=", " parent=", "filter SITE", " recovery_seconds="] {
        assert!(lines[0].contains(field), "no {field} in {log}");
    }

    host.sh("printf '{\"version\":1,\"ti' >>state/incidents.jsonl");
    assert!(host.nfmend(&["incidents"]).expect("incidents").contains("repaired in"));
    let daemon = guard(&host).start();
    flush_and_see_it_healed(&host);
    daemon.wait_for_incident(1, |incident| incident["writer"] == "vandal");
    assert!(host.nfmend(&["incidents"]).stderr.contains("skipped 1 line"));
}

#[test]
fn a_pause_outlasts_a_restart_and_check_shows_the_damage() {
    let host = host();
    let mut daemon = guard(&host).start();
    host.nfmend(&["pause", "--for", "1 hour"]).expect("pause");
    host.sh_as("admin", "iptables -F SITE");
    let check = host.nfmend(&["check"]);
    assert!(check.code == 1 && check.stdout.contains("- -A SITE -s 198.51.100.7"), "{check:?}");
    let status = host.nfmend(&["status"]);
    assert!(status.code == 1 && status.stdout.contains("OUT OF SYNC"), "{status:?}");

    daemon.stop(Signal::TERM);
    let mut daemon = guard(&host).start();
    assert_eq!(daemon.metric("nfmend_paused", &[]), 1.0);
    assert_eq!(host.nfmend(&["check"]).code, 1);
    holds_for(1.0, "the damage to stay", || !is_whole(&host));
    host.nfmend(&["resume"]).expect("resume");
    wait_until("the repair", || is_whole(&host));

    daemon.stop(Signal::KILL);
    let daemon = guard(&host).start();
    assert_eq!(daemon.metric("nfmend_paused", &[]), 0.0);
    host.nfmend(&["pause", "--for", "1h"]).expect("pause");
    host.sh_as("admin", "iptables -F SITE");
    assert!(host.nfmend(&["accept"]).expect("accept").contains("accepted 1 object"));
    host.nfmend(&["resume"]).expect("resume");
    daemon.wait_in_sync();
    assert!(!is_whole(&host));
}

#[test]
fn the_config_reloads_as_a_config_map_changes_and_a_bad_one_changes_nothing() {
    let host = host();
    let folder = host.dir().join("etc");
    let publish = |version: &str, text: &str| {
        fs::create_dir_all(folder.join(version)).unwrap();
        fs::write(folder.join(version).join("config.toml"), text).unwrap();
        symlink(version, folder.join("..data_tmp")).unwrap();
        fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
    };
    publish("..1", "");
    symlink("..data/config.toml", folder.join("config.toml")).unwrap();
    let daemon = Daemon::on(&host).args(&["--config", "etc/config.toml"]).start();

    publish("..2", &format!("\u{feff}{}", PINNED.replace('\n', "\r\n")));
    wait_until("the new owner", || daemon.owner("site", "iptables-nft")["state"] == "guarding");
    publish("..3", "audit = true\nstandbye = true\n");
    daemon.wait_for_log("line 2: unknown key `standbye`; the nearest valid key is `standby`");
    assert_eq!(daemon.metric("nfmend_config_valid", &[]), 0.0);
    assert!(daemon.status()["warnings"].to_string().contains("old config stays"));
    flush_and_see_it_healed(&host);

    publish("..4", "");
    daemon.wait_for_log("is empty; to go back to the defaults");
    flush_and_see_it_healed(&host);

    fs::write(folder.join("config.toml"), "audit = true\nlisten = \":9\"\n").unwrap();
    daemon.wait_for_log("restart nfmend to apply the new listen");
    wait_until("audit mode", || daemon.metric("nfmend_audit", &[]) == 1.0);
    let reloads = || daemon.metric("nfmend_config_reloads_total", &[("result", "ok")]);
    let before = reloads();
    daemon.signal(Signal::HUP);
    wait_until("a reload on SIGHUP", || reloads() > before);
}

/// Starts the daemon in a mount namespace of its own, after `script`.
pub fn after_mounting(launch: Launch, script: &str) -> Launch {
    launch.wrapper(&["unshare", "--mount", "sh", "-ec", &format!("{script}; exec \"$@\""), "sh"])
}

#[test]
fn a_default_config_file_that_appears_later_is_read() {
    let host = host();
    fs::create_dir(host.dir().join("etc")).unwrap();
    let daemon = after_mounting(Daemon::on(&host), "mount --bind etc /etc").start();
    host.sh("mkdir etc/nfmend; echo 'audit = true' >etc/nfmend/config.toml");
    wait_until("audit mode", || daemon.metric("nfmend_audit", &[]) == 1.0);
}

#[test]
fn a_full_disk_stops_no_repair() {
    let fill = "cat /dev/zero >state/filler 2>/dev/null || true";
    for (options, commands_work) in [("size=64k", true), ("size=64k,nr_inodes=2", false)] {
        let host = host();
        let script = format!("mkdir state; mount -t tmpfs -o {options} full state; {fill}");
        let daemon = after_mounting(guard(&host), &script).start();
        flush_and_see_it_healed(&host);
        for file in ["state", "journal"] {
            wait_until(file, || {
                daemon.metric("nfmend_save_failures_total", &[("file", file)]) > 0.0
            });
        }
        daemon.wait_for_log("incident repaired");
        let inside = format!("/proc/{}/root{}", daemon.pid(), host.state_dir().display());
        let pause = host.nfmend(&["pause", "--for", "1m", "--state-dir", &inside]);
        assert_eq!(pause.success(), commands_work, "{pause:?}");
        assert_eq!(pause.stderr.contains("cannot be saved"), commands_work, "{pause:?}");
    }
}

#[test]
fn the_debug_log_says_why_a_write_was_followed_or_undone() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let logged = |launch: Launch| {
        let daemon = launch.start();
        crate::scenario::heals(&cluster, &daemon, "iptables -t nat -F");
        daemon.wait_for_log("incident repaired");
        daemon.log()
    };
    let has_decisions =
        |log: &str| log.lines().any(|it| it.contains("DEBUG") && it.contains("reason="));

    let log = logged(Daemon::on(&cluster).args(&["--log-level", "debug"]));
    assert!(has_decisions(&log), "{log}");
    let log = logged(Daemon::on(&cluster).env("RUST_LOG", "nfmend=debug"));
    assert!(has_decisions(&log), "{log}");
    let log = logged(Daemon::on(&cluster).env("RUST_LOG", "nfmend=loud"));
    assert!(log.contains("ignoring RUST_LOG") && !has_decisions(&log), "{log}");
    assert!(log.contains("decisions=\"foreign-write"), "{log}");
}

#[test]
fn a_log_that_nobody_reads_stalls_nothing() {
    let host = host();
    let fill = "dd if=/dev/zero of=pipe bs=1 count=1M oflag=nonblock 2>/dev/null || true";
    let script = format!("mkfifo pipe; exec 3<>pipe; {fill}; exec \"$@\" 2>&3");
    let mut daemon = guard(&host).wrapper(&["sh", "-ec", &script, "sh"]).start();
    flush_and_see_it_healed(&host);
    daemon.wait_for_incident(0, |incident| incident["outcome"] == "repaired");
    assert_eq!(host.http(10293, "/healthz").unwrap().0, 200);
    assert_eq!(daemon.stop(Signal::TERM), 0);
}
