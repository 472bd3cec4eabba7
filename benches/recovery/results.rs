//! The measurements, and the files made from them.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use crate::options::{Contender, Damage, MODES, Size};
use crate::{chart, table};

const VERSION: u32 = 2;
const BEGIN: &str = "<!-- scripts/bench writes everything from here... -->\n";
const END: &str = "<!-- ...to here. -->\n";

#[derive(Default, Deserialize)]
pub struct Results {
    version: u32,
    pub runs: Vec<Run>,
    #[serde(default)]
    pub pod_networks: Vec<PodNetwork>,
    #[serde(default)]
    pub paths: Option<Paths>,
}

/// The median times in which `ip -batch` and nfmend put the way to each node back.
#[derive(Serialize, Deserialize)]
pub struct Paths {
    pub nodes: u32,
    pub batch_ms: f64,
    pub repair_ms: f64,
}

#[derive(Serialize, Deserialize)]
pub struct PodNetwork {
    pub rules: usize,
    pub members: usize,
    pub rss_mb: f64,
    pub idle_cpu_percent: f64,
    /// How long `iptables-restore` took to load the rules, and nfmend to put them back.
    pub load_ms: f64,
    pub repair_ms: f64,
}

/// One mode at one size. It is replaced whole, so that its ratios always come from one run.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub mode: String,
    pub size: Size,
    pub setting: String,
    pub legacy_read_ms: Option<f64>,
    pub outages: Vec<Outage>,
    pub costs: Vec<Cost>,
    pub busy: Option<Busy>,
    pub tracing: Option<Tracing>,
}

#[derive(Serialize, Deserialize)]
pub struct Tracing {
    /// From another program's DROP rule until the gauge of broken Services rises.
    pub noticed_ms: f64,
}

/// Beside 50 foreign commits a second.
#[derive(Serialize, Deserialize)]
pub struct Busy {
    /// Of a full flush, with replay alone.
    pub outage: Outage,
    pub ready_ms: f64,
    pub quiet_ready_ms: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Outage {
    pub contender: Contender,
    pub damage: Damage,
    /// Traffic had not come back when the wait ended.
    pub capped: bool,
    /// As the client saw it, per round.
    pub outage_ms: Vec<f64>,
    pub connections: usize,
    pub failed: usize,
    /// Long-lived connections.
    pub broken: usize,
    /// From nfmend's incidents: until the rules were back, and until traffic was.
    pub reported_ms: Vec<f64>,
    pub reported_outage_ms: Vec<f64>,
    /// The incidents in which the standby carried the traffic.
    pub carried: usize,
    pub planning_ms: Vec<f64>,
    /// nfmend's processor time for one round, on all its threads.
    pub cpu_ms: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct Cost {
    pub contender: Contender,
    pub rss_mb: f64,
    /// After all rounds of damage.
    pub rss_after_mb: Option<f64>,
    pub idle_cpu_percent: f64,
    pub cpu_ms_per_change: f64,
    pub guard_ms_per_change: Option<f64>,
    pub proxy_sync_ms: f64,
    pub connect_us: f64,
    pub standby_connect_ratio: Option<f64>,
}

/// By nearest rank; not a number if there are no values.
pub fn percentile(values: &[f64], percent: usize) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() * percent).div_ceil(100);
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

pub fn median(values: &[f64]) -> f64 {
    percentile(values, 50)
}

impl Outage {
    pub fn summary(&self) -> String {
        let (p50, rounds) = (median(&self.outage_ms), self.outage_ms.len());
        let over = if self.capped { "over " } else { "" };
        format!("p50 {over}{p50:.1} ms, {} failed, {rounds} rounds", self.failed)
    }
}

impl Run {
    pub fn outage(&self, contender: Contender, damage: Damage) -> Option<&Outage> {
        self.outages.iter().find(|one| (one.contender, one.damage) == (contender, damage))
    }

    pub fn cost(&self, contender: Contender) -> Option<&Cost> {
        self.costs.iter().find(|cost| cost.contender == contender)
    }
}

impl Results {
    pub fn load(directory: &Path) -> anyhow::Result<Self> {
        let path = directory.join("performance.json");
        let mend = || format!("cannot use {}; move it away to start afresh", path.display());
        let results: Self = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Self { version: VERSION, ..Self::default() }
            }
            bytes => serde_json::from_slice(&bytes.with_context(mend)?).with_context(mend)?,
        };
        ensure!(results.version == VERSION, mend());
        Ok(results)
    }

    pub fn replace(&mut self, run: Run) {
        self.runs.retain(|old| (&old.mode, old.size) != (&run.mode, run.size));
        self.runs.push(run);
        self.runs.sort_by_key(|run| (MODES.iter().position(|m| m.backend() == run.mode), run.size));
    }

    /// Writes the JSON, the chart, and the generated part of the page.
    pub fn save(&self, directory: &Path) -> anyhow::Result<()> {
        let write = |name: &str, text: String| {
            let path = directory.join(name);
            fs::create_dir_all(directory)
                .and_then(|()| fs::write(&path, text))
                .with_context(|| format!("cannot write {}", path.display()))
        };
        // One line per run, so that a diff shows which were measured again.
        let runs: Result<Vec<_>, _> = self.runs.iter().map(serde_json::to_string).collect();
        let runs = runs?.join(",\n");
        let pods = serde_json::to_string(&self.pod_networks)?;
        let paths = serde_json::to_string(&self.paths)?;
        let json = format!(
            "{{\"version\":{VERSION},\"runs\":[\n{runs}\n],\"pod_networks\":{pods},\"paths\":{paths}}}\n"
        );
        write("performance.json", json)?;
        write("recovery.svg", chart::render(self))?;

        let page = fs::read_to_string(directory.join("performance.md")).unwrap_or_default();
        let (before, rest) = page.split_once(BEGIN).unwrap_or((&page, ""));
        let after = rest.split_once(END).map_or("", |(_, after)| after);
        write("performance.md", format!("{before}{BEGIN}\n{}\n{END}{after}", table::summary(self)))
    }
}
