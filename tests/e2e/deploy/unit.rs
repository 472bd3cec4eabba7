//! The shipped package and unit under a real systemd, with kube-proxy as a unit beside it.
//!
//! Alone among the tests, this works in a machine's first network namespace, as an installed
//! daemon does. So it refuses to run anywhere but in the throwaway guest.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::time::Instant;

use serde_json::Value;

use super::{ROOT, freeze_guard_loop};
use crate::scenario::is_slow_first_sync;
use crate::support::daemon::binary;
use crate::support::proxy::ProxySetup;
use crate::support::wait::within;
use crate::support::*;

/// Less the canaries, which stay deleted, and the counters.
const KUBE_RULES: &str = "(iptables-save; ip6tables-save; ipvsadm -Sn) 2>/dev/null |
    grep -E '^-A.*KUBE-|^-[Aa] -[tu] ' | sort";

struct Guest {
    /// Only its API server is used.
    cluster: Cluster,
}

impl Guest {
    fn boot() -> Self {
        let kernel_flags = fs::read_to_string("/proc/cmdline").unwrap();
        assert!(
            kernel_flags.contains("guest_init=/lib/systemd/systemd"),
            "this changes the machine's own rules; use `scripts/guest --systemd e2e deploy::unit`"
        );
        let guest = Self { cluster: Cluster::without_proxy(Mode::IptablesNft) };
        guest.sh(&format!(
            "systemd-run --unit=api --socket-property=ListenStream=0.0.0.0:6443 \
               -p NetworkNamespacePath={} /lib/systemd/systemd-socket-proxyd 127.0.0.1:6443
             ip link add eth0 type dummy; ip link set eth0 up; ip addr add {} dev eth0
             ip route add default dev eth0
             sysctl -qw net.ipv4.ip_forward=1
             systemctl start nftables",
            guest.cluster.path(),
            V4.node
        ));
        guest
    }

    fn try_sh(&self, script: &str) -> Result<String, String> {
        let mut shell = Command::new("bash");
        let output = shell.args(["-ec", script]).current_dir(self.cluster.dir()).output().unwrap();
        let [out, err] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
        match output.status.success() {
            true => Ok(out.trim().to_owned()),
            false => Err(format!("`{script}` failed\n{out}{err}")),
        }
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        self.try_sh(script).unwrap_or_else(|failure| panic!("{failure}"))
    }

    #[track_caller]
    fn until(&self, script: &str) -> String {
        within(20.0, "a command to succeed", || self.try_sh(script))
    }

    fn install(&self, revision: u32) {
        self.sh(&format!(
            "export NFMEND_BIN='{}' NFMEND_REVISION={revision} DPKG_DEB_COMPRESSOR_TYPE=none
             dpkg --install \"$('{ROOT}/scripts/package' out)\"",
            binary()
        ));
    }

    fn unit(&self, property: &str) -> String {
        self.sh(&format!("systemctl show --value -p {property} nfmend"))
    }

    fn wait_for_successor(&self, pid: &str) {
        within(20.0, "a new daemon", || {
            let fresh = self.unit("MainPID") != pid && self.unit("ActiveState") == "active";
            fresh.then_some(()).ok_or_else(|| self.unit("SubState"))
        });
    }

    fn replace_proxy_unit(&self, mode: Mode) {
        let flavour = if mode == Mode::IptablesLegacy { "legacy" } else { "nft" };
        let command = ProxySetup::new(&self.cluster, mode).argv(&self.cluster).join(" ");
        if self.try_sh("systemctl stop kube-proxy").is_ok() {
            self.sh(&format!("{command} --cleanup || true"));
        }
        let unit = format!("[Service]\nExecStart={command}\nRestart=always\n");
        fs::write("/etc/systemd/system/kube-proxy.service", unit).unwrap();
        self.sh(&format!(
            "for tool in iptables ip6tables; do
               update-alternatives --quiet --set $tool /usr/sbin/$tool-{flavour}
             done
             systemctl daemon-reload; systemctl start kube-proxy"
        ));
    }

    /// Replaces kube-proxy's unit, and waits for its rules.
    fn run_proxy(&self, mode: Mode) {
        self.replace_proxy_unit(mode);
        let mut last = String::new();
        within(60.0, "kube-proxy's rules", || {
            std::thread::sleep(patience(0.5));
            let rules = self.sh(KUBE_RULES);
            let routes = [V4, V6].iter().all(|plan| rules.contains(&plan.pod(0).to_string()));
            let settled = rules == std::mem::replace(&mut last, rules.clone());
            if routes && settled { Ok(()) } else { Err(rules) }
        });
        self.until("nfmend check");
    }

    fn print_logs(&self) {
        let logs = "journalctl -n 25 -u nfmend; journalctl -n 5 -u kube-proxy | cut -c-300";
        eprintln!("{}", self.try_sh(logs).unwrap_or_else(|failure| failure));
    }

    fn incidents(&self) -> Vec<Value> {
        let journal = self.sh("nfmend incidents --json");
        journal.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// With kube-proxy stopped, so that it cannot be what mends the node.
    #[track_caller]
    fn heals(&self, damage: &str, backend: &str) -> Value {
        self.sh("systemctl kill --kill-whom=main -s STOP kube-proxy");
        let (before, earlier) = (self.sh(KUBE_RULES), self.incidents().len());
        self.sh(damage);
        let incident = within(10.0, damage, || {
            let later = self.incidents().split_off(earlier);
            let repair = |one: &&Value| one["outcome"] == "repaired" && one["backend"] == backend;
            later.iter().find(repair).cloned().ok_or_else(|| format!("{later:?}"))
        });
        self.until("nfmend check");
        assert_eq!(self.sh(KUBE_RULES), before, "{damage}");
        self.sh("systemctl kill --kill-whom=main -s CONT kube-proxy");
        println!("{damage}: {}", self.sh("nfmend incidents | tail -n1"));
        incident
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.print_logs();
        }
    }
}

#[test]
#[ignore = "needs systemd as PID 1: scripts/guest --systemd e2e deploy::unit"]
fn the_shipped_unit_guards_a_node() {
    let guest = Guest::boot();
    guest.install(1);
    assert_eq!(guest.unit("ActiveState"), "active");
    guest.sh("curl -f 127.0.0.1:10293/readyz; systemctl is-enabled nfmend");
    println!("{}", guest.sh("systemd-analyze security --threshold=35 nfmend | tail -n1"));
    println!("{}", guest.sh("nfmend status | grep -E '^attribution +(perf|proc-connector)$'"));

    guest.run_proxy(Mode::IptablesNft);
    let stages = [
        the_firewalls_restart_is_healed,
        a_new_users_commands_work,
        a_kill_or_a_hang_brings_a_new_daemon,
        reload_checks_the_file_and_the_sandbox_lets_the_api_through,
        legacy_iptables_works_in_the_sandbox,
        ipvs_works_in_the_sandbox,
        kube_proxy_is_restarted_when_nothing_can_be_replayed,
        a_daemon_that_cannot_start_holds_nothing_up,
        an_upgrade_restarts_it_and_a_purge_leaves_the_rules,
    ];
    // A run takes minutes, so one failure does not hide the stages after it.
    let (began, mut failures) = (Instant::now(), 0);
    for (index, stage) in stages.iter().enumerate() {
        println!("stage {} of {}, after {:.0?}", index + 1, stages.len(), began.elapsed());
        if catch_unwind(AssertUnwindSafe(|| stage(&guest))).is_err() {
            failures += 1;
            guest.print_logs();
            let _ = guest.try_sh("systemctl kill --kill-whom=main -s CONT kube-proxy");
        }
    }
    assert_eq!(failures, 0);
}

fn a_new_users_commands_work(guest: &Guest) {
    for command in [
        "doctor",
        "status",
        "explain default/web",
        "drill --yes --rounds 2 --rate 10 --timeout 1m --probe 10.96.0.1:443",
    ] {
        println!("{}", guest.sh(&format!("nfmend {command}")));
    }
}

fn an_upgrade_restarts_it_and_a_purge_leaves_the_rules(guest: &Guest) {
    let (pid, rules) = (guest.unit("MainPID"), guest.sh(KUBE_RULES));
    guest.install(2);
    guest.wait_for_successor(&pid);
    guest.sh("dpkg --purge nfmend; test ! -e /var/lib/nfmend");
    assert_eq!(guest.unit("ActiveState"), "inactive");
    assert_eq!(guest.sh(KUBE_RULES), rules);
}

fn the_firewalls_restart_is_healed(guest: &Guest) {
    let mut incidents = guest.incidents();
    incidents.retain(|it| !is_slow_first_sync(it));
    assert_eq!(incidents, [] as [Value; 0]);
    guest.sh("nfmend doctor | grep 'in the unit kube-proxy.service'");
    let incident = guest.heals("systemctl restart nftables", "iptables-nft");
    assert_eq!(incident["writer"], "systemd");
    assert_eq!(incident["tool"]["name"], "nft");
    assert_eq!(incident["who"]["unit"], "nftables.service", "{incident}");
    guest.until("journalctl -u nfmend NFMEND_OUTCOME=repaired NFMEND_WRITER=systemd | grep nft");
    guest.heals("sysctl -w net.ipv4.ip_forward=0", "sysctl");
    guest.until("systemctl show -p StatusText nfmend | grep 'guarding, in sync'");
}

fn a_kill_or_a_hang_brings_a_new_daemon(guest: &Guest) {
    let pid = guest.unit("MainPID");
    guest.sh("systemctl kill --kill-whom=main -s KILL nfmend");
    guest.wait_for_successor(&pid);
    guest.heals("iptables -t nat -F", "iptables-nft");

    let pid = guest.unit("MainPID");
    let _frozen = freeze_guard_loop(pid.parse().unwrap());
    guest.until("curl -s 127.0.0.1:10293/healthz | grep stuck");
    guest.wait_for_successor(&pid);
    guest.until("journalctl -u nfmend | grep 'Watchdog timeout'");
    guest.heals("iptables -t nat -F", "iptables-nft");
}

fn reload_checks_the_file_and_the_sandbox_lets_the_api_through(guest: &Guest) {
    let pid = guest.unit("MainPID");
    guest.sh("echo 'audti = true' >/etc/nfmend/config.toml");
    assert!(guest.try_sh("systemctl reload nfmend").is_err());
    guest.sh("echo 'audit = false' >/etc/nfmend/config.toml; systemctl reload nfmend");
    guest.until("curl -s 127.0.0.1:10293/metrics | grep -x 'nfmend_config_valid 1'");
    assert_eq!(guest.unit("MainPID"), pid);

    guest.sh(&format!(
        "cp api.crt /etc/nfmend; sed \"s|$PWD/||\" proxier.kubeconfig >/etc/nfmend/kubeconfig
         printf '%s\\n' 'kubeconfig = \"kubeconfig\"' 'node_name = \"{NODE_NAME}\"' \
           'resync_command = [\"systemctl\", \"restart\", \"kube-proxy\"]' >/etc/nfmend/config.toml
         systemctl stop nfmend; rm /var/lib/nfmend/state
         iptables -t nat -F KUBE-SERVICES; systemctl start nfmend"
    ));
    // With nothing to replay, only the API can show the damage and only the command mend it.
    guest.until("journalctl -u nfmend | grep 'resync_command succeeded'");
    guest.until("iptables -t nat -S KUBE-SERVICES | grep default/web; nfmend check");
}

fn as_vandal(damage: &str) -> String {
    format!("cp /bin/sh vandal; ./vandal -c '{damage}; true'")
}

fn legacy_iptables_works_in_the_sandbox(guest: &Guest) {
    guest.sh("echo 'audit = false' >/etc/nfmend/config.toml; systemctl restart nfmend");
    guest.run_proxy(Mode::IptablesLegacy);
    let incident = guest.heals(&as_vandal("iptables -t nat -F"), "iptables-legacy");
    assert_eq!(incident["writer"], "vandal");
}

fn ipvs_works_in_the_sandbox(guest: &Guest) {
    guest.run_proxy(Mode::Ipvs);
    assert_eq!(guest.heals(&as_vandal("ipvsadm -C"), "ipvs")["writer"], "vandal");
    guest.heals(&as_vandal("ipset flush"), "ipset");
    guest.heals(&as_vandal("ip link del kube-ipvs0"), "address");
}

fn kube_proxy_is_restarted_when_nothing_can_be_replayed(guest: &Guest) {
    let has_rules = format!("nft list table ip kube-proxy | grep 'dnat.*{}'", V4.pod(0));
    guest.sh("systemctl stop nfmend; rm /var/lib/nfmend/state");
    guest.sh("echo 'audit = false' >/etc/nfmend/config.toml");
    guest.replace_proxy_unit(Mode::Nftables);
    within(60.0, "kube-proxy's rules", || guest.try_sh(&has_rules));
    guest.until("nft list table ip6 kube-proxy | grep dnat");

    guest.sh("nft flush table ip kube-proxy; systemctl start nfmend");
    guest.until("journalctl -u nfmend | grep 'to be started again by systemd'");
    within(60.0, "the new kube-proxy's rules", || guest.try_sh(&has_rules));
    guest.until("nfmend check");
    assert_eq!(guest.sh("systemctl show --value -p NRestarts kube-proxy"), "1");
}

fn a_daemon_that_cannot_start_holds_nothing_up(guest: &Guest) {
    guest.sh("systemctl stop nfmend kube-proxy; echo 'audti = true' >/etc/nfmend/config.toml");
    assert!(guest.try_sh("timeout 200 systemctl start nfmend kube-proxy").is_err());
    guest.sh("systemctl is-active kube-proxy; echo 'audit = false' >/etc/nfmend/config.toml");
    guest.until("systemctl is-active nfmend; nfmend check");
}
