//! A drill's results and their verdict. The field names are those of `--json`. No I/O.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use serde::Serialize;

use super::scenario::Scenario;
pub use super::timeline::LEGEND;
use super::timeline::{percentile, show_seconds};

/// One fault and the recovery from it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Round {
    /// The guarded objects came back without the drill's help.
    pub healed: bool,
    pub traffic_recovered: bool,
    /// Until the rules were back: the daemon's own figure, if it has one.
    pub recovery_seconds: Option<f64>,
    /// The recovery time in the daemon's journal.
    pub reported_seconds: Option<f64>,
    /// The outage in the daemon's journal.
    pub reported_outage_seconds: Option<f64>,
    /// The outage that the drill's client saw.
    pub outage_seconds: f64,
    pub connections: usize,
    pub failed_connections: usize,
    pub objects_put_back: usize,
    /// Why the firewall script did not exit with 0.
    pub script_error: Option<String>,
    pub timeline: String,
    pub timeline_step_seconds: f64,
}

/// All the rounds of one scenario.
#[derive(Debug, Serialize)]
pub struct Outcome {
    pub scenario: Scenario,
    pub command: String,
    pub passed: bool,
    pub failure: Option<String>,
    /// Of the rounds' recovery times.
    pub p50_seconds: Option<f64>,
    pub p99_seconds: Option<f64>,
    /// Of the outages that the client saw.
    pub outage_p50_seconds: Option<f64>,
    pub outage_p99_seconds: Option<f64>,
    pub connections: usize,
    pub failed_connections: usize,
    pub rounds: Vec<Round>,
}

#[derive(Debug, Serialize)]
pub struct Skipped {
    pub scenario: Scenario,
    pub reason: String,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub passed: bool,
    pub probe: SocketAddr,
    pub rate: u32,
    pub max_recovery_seconds: Option<f64>,
    pub scenarios: Vec<Outcome>,
    pub skipped: Vec<Skipped>,
}

impl Outcome {
    /// `limit` is the longest recovery or outage that passes.
    pub fn judge(
        scenario: Scenario,
        command: String,
        rounds: Vec<Round>,
        limit: Option<Duration>,
    ) -> Self {
        let times: Vec<_> = rounds.iter().filter_map(|round| round.recovery_seconds).collect();
        let outages: Vec<_> = rounds.iter().map(|round| round.outage_seconds).collect();
        let slowest = percentile(&[&times[..], &outages].concat(), 100);
        let limit = limit.map(|limit| limit.as_secs_f64());
        let script_error = rounds.iter().find_map(|round| round.script_error.as_ref());
        let failure = if let Some(error) = script_error {
            Some(format!("the firewall script did not finish: {error}"))
        } else if rounds.iter().any(|round| !round.healed) {
            Some("nothing repaired the damage in time, so the drill undid it".into())
        } else if rounds.iter().any(|round| !round.traffic_recovered) {
            Some("the rules came back, but connections kept failing".into())
        } else {
            slowest.zip(limit).filter(|(slowest, limit)| slowest > limit).map(|(slowest, limit)| {
                format!(
                    "the slowest recovery took {}, over the limit of {}",
                    show_seconds(slowest),
                    show_seconds(limit)
                )
            })
        };
        Self {
            scenario,
            command,
            passed: failure.is_none(),
            failure,
            p50_seconds: percentile(&times, 50),
            p99_seconds: percentile(&times, 99),
            outage_p50_seconds: percentile(&outages, 50),
            outage_p99_seconds: percentile(&outages, 99),
            connections: rounds.iter().map(|round| round.connections).sum(),
            failed_connections: rounds.iter().map(|round| round.failed_connections).sum(),
            rounds,
        }
    }
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let recovery = self.recovery_seconds.map_or("not healed".into(), |seconds| {
            format!("rules back after {:>8}", show_seconds(seconds))
        });
        let (failed, step) = (self.failed_connections, (self.timeline_step_seconds * 1e3).round());
        write!(f, "{failed:>4} connections lost, {recovery:<25}  ")?;
        write!(f, "{:<40}  {step} ms a mark", self.timeline)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: ", self.scenario, if self.passed { "passed" } else { "FAILED" })?;
        write!(f, "{} of {} connections lost", self.failed_connections, self.connections)?;
        if let Some((p50, p99)) = self.p50_seconds.zip(self.p99_seconds) {
            write!(f, "; rules back after p50 {}, p99 {}", show_seconds(p50), show_seconds(p99))?;
        }
        self.failure.iter().try_for_each(|failure| write!(f, "; {failure}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_or_unhealed_round_fails_a_scenario() {
        let passes = |times: &[Option<f64>], limit: Option<u64>| {
            let round = |&recovery_seconds: &Option<f64>| Round {
                healed: recovery_seconds.is_some(),
                traffic_recovered: true,
                recovery_seconds,
                ..Round::default()
            };
            let (rounds, limit) =
                (times.iter().map(round).collect(), limit.map(Duration::from_millis));
            Outcome::judge(Scenario::FlushNat, String::new(), rounds, limit).passed
        };
        assert!(passes(&[Some(0.01), Some(0.05)], Some(50)));
        assert!(!passes(&[Some(0.01), Some(0.06)], Some(50)));
        assert!(!passes(&[Some(0.01), None], None));
    }
}
