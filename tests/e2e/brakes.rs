//! The operator's brakes, and telling a fight from a long run of damage.

use std::time::Instant;

use crate::scenario::*;
use crate::support::*;

in_both_modes!(audit_pause_resume_and_accept, a_drill_and_a_purge_are_no_fight, a_fight);

fn audit_pause_resume_and_accept(mode: Mode) {
    let cluster = Cluster::start(mode);
    let (before, damage) = (cluster.kube_rules(), damage::lose_one_rule(mode));
    let stays = |daemon: &Daemon, what| {
        let rules = cluster.kube_rules();
        daemon.never_breaks(what, || cluster.kube_rules() == rules);
        rules
    };

    let auditor = Daemon::on(&cluster).args(&["--audit"]).start();
    cluster.sh_as("careless", damage);
    let incident = auditor.wait_for_incident(0, |_| true);
    assert_eq!(
        (&incident["outcome"], &incident["writer"]),
        (&"reported".into(), &"careless".into())
    );
    assert_ne!(stays(&auditor, "no repair in audit"), before);
    assert_eq!(cluster.nfmend(&["check"]).code, 1);
    let labels = [("backend", mode.backend()), ("owner", "kube-proxy")];
    assert_eq!(auditor.metric("nfmend_in_sync", &labels), 0.0);
    assert_eq!(auditor.metric("nfmend_repairs_total", &[]), 0.0);
    stop_cleanly(auditor);

    let daemon = Daemon::start(&cluster);
    cluster.wait_for_kube_rules(&before, "the repair of what the audit saw");

    pause(&cluster);
    wait_for_state(&daemon, mode, "paused");
    cluster.scale_web(&[0]);
    cluster.sh(damage);
    assert!(stays(&daemon, "no repair while paused").lines("ip nat PREROUTING").is_empty());
    assert_eq!(cluster.client.get(V4.node_port(NODE_PORT)), None);
    resume(&cluster);
    cluster.wait_for_fresh_rules("the end of a pause");

    cluster.nfmend(&["pause", "--for", "1s"]).expect("nfmend pause");
    heals(&cluster, &daemon, damage);

    pause(&cluster);
    cluster.sh(match mode {
        Mode::Nftables => "nft insert rule ip kube-proxy masquerading ip saddr 203.0.113.9 return",
        _ => "iptables -t nat -I KUBE-POSTROUTING -s 203.0.113.9 -j RETURN",
    });
    cluster.nfmend(&["accept"]).expect("nfmend accept");
    resume(&cluster);
    daemon.wait_in_sync();
    heals(&cluster, &daemon, mode.flush());
    assert!(cluster.rules().mention("203.0.113.9"), "the accepted rule is not guarded");
}

fn a_drill_and_a_purge_are_no_fight(mode: Mode) {
    let cluster = Cluster::with_shapes(mode);
    let daemon = Daemon::start(&cluster);
    let before = cluster.kube_rules();
    // Stopped, kube-proxy cannot be the one that repairs.
    cluster.proxy().signal(Signal::STOP);

    let mut drill = cluster.resident("chaos");
    let repairs = || daemon.metric("nfmend_recovery_seconds_count", &[]);
    for round in 0..100 {
        drill.sh(mode.flush());
        wait_until("a repair", || repairs() > f64::from(round));
        wait_for("traffic", || cluster.client.get(V4.node_port(NODE_PORT)));
    }
    before.assert_same(&cluster.kube_rules(), "after 100 flushes");
    assert_eq!(daemon.incidents().len(), 100);

    let purge = if mode == Mode::Nftables {
        r#"nft --handle list table ip kube-proxy |
          awk '$1 == "chain" { chain = $2; next } chain && /# handle/ { print chain, $NF }' |
          while read -r chain handle; do
            nft delete rule ip kube-proxy "$chain" handle "$handle" || true
          done"#
    } else {
        r#"iptables -t nat -S | sed -n 's/^-A/-D/p' | while read -r rule; do
            eval "iptables -t nat $rule" || true
          done"#
    };
    cluster.sh_as("purge", purge);
    cluster.wait_for_kube_rules(&before, "the repair of a purge");
    daemon.wait_in_sync();
    assert!(repairs() > 100.0);
    assert_eq!(daemon.metric("nfmend_fights_total", &[]), 0.0);
}

fn a_fight(mode: Mode) {
    let cluster = Cluster::start(mode);
    let daemon = Daemon::start(&cluster);
    let before = cluster.kube_rules();
    let contested = match mode {
        Mode::Nftables => "nft flush chain ip6 kube-proxy masquerading",
        _ => "ip6tables -t nat -F KUBE-POSTROUTING",
    };
    let vandal = cluster.spawn_as("vandal", &format!("while :; do {contested} || true; done"));

    let owner = wait_for_state(&daemon, mode, "fighting");
    assert_eq!(owner["fighting_with"], "vandal");
    wait_until("the metric", || daemon.metric("nfmend_fights_total", &[]) > 0.0);
    wait_until("a log line that names it", || {
        daemon.log().lines().any(|line| line.contains("vandal") && line.contains("back"))
    });

    let repairs = || daemon.metric("nfmend_repairs_total", &[("result", "ok")]);
    let (since, at_first) = (Instant::now(), repairs());
    holds_for(3.0, "a few repairs a second at most", || {
        repairs() - at_first <= 10.0 + 5.0 * since.elapsed().as_secs_f64()
    });

    cluster.sh(damage::lose_one_rule(mode));
    wait_for("other objects to be repaired", || cluster.client.get(V4.node_port(NODE_PORT)));

    drop(vandal);
    wait::within(120.0, "the last repair", || before.same_as(&cluster.kube_rules()));
}
