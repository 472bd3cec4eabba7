//! Waiting, with deadlines that a loaded machine still meets.

use std::thread::sleep;
use std::time::{Duration, Instant};

const USUAL_SECONDS: f64 = 30.0;
const MIN_TRIES_PER_SECOND: f64 = 4.0;

/// That many seconds, stretched by `NFMEND_TEST_SLOWDOWN`.
pub fn patience(seconds: f64) -> Duration {
    let factor = std::env::var("NFMEND_TEST_SLOWDOWN")
        .map_or(1.0, |text| text.parse().expect("NFMEND_TEST_SLOWDOWN must be a number"));
    Duration::from_secs_f64(seconds * factor)
}

/// Retries until `attempt` succeeds, and fails with its last complaint.
#[track_caller]
pub fn within<T>(seconds: f64, what: &str, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let (start, limit) = (Instant::now(), patience(seconds));
    loop {
        let last_try = start.elapsed() > limit;
        match attempt() {
            Ok(value) => return value,
            Err(complaint) if last_try => panic!("waited {limit:?} for {what}\n{complaint}"),
            Err(_) => sleep((start.elapsed() / 4).clamp(patience(0.01), patience(0.25))),
        }
    }
}

#[track_caller]
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Result<T, String>) -> T {
    within(USUAL_SECONDS, what, attempt)
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    eventually(what, || attempt().ok_or_else(String::new))
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Shows that something does not happen. The time stretches as deadlines do, and also when the
/// machine stalls, since a stall that leaves this check no turns leaves nfmend none either.
#[track_caller]
pub fn holds_for(seconds: f64, what: &str, mut condition: impl FnMut() -> bool) {
    let (start, min_tries) = (Instant::now(), seconds * MIN_TRIES_PER_SECOND);
    for tries in 0u32.. {
        let last_try = start.elapsed() > patience(seconds) && f64::from(tries) >= min_tries;
        assert!(condition(), "after {:?}, no longer true: {what}", start.elapsed());
        if last_try {
            return;
        }
        sleep(patience(0.1));
    }
}
