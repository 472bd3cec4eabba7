//! kube-proxy is upgraded, changes mode, leaves, and runs in different ways.

use std::fs;

use crate::scenario::*;
use crate::support::*;

in_both_modes!(upgrade_stand_down_and_cleanup, as_a_unit_a_pod_and_inside_k3s);

fn upgrade_stand_down_and_cleanup(mode: Mode) {
    let mut cluster = Cluster::start(mode);
    let daemon = Daemon::on(&cluster).config("").start();

    // Another executable, which writes other rules.
    let old = cluster.kube_rules();
    cluster.stop_proxy();
    let program = cluster.dir().join("next/kube-proxy");
    cluster.run(&["install".as_ref(), "-D".as_ref(), cluster.setup.program.as_path(), &program]);
    cluster.setup.program = program;
    cluster
        .setup
        .flags
        .extend(["--masquerade-all", "--iptables-masquerade-bit=13"].map(Into::into));
    cluster.start_proxy();
    assert!(old.same_as(&cluster.kube_rules()).is_err());
    assert_no_drift(&daemon);

    assert_eq!(daemon.metric("nfmend_owner_running", &[("owner", "kube-proxy")]), 1.0);
    cluster.stop_proxy();
    wait_until("`status` to miss kube-proxy", || {
        cluster.nfmend(&["status"]).stdout.contains("kube-proxy is NOT RUNNING")
            && daemon.metric("nfmend_owner_running", &[("owner", "kube-proxy")]) == 0.0
    });
    heals(&cluster, &daemon, mode.flush());

    // What nfmend put back would go when it stands down, so kube-proxy writes its rules again.
    cluster.start_proxy();
    daemon.wait_in_sync();
    cluster.stop_proxy();
    cluster.write("config.toml", "stand_down_after = \"1s\"\n");
    daemon.signal(Signal::HUP);
    wait_for_state(&daemon, mode, "stood-down");
    let seen = daemon.incidents().len();
    cluster.sh(mode.flush());
    let damaged = cluster.kube_rules();
    daemon.wait_for_incident(seen, |incident| incident["outcome"] == "reported");
    holds_for(1.0, "no repair", || cluster.kube_rules() == damaged);

    cluster.write("config.toml", "");
    cluster.api.scale(&Service::web().pods(&[1]));
    cluster.start_proxy();
    daemon.signal(Signal::HUP);
    wait_for_state(&daemon, mode, "guarding");
    cluster.wait_for_fresh_rules("kube-proxy's return");
    heals(&cluster, &daemon, damage::lose_one_rule(mode));

    cluster.stop_proxy();
    let repairs = daemon.metric("nfmend_repairs_total", &[]);
    // Its status also covers modes that this kernel may lack.
    cluster.try_run(&[cluster.setup.argv(&cluster), vec!["--cleanup".into()]].concat());
    holds_for(1.5, "the rules stay gone", || !cluster.rules().mention("default/web"));
    daemon.wait_in_sync();
    assert_eq!(daemon.metric("nfmend_repairs_total", &[]), repairs);
}

#[test]
fn a_change_to_nftables_mode_and_back_is_followed() {
    let mut cluster = Cluster::start(Mode::IptablesNft);
    let daemon = Daemon::start(&cluster);
    for (mode, left) in [(Mode::Nftables, "KUBE-SVC-"), (Mode::IptablesNft, "ip kube-proxy")] {
        let seen = daemon.incidents().len();
        cluster.setup.mode = mode;
        cluster.restart_proxy();
        daemon.wait_in_sync();
        assert_eq!(daemon.incidents()[seen..], [] as [serde_json::Value; 0]);
        heals(&cluster, &daemon, mode.flush());
        assert!(!cluster.rules().mention(left), "the other mode's rules came back");
        wait_for("traffic", || cluster.client.get(V4.node_port(NODE_PORT)));
    }
}

fn only_child(pid: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap().trim().to_owned()
}

fn as_a_unit_a_pod_and_inside_k3s(mode: Mode) {
    let mut cluster = Cluster::without_proxy(mode);
    let daemon = Daemon::start(&cluster);
    let named = |cluster: &Cluster, name| cluster.shell_named(name).display().to_string();
    let start_under = |cluster: &mut Cluster, shell: String, script: &str, pod: usize| {
        let seen = daemon.incidents().len();
        cluster.setup.wrapper = vec![shell, "-c".into(), script.into(), "sh".into()];
        cluster.start_proxy();
        cluster.scale_web(&[pod]);
        daemon.wait_in_sync();
        assert_eq!(daemon.incidents()[seen..], [] as [serde_json::Value; 0], "under `{script}`");
        let reply = wait_for("traffic", || cluster.client.get(V4.node_port(NODE_PORT)));
        assert_eq!(reply.pod, format!("pod-{pod}"));
    };
    let damage = damage::lose_one_rule(mode);

    let systemd = named(&cluster, "systemd");
    start_under(&mut cluster, systemd, "\"$@\"; exit", 0);
    heals(&cluster, &daemon, damage);
    cluster.stop_proxy();

    let shim = named(&cluster, "containerd-shim");
    start_under(&mut cluster, shim.clone(), "unshare --pid --fork --mount-proc \"$@\"; exit", 1);
    // Someone opens a shell in kube-proxy's container.
    let inside = only_child(&only_child(&cluster.proxy().pid().to_string()));
    let script = cluster.write("damage.sh", format!("{damage}\nexit\n")).display().to_string();
    heals(&cluster, &daemon, &format!("nsenter --target {inside} --pid --mount sh {script}"));
    cluster.stop_proxy();

    // On k3s, every pod descends from the process that holds kube-proxy.
    let k3s = cluster.dir().join("k3s");
    cluster.run(&["install".as_ref(), cluster.setup.program.as_path(), &k3s]);
    cluster.setup.program = k3s;
    cluster.sh("mkfifo go");
    let pod = format!("{shim} -c 'read _ <go; sh {script}; exec sleep 600' & exec \"$@\"");
    start_under(&mut cluster, "sh".into(), &pod, 2);
    let incident = heals(&cluster, &daemon, "echo >go");
    assert_ne!(incident["writer"], "k3s");
    wait_for_state(&daemon, mode, "guarding");
}
