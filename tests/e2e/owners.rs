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
fn the_manuals_entries_for_network_plugins_load() {
    let manual = include_str!("../../docs/backends.md");
    let entries = manual.split("```toml\n").nth(1).and_then(|rest| rest.split("```").next());
    let netns = Netns::new(Iptables::Nft);
    let daemon = Daemon::on(&netns).config(entries.expect("the entries")).start();
    for (owner, writer, chain) in [
        ("flannel", "flanneld", "FLANNEL-FWD"),
        ("calico", "calico-node", "cali-FORWARD"),
        ("cilium", "cilium-agent", "CILIUM_FORWARD"),
        ("docker", "dockerd", "DOCKER"),
    ] {
        let mut stand_in = netns.resident(writer);
        stand_in.sh(&format!("iptables -N {chain}; iptables -A FORWARD -j {chain}"));
        wait_until(owner, || daemon.owner(owner, "iptables-nft")["state"] == "guarding");
        undone(&netns, "admin", &format!("iptables -D FORWARD -j {chain}"));
    }
}
