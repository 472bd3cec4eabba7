//! The test of "never worse": one seeded sequence of steps on a node without nfmend, and on two
//! with it, of which one uses the API.
//!
//! | variable | meaning |
//! | --- | --- |
//! | `NFMEND_TWINS_STEPS` | how many steps each run makes |
//! | `NFMEND_TWINS_SEED` | which steps those are |
//! | `NFMEND_TWINS_REPLAY` | the steps themselves, as a failure prints them |

mod backup;
mod judge;
mod site;
mod step;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::thread;
use std::time::Instant;

use fastrand::Rng;

use self::site::Site;
use self::step::Step;
use crate::scenario::in_modes;
use crate::support::Mode;

in_modes!([iptables legacy nftables]: never_worse);

const USUAL_STEPS: usize = 12;
/// Each try starts three nodes, and may wait for a deadline.
const MAX_TRIES_TO_SHRINK: usize = 12;

fn never_worse(mode: Mode) {
    let replay = std::env::var("NFMEND_TWINS_REPLAY").ok();
    let steps = match &replay {
        Some(json) => serde_json::from_str(json).expect("the steps as a failure printed them"),
        None => random_steps(mode),
    };
    let Err(failed) = play(mode, &steps) else { return };
    let mut steps = steps[..=failed].to_vec();
    if replay.is_none() {
        steps = shrink(steps, |fewer| play(mode, fewer).is_err());
    }
    let json = serde_json::to_string(&steps).expect("JSON");
    panic!("{mode:?} fails; to run it again, set NFMEND_TWINS_REPLAY='{json}'");
}

fn random_steps(mode: Mode) -> Vec<Step> {
    let seed = number("NFMEND_TWINS_SEED", 1) * 4 + mode as usize;
    let mut rng = Rng::with_seed(seed as u64);
    (0..number("NFMEND_TWINS_STEPS", USUAL_STEPS)).map(|_| Step::random(&mut rng)).collect()
}

fn number(variable: &str, default: usize) -> usize {
    let Ok(text) = std::env::var(variable) else { return default };
    text.parse().unwrap_or_else(|_| panic!("{variable} must be a number"))
}

/// Fails with the index of the step after which a node with nfmend was worse.
fn play(mode: Mode, steps: &[Step]) -> Result<(), usize> {
    let mut sites = Site::start_three(mode);
    for (index, step) in steps.iter().enumerate() {
        println!("{mode:?} step {index}: {step:?}");
        catch_unwind(AssertUnwindSafe(|| take(step, &mut sites))).map_err(|_| index)?;
    }
    Ok(())
}

/// The first site is the one without nfmend.
fn take(step: &Step, sites: &mut [Site; 3]) {
    sites[0].write_to_api(step);
    let outcomes = on_each(sites, |site| site.begin(step));
    let begun = Instant::now();
    for (site, outcome) in sites.iter().zip(&outcomes) {
        if outcome.code != outcomes[0].code {
            site.print_log();
            panic!("with nfmend: {outcome:?}\nwithout: {:?}", outcomes[0]);
        }
    }
    if step.disturbs() {
        let [bare, guarded @ ..] = sites;
        on_each(guarded, |site| judge::assert_no_worse(site, bare));
        on_each(sites, |site| site.end(step));
    }
    let [bare, guarded @ ..] = sites;
    let foreign_rules = judge::foreign_rules(bare);
    on_each(guarded, |site| {
        judge::assert_whole(site, &foreign_rules);
        if step.makes_proxy_write() {
            site.let_proxy_recover(begun);
        }
    });
}

/// All at once. A site that fails prints its log.
fn on_each<T: Send>(sites: &mut [Site], work: impl Fn(&mut Site) -> T + Sync) -> Vec<T> {
    let results: Vec<_> = thread::scope(|scope| {
        let threads: Vec<_> = sites.iter_mut().map(|site| scope.spawn(|| work(site))).collect();
        threads.into_iter().map(|thread| thread.join()).collect()
    });
    for (site, _) in sites.iter().zip(&results).filter(|(_, result)| result.is_err()) {
        site.print_log();
    }
    results.into_iter().map(|result| result.unwrap_or_else(|cause| resume_unwind(cause))).collect()
}

/// Drops runs of steps, long ones first, for as long as the rest still fails. The last step stays.
fn shrink<T: Clone>(mut steps: Vec<T>, mut fails: impl FnMut(&[T]) -> bool) -> Vec<T> {
    let (mut length, mut start) = (steps.len() - 1, 0);
    for _ in 0..MAX_TRIES_TO_SHRINK {
        if start + 1 >= steps.len() {
            (length, start) = (length / 2, 0);
        }
        if length == 0 || steps.len() == 1 {
            break;
        }
        let end = (start + length).min(steps.len() - 1);
        let fewer = [&steps[..start], &steps[end..]].concat();
        if fails(&fewer) {
            steps = fewer;
        } else {
            start = end;
        }
    }
    steps
}

#[test]
fn a_failure_shrinks_to_the_steps_that_cause_it() {
    assert_eq!(shrink((0..2000).collect(), |steps| steps.contains(&1999)), [1999]);
    assert_eq!(shrink((0..9).collect(), |steps| steps.contains(&5)), [5, 8]);
}
