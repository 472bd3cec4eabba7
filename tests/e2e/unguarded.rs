//! What nfmend says about the rules that nobody guards.

use crate::scenario::*;
use crate::support::*;

in_modes!([iptables legacy]:
    an_incident_names_what_was_not_put_back,
    the_config_that_discover_prints_guards_what_it_lists,
);

const HOST_FIREWALL: &str = "iptables -N SITE-IN; iptables -A INPUT -j SITE-IN
    iptables -A SITE-IN -s 203.0.113.5 -j ACCEPT; iptables -A SITE-IN -p tcp --dport 23 -j DROP
    iptables -A FORWARD -s 203.0.113.0/24 -j REJECT";
const NATIVE_FIREWALL: &str = "nft 'add table inet site
    add chain inet site input { type filter hook input priority 5; }
    add rule inet site input tcp dport 25 drop'";
const FLANNEL: &str = "iptables -N FLANNEL-FWD; iptables -A FLANNEL-FWD -s 10.244.0.0/16 -j ACCEPT
    iptables -A FORWARD -j FLANNEL-FWD";

fn an_incident_names_what_was_not_put_back(mode: Mode) {
    let netns = Netns::new(mode.iptables());
    let mut flannel = netns.resident("flanneld");
    flannel.sh(FLANNEL);
    netns.sh(HOST_FIREWALL);
    let daemon = Daemon::start(&netns);
    netns.sh_as("firewall", "iptables -F");
    let incident = daemon.wait_for_incident(0, |it| it["outcome"] == "repaired");
    let lost = &incident["not_restored"];
    assert!(lost["rule_count"] == 4 && lost["blocking_count"] == 2, "{incident}");
    let first_two = format!("{} {}", lost["rules"][0], lost["rules"][1]);
    assert!(first_two.contains("DROP") && first_two.contains("REJECT"), "{incident}");
    assert!(!lost.to_string().contains("FLANNEL"), "{incident}");
    assert!(netns.nfmend(&["incidents"]).stdout.contains("SITE-IN"));
    assert!(!netns.rules().mention("REJECT"), "the host's firewall is as the admin left it");
}

#[test]
fn an_incident_names_a_native_table_that_was_not_put_back() {
    let netns = Netns::new(Iptables::Nft);
    let mut flannel = netns.resident("flanneld");
    flannel.sh(FLANNEL);
    netns.sh(NATIVE_FIREWALL);
    let daemon = Daemon::start(&netns);
    netns.sh("nft flush ruleset");
    let incident = daemon.wait_for_incident(0, |it| it["outcome"] == "repaired");
    assert!(
        incident["not_restored"]["rules"].to_string().contains("tcp dport 25 drop"),
        "{incident}"
    );
}

fn the_config_that_discover_prints_guards_what_it_lists(mode: Mode) {
    let netns = Netns::new(mode.iptables());
    let daemon = Daemon::on(&netns).config("").start();
    let mut agent = netns.resident("site-agent");
    agent.sh(HOST_FIREWALL);
    if mode == Mode::IptablesNft {
        agent.sh(NATIVE_FIREWALL);
    }
    let config = eventually("the agent's rules", || {
        let config = netns.nfmend(&["discover"]).expect("nfmend discover");
        if config.contains("REJECT") && config.contains("site-agent") {
            Ok(config)
        } else {
            Err(config)
        }
    });
    assert!(netns.nfmend(&["doctor"]).stdout.contains("nfmend discover"));
    stop_cleanly(daemon);
    assert!(netns.nfmend(&["discover"]).stdout.contains("SITE-IN"), "it works without the daemon");

    let daemon = Daemon::on(&netns).config(&config).start();
    let after = netns.nfmend(&["discover"]).expect("nfmend discover");
    assert!(after.contains("Every rule on this node is guarded"), "{config}\n{after}");
    let before = netns.rules().without_empty_built_in_chains();
    netns.sh_as(
        "firewall",
        if mode == Mode::IptablesNft { "nft flush ruleset" } else { "iptables -F" },
    );
    eventually("the repair", || before.same_as(&netns.rules().without_empty_built_in_chains()));
    daemon.wait_for_incident(0, |it| it["outcome"] == "repaired" && it["not_restored"].is_null());
}
