//! What to measure, and for how long.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::support::{Mode, damage};

/// Measures outages and costs beside a real kube-proxy, and redraws the table and the chart.
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench")]
pub struct Options {
    #[arg(long, value_delimiter = ',', default_value = "services,pod-network,paths")]
    parts: Vec<Part>,
    #[arg(long, value_delimiter = ',', value_parser = mode)]
    #[arg(default_value = "iptables-nft,nftables,iptables-legacy")]
    pub modes: Vec<Mode>,
    /// Services x endpoints.
    #[arg(long, value_delimiter = ',', value_parser = size)]
    #[arg(default_value = "100x10,1000x10")]
    pub sizes: Vec<Size>,
    #[arg(long, value_delimiter = ',', default_value = "alone,script,floor,replay,nfmend,standby")]
    pub contenders: Vec<Contender>,
    #[arg(long, value_delimiter = ',', default_value = "flush")]
    pub damages: Vec<Damage>,
    /// The most rounds for one contender and damage.
    #[arg(long, default_value = "100", value_parser = clap::value_parser!(u16).range(1..))]
    pub rounds: u16,
    /// After three rounds, no further one starts this long after the first.
    #[arg(long, value_parser = humantime::parse_duration, default_value = "3s")]
    pub budget: Duration,
    /// How long to wait for kube-proxy alone.
    #[arg(long, value_parser = humantime::parse_duration, default_value = "1s")]
    pub cap: Duration,
    /// How long to measure idle processor use.
    #[arg(long, value_parser = humantime::parse_duration, default_value = "6s")]
    pub idle: Duration,
    /// Endpoint changes for the cost of churn.
    #[arg(long, default_value = "7")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub changes: u16,
    /// Keeps earlier results for the modes and sizes that this run leaves out.
    #[arg(long)]
    pub keep: bool,
    /// The directory of performance.json and of the page and the chart made from it.
    #[arg(long, default_value = "docs")]
    pub out: PathBuf,
    /// Measures nothing; only redraws from performance.json.
    #[arg(long)]
    pub render_only: bool,
    #[arg(long, hide = true)]
    pub bench: bool,
}

/// From this many endpoints a round takes many seconds, so only the outage is measured.
const MIN_HUGE_ENDPOINTS: usize = 20_000;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Part {
    Services,
    PodNetwork,
    /// With `services`: repair and start-up beside another program's commits.
    Busy,
    Paths,
}

impl Options {
    pub fn measures_part(&self, part: Part) -> bool {
        !self.render_only && self.parts.contains(&part)
    }

    /// Legacy iptables has no generation that a neighbour's commits could move.
    pub fn measures_busy(&self, mode: Mode) -> bool {
        self.measures_part(Part::Busy)
            && mode != Mode::IptablesLegacy
            && self.contenders.contains(&Contender::Replay)
    }

    /// The kinds of damage to try on a contender.
    pub fn damages_for(&self, contender: Contender, mode: Mode, size: Size) -> Vec<Damage> {
        use Contender::{Alone, Floor, Nfmend, Replay, Standby};
        let mut damages = self.damages.clone();
        damages.retain(|damage| match damage {
            Damage::Flush if size.is_huge() => matches!(contender, Replay | Nfmend),
            _ if size.is_huge() => false,
            Damage::Flush => contender != Floor || size.is_large(),
            Damage::Rule => !matches!(contender, Alone | Standby),
            // These two only test the standby. In nftables mode they are the full flush again.
            Damage::Wipe => matches!(contender, Nfmend | Standby) && mode != Mode::Nftables,
            Damage::Ruleset => matches!(contender, Nfmend | Standby) && mode == Mode::IptablesNft,
        });
        damages
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Size {
    pub services: usize,
    pub endpoints: usize,
}

impl Size {
    /// Below this size, fixed costs and the probe's 1 ms steps decide a ratio.
    pub fn is_large(self) -> bool {
        self.services * self.endpoints >= 10_000
    }

    pub fn is_huge(self) -> bool {
        self.services * self.endpoints >= MIN_HUGE_ENDPOINTS
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}×{}", self.services, self.endpoints)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Contender {
    Alone,
    Script,
    Floor,
    Replay,
    Nfmend,
    Standby,
}

impl Contender {
    pub fn label(self) -> &'static str {
        match self {
            Self::Alone => "kube-proxy alone",
            Self::Script => "script",
            Self::Floor => "floor",
            Self::Replay => "replay alone",
            Self::Nfmend => "nfmend",
            Self::Standby => "nfmend --standby",
        }
    }

    /// Whether its standby is up on a healthy node.
    pub fn keeps_standby_up(self, mode: Mode) -> bool {
        self == Self::Standby || self == Self::Nfmend && mode != Mode::Nftables
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Damage {
    Flush,
    Rule,
    Wipe,
    Ruleset,
}

impl Damage {
    pub fn label(self) -> &'static str {
        match self {
            Self::Flush => "full flush",
            Self::Rule => "one lost rule",
            Self::Wipe => "wipe of all tables",
            Self::Ruleset => "nft flush ruleset",
        }
    }

    pub fn script(self, mode: Mode) -> &'static str {
        match self {
            Self::Flush => mode.flush(),
            Self::Rule => damage::lose_one_rule(mode),
            Self::Wipe => damage::wipe(mode),
            Self::Ruleset => "nft flush ruleset",
        }
    }
}

pub const MODES: [Mode; 3] = [Mode::IptablesNft, Mode::Nftables, Mode::IptablesLegacy];

fn mode(text: &str) -> Result<Mode, String> {
    let found = MODES.into_iter().find(|mode| mode.backend() == text);
    found.ok_or_else(|| format!("choose from {}", MODES.map(Mode::backend).join(", ")))
}

fn size(text: &str) -> Result<Size, &'static str> {
    let parsed = text.split_once(['x', '×']).and_then(|(services, endpoints)| {
        Some(Size { services: services.parse().ok()?, endpoints: endpoints.parse().ok()? })
    });
    let fits = |size: &Size| (1..=60_000).contains(&size.services.saturating_mul(size.endpoints));
    parsed.filter(fits).ok_or("write it as 100x5, with 1 to 60,000 endpoints in all")
}
