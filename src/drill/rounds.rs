//! Runs a scenario again and again under traffic, and measures each round.

use std::net::SocketAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

use super::probe::Probe;
use super::report::Round;
use super::rollback_helper::RollbackHelper;
use super::scenario::Scenario;
use crate::model::incident::{Incident, Outcome};
use crate::report::journal::Tail;

/// How long traffic may take to flow once the rules are right.
const TRAFFIC_TIME: Duration = Duration::from_secs(5);
/// How long after a repair its incident may reach the journal.
const JOURNAL_TIME: Duration = Duration::from_secs(3);
/// Healthy traffic for the start of the timeline.
const LEAD: Duration = Duration::from_millis(50);
const CELLS: u32 = 40;

pub struct Rounds {
    rollback_helper: RollbackHelper,
    address: SocketAddr,
    probe: Probe,
    journal: Option<Tail>,
    patience: Duration,
}

impl Rounds {
    /// `state_dir` is that of the daemon, if one answers.
    pub fn start(
        rollback_helper: RollbackHelper,
        address: SocketAddr,
        rate: u32,
        patience: Duration,
        state_dir: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let probe = Probe::start(address, rate).context("cannot start the probe")?;
        ensure!(
            probe.await_health(Duration::from_secs(2)),
            "connections to {address} fail even before any damage; name a working TCP Service \
             with --probe"
        );
        Ok(Self { rollback_helper, address, probe, journal: state_dir.map(Tail::new), patience })
    }

    pub fn run(&mut self, scenario: Scenario) -> anyhow::Result<Round> {
        self.repairs();
        let began = Instant::now();
        std::thread::sleep(LEAD);
        let recovery = self.rollback_helper.inject(scenario, self.address, self.patience)?;
        let traffic_recovered = self.probe.await_health(TRAFFIC_TIME);
        let traffic = self.probe.take(began, Instant::now());

        let (deadline, mut repairs) = (Instant::now() + JOURNAL_TIME, self.repairs());
        let is_due = recovery.healed_within.is_some() && self.journal.is_some();
        while is_due && repairs.is_empty() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(20));
            repairs = self.repairs();
        }
        let reported = longest(&repairs, |repair| repair.recovery_seconds);
        let outage = traffic.outage();
        let rules = recovery.healed_within.map(|bound| reported.unwrap_or(bound.as_secs_f64()));
        let (timeline, step) = traffic.around_outage(CELLS);
        Ok(Round {
            healed: rules.is_some(),
            traffic_recovered,
            recovery_seconds: rules.filter(|_| traffic_recovered),
            reported_seconds: reported,
            reported_outage_seconds: longest(&repairs, |repair| repair.outage_seconds),
            outage_seconds: outage.as_secs_f64(),
            connections: traffic.attempts.len(),
            failed_connections: traffic.failed(),
            objects_put_back: recovery.put_back,
            script_error: recovery.script_error,
            timeline,
            timeline_step_seconds: step.as_secs_f64(),
        })
    }

    /// The repairs that the daemon has recorded since the last call.
    fn repairs(&mut self) -> Vec<Incident> {
        let incidents = self.journal.as_mut().and_then(|journal| journal.more().ok());
        let incidents = incidents.into_iter().flatten();
        incidents.filter(|incident| incident.outcome == Outcome::Repaired).collect()
    }
}

fn longest(repairs: &[Incident], seconds: fn(&Incident) -> Option<f64>) -> Option<f64> {
    repairs.iter().filter_map(seconds).max_by(f64::total_cmp)
}
