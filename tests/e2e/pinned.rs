//! A host's own nftables firewall, pinned, on a host without Kubernetes.

use crate::scenario::*;
use crate::support::*;

const CONFIG: &str = "[[owner]]\nname = \"site\"\ntables = [\"inet fw\"]\n";
const RULES: [&str; 8] = [
    "tcp flags syn tcp option maxseg size set 1360",
    "iif \"lo\" accept",
    "ip saddr @banned drop",
    "ct state { established, related } accept",
    "icmp type echo-request limit rate 5/second accept",
    "tcp dport 22 update @seen { ip saddr limit rate 3/minute counter } accept",
    "tcp dport 23 meter logins size 128 { ip saddr limit rate 5/second } accept",
    "osf name \"Linux\" counter",
];

fn firewall() -> Netns {
    let netns = Netns::new(Iptables::Nft);
    let table = format!(
        "table inet fw {{
        set seen {{ type ipv4_addr; size 99; flags dynamic,timeout; timeout 1m; }}
        set banned {{ type ipv4_addr; flags timeout; elements = {{ 203.0.113.1 }}; }}
        chain input {{ type filter hook input priority 0; policy drop;\n{}\n}}\n}}\n",
        RULES.join("\n")
    );
    netns.feed(&["nft", "-f", "-"], &table);
    netns
}

fn listing(netns: &Netns) -> String {
    netns.sh("nft --stateless list ruleset")
}

#[track_caller]
fn assert_restored(netns: &Netns, before: &str) {
    eventually("the firewall with its bans", || {
        let now = listing(netns);
        if now == before { Ok(()) } else { Err(format!("{now}\nis not\n{before}")) }
    });
}

#[test]
fn a_firewall_comes_back_with_its_bans() {
    let netns = firewall();
    let launch = Daemon::on(&netns).config(CONFIG);
    let daemon = launch.start();
    netns.sh_as(
        "fail2ban-server",
        "nft add element inet fw banned { 203.0.113.2 timeout 1d expires 5h, 203.0.113.3 }
        nft delete element inet fw banned { 203.0.113.3 }",
    );
    assert_no_drift(&daemon);
    let before = listing(&netns);
    assert!(before.contains("203.0.113.2") && before.contains("meter logins"), "{before}");

    pause(&netns);
    netns.sh("nft flush ruleset");
    let told = netns.nfmend(&["check"]).stdout;
    assert!(RULES.iter().all(|rule| told.contains(rule)), "{told}");
    resume(&netns);
    assert_restored(&netns, &before);
    daemon.wait_in_sync();

    stop_cleanly(daemon);
    netns.sh("nft flush ruleset");
    let _daemon = launch.start();
    assert_restored(&netns, &before);
    let bans = netns.sh("nft list set inet fw banned");
    assert!(bans.contains("203.0.113.2 timeout 1d expires 4h5"), "{bans}");
}

in_modes!([iptables legacy]: a_rule_waits_for_its_own_ipset_across_a_restart);

fn a_rule_waits_for_its_own_ipset_across_a_restart(mode: Mode) {
    let netns = Netns::new(mode.iptables());
    netns.sh("ipset create banned hash:ip; iptables -N SITE
        iptables -A SITE -m set --match-set banned src -j DROP");
    let config = "[[owner]]\nname = \"site\"\nchains = [\"SITE\"]\n";
    let launch = Daemon::on(&netns).config(config);
    let daemon = launch.start();
    pause(&netns);
    stop_cleanly(daemon);
    netns.sh("iptables -F SITE");
    // The kernel lets go of the ipset a moment after the rule.
    wait_until("the ipset to go", || {
        netns.sh("ipset destroy banned || :; ipset list -n").is_empty()
    });
    netns.sh("ipset create friends hash:ip");
    // The refusal is reported even though the damage already was.
    let daemon = launch.start();
    daemon.wait_for_incident(0, |incident| incident["outcome"] == "reported");
    resume(&netns);
    let incident = daemon.wait_for_incident(0, |incident| incident["outcome"] == "failed");
    let text = incident.to_string();
    assert!(text.contains("chain ip filter SITE: a rule needs ipset banned"), "{text}");
    assert_eq!(daemon.owner("site", mode.backend())["in_sync"], false);
    assert_eq!(netns.sh("iptables -S SITE"), "-N SITE\n");

    netns.sh("ipset create banned hash:ip");
    daemon.wait_in_sync();
    assert!(netns.sh("iptables -S SITE").contains("--match-set banned src -j DROP"));
}

#[test]
fn a_table_with_iptables_names_is_pinned_whole_around_other_owners_rules() {
    let netns = Netns::new(Iptables::Nft);
    netns.sh("nft 'add table ip filter; add set ip filter admins { type ipv4_addr; }
        add chain ip filter INPUT { type filter hook input priority 0; policy drop; }
        add chain ip filter OUTPUT { type filter hook output priority 5; }
        add chain ip filter FORWARD { type filter hook forward priority 0; policy drop; }
        add rule ip filter INPUT iif lo accept; add rule ip filter INPUT ip saddr @admins accept'");
    let mut flannel = netns.resident("flanneld");
    let daemon = Daemon::on(&netns).config(&CONFIG.replace("inet fw", "ip filter")).start();
    flannel
        .sh("nft 'add chain ip filter FLANNEL-FWD; add rule ip filter FORWARD jump FLANNEL-FWD'");
    let table = || netns.try_sh("nft list table ip filter | sort").stdout;
    let before = table();
    for damage in [
        "flush ruleset",
        "flush chain ip filter INPUT",
        "chain ip filter FORWARD { policy accept; }",
        "delete chain ip filter OUTPUT",
    ] {
        daemon.wait_in_sync();
        netns.sh(&format!("nft '{damage}'"));
        eventually(damage, || if table() == before { Ok(()) } else { Err(table()) });
    }

    flannel.sh("nft flush chain ip filter FORWARD");
    pause(&netns);
    netns.sh("nft 'chain ip filter FORWARD { policy accept; }'");
    netns.nfmend(&["accept"]).expect("nfmend accept");
    resume(&netns);
    daemon.wait_in_sync();
    assert!(
        !table().contains("jump") && table().matches("policy drop").count() == 1,
        "{}",
        table()
    );
}
