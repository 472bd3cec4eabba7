//! Real firewalls on a test node. They run from unpacked packages, over a private copy of the
//! file system, so that nothing of theirs is installed on this machine or written to it.
//! Each command also runs on a twin without nfmend, and must end the same way on both.

use crate::cni::Pod;
use crate::scenario::in_modes;
use crate::support::process::unpacked;
use crate::support::traffic::Responder;
use crate::support::{
    Cluster, Daemon, Iptables, Mode, NODE_PORT, Netns, Process, Rules, Signal, Twin, V4,
    eventually, wait_for, wait_until,
};

const PRIVATE_FILES: &str = r#"
mkdir layers && mount -t tmpfs tmpfs layers
for dir in usr etc; do
  mkdir layers/$dir layers/$dir.work
  mount -t overlay overlay -o lowerdir=/$dir,upperdir=layers/$dir,workdir=layers/$dir.work /$dir
done
for dir in /run /var/log /var/lib /var/spool; do mount -t tmpfs tmpfs $dir; done
# Some of these settings are the whole machine's.
for dir in /proc/sys /sys; do mount --bind $dir $dir; mount -o remount,bind,ro $dir; done
cp -r "$1"/usr/* /usr; cp -r "$1"/etc/* /etc
for dir in lib sbin; do [ ! -d "$1"/$dir ] || cp -r "$1"/$dir/* /usr/$dir; done
# Firewalls do not look in PATH.
for tool in bin/*; do ln -sf "$(readlink "$tool")" /usr/s"$tool"; done
# Firewalls may not load modules, and must not stop at that.
for tool in modprobe insmod rmmod; do ln -sf /bin/true /usr/sbin/$tool; done
echo ready; exec sleep 600"#;

const BUS: &str = r#"<busconfig><listen>unix:path=/run/dbus/system_bus_socket</listen>
<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy>
</busconfig>"#;

/// A namespace with a private file system that has the firewalls in it.
struct Host {
    files: Process,
    netns: Netns,
}

impl Host {
    fn new(netns: &Netns) -> Self {
        let root = unpacked("usr/sbin/ufw").display().to_string();
        let files =
            netns.spawn("files", &["unshare", "--mount", "sh", "-ec", PRIVATE_FILES, "sh", &root]);
        wait_until("a private file system", || files.log().ends_with("ready\n"));
        Self { files, netns: netns.clone() }
    }

    fn argv(&self, script: &str) -> Vec<String> {
        let pid = self.files.pid().to_string();
        // The private copies come first, since the unpacked ones would not find their files.
        let script = format!("PATH=/usr/sbin:/usr/bin; {script}");
        // Beside other tests, firewalld can stall for longer than nfmend waits between its writes.
        let enter = ["nice", "-n", "-10", "nsenter", "--mount", "--target", &pid];
        // Without these, no firewall can load a module or make the settings writable again.
        let confine = ["setpriv", "--bounding-set", "-sys_module,-sys_admin"];
        enter.into_iter().chain(confine).chain(["sh", "-ec", &script]).map(String::from).collect()
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.netns.run(&self.argv(script))
    }

    /// Starts the bus and firewalld, which run until they are dropped.
    fn start_firewalld(&self) -> [Process; 2] {
        let bus = self.argv("exec dbus-daemon --config-file /run/bus.conf");
        let bus = self.netns.spawn("dbus", &bus);
        wait_until("the bus", || !self.sh("ls /run/dbus").is_empty());
        let firewalld = self.argv("exec firewalld --nofork --nopid --log-target console");
        let firewalld = self.netns.spawn("firewalld", &firewalld);
        eventually("firewalld", || {
            let state = self.netns.try_run(&self.argv("firewall-cmd --state"));
            if state.success() { Ok(()) } else { Err(state.stdout + &state.stderr) }
        });
        [firewalld, bus]
    }
}

/// A guarded node with a Service, a hostPort, and two ports of its own for a firewall to rule on.
struct Site {
    /// The node, then its twin.
    hosts: [Host; 2],
    twin: Twin,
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
        let twin = Twin::of(&cluster);
        let hosts = [Host::new(&cluster), Host::new(&twin)];
        let _ports = [OPEN, SHUT].map(|port| Responder::start(&cluster, "node", port));
        assert!(cluster.client.get((V4.node, SHUT)).is_some());
        let (daemon, rules) = (Daemon::start(&cluster), cluster.kube_rules());
        // Stopped, kube-proxy neither repairs nor gets in a firewall's way.
        cluster.proxy().signal(Signal::STOP);
        Self { hosts, twin, daemon, pod, _ports, rules, cluster }
    }

    /// Runs a script on both hosts.
    #[track_caller]
    fn set_up(&self, script: &str) {
        for host in &self.hosts {
            host.sh(script);
        }
    }

    /// The script succeeds and leaves the same rules of its own as on the twin. Then kube-proxy's
    /// and the CNI's rules are back, and carry traffic.
    #[track_caller]
    fn ends_as_without_nfmend(&self, script: &str, does_damage: bool) {
        let repairs = || self.daemon.metric("nfmend_repairs_total", &[("result", "ok")]);
        let before = repairs();
        self.twin.copy_rules();
        self.hosts[1].sh(script);
        self.hosts[0].sh(script);
        self.cluster.wait_for_kube_rules(&self.rules, script);
        self.daemon.wait_in_sync();
        self.twin.assert_same_foreign_rules(script);
        wait_until("a repair to be counted", || !does_damage || repairs() > before);
        wait_for("the Service", || self.cluster.client.get(V4.node_port(NODE_PORT)));
        self.pod.wait_reachable(&self.cluster);
    }

    /// The same for a script that leaves the firewall up.
    #[track_caller]
    fn survives(&self, script: &str, does_damage: bool) {
        self.ends_as_without_nfmend(script, does_damage);
        let client: &Netns = &self.cluster.client;
        wait_for("the port that the firewall opens", || client.get((V4.node, OPEN)));
        assert_eq!(client.get((V4.node, SHUT)), None, "the firewall does not stand");
    }
}

#[test]
fn firewalls_cannot_change_the_whole_machine() {
    const CAP_SYS_MODULE: u32 = 16;
    const CAP_SYS_ADMIN: u32 = 21;
    let host = Host::new(&Netns::new(Iptables::Nft));
    for path in ["/proc/sys/net", "/sys/kernel"] {
        let mounts = host.sh(&format!("findmnt --noheadings --output VFS-OPTIONS --target {path}"));
        assert!(mounts.lines().last().is_some_and(|top| top.starts_with("ro")), "{path}: {mounts}");
    }
    let permitted = host.sh("awk '/^CapPrm/ { print $2 }' /proc/self/status");
    let permitted = u64::from_str_radix(permitted.trim(), 16).expect("a mask");
    assert_eq!(permitted & (1 << CAP_SYS_MODULE | 1 << CAP_SYS_ADMIN), 0);
}

fn firewalld(backend: &str) {
    let mut site = Site::new(Mode::IptablesNft);
    site.set_up(&format!(
        "sed -i 's/^FirewallBackend=.*/FirewallBackend={backend}/; s/^IPv6_rpfilter=.*/IPv6_rpfilter=no/' \
           /etc/firewalld/firewalld.conf
         mkdir /run/dbus; echo '{BUS}' >/run/bus.conf"
    ));
    let _firewalls = site.hosts.each_ref().map(Host::start_firewalld);
    site.set_up(&format!("firewall-cmd --permanent --add-port {OPEN}/tcp"));
    site.survives("firewall-cmd --reload", backend == "iptables");

    // Again beside the standby, with the repair held back.
    site.daemon.stop(Signal::TERM);
    site.daemon = Daemon::on(&site.cluster).args(&["--standby"]).start();
    wait_until("the standby", || site.daemon.status()["standby"]["frontends"] != 0);
    site.daemon.signal(Signal::STOP);
    site.hosts[0].sh("firewall-cmd --reload");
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
    cluster.write("wipe", wipe.concat());
    // Like firewalld, and unlike this test's own process, it is idle between two reloads.
    let mut firewall = cluster.resident("firewall");
    for _ in 0..25 {
        firewall.sh("iptables-restore --noflush <wipe && ip6tables-restore --noflush <wipe");
        daemon.wait_in_sync();
    }
    cluster.wait_for_kube_rules(&rules, "the last repair");
}

/// With `MANAGE_BUILTINS`, ufw empties the built-in chains and deletes everyone else's.
fn ufw(mode: Mode, manages_builtins: bool) {
    let (site, answer) = (Site::new(mode), if manages_builtins { "yes" } else { "no" });
    site.set_up(&format!(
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
    site.ends_as_without_nfmend("ufw disable", manages_builtins);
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
        site.set_up(&format!("echo '{conf}' >/etc/nftables.conf"));
        for _start_then_reload in 0..2 {
            site.survives("nft -f /etc/nftables.conf", true);
        }
    }
}

in_modes!([iptables legacy]: netfilter_persistent_and_ferm);

fn netfilter_persistent_and_ferm(mode: Mode) {
    let site = Site::new(mode);
    site.set_up(&format!(
        "for file in /etc/iptables/rules.v4 /etc/iptables/rules.v6; do
           printf '%s\\n' '*nat' COMMIT '*filter' ':INPUT DROP' ':logins -' \
             '-A INPUT -i lo -j ACCEPT' '-A INPUT -j logins' \
             '-A logins -p tcp --dport {OPEN} -j ACCEPT' COMMIT >$file
         done
         echo 'domain (ip ip6) {{
           table nat chain POSTROUTING outerface wan0 MASQUERADE;
           table filter {{
             chain logins proto tcp dport {OPEN} ACCEPT;
             chain INPUT {{ policy DROP; interface lo ACCEPT; jump logins; }}
           }}
         }}' >/etc/ferm/ferm.conf"
    ));
    site.survives("netfilter-persistent start", true);
    site.survives("netfilter-persistent reload", true);
    // ferm calls `iptables-legacy` by that name: with `--slow`, once for each flush and rule.
    if mode == Mode::IptablesLegacy {
        site.survives("ferm --slow /etc/ferm/ferm.conf", true);
        site.survives("ferm /etc/ferm/ferm.conf", true);
        site.ends_as_without_nfmend("ferm --slow --flush /etc/ferm/ferm.conf", true);
    }
    site.ends_as_without_nfmend("netfilter-persistent flush", true);
}

#[test]
fn shorewall() {
    let site = Site::new(Mode::IptablesNft);
    site.set_up(&format!(
        "cd /etc/shorewall; mkdir /var/lib/shorewall; rm conntrack
         sed -i 's/^STARTUP_ENABLED=.*/STARTUP_ENABLED=Yes/; s/^ROUTE_FILTER=.*/ROUTE_FILTER=Keep/
           s/^LOG_MARTIANS=.*/LOG_MARTIANS=Keep/; s/_DEFAULT=.*/_DEFAULT=none/' shorewall.conf
         printf 'fw firewall\\nnet ipv4\\n' >zones
         printf '?FORMAT 2\\nnet all physical=+,routeback\\n' >interfaces
         printf 'net fw REJECT\\nall all ACCEPT\\n' >policy
         echo 'ACCEPT net fw tcp {OPEN}' >rules"
    ));
    // Its empty `sha-` chains are named by a hash that differs from run to run.
    site.survives(
        "shorewall start; iptables -S | sed -n 's/^-N sha-/sha-/p' | xargs -n1 iptables -X",
        true,
    );
    site.ends_as_without_nfmend("shorewall clear", true);
}

#[test]
fn firehol() {
    // Debian's FireHOL calls `iptables-legacy` by that name.
    let site = Site::new(Mode::IptablesLegacy);
    site.set_up(&format!(
        "printf '%s\\n' 'version 6' FIREHOL_LOAD_KERNEL_MODULES=0 'interface lo+ inside' 'policy accept' \
           'interface any world' 'server custom login tcp/{OPEN} any accept' 'client all accept' \
           'router through' 'policy accept' >/etc/firehol/firehol.conf
         echo START_FIREHOL=YES >>/etc/default/firehol"
    ));
    site.survives("firehol start", true);
    site.ends_as_without_nfmend("firehol stop", true);
}
