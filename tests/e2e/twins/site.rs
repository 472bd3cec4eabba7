//! One of the nodes, with kube-proxy, a peer and a pod network, and how it takes each step.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;

use super::backup::Backup;
use super::step::{BLOCKS, Damage, Pods, Step, firewall};
use crate::cli::after_mounting;
use crate::scenario::stop_cleanly;
use crate::support::api::SLICES;
use crate::support::daemon::{Launch, binary};
use crate::support::wait::within;
use crate::support::*;

/// A NetworkPolicy under which pod-2 opens no TCP connection. Running it again changes nothing.
const POLICY: &str = "ipset -exist create cali40denied hash:ip
    ipset -exist add cali40denied 10.244.0.12
    printf '%s\\n' '*filter' ':cali-FORWARD -' '-A cali-FORWARD -p tcp -m conntrack --ctstate NEW \
      -m set --match-set cali40denied src -j REJECT --reject-with tcp-reset' COMMIT |
      iptables-restore -w --noflush
    iptables -w -C FORWARD -j cali-FORWARD || iptables -w -I FORWARD -j cali-FORWARD";
/// The new set gets the old one's number, and holds the pod that makes the test's requests.
const REMAKE_IPSETS: &str = "iptables -w -F; sleep 0.3
    printf '%s\\n' destroy 'create blocklist hash:ip' 'add blocklist 10.244.0.9' | ipset restore";
/// How soon kube-proxy misses its canary, or tries a failed sync again.
const SYNC_PERIOD: Duration = Duration::from_secs(2);
/// A kube-proxy that leaves its node dark for longer, as on an overloaded machine, is a cause too.
const MAX_TIME_TO_START: Duration = Duration::from_secs(10);
const BOOT_ID: &str = "mount --bind boot_id /proc/sys/kernel/random/boot_id";

pub struct Site {
    nfmend: Option<(Daemon, Launch)>,
    has_api: bool,
    pod_network: Resident,
    peer: Peer,
    pub cluster: Cluster,
    /// The endpoints of `web` and `dns`.
    pub pods: Pods,
    /// kube-proxy's rules have been damaged since it last started.
    has_cause_to_resync: bool,
    /// Without nfmend, what puts kube-proxy's rules right after the present step.
    backup: Option<Backup>,
    /// Makes names and boot ids differ.
    serial: usize,
}

pub fn dns() -> Service {
    Service::new("dns", 53).protocol("UDP").pods(&[0, 1, 2])
}

pub fn far() -> Service {
    Service::new("far", 81).remote([0])
}

impl Site {
    /// On one API: a node without nfmend, one whose nfmend does not use the API, and one whose does.
    pub fn start_three(mode: Mode) -> [Self; 3] {
        let mut cluster = Cluster::without_proxy(mode);
        cluster.setup.flags.push(format!("--iptables-sync-period={SYNC_PERIOD:?}"));
        cluster.api.create(&dns());
        cluster.api.create(&far());
        let (mut without_api, mut with_api) = (Self::on(cluster.twin()), Self::on(cluster.twin()));
        without_api.add_nfmend(false);
        with_api.add_nfmend(true);
        [Self::on(cluster), without_api, with_api]
    }

    fn on(mut cluster: Cluster) -> Self {
        let peer = Peer::attach(&cluster, PodNetwork::Vxlan);
        // These routes stand in for a pod network on nodes that have none.
        for plan in [V4, V6] {
            cluster.sh(&format!("ip route del {}", plan.remote_cidr));
        }
        let mut pod_network = cluster.resident("calico-node");
        pod_network.sh(&peer.way_there());
        pod_network.sh(POLICY);
        cluster.start_proxy();
        let pods = vec![0, 1, 2];
        Self {
            nfmend: None,
            has_api: false,
            pod_network,
            peer,
            cluster,
            pods,
            has_cause_to_resync: false,
            backup: None,
            serial: 0,
        }
    }

    fn add_nfmend(&mut self, has_api: bool) {
        self.has_api = has_api;
        self.renew_boot_id();
        let mut launch = after_mounting(Daemon::on(&self.cluster), BOOT_ID).config(&self.config());
        if has_api {
            launch = launch.api(&self.cluster);
        }
        self.nfmend = Some((launch.start(), launch));
    }

    fn config(&self) -> String {
        format!(
            "resync_command = [\"touch\", {:?}]\nresync_interval = \"2s\"\nproxy_lag = \"{}ms\"\n",
            self.cluster.dir().join("resync"),
            3000 + self.serial % 1000
        )
    }

    fn renew_boot_id(&self) {
        self.cluster.write("boot_id", format!("00000000-0000-4000-8000-{:012}\n", self.serial));
    }

    pub fn print_log(&self) {
        let Some((daemon, _)) = &self.nfmend else { return };
        eprintln!("--- nfmend {} the API:", if self.has_api { "with" } else { "without" });
        let log = daemon.log();
        let lines: Vec<_> = log.lines().collect();
        for line in &lines[lines.len().saturating_sub(20)..] {
            eprintln!("{line:.600}");
        }
    }

    /// Restarts kube-proxy if nfmend has asked for that, which it may only do with a cause.
    pub fn serve_resync(&mut self) {
        if self.cluster.dir().join("resync").exists() {
            assert!(self.has_cause_to_resync, "a resync with no cause on this node");
            self.restart_proxy();
        }
    }

    fn restart_proxy(&mut self) {
        self.cluster.stop_proxy();
        self.start_proxy();
    }

    /// That serves whatever nfmend has asked of the last kube-proxy.
    fn start_proxy(&mut self) {
        let _ = fs::remove_file(self.cluster.dir().join("resync"));
        let began = Instant::now();
        self.cluster.start_proxy();
        self.has_cause_to_resync = began.elapsed() > MAX_TIME_TO_START;
    }

    /// Waits for the sync with which kube-proxy answers a lost canary or a failure. It would race
    /// with the next step, but only on the nodes where kube-proxy was not restarted.
    pub fn let_proxy_recover(&self, since: Instant) {
        sleep((since + 2 * SYNC_PERIOD).saturating_duration_since(Instant::now()));
        if self.cluster.mode() != Mode::Nftables {
            // kube-proxy waits 5 s more if another table kept its canary, and makes new ones last.
            let canaries =
                "for ip in ip ip6; do ${ip}tables -w -t mangle -S KUBE-PROXY-CANARY; done";
            within(20.0, "kube-proxy to replace its canary", || {
                let listed = self.cluster.try_sh(canaries);
                listed.success().then_some(()).ok_or(listed.stderr)
            });
        }
        self.cluster.settle();
    }

    /// Makes the step's change to the API, which all the nodes share.
    pub fn write_to_api(&self, step: &Step) {
        if let Some(pods) = step.new_pods() {
            self.cluster.api.scale(&Service::web().pods(pods));
            self.cluster.api.scale(&dns().pods(pods));
        } else if let Step::OddService(kind) = step {
            self.create_odd_slice(*kind);
        }
    }

    /// Returns how the step's other program ended.
    pub fn begin(&mut self, step: &Step) -> Output {
        let mode = self.cluster.mode();
        self.serial += 1;
        self.has_cause_to_resync |= step.damages_proxy_rules();
        if self.nfmend.is_none() && step.damages_proxy_rules() && !step.makes_proxy_write() {
            self.backup = Some(Backup::of(&self.cluster));
        }
        let mut outcome = Output { code: 0, stdout: String::new(), stderr: String::new() };
        match step {
            Step::Scale(_) | Step::OddService(_) => {}
            Step::Damage(damage) => outcome = self.do_damage(*damage),
            Step::DamageWhileScaling(damage, _) => {
                // Its status depends on the race with kube-proxy's sync, on any node.
                self.do_damage(*damage);
            }
            Step::Firewall { pause_ms, is_wrapped } => {
                let script = firewall(mode, *pause_ms);
                outcome = if *is_wrapped && self.nfmend.is_some() {
                    self.cluster.try_run(&[&binary(), "wrap", "--", "sh", "-ec", &script])
                } else {
                    self.cluster.try_sh(&script)
                };
            }
            Step::RemakeIpsets => outcome = self.cluster.try_sh(REMAKE_IPSETS),
            Step::BounceTunnel => {
                outcome = self.cluster.try_sh("ip link set overlay down; ip link set overlay up");
            }
            Step::Block(index) => outcome = self.edit_block("-I", *index),
            Step::DamageDuringPause(damage) => {
                self.tell_nfmend(&["pause", "--for", "1h"]);
                outcome = self.do_damage(*damage);
            }
            Step::AcceptDamage(damage) => {
                self.tell_nfmend(&["pause", "--for", "1h"]);
                outcome = self.do_damage(*damage);
                self.tell_nfmend(&["accept", "--yes"]);
            }
            Step::DamageWhileNfmendIsDown { damage, is_killed } => {
                let launch = self.stop_nfmend(*is_killed);
                outcome = self.do_damage(*damage);
                self.nfmend = launch.map(|launch| (launch.start(), launch));
            }
            Step::ReloadNfmend => {
                if let Some((daemon, _)) = &self.nfmend {
                    self.cluster.write("config.toml", self.config());
                    daemon.signal(Signal::HUP);
                }
            }
            Step::RestartProxy => self.restart_proxy(),
            Step::Reboot => self.reboot(),
        }
        if let Some(pods) = step.new_pods() {
            self.pods = pods.clone();
            self.cluster.settle();
        }
        outcome
    }

    /// Puts right what the step disturbed. kube-proxy's rules are left to nfmend, where it runs.
    pub fn end(&mut self, step: &Step) {
        match step {
            Step::Block(index) => drop(self.edit_block("-D", *index).expect("lifting the block")),
            Step::BounceTunnel => self.remake_tunnel(),
            // On any node, its `-X` may have lost the race with kube-proxy's sync.
            Step::DamageWhileScaling(Damage::Wipe, _) => {
                self.cluster.try_sh("iptables -w -X logins");
            }
            Step::DamageDuringPause(_) => self.tell_nfmend(&["resume"]),
            Step::AcceptDamage(_) if self.nfmend.is_some() => {
                // A resync for earlier damage, or for a lost canary, may have come first.
                let undo = self.cluster.nfmend(&["accept", "--undo"]);
                assert!(undo.success() || undo.stderr.contains("no accept to take"), "{undo:?}");
                self.tell_nfmend(&["resume"]);
            }
            _ => {}
        }
        if let Some(backup) = self.backup.take() {
            backup.restore(&self.cluster);
        } else if self.nfmend.is_none() && step.damages_proxy_rules() {
            self.cluster.stop_proxy();
            self.cluster.sh("for ip in ip ip6; do
                   ${ip}tables-save | grep -v KUBE | ${ip}tables-restore -w
                   nft \"add table $ip kube-proxy; delete table $ip kube-proxy\"
                 done");
            self.cluster.start_proxy();
        }
        self.pod_network.sh(POLICY);
    }

    /// A chain that an earlier step renamed may stay until kube-proxy's next sync, and its name too.
    fn do_damage(&self, damage: Damage) -> Output {
        let unused_name = format!("KUBE-SEP-{:A>16}", self.serial);
        let script = damage.script(self.cluster.mode());
        self.cluster.try_sh(&script.replace(damage::RENAMED_CHAIN, &unused_name))
    }

    /// A slice for `web` that kube-proxy does not use.
    fn create_odd_slice(&self, kind: usize) {
        let (label, address_type) = [
            ("service.kubernetes.io/headless", "IPv4"),
            ("service.kubernetes.io/service-proxy-name", "IPv4"),
            ("tenant", "FQDN"),
        ][kind];
        let labels = json!({"kubernetes.io/service-name": "web", label: "odd"});
        let slice = json!({
            "metadata": {"name": format!("odd-{}", self.serial), "labels": labels},
            "addressType": address_type,
            "ports": [{"name": "p", "port": POD_PORT, "protocol": "TCP"}],
            "endpoints": [{"addresses": ["10.244.0.77"], "conditions": {"ready": true}}],
        });
        self.cluster.api.post(SLICES, &slice);
    }

    fn edit_block(&self, verb: &str, index: usize) -> Output {
        self.cluster.try_sh(&format!("iptables -w {verb} {}", BLOCKS[index]))
    }

    fn tell_nfmend(&self, words: &[&str]) {
        if self.nfmend.is_some() {
            self.cluster.nfmend(words).expect(&words.join(" "));
        }
    }

    fn stop_nfmend(&mut self, is_killed: bool) -> Option<Launch> {
        let (daemon, launch) = self.nfmend.take()?;
        if is_killed {
            daemon.crash();
        } else {
            stop_cleanly(daemon);
        }
        Some(launch)
    }

    fn remake_tunnel(&mut self) {
        self.pod_network.sh(&format!("ip link del overlay\n{}", self.peer.way_there()));
    }

    fn reboot(&mut self) {
        let launch = self.stop_nfmend(false);
        self.cluster.stop_proxy();
        self.cluster.sh(&format!(
            "{}; nft flush ruleset; conntrack -F",
            damage::wipe(Mode::IptablesLegacy)
        ));
        self.renew_boot_id();
        self.nfmend = launch.map(|launch| (launch.start(), launch));
        self.remake_tunnel();
        self.pod_network.sh(POLICY);
        self.start_proxy();
    }
}
