//! Once kube-proxy has gone, the usual clean-ups work, and nothing of nfmend's outlives it.

use crate::scenario::*;
use crate::standby;
use crate::support::*;

in_modes!([iptables legacy nftables]:
    a_removal_of_just_its_objects_is_followed,
    what_was_put_back_after_a_wipe_goes_at_stand_down,
);
in_modes!([iptables legacy]: the_back_end_that_kube_proxy_left_can_be_cleared);

/// For each family, saves the rules and restores those that pass `filter`.
fn filtered(filter: &str) -> String {
    format!("for ip in ip ip6; do ${{ip}}tables-save | {filter} | ${{ip}}tables-restore -w; done")
}

/// Scripts that remove kube-proxy's objects and nobody else's.
fn removals(mode: Mode) -> Vec<String> {
    if mode == Mode::Nftables {
        return vec![
            "nft delete table ip kube-proxy; nft delete table ip6 kube-proxy".into(),
            "nft 'delete table ip kube-proxy; delete table ip6 kube-proxy'".into(),
        ];
    }
    // An eBPF proxy that cleans up by itself unhooks, empties and deletes one chain at a time.
    let one_by_one = r#"for ip in ip ip6; do for table in nat filter mangle; do
        tool="${ip}tables -w -t $table"
        $tool -S | grep -v '^-A KUBE-' | sed -n '/-j KUBE-/s/^-A/-D/p' |
          while read -r rule; do eval "$tool $rule"; done
        for verb in -F -X; do
          for chain in $($tool -S | sed -n 's/^-N KUBE-/KUBE-/p'); do $tool $verb $chain; done
        done
      done; done"#;
    vec![
        // Cilium's guide to replacing kube-proxy, then the kill-all scripts of k3s and RKE2.
        filtered("grep -v KUBE"),
        filtered("grep -v KUBE- | grep -v CNI- | grep -iv flannel"),
        filtered(
            "grep -v KUBE- | grep -v CNI- | grep -v cali- | grep -v CILIUM_ | grep -v flannel",
        ),
        one_by_one.into(),
    ]
}

fn is_running(daemon: &Daemon, mode: Mode) -> serde_json::Value {
    daemon.owner("kube-proxy", mode.backend())["running"].clone()
}

/// No rule of kube-proxy's, no standby, and so no answer.
fn is_torn_down(cluster: &Cluster) -> bool {
    standby::tables(cluster).is_empty()
        && cluster.kube_rules().is_empty()
        && cluster.client.get(V4.node_port(NODE_PORT)).is_none()
}

fn a_removal_of_just_its_objects_is_followed(mode: Mode) {
    let mut cluster = Cluster::start(mode);
    let twin = Twin::of(&cluster);
    let mut daemon = Daemon::start(&cluster);
    for (round, removal) in removals(mode).iter().enumerate() {
        // While kube-proxy runs, the same script is damage.
        assert_eq!(is_running(&daemon, mode), true);
        heals(&cluster, &daemon, removal);

        cluster.stop_proxy();
        assert_eq!(is_running(&daemon, mode), false, "status is late");
        twin.run_on_both(&["sh", "-ec", removal]);
        wait_until(removal, || is_torn_down(&cluster));
        daemon.never_breaks(removal, || is_torn_down(&cluster));
        twin.assert_same_foreign_rules(removal);
        daemon.wait_in_sync();

        if round == 0 {
            stop_cleanly(daemon);
            daemon = Daemon::start(&cluster);
            daemon.never_breaks("after a restart of nfmend", || is_torn_down(&cluster));
            // The later rounds have other programs' rules to leave alone.
            cluster.sh("iptables -t nat -N DOCKER; iptables -t nat -A POSTROUTING -j DOCKER
                ip6tables -A INPUT -s 2001:db8:9::1 -j DROP; nft add table inet own");
            twin.sh("nft add table inet own");
        }
        cluster.start_proxy();
        wait_for_state(&daemon, mode, "guarding");
    }
}

fn what_was_put_back_after_a_wipe_goes_at_stand_down(mode: Mode) {
    let wipe = match mode {
        Mode::Nftables => "nft flush ruleset",
        // What `kubeadm reset` advises.
        _ => "iptables -F && iptables -t nat -F && iptables -t mangle -F && iptables -X",
    };
    let mut cluster = Cluster::start(mode);
    let (twin, launch) = (Twin::of(&cluster), Daemon::on(&cluster).config(""));
    let mut daemon = launch.start();
    let set_config = |cluster: &Cluster, daemon: &Daemon, text: &str| {
        cluster.write("config.toml", text);
        daemon.signal(Signal::HUP);
    };

    for restarts_nfmend in [false, true] {
        let before = cluster.kube_rules();
        cluster.stop_proxy();
        twin.run_on_both(&["sh", "-ec", wipe]);
        // kube-proxy may only be restarting.
        cluster.wait_for_kube_rules(&before, "the repair of a wipe");
        wait_for("traffic", || cluster.client.get(V4.node_port(NODE_PORT)));
        for netns in [&*twin, &**cluster] {
            netns.sh("iptables -w -t nat -A PREROUTING -s 203.0.113.9 -j RETURN");
        }
        if restarts_nfmend {
            stop_cleanly(daemon);
            daemon = launch.start();
        }

        set_config(&cluster, &daemon, "stand_down_after = \"1s\"\n");
        eventually(&format!("stand-down; restarted: {restarts_nfmend}"), || twin.same_rules());
        assert_eq!(cluster.client.get(V4.node_port(NODE_PORT)), None);

        set_config(&cluster, &daemon, "# The defaults.\n");
        cluster.start_proxy();
        wait_for_state(&daemon, mode, "guarding");
    }

    // A kube-proxy that came back has made the rules its own again, so they outlive it.
    cluster.stop_proxy();
    heals(&cluster, &daemon, wipe);
    cluster.start_proxy();
    // On legacy iptables, a sync that writes the same rules again cannot be seen.
    cluster.scale_web(&[0]);
    daemon.wait_in_sync();
    let rules = cluster.kube_rules();
    cluster.stop_proxy();
    set_config(&cluster, &daemon, "stand_down_after = \"1s\"\n");
    wait_for_state(&daemon, mode, "stood-down");
    daemon.never_breaks("kube-proxy's own rules stay", || {
        rules.assert_same(&cluster.kube_rules(), "at stand-down");
        true
    });
}

fn the_back_end_that_kube_proxy_left_can_be_cleared(mode: Mode) {
    let (old, new) = match mode {
        Mode::IptablesNft => ("nft", Mode::IptablesLegacy),
        _ => ("legacy", Mode::IptablesNft),
    };
    let mut cluster = Cluster::start(mode);
    let daemon = Daemon::start(&cluster);
    cluster.stop_proxy();
    cluster.use_iptables(new.iptables());
    cluster.setup.mode = new;
    cluster.start_proxy();
    cluster.scale_web(&[1]);

    cluster.sh(&format!(
        "printf '*%s\\nCOMMIT\\n' nat filter mangle | iptables-{old}-restore -w
         ip6tables-{old} -w -t nat -F; ip6tables-{old} -w -t nat -X"
    ));
    let only_pod_1_answers = || {
        let answers = [V4, V6].repeat(5).into_iter().map(|plan| plan.node_port(NODE_PORT));
        answers
            .map(|to| cluster.client.get(to))
            .all(|reply| reply.is_some_and(|r| r.pod == "pod-1"))
    };
    let old_rules = format!("iptables-{old}-save; ip6tables-{old}-save");
    daemon.never_breaks("the abandoned rules stay gone", || {
        only_pod_1_answers() && !cluster.sh(&old_rules).contains("KUBE-SEP")
    });
    daemon.wait_in_sync();
    heals(&cluster, &daemon, new.flush());
    assert!(only_pod_1_answers() && !cluster.sh(&old_rules).contains("KUBE-SEP"));
}

/// As after a restart with `--disable-kube-proxy`.
#[test]
fn a_k3s_that_runs_without_its_kube_proxy_is_not_kube_proxy() {
    let mode = Mode::IptablesNft;
    let mut cluster = Cluster::without_proxy(mode);
    let k3s = cluster.dir().join("k3s");
    cluster.run(&["install".as_ref(), cluster.setup.program.as_path(), &k3s]);
    cluster.setup.program = k3s;
    cluster.start_proxy();
    let daemon = Daemon::start(&cluster);
    assert_eq!(is_running(&daemon, mode), true);

    cluster.stop_proxy();
    let shell = cluster.shell_named("k3s").display().to_string();
    let server = [&shell, "-c", "echo up; sleep 600; exit", "server", "--disable-kube-proxy"];
    let k3s = cluster.spawn("k3s", &server);
    wait_until("k3s", || k3s.log().contains("up"));
    daemon.never_breaks("kube-proxy is gone", || is_running(&daemon, mode) == false);
    cluster.sh(&filtered("grep -v KUBE"));
    // k3s still runs kubelet, whose chain comes back. Nothing else may.
    let is_removed = || {
        let mut rules = cluster.rules();
        rules.0.retain(|name, lines| {
            lines.retain(|line| line != "-j KUBE-FIREWALL");
            !name.ends_with(" KUBE-FIREWALL")
        });
        standby::tables(&cluster).is_empty()
            && rules.kube().is_empty()
            && cluster.client.get(V4.node_port(NODE_PORT)).is_none()
    };
    wait_until("the removal", is_removed);
    daemon.never_breaks("the removal is followed", is_removed);
}
