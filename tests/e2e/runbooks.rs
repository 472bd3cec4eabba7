//! The cures of dashboards/runbooks.md: each test causes the fault, sees the alert's metric show
//! it, and applies the cure in the runbook's words. `systemctl` is a stand-in; see [`site`].
//!
//! Other modules cover these:
//!
//! | cure | test |
//! | --- | --- |
//! | Remove another program's rule, or an `ip rule` | `services::what_cuts_services_off_is_named_while_it_lasts` |
//! | nfmend asks for a resync by itself | `services::a_resync_cures_an_emptied_nftables_table` |
//! | PathBroken: remove the rule | `tracer::paths` |
//! | ProbeFails: undo the block, or change `must_work` | `services::probes` |
//! | FirewallLost: guard what `discover` prints | `unguarded::the_config_that_discover_prints_guards_what_it_lists` |
//! | RepairsRefused: bring the ipset back | `pinned::a_rule_waits_for_its_own_ipset_across_a_restart` |
//! | ResyncInVain: mend kube-proxy | `api::resyncs` |
//! | ApiUnsynced: bind the ClusterRole | `api::a_forbidding_slow_or_dead_server_is_no_evidence_and_delays_no_repair` |
//!
//! No test applies the cures of TracerDown, SlowRecovery, StandbyUnavailable and RestartedKubeProxy.

use crate::cli::{PINNED, after_mounting, flush_and_see_it_healed, guard, host};
use crate::operations::site::{self, Site};
use crate::scenario::*;
use crate::support::api::API_PORT;
use crate::support::daemon::HTTP_PORT;
use crate::support::*;

const RUNBOOKS: &str = include_str!("../../dashboards/runbooks.md");
const BROKEN: &str = "NfmendServicesBroken";
const REWRITE: &str = "Make kube-proxy write its rules again";

in_both_modes!(
    damage_during_a_pause_or_accepted_by_mistake,
    damage_in_audit_mode,
    a_node_with_nothing_safe_to_replay,
    an_owner_that_is_gone,
);

/// The code that a runbook quotes, and that starts with these words.
#[track_caller]
fn quoted(heading: &str, start: &str) -> &'static str {
    let spans = site::section(RUNBOOKS, heading).split('`').skip(1).step_by(2);
    let shortest = spans.filter(|span| span.starts_with(start)).min_by_key(|it| it.len());
    shortest.unwrap_or_else(|| panic!("{heading} does not say `{start}`"))
}

#[track_caller]
fn wait_for_metric(daemon: &Daemon, name: &str, is_raised: bool) {
    wait_until(&format!("{name} > 0 to be {is_raised}"), || {
        (daemon.metric(name, &[]) > 0.0) == is_raised
    });
}

#[track_caller]
fn wait_for_outage(site: &Site) {
    wait_for_metric(site.daemon(), "nfmend_services_broken", true);
    wait_until("a failed connection", || !site.answers());
}

#[track_caller]
fn assert_cured(site: &Site) {
    site.wait_for_traffic();
    wait_until_fine(site);
    wait_for_metric(site.daemon(), "nfmend_services_broken", false);
}

fn make_kube_proxy_write_again(site: &mut Site) {
    let restart = quoted(REWRITE, "systemctl restart");
    if site.mode() == Mode::Nftables {
        let [delete_tables] = site::blocks(RUNBOOKS, REWRITE);
        site.type_in(delete_tables);
    }
    site.type_in(restart);
}

/// Leaves kube-proxy's chains in place, with no rules.
fn emptying(mode: Mode) -> &'static str {
    if mode == Mode::Nftables { "nft flush table ip kube-proxy" } else { mode.flush() }
}

#[test]
fn an_nftables_chain_policy_a_setting_and_a_route() {
    // Otherwise nfmend would turn forwarding on again by itself.
    let mut site = Site::start(Mode::Nftables, "audit = true");
    let (pods, first_pod) = (V4.pod_cidr, V4.pod(0));
    let allow = ["iptables -I FORWARD -s", "iptables -I FORWARD -d"]
        .map(|start| quoted(BROKEN, start).replace("POD_CIDR", pods));
    let route = format!("blackhole {first_pod} metric 0");
    site.scale_web(&[0]);
    site.sh(&format!("ip route add {first_pod} dev v-pod-0 metric 9; ip route del {first_pod}"));
    for (fault, cure) in [
        ("iptables -P FORWARD DROP".to_owned(), allow.join("\n")),
        ("sysctl -w net.ipv4.ip_forward=0".into(), quoted(BROKEN, "sysctl -w").into()),
        (format!("ip route add {route}"), format!("{} {route}", quoted(BROKEN, "ip route del"))),
    ] {
        site.sh(&fault);
        wait_for_outage(&site);
        site.type_in(&cure);
        assert_cured(&site);
    }
}

#[test]
fn a_block_that_is_meant() {
    let mut site = Site::start(Mode::IptablesNft, "");
    let stays_blocked_and_fine = |site: &Site| {
        wait_for_metric(site.daemon(), "nfmend_services_broken", false);
        wait_until("a trace", || site.daemon().status()["services"]["traced"].as_u64() > Some(0));
        site.daemon().never_breaks("no outage", || site.nfmend(&["status"]).success());
        assert!(!site.answers());
    };
    let outsiders = "PREROUTING -t mangle -i v-client -j DROP";
    let one_service = "PREROUTING -t raw -p tcp --dport 30000 -j DROP";
    for rule in [outsiders, one_service] {
        site.sh(&format!("iptables -A {rule}"));
        wait_for_outage(&site);
        site.type_in(quoted(BROKEN, "nfmend accept --blocks"));
        stays_blocked_and_fine(&site);
        site.sh(&format!("iptables -D {rule}"));
        assert_cured(&site);
        wait_until("a trace", || site.daemon().status()["services"]["intended"] == 0);
    }
    site.sh(&format!("iptables -A {outsiders}"));
    stays_blocked_and_fine(&site);
    // Without `--syn` it would also drop the replies to pods, and so cut their egress off.
    site.sh("iptables -t raw -A PREROUTING -i v-client -p tcp --syn -j DROP");
    wait_for_outage(&site);
    site.configure(quoted(BROKEN, "trace_from"));
    stays_blocked_and_fine(&site);
}

fn damage_during_a_pause_or_accepted_by_mistake(mode: Mode) {
    let mut site = Site::start(mode, "");
    for heading in [BROKEN, "NfmendPausedLong"] {
        pause(&site);
        wait_for_metric(site.daemon(), "nfmend_paused", true);
        site.sh(emptying(mode));
        wait_for_outage(&site);
        if heading == BROKEN {
            site.nfmend(&["accept"]).expect("nfmend accept");
            site.daemon().wait_in_sync();
            site.type_in(quoted(heading, "nfmend accept --undo"));
        }
        site.type_in(quoted(heading, "nfmend resume"));
        assert_cured(&site);
        wait_for_metric(site.daemon(), "nfmend_paused", false);
    }

    pause(&site);
    site.sh(emptying(mode));
    site.nfmend(&["accept"]).expect("nfmend accept");
    resume(&site);
    site.restart_daemon();
    wait_for_outage(&site);
    assert_eq!(site.try_type(quoted(BROKEN, "nfmend accept --undo")).code, 2);
    make_kube_proxy_write_again(&mut site);
    assert_cured(&site);
}

/// Also both of NfmendOutOfSync's cures.
fn damage_in_audit_mode(mode: Mode) {
    let mut site = Site::start(mode, "audit = true");
    site.sh(emptying(mode));
    wait_for_outage(&site);
    site.type_in(quoted(BROKEN, "nfmend repair"));
    assert_cured(&site);

    // It still only audits, and the longer way works too.
    site.sh(emptying(mode));
    wait_for_outage(&site);
    if mode == Mode::Nftables {
        site.type_in(quoted(REWRITE, "systemctl restart"));
        assert!(!site.answers(), "a restart alone is enough, so the runbook can be shorter");
    }
    make_kube_proxy_write_again(&mut site);
    assert_cured(&site);

    let edit = match mode {
        Mode::Nftables => "nft insert rule ip kube-proxy masquerading ip saddr 203.0.113.9 return",
        _ => "iptables -t nat -I KUBE-POSTROUTING -s 203.0.113.9 -j RETURN",
    };
    let labels = [("backend", mode.backend()), ("owner", "kube-proxy")];
    for is_meant in [false, true] {
        site.sh(edit);
        wait_until("drift", || site.daemon().metric("nfmend_in_sync", &labels) == 0.0);
        if is_meant {
            let preview = site.type_in(quoted("NfmendOutOfSync", "nfmend accept --dry-run"));
            assert!(preview.contains("203.0.113.9") && !preview.contains("BROKEN"), "{preview}");
            site.type_in(quoted("NfmendOutOfSync", "nfmend accept"));
        } else {
            site.type_in(quoted("NfmendOutOfSync", "nfmend repair"));
        }
        wait_until("no drift", || site.daemon().metric("nfmend_in_sync", &labels) == 1.0);
        assert_eq!(site.rules().mention("203.0.113.9"), is_meant);
        assert_cured(&site);
    }
}

/// The damage is older than nfmend: first to every chain, then to one endpoint's of three.
fn a_node_with_nothing_safe_to_replay(mode: Mode) {
    let mut cluster = Cluster::without_proxy(mode);
    // Otherwise kube-proxy might miss its canary, and cure the node before the runbook does.
    cluster.setup.flags.push("--iptables-sync-period=1h".into());
    cluster.start_proxy();
    let mut site = Site::new(cluster);
    let one_endpoint = match mode {
        Mode::Nftables => {
            "nft flush chain ip kube-proxy \
             \"$(nft list chains ip | grep -o 'endpoint-[^ ]*default/web[^ ]*' | head -n1)\""
        }
        _ => {
            "iptables -t nat -F \"$(iptables -t nat -S | \
             awk '/^-A KUBE-SEP.*default.web/ { print $2; exit }')\""
        }
    };
    site.configure("");
    for (damage, gauge) in
        [(emptying(mode), "nfmend_services_broken"), (one_endpoint, "nfmend_services_degraded")]
    {
        site.sh(&format!("rm -rf state; {damage}"));
        site.start_daemon();
        wait_for_metric(site.daemon(), gauge, true);
        wait_until("a failed connection", || !site.answers());
        make_kube_proxy_write_again(&mut site);
        assert_cured(&site);
        site.cluster.wait_for_fresh_rules(damage);
        heals(&site, site.daemon(), mode.flush());
        site.stop_daemon();
    }
}

#[test]
fn a_program_that_is_meant_to_write_ends_its_fight_as_a_writer() {
    let site = Site::start(Mode::IptablesNft, "");
    let rule = "KUBE-POSTROUTING -w -t nat -s 203.0.113.9 -j RETURN";
    let script = format!("while :; do iptables -C {rule} || iptables -I {rule}; done");
    let _agent = site.spawn_as("agent", &script);
    wait_for_metric(site.daemon(), "nfmend_fighting", true);
    assert!(site.nfmend(&["status"]).stdout.contains("fighting with agent"));

    let key = quoted("NfmendFighting", "writers");
    site.configure(&format!("[[owner]]\nname = \"kube-proxy\"\n{key} = [\"agent\"]"));
    wait_for_metric(site.daemon(), "nfmend_fighting", false);
    assert_cured(&site);
    wait_until("the agent's rule", || site.rules().mention("203.0.113.9"));
    let repairs = || site.daemon().metric("nfmend_repairs_total", &[]);
    let before = repairs();
    site.daemon().never_breaks("no more repairs", || repairs() == before);
}

#[test]
fn frequent_flushes_lose_no_connection_with_the_standby_kept_up() {
    let site = Site::start(Mode::IptablesNft, "");
    site.configure(quoted("NfmendFrequentDrift", "standby ="));
    wait_until("the standby", || site.daemon().status()["standby"]["state"] == "active");
    let probe = Probe::start(&site.client, V4.node_port(NODE_PORT), 300, 2);
    for _ in 0..11 {
        heals(&site, site.daemon(), site.mode().flush());
    }
    let traffic = probe.stop();
    assert!(site.daemon().metric("nfmend_drift_total", &[]) > 10.0);
    assert_eq!((traffic.failed(), traffic.broken), (0, 0));
}

fn an_owner_that_is_gone(mode: Mode) {
    const STOOD_DOWN: &str = "NfmendStoodDown";
    let config = "stand_down_after = \"1s\"";
    let mut site = Site::start(mode, config);
    // The node has no kubelet, whose own alert would go on.
    let wait_for_alert = |site: &Site, fires| {
        let stood_down = || site.daemon().metric("nfmend_stood_down", &[("owner", "kube-proxy")]);
        wait_until(&format!("the alert to fire: {fires}"), || (stood_down() > 0.0) == fires);
    };
    let is_guarded_again = |site: &Site| {
        wait_for_alert(site, false);
        site.daemon().wait_in_sync();
        heals(site, site.daemon(), mode.flush());
        assert_cured(site);
    };
    site.cluster.stop_proxy();
    wait_for_alert(&site, true);
    site.cluster.start_proxy();
    is_guarded_again(&site);

    site.cluster.stop_proxy();
    let (program, renamed) = (site.setup.program.clone(), site.dir().join("proxy"));
    site.run(&["install".as_ref(), program.as_path(), &renamed]);
    site.cluster.setup.program = renamed;
    site.cluster.start_proxy();
    wait_for_alert(&site, true);
    let key = quoted(STOOD_DOWN, "writers");
    site.configure(&format!("{config}\n[[owner]]\nname = \"kube-proxy\"\n{key} = [\"proxy\"]"));
    is_guarded_again(&site);

    site.cluster.stop_proxy();
    wait_for_alert(&site, true);
    // Its exit status also covers modes that this kernel may lack.
    let output = site.try_type(quoted(STOOD_DOWN, "kube-proxy --cleanup"));
    assert!(!site.answers(), "{output:?}");
    wait_for_alert(&site, false);
}

#[test]
fn a_daemon_on_loopback_can_be_scraped_once_it_listens_on_the_node() {
    let mut site = Site::start(Mode::IptablesNft, "");
    let scrape = ["curl", "--silent", "--fail", &format!("{}:{HTTP_PORT}/metrics", V4.node)];
    assert!(!site.client.try_run(&scrape).success());
    site.configure(quoted("NfmendDown", "listen ="));
    site.type_in(quoted("NfmendDown", "systemctl restart"));
    assert!(site.client.run(&scrape).contains("nfmend_ready 1"));
}

/// The whole process is stopped here, so the test cannot read `nfmend_loop_silence_seconds`.
#[test]
fn a_stuck_daemon_repairs_again_after_a_restart() {
    let mut site = Site::start(Mode::IptablesNft, "");
    site.restart_daemon();
    site.daemon().signal(Signal::STOP);
    site.sh(site.mode().flush());
    assert!(site.answers(), "the standby serves until its lease ends");
    // systemd kills a daemon that does not stop.
    site.daemon.take().unwrap().crash();
    site.type_in(quoted("NfmendNotReady", "systemctl restart"));
    assert_cured(&site);
}

#[test]
fn a_sysctl_that_the_daemon_cannot_write_is_set_on_the_host() {
    const FORWARD: &str = "net.ipv4.ip_forward";
    let host = Cluster::start(Mode::IptablesNft);
    let read_only = "mount --bind /proc/sys /proc/sys; mount -o remount,bind,ro /proc/sys";
    let daemon = after_mounting(Daemon::on(&host), read_only).start();
    wait_until("the sysctls", || daemon.owner("kube-proxy", "sysctl")["state"] == "guarding");
    host.set_sysctl(FORWARD, "0");
    daemon.wait_for_incident(0, |it| it["reason"].to_string().contains("to be writable"));
    wait_until("the alert", || {
        daemon.metric("nfmend_repairs_total", &[("result", "refused")]) > 2.0
    });
    host.sh(&format!("{} {FORWARD}=1", quoted("NfmendRepairsRefused", "sysctl -w")));
    daemon.wait_in_sync();
}

#[test]
fn an_api_that_cannot_be_reached_is_given_another_address() {
    let cluster = crate::api::cluster();
    let key = quoted("NfmendApiUnsynced", "api_server");
    let [wrong, right] =
        [API_PORT + 1, API_PORT].map(|it| format!("{key} = 'https://{}:{it}'", V4.node));
    let daemon = Daemon::on(&cluster).api(&cluster).config(&wrong).start();
    wait_until("the reason", || {
        daemon.metric("nfmend_api_errors_total", &[("reason", "unreachable")]) > 0.0
    });
    wait_for_metric(&daemon, "nfmend_api_synced", false);
    stop_cleanly(daemon);
    let daemon = Daemon::on(&cluster).api(&cluster).config(&right).start();
    wait_for_metric(&daemon, "nfmend_api_synced", true);
}

#[test]
fn the_check_names_the_mistake_in_a_config() {
    let host = host();
    let daemon = guard(&host).start();
    let check = format!(
        "NFMEND_CONFIG=config.toml '{}' {}",
        daemon::binary(),
        quoted("NfmendConfigInvalid", "nfmend run").trim_start_matches("nfmend")
    );
    host.write("config.toml", format!("\naudti = false\n{PINNED}"));
    wait_for_metric(&daemon, "nfmend_config_valid", false);
    let output = host.try_sh(&check);
    assert!(output.code == 2 && output.stderr.contains("line 2: unknown key"), "{output:?}");
    host.write("config.toml", format!("\naudit = false\n{PINNED}"));
    host.sh(&check);
    wait_for_metric(&daemon, "nfmend_config_valid", true);
    flush_and_see_it_healed(&host);
}

#[test]
fn saving_goes_on_once_there_is_space() {
    let host = host();
    let fill = "mkdir state; mount -t tmpfs -o size=256k full state
                cat /dev/zero >state/filler 2>/dev/null || true";
    let daemon = after_mounting(guard(&host), fill).start();
    flush_and_see_it_healed(&host);
    for file in ["state", "journal"] {
        wait_until(file, || daemon.metric("nfmend_save_failures_total", &[("file", file)]) > 0.0);
    }
    daemon.wait_for_log("No space left");

    let state = format!("/proc/{}/root{}", daemon.pid(), host.state_dir().display());
    host.sh(&format!("rm {state}/filler"));
    wait_until("the saved state", || host.try_sh(&format!("test -s {state}/state")).success());
    host.sh_as("later", "iptables -F SITE");
    wait_until("the incident", || {
        host.nfmend(&["incidents", "--state-dir", &state]).stdout.contains("by later")
    });
}
