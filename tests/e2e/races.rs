//! Damage and kube-proxy's writes in every order. The end is always a fresh kube-proxy's rules.

use std::fs;
use std::thread;

use rustix::net::sockopt::set_socket_recv_buffer_size;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use crate::scenario::*;
use crate::support::*;

in_both_modes!(
    the_owner_writes_around_damage,
    damage_in_steps_and_during_repairs,
    lost_events_lead_to_a_clean_read,
);

fn flush_web(mode: Mode) -> String {
    match mode {
        Mode::Nftables => format!("nft flush chain ip kube-proxy {}", damage::WEB_NFT_CHAIN),
        _ => format!("iptables -t nat -F {}", damage::WEB_CHAIN),
    }
}

fn flush_rules(mode: Mode) -> &'static str {
    match mode {
        Mode::Nftables => "nft 'flush table ip kube-proxy; flush map ip kube-proxy service-ips'",
        _ => mode.flush(),
    }
}

/// Without the API, and with no way to ask for a resync in nftables mode.
fn the_owner_writes_around_damage(mode: Mode) {
    let cluster = brisk_cluster(mode);
    let daemon = Daemon::start(&cluster);
    let scripts = [flush_rules(mode), &flush_web(mode), mode.flush()];
    for (round, script) in scripts.into_iter().enumerate() {
        // Paused, it sees each commit as it happens.
        pause(&cluster);
        cluster.sh(script);
        cluster.scale_web(&[0, 1]);
        resume(&cluster);
        cluster.wait_for_fresh_rules(&format!("`{script}`, then a sync, while paused"));

        // Stopped, it finds them all in its queue.
        daemon.signal(Signal::STOP);
        cluster.scale_web(&[1, 2]);
        cluster.sh(script);
        match round {
            0 => cluster.api.remove(&other()),
            1 => cluster.api.create(&other()),
            _ => cluster.api.scale(&other().pods(&[])),
        }
        cluster.settle();
        daemon.signal(Signal::CONT);
        cluster.wait_for_fresh_rules(&format!("`{script}` between two syncs, while stopped"));
        daemon.wait_in_sync();
    }
}

fn damage_in_steps_and_during_repairs(mode: Mode) {
    let cluster = brisk_cluster(mode);
    (0..30).for_each(|index| cluster.api.create(&Service::filler(index, 3)));
    cluster.settle();
    let daemon = Daemon::start(&cluster);

    let steps = damage::single(mode).into_iter().map(|damage| damage.script + " || true\n");
    let steps: String = steps.collect();
    heals(&cluster, &daemon, &steps);

    daemon.signal(Signal::STOP);
    let before = cluster.kube_rules();
    cluster.sh(&steps);
    daemon.signal(Signal::CONT);
    cluster.wait_for_kube_rules(&before, "the repair of many queued steps");

    thread::scope(|scope| {
        scope.spawn(|| {
            for round in 0..24 {
                cluster.api.scale(&Service::web().pods(&[0, 1, 2][round % 3..]));
                cluster.api.scale(&Service::filler(round, 3).remote([500 + round]));
                thread::sleep(patience(0.03));
            }
        });
        for _ in 0..4 {
            cluster.try_sh(&format!("{}; {}; sleep 0.1", flush_rules(mode), flush_web(mode)));
        }
    });
    cluster.wait_for_fresh_rules("damage during churn");
    daemon.wait_in_sync();
}

/// Makes the daemon's event socket so small that the kernel drops most of any commit.
fn shrink_event_queue(daemon: &Daemon) {
    const NETLINK_NETFILTER: &str = "12";
    let sockets = fs::read_to_string(format!("/proc/{}/net/netlink", daemon.pid())).unwrap();
    let rows = sockets.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let listening = rows.filter(|row| row[1] == NETLINK_NETFILTER && row[3] != "00000000");
    let names: Vec<_> = listening.map(|row| format!("socket:[{}]", row[9])).collect();
    let process = pidfd_open(Pid::from_raw(daemon.pid() as i32).unwrap(), PidfdFlags::empty());
    let process = process.unwrap();
    for entry in fs::read_dir(format!("/proc/{}/fd", daemon.pid())).unwrap().flatten() {
        let target = fs::read_link(entry.path()).unwrap_or_default();
        if names.iter().any(|name| target.as_os_str() == name.as_str()) {
            let number = entry.file_name().to_str().unwrap().parse().unwrap();
            let socket = pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).unwrap();
            set_socket_recv_buffer_size(socket, 1).unwrap();
        }
    }
}

fn lost_events_lead_to_a_clean_read(mode: Mode) {
    let mut cluster = brisk_cluster(mode);
    // A standby that was up would serve its last copy for as long as the daemon is stopped.
    let daemon = able_to_resync(&cluster).api(&cluster).args(&["--standby=on-demand"]).start();
    let rereads = || -> u64 {
        let status = daemon.status();
        status["watchers"].as_array().unwrap().iter().filter_map(|w| w["rereads"].as_u64()).sum()
    };
    daemon.signal(Signal::STOP);
    shrink_event_queue(&daemon);
    (0..5).for_each(|index| cluster.api.create(&Service::filler(index, 3)));
    cluster.settle();
    daemon.signal(Signal::CONT);
    wait_until("a full read", || rereads() > 0);
    assert_no_drift(&daemon);

    daemon.signal(Signal::STOP);
    cluster.scale_web(&[0, 1]);
    let probe = probe(&cluster);
    cluster.sh(mode.flush());
    daemon.signal(Signal::CONT);
    converge(&mut cluster, "a flush among lost events");
    probe.wait_healthy();
    assert!(!probe.stop().pods().contains("pod-2"), "a removed endpoint came back");
}

#[test]
fn an_object_that_the_kernel_refuses_does_not_hold_back_the_rest() {
    let cluster = Cluster::start(Mode::IptablesNft);
    cluster.sh("ipset create blocked hash:ip; iptables -N MINE-SET; iptables -N MINE-PLAIN
        iptables -A MINE-SET -m set --match-set blocked src -j DROP
        iptables -A MINE-PLAIN -s 203.0.113.1 -j DROP");
    let config = "[[owner]]\nname = \"mine\"\nwriters = []\nchains = [\"MINE-*\"]\n";
    let daemon = Daemon::on(&cluster).config(config).start();
    let before = cluster.kube_rules();

    daemon.signal(Signal::STOP);
    cluster.sh("iptables -F; iptables -t nat -F");
    // The kernel frees a deleted rule, and its hold on the set, a little later.
    wait_until("the set to go", || cluster.try_sh("ipset destroy blocked").success());
    daemon.signal(Signal::CONT);

    cluster.wait_for_kube_rules(&before, "the rest to be repaired");
    wait_until("the plain chain", || cluster.rules().mention("203.0.113.1"));
    daemon.wait_for_incident(0, |incident| incident["reason"].is_string());
    let check = cluster.nfmend(&["check"]);
    assert!(check.code == 1 && check.stdout.contains("MINE-SET"), "{check:?}");
    assert_eq!(daemon.owner("kube-proxy", "iptables-nft")["in_sync"], true);
    assert_eq!(daemon.owner("mine", "iptables-nft")["in_sync"], false);

    cluster.sh("iptables -t nat -F");
    cluster.wait_for_kube_rules(&before, "a later repair");
}
