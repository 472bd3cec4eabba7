//! `nfmend accept` shows what it takes, hides no outage, and can be taken back.

use crate::scenario::*;
use crate::support::*;

in_both_modes!(an_accepted_outage_stays_in_sight_and_can_be_undone);

fn an_accepted_outage_stays_in_sight_and_can_be_undone(mode: Mode) {
    let cluster = Cluster::start(mode);
    let daemon = Daemon::start(&cluster);
    assert_eq!(cluster.nfmend(&["accept", "--undo"]).code, 2);
    let one_service = match mode {
        Mode::Nftables => "nft delete element ip kube-proxy service-nodeports { tcp . 30000 }",
        _ => "iptables -t nat -D KUBE-NODEPORTS 1; iptables -t nat -F KUBE-NODEPORTS",
    };
    for damage in [mode.flush(), one_service] {
        let seen = daemon.incidents().len();
        pause(&cluster);
        cluster.sh(damage);
        let preview = cluster.nfmend(&["accept", "--dry-run"]).expect("a dry run");
        assert!(preview.contains("BROKEN") && preview.contains("default/web"), "{preview}");
        assert_eq!(cluster.nfmend(&["check"]).code, 1, "the dry run took something");

        cluster.nfmend(&["accept"]).expect("nfmend accept");
        daemon.wait_in_sync();
        let cause = wait_until_broken(&cluster, &daemon, "");
        assert!(cause["services"].to_string().contains("default/web"), "{cause}");
        daemon.wait_for_incident(seen, |incident| has_kind(incident, "obstructed"));

        cluster.nfmend(&["accept", "--undo"]).expect("nfmend accept --undo");
        resume(&cluster);
        wait_for("traffic", || cluster.client.get(V4.node_port(NODE_PORT)));
        wait_until_fine(&cluster);
    }
    assert_eq!(daemon.metric("nfmend_resyncs_total", &[]), 0.0, "the repair was enough");
}

#[test]
fn it_takes_one_owner_only_and_asks_on_a_terminal() {
    let netns = Netns::new(Iptables::Nft);
    netns.sh("for chain in A B; do iptables -N $chain; iptables -A $chain -j RETURN; done");
    let owner = |name| format!("[[owner]]\nname = \"{name}\"\nchains = [\"{name}\"]\n");
    let daemon = Daemon::on(&netns).config(&(owner("A") + &owner("B"))).start();
    pause(&netns);
    netns.sh("iptables -F");
    assert_eq!(netns.nfmend(&["accept", "--owner", "C"]).code, 2);

    let command = format!("{} accept --owner A", daemon::binary());
    let on_terminal =
        |answer| netns.output(netns.command(&["script", "-qec", &command, "/dev/null"]), answer);
    let refused = on_terminal("n\n");
    assert!(refused.code == 2 && refused.stdout.contains("- -A A -j RETURN"), "{refused:?}");
    assert!(!refused.stdout.contains("-A B"), "{refused:?}");
    assert_eq!(daemon.owner("A", "iptables-nft")["in_sync"], false);
    on_terminal("y\n").expect("a confirmed accept");
    resume(&netns);
    daemon.wait_in_sync();
    assert_eq!(netns.sh("iptables -S | grep '^-A'"), "-A B -j RETURN\n");
}
