//! The Helm chart, the Debian package and the systemd unit.

mod unit;

use std::fs;
use std::sync::mpsc;

use serde_json::{Value, json};

use crate::api::{cluster, repair_events, wait_synced};
use crate::cli::{PINNED, after_mounting, flush_and_see_it_healed};
use crate::support::daemon::binary;
use crate::support::process::locate;
use crate::support::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const OPERATOR_KINDS: [&str; 2] = ["PodMonitor", "PrometheusRule"];
/// As kubeadm writes it in kube-proxy's ConfigMap.
const KUBEADM_KUBECONFIG: &str = "apiVersion: v1
kind: Config
clusters:
- cluster:
    certificate-authority: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
    server: https://127.0.0.1:6443
  name: default
contexts:
- context: {cluster: default, namespace: default, user: default}
  name: default
current-context: default
users:
- name: default
  user:
    tokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
";

/// Stands in for the Prometheus operator's definition, without its schema.
fn define(cluster: &Cluster, kind: &str) {
    let (group, plural) = ("monitoring.coreos.com", format!("{}s", kind.to_lowercase()));
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}});
    let spec = json!({
        "group": group, "scope": "Namespaced", "versions": [version],
        "names": {"kind": kind, "plural": plural},
    });
    let definition = json!({"metadata": {"name": format!("{plural}.{group}")}, "spec": spec});
    cluster.api.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition);
    eventually(kind, || {
        cluster.api.request("GET", &format!("/apis/{group}/v1/{plural}"), &Value::Null)
    });
}

/// Starts the daemon as far like the chart's pod as is possible without a container runtime:
/// with its token, config, variables and capabilities, and a ClusterIP that leads nowhere.
fn start_as_pod(cluster: &Cluster, template: &Value) -> Daemon {
    let base = "/api/v1/namespaces/kube-system";
    let token = cluster.api.post(&format!("{base}/serviceaccounts/nfmend/token"), &json!({}));
    cluster.write("token", token["status"]["token"].as_str().unwrap());
    let mut launch = Daemon::on(cluster)
        .config(template["metadata"]["annotations"]["config.toml"].as_str().unwrap())
        .env("KUBERNETES_SERVICE_HOST", "10.96.0.1")
        .env("KUBERNETES_SERVICE_PORT", "443");
    let container = &template["spec"]["containers"][0];
    for variable in container["env"].as_array().unwrap() {
        let value = match variable["valueFrom"]["fieldRef"]["fieldPath"].as_str() {
            Some("spec.nodeName") => NODE_NAME,
            Some(_) => "127.0.0.1",
            None => variable["value"].as_str().unwrap(),
        };
        let name = variable["name"].as_str().unwrap();
        launch = launch.env(name, &value.replace("$(HOST_IP)", "127.0.0.1"));
    }
    let added = container["securityContext"]["capabilities"]["add"].as_array().unwrap();
    let added: String = added.iter().map(|name| format!(",+{}", name.as_str().unwrap())).collect();
    cluster.write("kubeadm.conf", KUBEADM_KUBECONFIG);
    let mounts = "mount -t tmpfs pod /run; to=/run/secrets/kubernetes.io/serviceaccount
        mkdir -p $to; cp token $to; cp api.crt $to/ca.crt; printf kube-system >$to/namespace
        mount -t tmpfs pod /etc; install -D kubeadm.conf /etc/kube-proxy/kubeconfig";
    let bounds = format!("--bounding-set=-all{}", added.to_lowercase());
    after_mounting(launch, mounts).wrapper(&["setpriv", "--no-new-privs", &bounds]).start()
}

#[test]
fn the_chart_installs_and_its_rights_are_enough() {
    let cluster = cluster();
    OPERATOR_KINDS.iter().for_each(|kind| define(&cluster, kind));
    let helm = |words: &str| {
        let (helm, admin) = (locate("helm"), cluster.api.kubeconfig("admin"));
        let (helm, admin) = (helm.display(), admin.display());
        cluster.sh(&format!("'{helm}' --kubeconfig '{admin}' -n kube-system {words}"))
    };
    let chart = format!("nfmend '{ROOT}/deploy/helm/nfmend' --set image.repository=example/nfmend");
    let template = |name: &str| {
        let set =
            cluster.api.get(&format!("/apis/apps/v1/namespaces/kube-system/daemonsets/{name}"));
        set["spec"]["template"].clone()
    };
    let pod = || template("nfmend")["spec"].clone();

    helm(&format!("install {chart}"));
    let plain = pod();
    assert_eq!(plain["priorityClassName"], "system-node-critical");
    assert!(plain["hostNetwork"] == true && plain["hostPID"] == true, "{plain}");
    assert_eq!(plain["containers"][0]["securityContext"]["privileged"], Value::Null);
    assert_eq!(plain["containers"][0]["livenessProbe"]["httpGet"]["host"], "127.0.0.1");
    assert_eq!(plain["volumes"][4]["configMap"]["name"], "kube-proxy");
    wait_synced(&start_as_pod(&cluster, &template("nfmend")), true);
    helm(&format!("upgrade {chart} --set privileged=true"));
    assert_eq!(pod()["containers"][0]["securityContext"]["privileged"], true);
    let older = helm(&format!("template {chart} --kube-version 1.29.0"));
    assert!(older.contains("apparmor.security.beta") && !older.contains("appArmorProfile"));

    let on = json!({"enabled": true, "labels": {"release": "mine"}});
    let api = json!({"server": "https://127.0.0.1:6443"});
    let values = json!({
        "api": api, "config": PINNED, "podMonitor": on, "prometheusRule": on,
        "audit": true, "enforceOn": {"pool": "canary"},
    });
    cluster.write("values.json", values.to_string());
    // No kubelet is here to run the Job that checks `config`.
    helm(&format!("upgrade {chart} --values values.json --no-hooks"));
    let operator = "/apis/monitoring.coreos.com/v1/namespaces/kube-system";
    let monitor = cluster.api.get(&format!("{operator}/podmonitors/nfmend"));
    assert_eq!(monitor["metadata"]["labels"]["release"], "mine");
    let rules = cluster.api.get(&format!("{operator}/prometheusrules/nfmend"));
    let checked = cluster.write("rules.json", rules["spec"].to_string());
    assert!(
        cluster.run(&["promtool", "check", "rules", checked.to_str().unwrap()]).contains("SUCCESS")
    );
    assert!(rules.to_string().contains("NfmendOutOfSync"));

    let daemon = start_as_pod(&cluster, &template("nfmend-enforce"));
    wait_synced(&daemon, true);
    flush_and_see_it_healed(&cluster);
    assert_eq!(daemon.wait_for_incident(0, |_| true)["writer"], "vandal");
    wait_until("the Event", || repair_events(&cluster) == [1]);
    assert_eq!(daemon.metric("nfmend_api_errors_total", &[]), 0.0, "{}", daemon.log());
    helm("uninstall nfmend");
}

#[test]
fn the_chart_passes_each_standby_mode_on_and_refuses_a_mistyped_value() {
    let host = Netns::new(Iptables::Nft);
    let render = |flags: &str| {
        let chart = format!("'{ROOT}/deploy/helm/nfmend' --set image.repository=example/nfmend");
        host.try_sh(&format!("'{}' template {chart} {flags}", locate("helm").display()))
    };
    for (flags, mode) in [
        ("", "\"auto\""),
        ("--set standby=on-demand", "\"on-demand\""),
        ("--set standby=true", "true"),
        ("--set standby=false", "false"),
    ] {
        let line = format!("\\nstandby = {}\\n", mode.replace('"', "\\\""));
        assert!(render(flags).expect(flags).contains(&line), "{flags}");
    }
    for (mistake, named) in
        [("audti=true", "audti"), ("standby=always", "standby"), ("api.sever=x", "sever")]
    {
        let output = render(&format!("--set {mistake}"));
        assert!(!output.success() && output.stderr.contains(named), "{mistake}: {output:?}");
    }
}

/// Builds revisions 1 and 2, as `1.deb` and `2.deb` in the host's directory.
fn build_packages(host: &Netns) {
    let binary = binary();
    host.sh(&format!(
        "export DPKG_DEB_COMPRESSOR_TYPE=none
         for n in 1 2; do
           mv \"$(NFMEND_BIN='{binary}' NFMEND_REVISION=$n '{ROOT}/scripts/package' out)\" $n.deb
         done"
    ));
}

#[test]
fn the_package_installs_upgrades_and_purges_cleanly() {
    let host = Netns::new(Iptables::Nft);
    build_packages(&host);
    host.write("cycle.sh", include_str!("deploy/package.sh"));
    // Everything that dpkg writes lands in a tmpfs, which goes with the mount namespace.
    let script = "mkdir scratch; mount -t tmpfs scratch scratch; cd scratch; mkdir upper work root
        mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work root root
        mount -t tmpfs run root/run; mount -t proc proc root/proc; mount --rbind /dev root/dev
        cp ../1.deb ../2.deb ../cycle.sh root/run
        env -u NFMEND_STATE_DIR -u XTABLES_LOCKFILE chroot root sh /run/cycle.sh";
    assert!(host.run(&["unshare", "--mount", "sh", "-ec", script]).ends_with("clean\n"));
}

#[test]
fn the_binary_guards_a_node_that_has_no_other_program() {
    let host = crate::cli::host();
    host.sh(&format!(
        "install -D '{0}' root/nfmend; mkdir root/proc root/sys
         cp -L --parents $(ldd '{0}' | grep -o '/[^ ]*') root",
        binary()
    ));
    host.write("root/config.toml", PINNED);
    let script = "mount -t proc proc root/proc; mount -t sysfs sys root/sys
                  exec env -i $(command -v chroot) root /nfmend run --config /config.toml";
    let _daemon = host.spawn("nfmend", &["unshare", "--mount", "sh", "-ec", script]);
    wait_until("readiness", || host.http(10293, "/readyz").is_ok_and(|page| page.0 == 200));
    flush_and_see_it_healed(&host);
}

#[test]
fn the_unit_is_confined() {
    let unit = format!("{ROOT}/systemd/nfmend.service");
    let analyze = ["systemd-analyze", "security", "--offline=true", "--threshold=35", &unit];
    assert!(Netns::new(Iptables::Nft).run(&analyze).contains("Overall exposure level"));
}

/// Stops that one thread, as a debugger would, until the result is dropped or the daemon dies.
fn freeze_guard_loop(pid: u32) -> mpsc::Sender<()> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let named = |thread: &fs::DirEntry| fs::read(thread.path().join("comm")).unwrap() == b"guard\n";
    let guard = threads.filter(named).last().expect("the guard thread");
    let tid: libc::pid_t = guard.file_name().to_str().unwrap().parse().unwrap();
    let (keep, thaw) = mpsc::channel();
    // A tracee is let go when the thread that traces it ends.
    std::thread::spawn(move || {
        for request in [libc::PTRACE_SEIZE, libc::PTRACE_INTERRUPT] {
            // SAFETY: neither request reads or writes memory.
            assert_eq!(unsafe { libc::ptrace(request, tid, 0usize, 0usize) }, 0, "ptrace");
        }
        let lives =
            || fs::read_to_string(guard.path().join("stat")).is_ok_and(|s| !s.contains(") Z "));
        while thaw.recv_timeout(patience(0.1)) == Err(mpsc::RecvTimeoutError::Timeout) && lives() {}
    });
    keep
}

#[test]
fn systemd_hears_of_readiness_life_and_the_end() {
    let host = Netns::new(Iptables::Nft);
    let path = host.dir().join("notify");
    let socket = std::os::unix::net::UnixDatagram::bind(&path).unwrap();
    socket.set_read_timeout(Some(patience(60.0))).unwrap();
    let hear = |wanted: &str| {
        let mut message = [0; 256];
        let mut next = || socket.recv(&mut message).map(|length| message[..length].to_vec());
        while next().expect(wanted) != wanted.as_bytes() {}
    };
    let launch = Daemon::on(&host).env("NOTIFY_SOCKET", path.to_str().unwrap());
    let script = "WATCHDOG_PID=$$ WATCHDOG_USEC=2000000 exec \"$@\"";
    let mut daemon = launch.wrapper(&["sh", "-c", script, "sh"]).spawn();
    hear("READY=1\n");
    assert_eq!(host.http(10293, "/readyz").unwrap().0, 200);
    hear("WATCHDOG=1\n");
    hear("WATCHDOG=1\n");

    // The rest of the daemon runs on, and must not vouch for the loop.
    let frozen = freeze_guard_loop(daemon.pid());
    wait_until("silence", || daemon.metric("nfmend_loop_silence_seconds", &[]) > 3.5);
    socket.set_nonblocking(true).unwrap();
    while socket.recv(&mut [0; 256]).is_ok() {}
    holds_for(1.5, "a starved watchdog", || socket.recv(&mut [0; 256]).is_err());
    socket.set_nonblocking(false).unwrap();
    drop(frozen);
    hear("WATCHDOG=1\n");
    daemon.signal(Signal::TERM);
    hear("STOPPING=1\n");
    assert_eq!(daemon.wait(), 0);
    assert!(fs::exists(host.state_dir().join("state")).unwrap());
}
