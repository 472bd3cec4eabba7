//! What a client saw, as figures and as a picture. No I/O.

use std::time::{Duration, Instant};

pub const LEGEND: &str = ". all connected   x some failed   X all failed";

/// One connection that the probe tried to open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attempt {
    pub at: Instant,
    pub connected: bool,
}

#[derive(Clone, Debug)]
pub struct Traffic {
    /// In the order in which they began.
    pub attempts: Vec<Attempt>,
    pub interval: Duration,
}

impl Traffic {
    pub fn failed(&self) -> usize {
        self.attempts.iter().filter(|attempt| !attempt.connected).count()
    }

    /// From the first failed attempt to the attempt that follows the last one.
    pub fn outage(&self) -> Duration {
        let failed = |attempt: &Attempt| !attempt.connected;
        let (first, last) =
            (self.attempts.iter().position(failed), self.attempts.iter().rposition(failed));
        let Some((first, last)) = first.zip(last) else { return Duration::ZERO };
        let after = self.attempts.get(last + 1).map(|attempt| attempt.at);
        after.unwrap_or(self.attempts[last].at + self.interval) - self.attempts[first].at
    }

    /// A strip that begins just before the outage, at a scale that fits it, and that scale.
    pub fn around_outage(&self, width: u32) -> (String, Duration) {
        let Some(first) = self.attempts.first() else { return (String::new(), self.interval) };
        let needed = (self.outage() * 3 / 2 / width).max(self.interval * 2);
        let mut round = (0..5).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
        let step = round.find(|&millis| Duration::from_millis(millis) >= needed);
        let step = step.map_or(needed, Duration::from_millis);
        let failure = self.attempts.iter().find(|attempt| !attempt.connected);
        let start = failure.and_then(|attempt| attempt.at.checked_sub(step * 5));
        (self.strip(start.map_or(first.at, |start| start.max(first.at)), step, width), step)
    }

    /// One character for each `step` after `start`; blank where nothing was tried.
    pub fn strip(&self, start: Instant, step: Duration, width: u32) -> String {
        let before = |cell| self.attempts.partition_point(|one| one.at < start + step * cell);
        let cell = |cell| {
            let attempts = &self.attempts[before(cell)..before(cell + 1)];
            match attempts.iter().filter(|attempt| attempt.connected).count() {
                _ if attempts.is_empty() => ' ',
                0 => 'X',
                connected if connected < attempts.len() => 'x',
                _ => '.',
            }
        };
        (0..width).map(cell).collect::<String>().trim_end().to_owned()
    }
}

/// By nearest rank, so that it is always one of the values.
pub fn percentile(values: &[f64], percent: usize) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1)).copied()
}

pub fn show_seconds(seconds: f64) -> String {
    if seconds < 1.0 { format!("{:.1} ms", seconds * 1e3) } else { format!("{seconds:.2} s") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outage_spans_its_first_and_last_failure() {
        let (start, interval) = (Instant::now(), Duration::from_millis(1));
        let attempt = |(c, at)| Attempt { at: start + interval * at, connected: c == '.' };
        let attempts = "...XXX.X..".chars().zip(0u32..).map(attempt).collect();
        let traffic = Traffic { attempts, interval };
        assert_eq!((traffic.failed(), traffic.outage()), (4, interval * 5));
        assert_eq!(traffic.strip(start, interval * 2, 9), ".xXx.");
    }

    #[test]
    fn percentiles_are_values_that_were_measured() {
        let values = [3.0, 1.0, 4.0, 2.0];
        assert_eq!((percentile(&values, 50), percentile(&values, 99)), (Some(2.0), Some(4.0)));
        assert_eq!(percentile(&[], 50), None);
    }
}
