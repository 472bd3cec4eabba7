//! How long traffic is out after damage, and what guarding costs. See docs/performance.md.

#[path = "../../tests/support/mod.rs"]
mod support;

mod busy;
mod chart;
mod costs;
mod floor;
mod legacy;
mod netlink;
mod options;
mod outage;
mod paths;
mod pod_network;
mod results;
mod table;
mod tracer;

use std::thread;
use std::time::{Instant, SystemTime};

use clap::Parser;

use floor::Rival;
use options::{Contender, Options, Part, Size};
use results::{Results, Run};
use support::*;

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    // `cargo test --all-targets` runs this too, without the flag.
    if !options.bench {
        return Ok(());
    }
    let mut results = Results::default();
    if options.keep || options.render_only {
        results = Results::load(&options.out)?;
    }
    for iptables in [Iptables::Legacy, Iptables::Nft] {
        let modes = options.modes.iter().filter(|mode| mode.iptables() == iptables);
        let modes: Vec<Mode> = modes.copied().collect();
        if modes.is_empty() || !options.measures_part(Part::Services) {
            continue;
        }
        let mut cluster = Cluster::without_proxy(modes[0]);
        let mut present = Size { services: 0, endpoints: 0 };
        for &size in &options.sizes {
            for &mode in &modes {
                resize(&cluster, std::mem::replace(&mut present, size), size);
                results.replace(measure(&mut cluster, mode, size, &options));
                results.save(&options.out)?;
            }
        }
    }
    if options.measures_part(Part::PodNetwork) {
        results.pod_networks = pod_network::measure(&options);
    }
    if options.measures_part(Part::Paths) {
        results.paths = Some(paths::measure());
    }
    results.save(&options.out)?;
    println!("{}", table::summary(&results));
    Ok(())
}

fn resize(cluster: &Cluster, from: Size, to: Size) {
    const WRITERS: usize = 4;
    if from == to {
        return;
    }
    eprintln!("creating {to} Services");
    let write = |index| match (index < from.services, index < to.services) {
        (true, true) if from.endpoints == to.endpoints => {}
        (true, true) => cluster.api.scale(&Service::filler(index, to.endpoints)),
        (true, false) => cluster.api.remove(&Service::filler(index, from.endpoints)),
        (false, _) => cluster.api.create(&Service::filler(index, to.endpoints)),
    };
    let all = from.services.max(to.services);
    thread::scope(|scope| {
        for first in 0..WRITERS {
            scope.spawn(move || (first..all).step_by(WRITERS).for_each(write));
        }
    });
}

fn measure(cluster: &mut Cluster, mode: Mode, size: Size, options: &Options) -> Run {
    let began = Instant::now();
    let progress = |step: &str| {
        eprintln!("{} {size} [{:4.0} s] {step}", mode.backend(), began.elapsed().as_secs_f64());
    };
    progress("starting kube-proxy");
    cluster.setup.mode = mode;
    cluster.start_proxy();
    let mut run = Run {
        mode: mode.backend().into(),
        size,
        setting: setting(cluster),
        legacy_read_ms: (mode == Mode::IptablesLegacy).then(|| legacy::read_time(cluster)),
        outages: Vec::new(),
        costs: Vec::new(),
        busy: None,
        tracing: None,
    };

    // Costs come first, because kube-proxy's pace differs on rules that someone else has loaded.
    for &contender in &options.contenders {
        let is_process = matches!(contender, Contender::Alone | Contender::Nfmend)
            || contender == Contender::Standby && mode == Mode::Nftables;
        if !is_process || size.is_huge() {
            continue;
        }
        progress(&format!("costs of {}", contender.label()));
        let daemon = start_daemon(cluster, contender);
        run.costs.push(costs::measure(cluster, contender, daemon.as_ref(), size, options));
        stop(daemon);
    }
    for &contender in &options.contenders {
        let damages = options.damages_for(contender, mode, size);
        if damages.is_empty() {
            continue;
        }
        progress(contender.label());
        let daemon = start_daemon(cluster, contender);
        if let Some(daemon) = daemon.as_ref().filter(|_| contender == Contender::Nfmend) {
            run.tracing = Some(tracer::measure(cluster, daemon));
        }
        for damage in damages {
            let rival = Rival::prepare(cluster, contender, damage);
            let outage =
                outage::measure(cluster, contender, damage, rival, daemon.as_ref(), options);
            progress(&format!("  {}: {}", damage.label(), outage.summary()));
            run.outages.push(outage);
        }
        if let Some(cost) = run.costs.iter_mut().find(|cost| cost.contender == contender) {
            cost.rss_after_mb = daemon.as_ref().map(|daemon| costs::settled_megabytes(daemon));
        }
        stop(daemon);
    }
    if options.measures_busy(mode) {
        let busy = run.busy.insert(busy::measure(cluster, options));
        progress(&format!("beside a busy neighbour: {}", busy.outage.summary()));
    }

    drop(cluster.proxy.take());
    cluster.sh(if mode == Mode::IptablesLegacy { damage::wipe(mode) } else { "nft flush ruleset" });
    run
}

fn start_daemon(cluster: &Cluster, contender: Contender) -> Option<Daemon> {
    let config = match contender {
        Contender::Replay => "standby = false",
        Contender::Nfmend => "",
        Contender::Standby => "standby = true",
        _ => return None,
    };
    let _ = std::fs::remove_dir_all(cluster.state_dir());
    let daemon = Daemon::on(cluster).at_usual_priority().api(cluster).config(config).start();
    wait::within(300.0, "the API cache and the standby", || {
        let standby = &daemon.status()["standby"];
        let ready = daemon.metric("nfmend_api_synced", &[]) == 1.0
            && (!contender.keeps_standby_up(cluster.mode())
                || standby["state"] == "active" && standby["frontends"] != 0);
        ready.then_some(()).ok_or_else(|| standby.to_string())
    });
    costs::wait_until_quiet(&daemon);
    Some(daemon)
}

/// A daemon that was killed would leave its standby to the next contender.
fn stop(daemon: Option<Daemon>) {
    if let Some(mut daemon) = daemon {
        daemon.stop(Signal::TERM);
    }
}

/// The machine, versions and day of a run.
fn setting(cluster: &Cluster) -> String {
    let facts = cluster.sh(&format!(
        r#"sed -n 's/^model name.*: //p' /proc/cpuinfo | head -n 1; echo "$(nproc) cores"
        echo "Linux $(uname -r | cut -d- -f1)"; '{}' --version | sed s/Kubernetes/kube-proxy/
        iptables --version | cut -d' ' -f1,2; nft --version | cut -d' ' -f1,2"#,
        cluster.setup.program.display()
    ));
    let day = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let build = if cfg!(debug_assertions) { ", a debug build of the benchmark" } else { "" };
    format!("{}{build}, {}", facts.trim().replace('\n', ", "), &day[..10])
}
