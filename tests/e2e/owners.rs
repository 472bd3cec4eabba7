//! Owners that the user declares, on a host without Kubernetes.

use crate::scenario::*;
use crate::support::*;

const TABLE: &str = "nft 'add table ip overlay
    add set ip overlay peers { type ipv4_addr; flags interval; elements = { 10.5.0.0/24 }; }
    add chain ip overlay forward { type filter hook forward priority 0; }
    add rule ip overlay forward ip saddr @peers tcp dport { 80, 443 } counter accept'";
const CHAINS: &str = "iptables -t nat -N OVERLAY-POST
    iptables -t nat -A OVERLAY-POST -s 10.5.0.0/16 -p tcp --dport 80 -j MASQUERADE
    iptables -t nat -A POSTROUTING -j OVERLAY-POST";

fn config(writers: &str) -> String {
    format!(
        "[[owner]]\nname = \"overlay\"\nwriters = [{writers}]\n\
         chains = [\"OVERLAY-*\"]\ntables = [\"ip overlay\"]\n"
    )
}

#[track_caller]
fn undone(netns: &Netns, writer: &str, script: &str) {
    let before = netns.rules();
    netns.sh_as(writer, script);
    eventually(&format!("the repair of `{script}`"), || before.same_as(&netns.rules()));
}

#[test]
fn a_declared_owner_is_followed_and_guarded() {
    let netns = Netns::new(Iptables::Nft);
    let daemon = Daemon::on(&netns).config(&config("\"overlayd\"")).start();
    let mut owner = netns.resident("overlayd");
    owner.sh(TABLE);
    owner.sh(CHAINS);
    owner.sh("iptables -t nat -A OVERLAY-POST -s 10.6.0.0/16 -j RETURN
        iptables -t nat -D OVERLAY-POST 1; nft add element ip overlay peers { 10.6.0.0/24 }");
    assert_no_drift(&daemon);

    undone(&netns, "admin", "iptables -t nat -F");
    undone(&netns, "admin", "nft delete element ip overlay peers { 10.6.0.0/24 }");
    undone(&netns, "overlayd2", "nft delete table ip overlay");
    daemon.wait_for_incident(0, |incident| incident["drift"][0]["owner"] == "overlay");

    // The owner adds to a chain that someone else has emptied: its write stands.
    pause(&netns);
    netns.sh("iptables -t nat -F OVERLAY-POST");
    owner.sh("iptables -t nat -A OVERLAY-POST -s 10.7.0.0/16 -j RETURN");
    resume(&netns);
    daemon.wait_in_sync();
    let rules = netns.rules();
    assert!(rules.mention("10.7.0.0/16") && !rules.mention("10.5.0.0/16"), "{rules:?}");

    owner.sh("iptables -t nat -F; iptables -t nat -X; nft delete table ip overlay");
    daemon.wait_in_sync();
    assert!(!netns.rules().mention("OVERLAY") && !netns.rules().mention("overlay"));
}

#[test]
fn pinned_objects_change_only_through_accept() {
    let netns = Netns::new(Iptables::Nft);
    netns.sh(TABLE);
    netns.sh(CHAINS);
    // The owner arrives with a reload.
    let launch = Daemon::on(&netns).config("");
    let daemon = launch.start();
    netns.write("config.toml", config(""));
    wait_until("the reload", || daemon.owner("overlay", "nftables")["state"] == "guarding");

    let change = "iptables -t nat -I OVERLAY-POST -s 10.9.0.0/16 -j RETURN";
    undone(&netns, "overlayd", change);
    undone(&netns, "admin", "nft flush table ip overlay");

    pause(&netns);
    netns.sh(change);
    netns.nfmend(&["accept"]).expect("nfmend accept");
    resume(&netns);
    undone(&netns, "admin", "iptables -t nat -F");
    let accepted = netns.rules();
    assert!(accepted.mention("10.9.0.0/16"));

    stop_cleanly(daemon);
    netns.sh("iptables -t nat -F; nft delete table ip overlay");
    let _daemon = launch.start();
    eventually("the repair of damage done meanwhile", || accepted.same_as(&netns.rules()));
}

#[test]
fn plain_rules_ipsets_and_route_tables_can_be_claimed() {
    let netns = Netns::new(Iptables::Nft);
    let config = "[[owner]]\nname = \"vpn\"\nwriters = [\"vpnd\"]\nipsets = [\"vpn-*\"]\n\
        rules = [\"-t nat -A POSTROUTING -s 10.8.* -j *\"]\nroutes = [{ table = 88 }]";
    let daemon = Daemon::on(&netns).config(config).start();
    let mut vpn = netns.resident("vpnd");
    vpn.sh("iptables -t nat -A POSTROUTING -s 10.8.1.0/24 -j RETURN
        iptables -t nat -A POSTROUTING -s 10.8.0.0/16 -j MASQUERADE
        ipset create vpn-peers hash:ip; ipset add vpn-peers 10.8.0.2
        ip route add 10.8.0.0/16 dev lo table 88");
    wait_until("the ipset", || daemon.owner("vpn", "ipset")["state"] == "guarding");
    assert_no_drift(&daemon);
    undone(&netns, "admin", "iptables -t nat -D POSTROUTING 1");
    undone(&netns, "admin", "iptables -t nat -F");
    netns.sh("ipset destroy vpn-peers; ip route flush table 88");
    wait_until("the ipset", || netns.try_sh("ipset test vpn-peers 10.8.0.2").success());
    wait_until("the route", || netns.sh("ip route show table 88").contains("10.8.0.0/16"));
}

#[test]
fn an_ipset_that_is_claimed_later_is_not_taken_for_the_work_of_a_busy_neighbour() {
    let netns = Netns::new(Iptables::Nft);
    netns.sh("ipset create bans hash:ip; ipset create peers hash:ip; ipset add peers 10.8.0.2");
    let owner = "[[owner]]\nname = \"vpn\"\nwriters = [\"vpnd\"]\nipsets = [\"first\"";
    let _vpn = netns.resident("vpnd");
    let daemon = Daemon::on(&netns).config(&format!("{owner}]")).start();
    let neighbour = netns.spawn_as("banner", "while :; do ipset -exist add bans 192.0.2.1; done");
    holds_for(1.0, "nothing to guard", || daemon.owner("vpn", "ipset")["state"] != "guarding");

    netns.write("config.toml", format!("{owner}, \"peers\"]"));
    daemon.signal(Signal::HUP);
    wait_until("the ipset", || daemon.owner("vpn", "ipset")["state"] == "guarding");
    drop(neighbour);
    netns.sh("ipset flush peers");
    wait_until("its member", || netns.try_sh("ipset test peers 10.8.0.2").success());
}

#[test]
fn a_native_table_called_ip_filter_can_be_claimed() {
    let netns = Netns::new(Iptables::Nft);
    netns.sh("nft 'add table ip filter
        add set ip filter banned { type ipv4_addr; flags timeout; }
        add element ip filter banned { 203.0.113.5 timeout 1h }
        add chain ip filter input { type filter hook input priority 0; policy drop; }
        add rule ip filter input ip saddr @banned drop
        add rule ip filter input iif lo accept'");
    let _daemon =
        Daemon::on(&netns).config("[[owner]]\nname = \"site\"\ntables = [\"ip filter\"]").start();
    netns.sh("nft flush ruleset");
    eventually("the table", || {
        let table = netns.try_sh("nft list table ip filter").stdout;
        let parts = ["policy drop", "@banned drop", "203.0.113.5"];
        if parts.iter().all(|it| table.contains(it)) { Ok(()) } else { Err(table) }
    });
}

#[test]
fn a_program_that_is_undone_again_and_again_is_pointed_out() {
    let netns = Netns::new(Iptables::Nft);
    netns.sh(CHAINS);
    let daemon = Daemon::on(&netns).config(&config("\"overlayd\"")).start();
    let mut renamed = netns.resident("overlayd2");
    for round in 0..3 {
        renamed.sh(&format!("iptables -t nat -I OVERLAY-POST -s 10.9.{round}.0/24 -j RETURN"));
        daemon.wait_for_incident(round, |incident| incident["outcome"] == "repaired");
        // Writes within a second of each other are one operation.
        holds_for(1.2, "the edit to stay undone", || !netns.rules().mention("10.9."));
    }
    daemon.wait_for_log("keeps editing the objects of overlay");
    wait_until("a warning", || daemon.status().to_string().contains("overlayd2"));
}
