//! kube-proxy in IPVS mode: virtual servers, ipsets, addresses and its iptables rules.

use crate::scenario::{has_kind, wait_until_broken, wait_until_fine};
use crate::support::service::Endpoint;
use crate::support::traffic::ask;
use crate::support::*;

/// Everything of IPVS mode but its rules, less what the kernel picks at random.
fn state(cluster: &Cluster) -> String {
    cluster.sh("(ipvsadm -Sn; ipset save | cut -d' ' -f1-3; ip -o addr | grep kube-ipvs0 | awk '{print $4}') | sort")
}

#[track_caller]
fn wait_for_state(cluster: &Cluster, what: &str, is_wanted: impl Fn(&str) -> bool) {
    eventually(what, || Some(state(cluster)).filter(|now| !is_wanted(now)).map_or(Ok(()), Err));
}

#[track_caller]
fn heals(cluster: &Cluster, daemon: &Daemon, damage: &str, backend: &str) {
    let (before, rules, earlier) = (state(cluster), cluster.kube_rules(), daemon.incidents().len());
    // Stopped, so that its own syncs cannot be what mends the node.
    cluster.proxy().signal(Signal::STOP);
    cluster.sh(damage);
    let repaired =
        |one: &serde_json::Value| one["outcome"] == "repaired" && one["backend"] == backend;
    let incident = daemon.wait_for_incident(earlier, repaired);
    wait_for_state(cluster, damage, |state| state == before);
    cluster.wait_for_kube_rules(&rules, damage);
    cluster.proxy().signal(Signal::CONT);
    for plan in [V4, V6] {
        wait_for("an answer", || cluster.client.get(plan.node_port(NODE_PORT)));
        wait_for("an answer", || cluster.app.get(plan.web()));
    }
    println!("{damage}: by {}, in {} s", incident["writer"], incident["recovery_seconds"]);
}

/// Needs no IPVS: a shell by kube-proxy's name makes as many sets as it would.
#[test]
fn kube_proxys_ipsets_follow_it_and_nobody_else() {
    let node = Netns::new(Iptables::Nft);
    let mut proxy = node.resident("kube-proxy");
    let sets =
        (0..44).map(|n| format!("create KUBE-6-{n} hash:ip,port\nadd KUBE-6-{n} 10.96.0.{n},80\n"));
    node.feed(&["ipset", "restore"], &sets.collect::<String>());
    let daemon = Daemon::start(&node);
    proxy.sh("ipset flush KUBE-6-1; ipset add KUBE-6-2 10.96.1.2,80");
    daemon.wait_in_sync();
    assert_eq!(daemon.metric("nfmend_drift_total", &[]), 0.0);

    let members = || node.sh("ipset save | grep ^add | sort");
    let before = members();
    for damage in ["flush", "flush", "flush", "destroy", "add KUBE-6-1 10.96.0.1,80"] {
        // An `ipset save` that exits before its arguments are read may have written, so a read must
        // lie between it and the damage.
        daemon.wait_in_sync();
        let earlier = daemon.incidents().len();
        node.sh_as("firewall", &format!("ipset {damage}"));
        let incident = daemon.wait_for_incident(earlier, |one| one["outcome"] == "repaired");
        assert!(incident["writer"] == "firewall" && incident["backend"] == "ipset", "{incident}");
        wait_until(damage, || members() == before);
        println!("ipset {damage}: repaired in {} s", incident["recovery_seconds"]);
    }
}

#[test]
#[ignore = "needs IPVS: scripts/guest e2e ipvs"]
fn ipvs_mode_is_guarded_from_start_to_cleanup() {
    let mut cluster = Cluster::without_proxy(Mode::Ipvs);
    let sticky = Service::new("sticky", 13).with("sessionAffinity", "ClientIP");
    cluster.api.create(&sticky);
    cluster.start_proxy();
    let daemon = Daemon::start(&cluster);
    let web = V4.web();
    assert!(state(&cluster).contains("-s rr -p 10800"));

    for (damage, backend) in [
        ("ipvsadm -C", "ipvs"),
        (&format!("ipvsadm -E -t {web} -s lc"), "ipvs"),
        (&format!("ipvsadm -d -t {web} -r {}:{POD_PORT}", V4.pod(0)), "ipvs"),
        ("ipset flush", "ipset"),
        ("ip addr flush dev kube-ipvs0 || true", "address"),
        ("ip link del kube-ipvs0", "address"),
        ("iptables -t nat -F", "iptables-nft"),
    ] {
        heals(&cluster, &daemon, damage, backend);
    }

    wait_until("a trace", || daemon.metric("nfmend_services_traced", &[]) > 0.0);
    wait_until_fine(&cluster);
    let block = "INPUT -d 10.96.0.0/16 -j DROP";
    cluster.sh(&format!("iptables -w -I {block}"));
    assert_eq!(cluster.app.get(web), None);
    wait_until_broken(&cluster, &daemon, "10.96.0.0/16");
    daemon.wait_for_incident(0, |incident| has_kind(incident, "obstructed"));
    cluster.sh(&format!("iptables -w -D {block}"));
    wait_until_fine(&cluster);

    let drift = daemon.metric("nfmend_drift_total", &[]);
    let open = wait_for("a connection to pod-0", || {
        let connection = cluster.app.connect(web).ok()?;
        (ask(&connection).ok()?.pod == "pod-0").then_some(connection)
    });
    cluster.api.scale(&Service::web().pods(&[1]));
    let drained = format!("-r {}:{POD_PORT} -m -w 0", V4.pod(0));
    wait_for_state(&cluster, "the endpoint to drain", |state| state.contains(&drained));
    drop(open);
    cluster.api.remove(&sticky);
    let address = V4.cluster_ip(13).to_string();
    wait_for_state(&cluster, "the Service to go", |state| !state.contains(&address));
    cluster.settle();
    daemon.wait_in_sync();
    assert_eq!(daemon.metric("nfmend_drift_total", &[]), drift, "{:?}", daemon.incidents());

    // Another program's virtual server comes and goes as it likes.
    cluster.stop_proxy();
    for change in ["-A", "-D"] {
        cluster.sh(&format!("ipvsadm {change} -t 203.0.113.1:443"));
        daemon.wait_in_sync();
        assert_eq!(state(&cluster).contains("203.0.113.1:443"), change == "-A");
    }

    cluster.setup.flags.push("--cleanup".into());
    cluster.try_run(&cluster.setup.argv(&cluster));
    daemon.wait_in_sync();
    assert_eq!(cluster.sh("ipvsadm -Sn; ip -o link | grep kube-ipvs0 || true"), "");
    assert_eq!(daemon.metric("nfmend_drift_total", &[]), drift, "{:?}", daemon.incidents());
}

#[test]
#[ignore = "needs IPVS: scripts/guest e2e ipvs"]
fn ipvs_modes_local_traffic_policies_are_no_drift() {
    let mut cluster = Cluster::without_proxy(Mode::Ipvs);
    let endpoints = vec![Endpoint::Pod(0), Endpoint::Remote(1)];
    let mixed = |name, host, port| Service {
        endpoints: endpoints.clone(),
        ..Service::new(name, host).ipv4_only().node_port(port)
    };
    cluster.api.create(&mixed("local", 15, 30015).with("externalTrafficPolicy", "Local"));
    cluster.api.create(&mixed("switched", 16, 30016));
    let remote = mixed("remote", 17, 30017).remote([1]);
    cluster.api.create(&remote.with("internalTrafficPolicy", "Local"));
    cluster.start_proxy();
    let daemon = Daemon::on(&cluster).api(&cluster).config("proxy_lag = \"10s\"\n").start();
    let leads_away = |frontend: String| {
        state(&cluster).contains(&format!("{frontend} -r {}:", V4.remote_pod(1)))
    };
    assert!(!leads_away(V4.node_port(30015).to_string()));
    assert!(leads_away(format!("{}:80", V4.cluster_ip(17))));
    assert!(leads_away(V4.node_port(30016).to_string()));
    daemon.wait_in_sync();

    let local = serde_json::json!({"spec": {"externalTrafficPolicy": "Local"}});
    cluster.api.patch("/api/v1/namespaces/default/services/switched", &local);
    wait_until("the switch", || !leads_away(V4.node_port(30016).to_string()));
    let since = std::time::Instant::now();
    while since.elapsed().as_secs() < 30 {
        assert!(!leads_away(V4.node_port(30016).to_string()), "the switch was reverted");
        std::thread::sleep(std::time::Duration::from_secs(2));
    }
    daemon.wait_in_sync();
    assert_eq!(daemon.incidents(), [] as [serde_json::Value; 0]);
}
