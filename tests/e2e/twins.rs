//! The test of "never worse": one seeded sequence of steps on two nodes, of which one has nfmend.
//!
//! | variable | meaning |
//! | --- | --- |
//! | `NFMEND_TWINS_STEPS` | how many steps each run makes |
//! | `NFMEND_TWINS_SEED` | which steps those are |
//! | `NFMEND_TWINS_REPLAY` | the steps themselves, as a failure prints them |

mod judge;
mod site;
mod step;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use fastrand::Rng;

use self::site::Site;
use self::step::Step;
use crate::scenario::in_modes;
use crate::support::Mode;

in_modes!([iptables legacy nftables]: with_the_api, without_the_api);

const USUAL_STEPS: usize = 6;
/// Each try starts two nodes, and may wait for a deadline.
const MAX_TRIES_TO_SHRINK: usize = 12;

#[derive(Clone, Copy, Debug)]
struct Run {
    mode: Mode,
    has_api: bool,
}

fn with_the_api(mode: Mode) {
    check(Run { mode, has_api: true });
}

fn without_the_api(mode: Mode) {
    check(Run { mode, has_api: false });
}

fn check(run: Run) {
    let replay = std::env::var("NFMEND_TWINS_REPLAY").ok();
    let steps = match &replay {
        Some(json) => serde_json::from_str(json).expect("the steps as a failure printed them"),
        None => random_steps(run),
    };
    let Err(failed) = play(run, &steps) else { return };
    let mut steps = steps[..=failed].to_vec();
    if replay.is_none() {
        steps = shrink(steps, |fewer| play(run, fewer).is_err());
    }
    let json = serde_json::to_string(&steps).expect("JSON");
    panic!("{run:?} fails; to run it again, set NFMEND_TWINS_REPLAY='{json}'");
}

fn random_steps(run: Run) -> Vec<Step> {
    let seed =
        number("NFMEND_TWINS_SEED", 1) * 8 + run.mode as usize * 2 + usize::from(run.has_api);
    let mut rng = Rng::with_seed(seed as u64);
    (0..number("NFMEND_TWINS_STEPS", USUAL_STEPS)).map(|_| Step::random(&mut rng)).collect()
}

fn number(variable: &str, default: usize) -> usize {
    let Ok(text) = std::env::var(variable) else { return default };
    text.parse().unwrap_or_else(|_| panic!("{variable} must be a number"))
}

/// Fails with the index of the step after which the node with nfmend was worse.
fn play(run: Run, steps: &[Step]) -> Result<(), usize> {
    let (mut guarded, mut bare) = (Site::start(run.mode), Site::start(run.mode));
    guarded.add_nfmend(run.has_api);
    for (index, step) in steps.iter().enumerate() {
        println!("{run:?} step {index}: {step:?}");
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let (ours, theirs) = on_both(&mut guarded, &mut bare, |site| site.begin(step));
            assert_eq!(ours.code, theirs.code, "with nfmend: {ours:?}\nwithout: {theirs:?}");
            judge::assert_no_worse(&mut guarded, &bare);
            if step.disturbs() {
                on_both(&mut guarded, &mut bare, |site| site.end(step));
                judge::assert_no_worse(&mut guarded, &bare);
            }
        }));
        if outcome.is_err() {
            guarded.print_log();
            return Err(index);
        }
    }
    Ok(())
}

fn on_both<T: Send>(
    one: &mut Site,
    other: &mut Site,
    work: impl Fn(&mut Site) -> T + Sync,
) -> (T, T) {
    thread::scope(|scope| {
        let second = scope.spawn(|| work(other));
        (work(one), second.join().expect("the node without nfmend"))
    })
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
