//! The control socket stays within reach, and what a command says is what happened.

use std::fs;
use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;

use crate::cli::{PINNED, flush_and_see_it_healed, guard, host, is_whole};
use crate::support::daemon::binary;
use crate::support::*;

#[test]
fn commands_work_beside_hung_clients_and_one_that_was_given_up_is_not_carried_out() {
    let host = host();
    let daemon = guard(&host).start();
    let socket = host.state_dir().join("control.sock");
    let hung = Vec::from_iter((0..200).map(|_| UnixStream::connect(&socket).unwrap()));
    host.nfmend(&["status"]).expect("status");
    let mut newest = hung.last().unwrap();
    newest.set_nonblocking(true).unwrap();
    let error = newest.read(&mut [0]).expect_err("status waited for hung clients to time out");
    assert_eq!(error.kind(), ErrorKind::WouldBlock);

    daemon.signal(Signal::STOP);
    assert_eq!(host.try_run(&["timeout", "1", &binary(), "pause", "--for=1h"]).code, 124);
    daemon.signal(Signal::CONT);
    daemon.never_breaks("no pause", || daemon.metric("nfmend_paused", &[]) == 0.0);
}

#[test]
fn the_daemon_guards_and_answers_whatever_becomes_of_its_state_directory() {
    let host = host();
    let mut daemon = guard(&host).start();
    host.nfmend(&["pause", "--for=1h"]).expect("pause");
    fs::rename(host.state_dir(), host.dir().join("removed")).unwrap();
    wait_until("status", || host.nfmend(&["status"]).success());
    daemon.stop(Signal::TERM);
    assert_eq!(guard(&host).start().metric("nfmend_paused", &[]), 1.0);

    let read_only = "mount -t tmpfs none /run; mount -t tmpfs -o ro none state; exec \"$@\"";
    let wrapper = ["unshare", "--mount", "sh", "-ec", read_only, "sh"];
    let daemon = guard(&host).wrapper(&wrapper).start();
    flush_and_see_it_healed(&host);
    let beside = format!("nsenter --mount --wd --target {}", daemon.pid());
    let status = format!("{beside} '{}' status || true", binary());
    assert!(host.sh(&status).contains("Read-only file system"));
    host.sh(&format!("{beside} mount -o remount,rw state"));
    wait_until("the way back", || {
        let status = host.sh(&status);
        status.contains("is running") && !status.contains("Read-only file system")
    });
}

#[test]
fn repair_mends_a_paused_node_once_and_says_what_it_must_leave() {
    let host = host();
    host.sh("iptables -N OLD; iptables -A OLD -j DROP");
    let gone = "[[owner]]\nname = 'gone'\nchains = ['OLD']\nwriters = ['gone']\nresident = true";
    let owner = host.spawn_as("gone", "sleep 600");
    let config = format!("stand_down_after = '1ms'\n{PINNED}{gone}");
    let daemon = Daemon::on(&host).config(&config).start();
    assert!(host.nfmend(&["repair"]).expect("repair").contains("nothing has drifted"));
    host.nfmend(&["pause", "--for=1h"]).expect("pause");
    host.sh_as("admin", "iptables -F SITE; iptables -R OLD 1 -j ACCEPT");
    daemon.wait_for_incident(0, |incident| incident["outcome"] == "reported");
    drop(owner);
    wait_until("the stand-down", || {
        host.nfmend(&["repair", "--dry-run"]).stdout.contains("gone too")
    });

    let preview = host.nfmend(&["repair", "--dry-run"]);
    for line in ["- -A SITE -s 198.51.100.7", "would repair 1 object", "would leave 1 object"] {
        assert!(preview.code == 1 && preview.stdout.contains(line), "{preview:?}");
    }
    assert!(!is_whole(&host));
    let repair = host.nfmend(&["repair"]);
    assert!(repair.code == 1 && repair.stdout.contains("gone too long"), "{repair:?}");
    assert!(is_whole(&host));
    wait_until("the record", || host.nfmend(&["incidents"]).stdout.contains("repair of 1 object"));
    host.sh_as("admin", "iptables -F SITE");
    daemon.never_breaks("the pause holds", || !is_whole(&host));

    // It does not wait for the script that calls it.
    host.sh_as("admin", &format!("iptables -A SITE -j ACCEPT; '{}' repair || true", binary()));
    assert!(is_whole(&host));
}
