//! A node on which other things happen: a neighbour that keeps committing, and config reloads.

use crate::scenario::*;
use crate::support::*;

in_both_modes!(a_busy_neighbour_holds_up_nothing, a_reload_loses_no_commit_or_writer);

fn rereads(daemon: &Daemon) -> u64 {
    let status = daemon.status();
    let mut watchers = status["watchers"].as_array().expect("a list of watchers").iter();
    let nf_tables = watchers.find(|watcher| watcher["name"] == "nf_tables").expect("nf_tables");
    nf_tables["rereads"].as_u64().expect("a count")
}

fn a_busy_neighbour_holds_up_nothing(mode: Mode) {
    let mut cluster = Cluster::without_proxy(mode);
    (0..100).for_each(|index| cluster.api.create(&Service::filler(index, 10)));
    cluster.start_proxy();
    let _neighbour = cluster.spawn_as(
        "bans",
        "while :; do
            echo 'add table inet bans; add chain inet bans c; flush chain inet bans c'
            echo 'add table ip raw; add chain ip raw BANS; flush chain ip raw BANS'
            sleep 0.01
        done | nft -i >/dev/null",
    );
    wait_until("the neighbour", || cluster.try_sh("nft list chain ip raw BANS").success());
    let daemon = Daemon::on(&cluster).config("standby = false").start();
    daemon.wait_in_sync();

    let script = match mode {
        Mode::Nftables => "nft delete table ip kube-proxy",
        _ => mode.flush(),
    };
    cluster.sh_as("flusher", script);
    let incident = daemon.wait_for_incident(0, |incident| incident["outcome"] == "repaired");
    assert_eq!(incident["writer"], "flusher");
    Probe::start(&cluster.client, V4.node_port(NODE_PORT), 50, 0).wait_healthy();
    cluster.nfmend(&["check"]).expect("a full read that finds no drift");
    assert_eq!(rereads(&daemon), 0);
}

fn a_reload_loses_no_commit_or_writer(mode: Mode) {
    let cluster = Cluster::start(mode);
    let daemon = Daemon::on(&cluster).config("proxy_lag = \"19s\"").start();
    daemon.wait_in_sync();
    for round in 0..3 {
        // Stopped, it finds the reload and the commits waiting together.
        daemon.signal(Signal::STOP);
        cluster.write("config.toml", format!("proxy_lag = \"2{round}s\""));
        daemon.signal(Signal::HUP);
        cluster.sh_as("flusher", &format!("nft add table ip other{round}; {}", mode.flush()));
        daemon.signal(Signal::CONT);
        let incident = daemon.wait_for_incident(round, |it| it["outcome"] == "repaired");
        assert_eq!([&incident["writer"], &incident["source"]], ["flusher", "event"]);
        daemon.wait_in_sync();
    }
    Probe::start(&cluster.client, V4.node_port(NODE_PORT), 50, 0).wait_healthy();
}
