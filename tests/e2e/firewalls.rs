//! Real firewalls on a test node. They run from unpacked packages, over a private copy of the
//! file system, so that nothing of theirs is installed on this machine or written to it.

use std::path::PathBuf;

use crate::cni::Pod;
use crate::support::traffic::Responder;
use crate::support::{
    Cluster, Daemon, Mode, NODE_PORT, Netns, Process, Rules, Signal, V4, eventually, wait_for,
    wait_until,
};

const PRIVATE_FILES: &str = r#"
mkdir layers && mount -t tmpfs tmpfs layers
for dir in usr etc; do
  mkdir layers/$dir layers/$dir.work
  mount -t overlay overlay -o lowerdir=/$dir,upperdir=layers/$dir,workdir=layers/$dir.work /$dir
done
for dir in /run /var/log; do mount -t tmpfs tmpfs $dir; done
cp -r "$1"/usr/* /usr; cp -r "$1"/etc/* /etc
[ ! -d "$1"/lib ] || cp -r "$1"/lib/* /usr/lib
# Modules are the whole machine's.
for tool in modprobe rmmod; do ln -sf /bin/true /usr/sbin/$tool; done
echo ready; exec sleep 600"#;

const BUS: &str = r#"<busconfig><listen>unix:path=/run/dbus/system_bus_socket</listen>
<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>"#;

fn packages() -> PathBuf {
    let home = || PathBuf::from(std::env::var_os("HOME").unwrap_or_default()).join(".cache/nfmend");
    let root = std::env::var_os("NFMEND_CACHE").map_or_else(home, PathBuf::from).join("debian");
    assert!(root.join("usr/sbin/ufw").exists(), "no ufw in {root:?}; scripts/test unpacks it");
    root
}

/// A guarded node with a Service, a hostPort, and two ports of its own for a firewall to rule on.
struct Site {
    files: Process,
    daemon: Daemon,
    pod: Pod,
    _ports: [Responder; 2],
    rules: Rules,
    cluster: Cluster,
}

const OPEN: u16 = 7001;
const SHUT: u16 = 7002;

impl Site {
    fn new(mode: Mode) -> Self {
        let cluster = Cluster::start(mode);
        let pod = Pod::add(&cluster, "bridge", "guest", 2, 8001);
        let root = packages().display().to_string();
        let files = cluster
            .spawn("files", &["unshare", "--mount", "sh", "-ec", PRIVATE_FILES, "sh", &root]);
        wait_until("a private file system", || files.log().ends_with("ready\n"));
        let _ports = [OPEN, SHUT].map(|port| Responder::start(&cluster, "node", port));
        assert!(cluster.client.get((V4.node, SHUT)).is_some());
        let (daemon, rules) = (Daemon::start(&cluster), cluster.kube_rules());
        Self { files, daemon, pod, _ports, rules, cluster }
    }

    fn argv(&self, script: &str) -> [String; 7] {
        let pid = self.files.pid().to_string();
        ["nsenter", "--mount", "--target", &pid, "sh", "-ec", script].map(String::from)
    }

    fn sh(&self, script: &str) -> String {
        self.cluster.run(&self.argv(script))
    }

    #[track_caller]
    fn survives(&self, script: &str, does_damage: bool) {
        let repairs = || self.daemon.metric("nfmend_repairs_total", &[("result", "ok")]);
        let before = repairs();
        self.sh(script);
        self.cluster.wait_for_kube_rules(&self.rules, script);
        self.daemon.wait_in_sync();
        wait_until("a repair to be counted", || !does_damage || repairs() > before);

        let client: &Netns = &self.cluster.client;
        wait_for("the Service", || client.get(V4.node_port(NODE_PORT)));
        self.pod.wait_reachable(&self.cluster);
        wait_for("the port that the firewall opens", || client.get((V4.node, OPEN)));
        assert_eq!(client.get((V4.node, SHUT)), None, "the firewall does not stand");
    }
}

fn firewalld(backend: &str) {
    let mut site = Site::new(Mode::IptablesNft);
    site.sh(&format!(
        "sed -i 's/^FirewallBackend=.*/FirewallBackend={backend}/; s/^IPv6_rpfilter=.*/IPv6_rpfilter=no/' \
           /etc/firewalld/firewalld.conf
         mkdir /run/dbus; echo '{BUS}' >/run/bus.conf"
    ));
    let _bus =
        site.cluster.spawn("dbus", &site.argv("exec dbus-daemon --config-file /run/bus.conf"));
    wait_until("the bus", || !site.sh("ls /run/dbus").is_empty());
    let _firewalld = site
        .cluster
        .spawn("firewalld", &site.argv("exec firewalld --nofork --nopid --log-target console"));
    eventually("firewalld", || {
        let state = site.cluster.try_run(&site.argv("firewall-cmd --state"));
        if state.success() { Ok(()) } else { Err(state.stdout + &state.stderr) }
    });
    site.sh(&format!("firewall-cmd --permanent --add-port {OPEN}/tcp"));
    site.survives("firewall-cmd --reload", backend == "iptables");

    // Again beside the standby, with the repair held back.
    site.daemon.stop(Signal::TERM);
    site.daemon = Daemon::on(&site.cluster).args(&["--standby"]).start();
    wait_until("the standby", || site.daemon.status()["standby"]["frontends"] != 0);
    site.daemon.signal(Signal::STOP);
    site.sh("firewall-cmd --reload");
    wait_for("the Service", || site.cluster.client.get(V4.node_port(NODE_PORT)));
    site.daemon.signal(Signal::CONT);
    site.survives("firewall-cmd --state", false);
}

#[test]
fn firewalld_reload_on_iptables() {
    firewalld("iptables");
}

#[test]
fn firewalld_reload_on_nftables() {
    firewalld("nftables");
}

/// What firewalld feeds to `iptables-restore` at a reload. A repair between its tables made one
/// such run in four fail.
#[test]
fn a_repair_never_fails_a_restore_that_wipes_table_by_table() {
    let cluster = Cluster::start(Mode::IptablesNft);
    let (daemon, rules) = (Daemon::start(&cluster), cluster.kube_rules());
    let wipe =
        ["raw", "mangle", "nat", "filter"].map(|table| format!("*{table}\n-F\n-X\nCOMMIT\n"));
    for _ in 0..25 {
        for tool in ["iptables-restore", "ip6tables-restore"] {
            cluster.feed(&[tool, "--noflush"], &wipe.concat());
        }
        daemon.wait_in_sync();
    }
    cluster.wait_for_kube_rules(&rules, "the last repair");
}

/// With `MANAGE_BUILTINS`, ufw empties the built-in chains and deletes everyone else's.
fn ufw(mode: Mode, manages_builtins: bool) {
    let (site, answer) = (Site::new(mode), if manages_builtins { "yes" } else { "no" });
    if mode == Mode::IptablesLegacy {
        // ufw does not look in PATH.
        site.sh("cd /usr/sbin; for tool in iptables ip6tables; do for job in '' -restore -save; do
                   ln -sf xtables-legacy-multi $tool$job; done; done");
    }
    site.sh(&format!(
        "cp /usr/share/ufw/iptables/*.rules /usr/share/ufw/ufw.conf /etc/ufw
         sed -i '/^IPT_SYSCTL=/d; s/^MANAGE_BUILTINS=.*/MANAGE_BUILTINS={answer}/' /etc/default/ufw
         ufw logging off; ufw allow {OPEN}/tcp; ufw route allow from {} to 10.88.0.2",
        V4.client
    ));
    site.survives("ufw --force enable", manages_builtins);
    assert_eq!(site.cluster.rules().lines("ip filter FORWARD")[0], "policy DROP");
    let is_ufws_drop = |one: &serde_json::Value| {
        one["writer"] == "ufw-init" && one["drift"][0]["kind"] == "obstructed"
    };
    site.daemon.wait_for_incident(0, is_ufws_drop);
}

#[test]
fn ufw_enable() {
    ufw(Mode::IptablesLegacy, false);
}

#[test]
fn ufw_enable_managing_the_built_in_chains() {
    ufw(Mode::IptablesNft, true);
}

#[test]
fn nftables_conf_reload() {
    let conf = format!(
        "flush ruleset
         table inet filter {{
           chain input {{
             type filter hook input priority filter; policy drop
             iif lo accept
             ct state established,related accept
             tcp dport {OPEN} accept
           }}
         }}"
    );
    for mode in [Mode::IptablesNft, Mode::Nftables] {
        let site = Site::new(mode);
        site.sh(&format!("echo '{conf}' >/etc/nftables.conf"));
        for _start_then_reload in 0..2 {
            site.survives("nft -f /etc/nftables.conf", true);
        }
    }
}
