//! The guard loop: one thread that reads the stores, asks their guards and applies the answers.
//!
//! Whatever can wait or can block (the disk, tracing Services, conntrack) goes to a worker.

mod api_check;
mod authors;
mod baseline_file;
mod check;
mod commands;
mod event_loop;
mod memory;
mod observer;
mod pods;
mod post_repair;
mod prober;
mod reconciler;
mod resync;
mod saver;
mod scheduling;
mod state_changes;
mod state_disk;
pub mod state_file;
mod trace;
mod trace_job;
mod trace_once;

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use anyhow::{Context, anyhow};

use self::api_check::ApiConsistencyCheck;
use self::check::Checks;
use self::observer::Observer;
use self::post_repair::PostRepairWorker;
use self::reconciler::StoreReconciler;
use self::saver::Saver;
use self::trace::ServiceTracer;
pub use self::trace_once::{discover_once, trace_once};
use crate::channel::LoopEnd;
use crate::config::Settings;
use crate::guard::node::resync::ResyncPolicy;
use crate::guard::{Guard, Policy};
use crate::kernel::nftables::NftStore;
use crate::kernel::process::ProcessTracker;
use crate::kernel::store::Store;
use crate::kernel::{ipset, ipvs, route, sysctl, xtables};
use crate::model::key::Backend;
use crate::model::owner::{Owner, Presence};
use crate::model::status::Attribution;
use crate::rules::NftDecoder;
use crate::standby::Standby;

/// The loop's state.
struct Watch {
    settings: Arc<Settings>,
    policy: Policy,
    channels: LoopEnd,
    reconcilers: Vec<StoreReconciler>,
    liveness: OwnerLiveness,
    observer: Observer,
    paused_until: Option<Instant>,
    standby: Standby,
    post_repair: PostRepairWorker,
    api_check: ApiConsistencyCheck,
    resync: ResyncPolicy,
    checks: Checks,
    tracer: ServiceTracer,
    /// How many `nfmend wrap` commands are running.
    wraps: usize,
    /// The reconciler whose rules the standby copies.
    standby_source: usize,
    saver: Saver,
    next_housekeeping: Instant,
    /// Something has happened since the status was last published.
    has_untold_news: bool,
}

/// Which owners run.
struct OwnerLiveness {
    processes: ProcessTracker,
    presence: Vec<Presence>,
    /// Whether each owner has objects in any store.
    in_use: Vec<bool>,
}

impl OwnerLiveness {
    /// A detected owner is looked for only once it has objects, as far as `guard` or the last tick
    /// knows.
    fn refresh(&mut self, policy: &Policy, guard: Option<&Guard>) -> &[Presence] {
        let ask = |(id, owner): (usize, &Owner)| {
            let is_in_use = self.in_use.get(id) == Some(&true)
                || guard.is_some_and(|it| it.holds_objects_of(id));
            if owner.profile.resident && (is_in_use || !owner.is_detected) {
                self.processes.presence(owner)
            } else {
                Presence::Gone
            }
        };
        self.presence = policy.owners.iter().enumerate().map(ask).collect();
        &self.presence
    }

    /// Since when the owner that routes Services has run, if it did when last asked.
    fn proxy_since(&self, policy: &Policy) -> Option<Instant> {
        let mut owners = policy.owners.iter().zip(&self.presence);
        owners.find_map(|(owner, presence)| match presence {
            Presence::Running { since } if owner.profile.routes_services => Some(*since),
            _ => None,
        })
    }
}

fn policy(settings: &Settings, has_api: bool) -> Policy {
    Policy {
        owners: settings.all_owners().into(),
        stand_down_after: settings.stand_down_after,
        has_api,
    }
}

fn unusable(error: io::Error) -> anyhow::Error {
    match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => anyhow!(
            "cannot use nf_tables without CAP_NET_ADMIN in this network namespace: \
             run nfmend as root, or give it that capability"
        ),
        Some(libc::EPROTONOSUPPORT | libc::EAFNOSUPPORT | libc::EINVAL | libc::EOPNOTSUPP) => {
            anyhow!(
                "this kernel offers no nf_tables over netlink ({error}): load the nf_tables module, \
             and allow AF_NETLINK sockets if nfmend is sandboxed"
            )
        }
        _ => anyhow!(error).context("cannot open nf_tables"),
    }
}

fn open_stores(processes: &ProcessTracker) -> anyhow::Result<Vec<Box<dyn Store>>> {
    let writers = processes.clone();
    let identify = Box::new(move |thread, name: Option<&[u8]>| writers.writer(thread, name));
    let nf_tables = NftStore::open(&NftDecoder, identify).map_err(unusable)?;
    // Sets and addresses are repaired first, because rules may need them.
    Ok(vec![
        ipset::open(processes.clone()).context("cannot watch ipsets")?,
        route::open_addresses(processes.clone()).context("cannot watch addresses")?,
        Box::new(nf_tables),
        xtables::open(processes.clone()).context("cannot watch legacy iptables")?,
        ipvs::open(processes.clone()).context("cannot watch IPVS")?,
        route::open(processes.clone()).context("cannot watch routes")?,
        sysctl::open().context("cannot watch sysctls")?,
    ])
}

/// What limits the naming of writers, if anything does.
fn attribution_warning(attribution: Attribution) -> Option<&'static str> {
    match attribution {
        Attribution::Evidence => Some(
            "nfmend has a PID namespace of its own, so it cannot name writers and judges each \
             change by the evidence; share the host's PID namespace, or give it the Kubernetes API",
        ),
        Attribution::Proc => Some(
            "fork records are not available, so a writer that exits at once is judged by the \
             evidence; give nfmend CAP_PERFMON",
        ),
        Attribution::Perf | Attribution::Connector => None,
    }
}

/// Opens the stores, or says what is lacking, and starts the loop.
pub fn start(
    settings: Arc<Settings>,
    has_api: bool,
    channels: LoopEnd,
) -> anyhow::Result<JoinHandle<anyhow::Result<()>>> {
    memory::return_large_buffers();
    let processes = ProcessTracker::start();
    let stores = open_stores(&processes)?;
    if let Some(warning) = attribution_warning(processes.attribution()) {
        tracing::warn!(attribution = %processes.attribution(), "{warning}");
    }
    let observer = Observer::start(&settings.state_dir, processes.clone(), &channels)?;
    let (now, policy) = (Instant::now(), observer.policy(&settings, has_api));
    let (saver, mut loaded) = Saver::start(&settings.state_dir, &channels)?;
    let reconciler = |mut store: Box<dyn Store>| {
        store.configure(&settings, &policy.owners);
        let guard = Guard::new(store.decoder(), policy.clone(), now);
        let mut reconciler = StoreReconciler::new(store, guard, &settings.state_dir, now);
        if let Some((saved, since)) = loaded.take(reconciler.store.name()) {
            reconciler.resume(saved, since, now);
        }
        reconciler
    };
    let has_nftables = |store: &dyn Store| store.backends().contains(&Backend::Nftables);
    let standby_source = stores.iter().position(|it| has_nftables(&**it)).unwrap_or_default();
    let reconcilers = stores.into_iter().map(reconciler).collect();
    let (post_repair, api_check) =
        (PostRepairWorker::start(&channels)?, ApiConsistencyCheck::start(&channels, now)?);
    let checks = Checks::start(&channels)?;
    let tracer = ServiceTracer::start(
        &channels,
        processes.clone(),
        &settings.state_dir,
        loaded.outages(),
        now,
    )?;
    let watch = move || -> io::Result<Watch> {
        scheduling::request_short_slice();
        Ok(Watch {
            reconcilers,
            liveness: OwnerLiveness { processes, presence: Vec::new(), in_use: Vec::new() },
            observer,
            paused_until: None,
            standby: Standby::start(settings.standby, channels.waker())?,
            post_repair,
            api_check,
            resync: ResyncPolicy::new(settings.resync_interval, fastrand::f64()),
            checks,
            tracer,
            wraps: 0,
            standby_source,
            saver,
            next_housekeeping: now,
            has_untold_news: false,
            settings,
            policy,
            channels,
        })
    };
    Ok(thread::Builder::new().name("guard".into()).spawn(move || watch()?.run())?)
}
