//! This build takes over from an earlier release, under traffic.

use crate::scenario::*;
use crate::support::*;

#[test]
#[ignore = "needs an earlier release: NFMEND_OLD_BIN=FILE scripts/test upgrade:: --ignored"]
fn the_state_the_journal_and_a_pause_survive_and_no_connection_is_lost() {
    let old = std::env::var("NFMEND_OLD_BIN").expect("NFMEND_OLD_BIN must name the earlier binary");
    for mode in [Mode::IptablesNft, Mode::IptablesLegacy, Mode::Nftables] {
        let cluster = Cluster::with_shapes(mode);
        let before = cluster.kube_rules();
        let in_place_of_this_build = ["sh", "-c", "shift; exec \"$0\" \"$@\"", &old];
        let daemon = Daemon::on(&cluster).api(&cluster).wrapper(&in_place_of_this_build).start();
        cluster.sh_as("earlier", mode.flush());
        cluster.wait_for_kube_rules(&before, "the earlier release's repair");
        wait_until("its incident", || cluster.run(&[&old, "incidents"]).contains("earlier"));

        // Only the saved state holds these rules during the upgrade.
        cluster.run(&[&old, "pause", "--for", "1h"]);
        let is_native = mode == Mode::Nftables;
        cluster.sh(if is_native {
            "nft flush table ip6 kube-proxy"
        } else {
            "ip6tables -t nat -F"
        });
        wait_until("the drift", || cluster.try_run(&[&old, "check"]).code == 1);

        let probe = Probe::start(&cluster.client, V4.node_port(NODE_PORT), 300, 4);
        probe.wait_healthy();
        stop_cleanly(daemon);
        let daemon = Daemon::on(&cluster).api(&cluster).start();
        assert!(daemon.status()["paused_seconds_left"].is_number(), "{mode:?}");
        assert_eq!(daemon.incidents()[0]["writer"], "earlier");
        assert!(before.same_as(&cluster.kube_rules()).is_err(), "{mode:?}: repaired in a pause");

        resume(&cluster);
        cluster.wait_for_kube_rules(&before, "the repair from the earlier release's state");
        wait_until_fine(&cluster);
        probe.wait_healthy();
        let traffic = probe.stop();
        assert_eq!((traffic.failed(), traffic.broken), (0, 0), "{mode:?}");
    }
}
