//! Chooses the series of a scrape. Nearly all that could exist stay at zero for ever, since a node
//! uses few of the back ends and owners, so those are left out until they count something.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use prometheus::proto::{Counter, Histogram, Metric, MetricFamily, MetricType};
use xxhash_rust::xxh3::Xxh3;

use super::health::{has_objects, read_error};
use crate::model::status::Status;
use crate::model::update::Source;
use crate::model::{HashMap, HashSet};

/// A scrape with more has no room for the counters that are still at zero.
const MAX_SERIES: usize = 250;
const MAX_SCRAPERS: usize = 16;
/// Prometheus takes a series for gone after this long without a sample.
const MAX_SCRAPE_INTERVAL: Duration = Duration::from_secs(300);

/// The back ends and owners that this node uses.
#[derive(Default)]
pub struct InUse {
    /// Each back end and owner that has ever had objects, or has not been known to be in sync.
    pairs: BTreeSet<(&'static str, String)>,
    /// The back end of the owner with the most objects.
    fullest: Option<&'static str>,
}

impl InUse {
    pub fn update(&mut self, status: &Status) {
        for entry in &status.owners {
            if has_objects(entry) || !entry.in_sync || read_error(status, entry.backend).is_some() {
                self.pairs.insert((entry.backend.label(), entry.owner.clone()));
            }
        }
        let fullest = status.owners.iter().max_by_key(|it| it.objects.values().sum::<usize>());
        self.fullest = fullest.map(|entry| entry.backend.label());
    }

    /// Leaves the series that have counted something, and if there is room those that are likely to.
    pub fn prune(&self, families: &mut [MetricFamily]) {
        for family in families.iter_mut() {
            self.prune_family(family, !family.name().contains("_drill_"));
        }
        if families.iter().map(series_count).sum::<usize>() > MAX_SERIES {
            for family in families {
                self.prune_family(family, family.get_field_type() == MetricType::GAUGE);
            }
        }
    }

    /// One series always stays, so that a query by the metric's name alone has a result.
    fn prune_family(&self, family: &mut MetricFamily, keeps_uncounted: bool) {
        let kind = family.get_field_type();
        let all = family.take_metric();
        let last_resort = all.iter().find(|it| self.names(it, kind)).or(all.first()).cloned();
        let mut kept = all;
        kept.retain(|series| has_counted(series) || keeps_uncounted && self.names(series, kind));
        if kept.is_empty() {
            kept.extend(last_resort);
        }
        family.set_metric(kept);
    }

    /// Whether the labels of `series` name only what is in use.
    fn names(&self, series: &Metric, kind: MetricType) -> bool {
        let Some(backend) = label(series, "backend") else { return true };
        if kind == MetricType::HISTOGRAM {
            // Each takes 21 series.
            return self.fullest == Some(backend)
                && label(series, "source").is_none_or(|source| source == Source::Event.label());
        }
        let owner = label(series, "owner");
        self.pairs.iter().any(|pair| pair.0 == backend && owner.is_none_or(|it| it == pair.1))
    }
}

fn label<'a>(series: &'a Metric, name: &str) -> Option<&'a str> {
    series.get_label().iter().find(|label| label.name() == name).map(|label| label.value())
}

fn series_count(family: &MetricFamily) -> usize {
    let lines = family.get_metric().iter().map(|it| match it.get_histogram().get_bucket().len() {
        0 => 1,
        // With `+Inf`, the sum and the count.
        buckets => buckets + 3,
    });
    lines.sum()
}

fn has_counted(series: &Metric) -> bool {
    series.get_counter().get_value() > 0.0 || series.get_histogram().get_sample_count() > 0
}

/// What each Prometheus server has been shown. `increase()` misses the first event of a series that
/// begins above zero, so a server gets each series at zero once, and its value a scrape later.
pub struct Scrapers {
    started: Instant,
    last_scrapes: HashMap<IpAddr, (Instant, HashSet<u64>)>,
}

impl Scrapers {
    pub fn new(now: Instant) -> Self {
        Self { started: now, last_scrapes: HashMap::default() }
    }

    /// Sets to zero the counters and histograms that `scraper` has not seen yet.
    pub fn begin_at_zero(&mut self, scraper: IpAddr, families: &mut [MetricFamily], now: Instant) {
        self.last_scrapes.retain(|_, (at, _)| now - *at < MAX_SCRAPE_INTERVAL);
        // A server that turns up later may have moved, and would take a zero for a reset.
        let is_young = now - self.started < MAX_SCRAPE_INTERVAL;
        let has_room = self.last_scrapes.len() < MAX_SCRAPERS;
        let before = match self.last_scrapes.remove(&scraper) {
            Some((_, seen)) => Some(seen),
            None if has_room => is_young.then(HashSet::default),
            None => return,
        };
        let mut seen = HashSet::default();
        for family in families.iter_mut().filter(|it| it.get_field_type() != MetricType::GAUGE) {
            let name = family.name().to_owned();
            for series in family.mut_metric() {
                let id = identity(&name, series);
                if before.as_ref().is_some_and(|before| !before.contains(&id)) {
                    set_to_zero(series);
                }
                seen.insert(id);
            }
        }
        self.last_scrapes.insert(scraper, (now, seen));
    }
}

fn identity(name: &str, series: &Metric) -> u64 {
    let mut hash = Xxh3::new();
    for part in series.get_label().iter().map(|label| label.value()).chain([name]) {
        hash.update(part.as_bytes());
        hash.update(&[0]);
    }
    hash.digest()
}

fn set_to_zero(series: &mut Metric) {
    let mut buckets = series.get_histogram().get_bucket().to_vec();
    buckets.iter_mut().for_each(|bucket| bucket.set_cumulative_count(0));
    let mut histogram = Histogram::default();
    histogram.set_bucket(buckets);
    series.set_histogram(histogram);
    series.set_counter(Counter::default());
}

#[cfg(test)]
mod tests {
    use prometheus::core::Collector;
    use prometheus::{IntCounterVec, Opts};

    use super::*;

    #[test]
    fn each_server_sees_a_new_series_at_zero_once_and_never_a_false_reset() {
        let counters = IntCounterVec::new(Opts::new("n", "n"), &["writer"]).unwrap();
        let start = Instant::now();
        let mut scrapers = Scrapers::new(start);
        let mut scrape = |host: u8, seconds| {
            let (mut families, now) = (counters.collect(), start + Duration::from_secs(seconds));
            scrapers.begin_at_zero([192, 0, 2, host].into(), &mut families, now);
            families[0].get_metric().iter().map(|it| it.get_counter().get_value()).sum::<f64>()
        };
        counters.with_label_values(&["early"]).inc();
        assert_eq!([scrape(1, 1), scrape(1, 200), scrape(1, 400)], [0.0, 1.0, 1.0]);
        assert_eq!(scrape(2, 400), 1.0);
        counters.with_label_values(&["late"]).inc();
        assert_eq!([scrape(1, 410), scrape(1, 420)], [1.0, 2.0]);
        assert_eq!([scrape(2, 410), scrape(2, 420)], [1.0, 2.0]);
    }
}
