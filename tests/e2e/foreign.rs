//! What is not guarded stays as its author left it.

use crate::scenario::*;
use crate::support::*;

#[test]
fn other_rules_policies_and_canaries_stay_on_iptables() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let mut kubelet = cluster.resident("kubelet");
    let daemon = Daemon::start(&cluster);
    kubelet
        .sh("iptables -t mangle -N KUBE-IPTABLES-HINT; iptables -t mangle -N KUBE-KUBELET-CANARY");

    // Others come and go, before and after kube-proxy's jumps.
    cluster.sh("iptables -t nat -N DOCKER; iptables -t nat -A DOCKER -j RETURN
        iptables -t nat -I PREROUTING -s 203.0.113.1 -j DOCKER
        iptables -t nat -A PREROUTING -s 203.0.113.2 -j DOCKER
        iptables -N KUBE-ROUTER-INPUT; iptables -A INPUT -j KUBE-ROUTER-INPUT
        iptables -D INPUT -j KUBE-ROUTER-INPUT; iptables -X KUBE-ROUTER-INPUT
        iptables -I INPUT -s 203.0.113.66 -j DROP");
    let everything = cluster.rules();
    daemon.wait_in_sync();
    assert_eq!(daemon.metric("nfmend_repairs_total", &[]), 0.0);
    assert!(!everything.mention("KUBE-ROUTER") && everything.mention("203.0.113.66"));

    heals(&cluster, &daemon, damage::lose_one_rule(Mode::IptablesNft));
    everything.assert_same(&cluster.rules(), "a lost jump goes back between its neighbours");
    heals(&cluster, &daemon, "iptables -t mangle -X KUBE-IPTABLES-HINT");

    heals(&cluster, &daemon, "iptables -t nat -F");
    assert!(!cluster.rules().mention("-j DOCKER"), "a flushed foreign rule came back");
    assert_eq!(cluster.rules().lines("ip nat DOCKER"), [] as [String; 0]);

    cluster.sh("iptables -P FORWARD DROP");
    heals(&cluster, &daemon, "iptables -F");
    assert_eq!(cluster.rules().lines("ip filter FORWARD")[0], "policy DROP");
    wait_for("traffic under a DROP policy", || cluster.client.get(V4.node_port(NODE_PORT)));

    // A firewall script's own new rule stands.
    heals(&cluster, &daemon, "iptables -F; iptables -A INPUT -s 203.0.113.67 -j DROP");
    assert!(cluster.rules().mention("203.0.113.67"));

    // Stopped, kube-proxy cannot put its own canaries back.
    cluster.proxy().signal(Signal::STOP);
    heals(&cluster, &daemon, "nft flush ruleset");
    let after = cluster.rules();
    for gone in ["CANARY", "DOCKER", "203.0.113.67", "policy DROP"] {
        assert!(!after.mention(gone), "{gone} came back");
    }
}

/// The kernel numbers a new table's chains from 1 again, as it did the guarded ones.
#[test]
fn a_firewall_that_makes_its_own_nat_table_keeps_its_chains() {
    let netns = Netns::new(Iptables::Nft);
    netns.sh("iptables -t nat -N MINE; iptables -t nat -A MINE -j RETURN");
    let config = "[[owner]]\nname = \"mine\"\nwriters = []\nchains = [\"MINE\"]\n";
    let daemon = Daemon::on(&netns).config(config).start();
    netns.sh("nft 'flush ruleset; add table ip nat; add chain ip nat theirs
        add rule ip nat theirs ip saddr 203.0.113.66 drop'");
    daemon.wait_for_incident(0, |incident| incident["outcome"] == "repaired");
    assert!(netns.sh("nft list chain ip nat theirs").contains("203.0.113.66"));
    assert!(netns.sh("nft list chain ip nat MINE").contains("return"));
}

#[test]
fn other_tables_stay_on_nftables() {
    let cluster = Cluster::start(Mode::Nftables);
    let daemon = Daemon::start(&cluster);
    let firewall = |name: &str| {
        format!(
            "add table inet {name}; add chain inet {name} input {{ type filter hook input \
             priority 0; }}; add rule inet {name} input ip saddr 203.0.113.66 drop"
        )
    };
    cluster.run(&["nft", &firewall("old")]);
    cluster.sh("nft add table ip kube-proxy-extra; nft add table inet kube; iptables -N MINE");
    let everything = cluster.rules();
    assert_no_drift(&daemon);

    heals(&cluster, &daemon, "nft delete table ip kube-proxy");
    everything.assert_same(&cluster.rules(), "beside a repaired table");

    // What a reload of nftables.conf does.
    heals(&cluster, &daemon, &format!("nft 'flush ruleset; {}'", firewall("new")));
    let tables = cluster.sh("nft list tables | sort");
    assert_eq!(tables, "table inet new\ntable ip kube-proxy\ntable ip6 kube-proxy\n");
    assert!(cluster.rules().mention("203.0.113.66"));
}
