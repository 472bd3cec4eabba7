//! What may make kube-proxy resync, and what may not.

use std::fs;

use crate::api::wait_synced;
use crate::scenario::*;
use crate::support::daemon::Launch;
use crate::support::*;

/// Services share a chain, and one map holds the endpoints of all.
const SHARED_MAP: &str = "table ip kube-proxy {
map endpoints { typeof ip daddr . tcp dport . numgen random mod 2 : ip daddr . tcp dport
  elements = { 10.96.0.80 . 80 . 0 : 10.244.0.10 . 8080, 10.96.0.80 . 80 . 1 : 10.244.0.11 . 8080,
               10.96.0.1 . 443 . 0 : 192.0.2.1 . 6443, 10.96.0.1 . 443 . 1 : 192.0.2.1 . 6443 }; }
chain two { meta l4proto tcp \
  dnat ip addr . port to ip daddr . tcp dport . numgen random mod 2 map @endpoints; }
map service-ips { type ipv4_addr . inet_proto . inet_service : verdict
  elements = { 10.96.0.80 . tcp . 80 : goto two, 10.96.0.1 . tcp . 443 : goto two }; }
chain services { ip daddr . meta l4proto . th dport vmap @service-ips; }
chain nat-prerouting { type nat hook prerouting priority -100; jump services; }
chain nat-output { type nat hook output priority -100; jump services; }
}
table ip6 kube-proxy {
map service-ips { type ipv6_addr . inet_proto . inet_service : verdict; }
chain services { ip6 daddr . meta l4proto . th dport vmap @service-ips; }
chain nat-prerouting { type nat hook prerouting priority -100; jump services; }
chain nat-output { type nat hook output priority -100; jump services; }
}";

/// Its `resync_command` only adds a line to a file.
fn impatient(cluster: &Cluster) -> Launch {
    let command = format!("echo >>{}", cluster.dir().join("calls").display());
    let times = "proxy_lag = '1s'\nresync_interval = '1s'";
    let config = format!("{times}\nresync_command = ['sh', '-c', {command:?}]\n");
    Daemon::on(cluster).api(cluster).config(&config)
}

fn calls(cluster: &Cluster) -> usize {
    fs::read(cluster.dir().join("calls")).map_or(0, |bytes| bytes.len())
}

#[test]
fn on_nftables_a_mismatch_alone_is_only_reported_and_one_after_damage_gets_one_resync() {
    let cluster = Cluster::start(Mode::Nftables);
    let daemon = impatient(&cluster).start();
    let_proxy_age();
    wait_synced(&daemon, true);
    cluster.proxy().signal(Signal::STOP);
    cluster.api.create(&other());
    daemon.wait_for_incident(0, |it| has_kind(it, "stale"));
    holds_for(2.0, "no resync", || calls(&cluster) == 0);
    let check = cluster.nfmend(&["check"]);
    assert!(check.code == 1 && check.stdout.contains("default/other"), "{check:?}");

    heals(&cluster, &daemon, cluster.mode().flush());
    cluster.api.create(&Service::new("lost", 82).ipv4_only());
    wait_until("the alert's gauge", || daemon.metric("nfmend_resync_in_vain", &[]) == 1.0);
    holds_for(3.0, "one resync", || calls(&cluster) == 1);
    let events = cluster.api.get("/api/v1/events?fieldSelector=reason%3DKubeProxyRestarted");
    assert_eq!(events["items"][0]["count"], 1, "{events}");

    cluster.proxy().signal(Signal::CONT);
    wait_until_fine(&cluster);
    assert_eq!(daemon.metric("nfmend_resync_in_vain", &[]), 0.0);
}

#[test]
fn a_new_layout_is_repaired_with_no_alarm_whether_or_not_it_can_be_read() {
    let cluster = Cluster::without_proxy(Mode::Nftables);
    cluster.api.remove(&Service::web());
    cluster.api.create(&Service::new("web", 80).ipv4_only().pods(&[0, 1]));
    for layout in [
        SHARED_MAP.to_owned(),
        SHARED_MAP.replace("to ip daddr", "to ct original ip daddr"),
        SHARED_MAP.replace("{ ip daddr . meta", "{ ct original ip daddr . meta"),
    ] {
        cluster.write("layout.nft", &layout);
        let proxy = cluster.spawn_as("kube-proxy", "nft -f layout.nft; sleep 600");
        wait_for("an answer", || cluster.get(V4.web()));
        let daemon = impatient(&cluster).start();
        let_proxy_age();
        wait_synced(&daemon, true);
        heals(&cluster, &daemon, "nft delete table ip kube-proxy");
        let restored = cluster.kube_rules();
        holds_for(3.5, &layout, || cluster.nfmend(&["status"]).success() && calls(&cluster) == 0);
        assert_eq!(restored.same_as(&cluster.kube_rules()), Ok(()));
        assert_eq!(daemon.incidents().len(), 1);
        wait_for("an answer", || cluster.get(V4.web()));
        drop((daemon, proxy));
        cluster.sh("nft flush ruleset; rm -r state");
    }
}
