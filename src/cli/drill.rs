//! `nfmend drill` and `nfmend demo`.

use std::io::{self, IsTerminal, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::builder::PossibleValuesParser;
use clap::value_parser;
use indicatif::{ProgressBar, ProgressStyle};

use crate::config::duration;
use crate::daemon::control::client;
use crate::drill::prompt;
use crate::drill::report::{LEGEND, Outcome, Report, Skipped};
use crate::drill::rollback_helper::{self, RollbackHelper};
use crate::drill::rounds::Rounds;
use crate::drill::scenario::{Scenario, Unfit};

const ALL: &str = "all";

#[derive(clap::Args)]
pub struct Args {
    /// What to break; `all` is every scenario that fits this node
    #[arg(value_name = "SCENARIO", default_value = "flush-nat", value_parser = names())]
    scenarios: Vec<String>,
    /// Name the scenarios and exit
    #[arg(long)]
    list: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    /// The TCP address to connect to [default: a cluster IP from this node's rules]
    #[arg(long, value_name = "ADDR")]
    probe: Option<SocketAddr>,
    /// Connections a second
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = value_parser!(u32).range(10..=5000))]
    rate: u32,
    /// How often to run each scenario
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..=10_000))]
    rounds: u32,
    /// Fail if any recovery takes longer
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    max_recovery: Option<Duration>,
    /// How long to wait for a repair before undoing the damage and failing
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration::parse)]
    timeout: Duration,
    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,
    #[arg(long, hide = true)]
    rollback_helper: bool,
    #[arg(long, hide = true)]
    prompt: bool,
}

fn names() -> PossibleValuesParser {
    Scenario::ALL.iter().map(|scenario| scenario.label()).chain([ALL]).collect::<Vec<_>>().into()
}

pub fn demo() -> anyhow::Result<ExitCode> {
    super::verdict(crate::drill::demo::run(&mut io::stdout())?, Ok(()))
}

pub fn run(args: Args, state_dir: &Path) -> anyhow::Result<ExitCode> {
    if args.rollback_helper {
        return rollback_helper::serve().map(|()| ExitCode::SUCCESS);
    }
    if args.prompt {
        return prompt::serve().map(|()| ExitCode::SUCCESS);
    }
    if args.list {
        return list(args.json).map(|()| ExitCode::SUCCESS);
    }
    let has_daemon = ensure_repairing(state_dir)?;
    let named = |name: &str| args.scenarios.iter().any(|given| given == name);
    let wanted = Scenario::ALL.iter().filter(|scenario| named(ALL) || named(scenario.label()));
    let mut rollback_helper = RollbackHelper::start()?;
    let agenda = rollback_helper.plan(wanted.copied().collect(), args.probe)?;
    let (mut planned, mut skipped) = (Vec::new(), Vec::new());
    let mut has_refused = false;
    for (scenario, command) in agenda.scenarios {
        match command {
            Ok(command) => planned.push((scenario, command)),
            Err(Unfit::Unavailable(reason)) => skipped.push(Skipped { scenario, reason }),
            Err(Unfit::Refused(reason)) => {
                ensure!(!named(scenario.label()), "will not run {scenario}: {reason}");
                has_refused = true;
                skipped.push(Skipped { scenario, reason });
            }
        }
    }
    show_plan(&args, agenda.probe, &planned, &skipped, has_daemon)
        .context("cannot show the plan")?;

    let scenarios = if planned.is_empty() {
        ensure!(!has_refused, "no scenario fits this node");
        Vec::new()
    } else {
        if !args.yes {
            confirm()?;
        }
        let journal = has_daemon.then_some(state_dir);
        let mut rounds =
            Rounds::start(rollback_helper, agenda.probe, args.rate, args.timeout, journal)?;
        run_all(&args, state_dir, &mut rounds, planned)?
    };
    let report = Report {
        passed: scenarios.iter().all(|outcome| outcome.passed),
        probe: agenda.probe,
        rate: args.rate,
        max_recovery_seconds: args.max_recovery.map(|limit| limit.as_secs_f64()),
        scenarios,
        skipped,
    };
    if args.json {
        // The verdict matters even if nobody reads the report.
        let _ = writeln!(io::stdout(), "{}", serde_json::to_string(&report)?);
    }
    Ok(if report.passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Says whether a daemon answers. One that repairs nothing would turn each round into an outage.
fn ensure_repairing(state_dir: &Path) -> anyhow::Result<bool> {
    let Ok(daemon) = client::status(state_dir) else { return Ok(false) };
    ensure!(
        !daemon.guard.audit,
        "will not drill: nfmend is in audit mode, and would not repair the damage; \
         set `audit = false` and run the daemon without --audit"
    );
    ensure!(
        daemon.guard.paused_seconds_left.is_none(),
        "will not drill: nfmend is paused, and would not repair the damage; \
         wait for the pause to end, or run `nfmend resume`"
    );
    Ok(true)
}

fn list(json: bool) -> anyhow::Result<()> {
    let entry = |one: &Scenario| serde_json::json!({"scenario": one, "summary": one.summary()});
    if json {
        let all: Vec<_> = Scenario::ALL.iter().map(entry).collect();
        return Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&all)?)?);
    }
    let line = |one: &Scenario| writeln!(io::stdout(), "{one:<18}{}", one.summary());
    Ok(Scenario::ALL.iter().try_for_each(line)?)
}

fn show_plan(
    args: &Args,
    probe: SocketAddr,
    planned: &[(Scenario, String)],
    skipped: &[Skipped],
    has_daemon: bool,
) -> io::Result<()> {
    let mut out = io::stderr();
    if planned.is_empty() {
        writeln!(out, "Nothing is drilled on this node:")?;
    } else {
        let rounds = args.rounds;
        writeln!(out, "This drill damages this node's live rules, {rounds} times with each of:")?;
    }
    for (scenario, command) in planned {
        writeln!(out, "  {scenario:<18}{command}")?;
    }
    for Skipped { scenario, reason } in skipped {
        writeln!(out, "  {scenario:<18}skipped: {reason}")?;
    }
    if planned.is_empty() {
        return Ok(());
    }
    writeln!(out, "It opens {} connections a second to {probe}.", args.rate)?;
    writeln!(
        out,
        "Real connections can fail too, and other people's rules in those tables, firewalls included,\n\
         are gone until the repair. After that, or after {}, the drill puts back what is missing.",
        humantime::format_duration(args.timeout)
    )?;
    if has_daemon {
        return Ok(());
    }
    writeln!(
        out,
        "No nfmend daemon answers: expect each scenario to cause an outage of that length."
    )
}

fn confirm() -> anyhow::Result<()> {
    ensure!(io::stdin().is_terminal(), "there is no terminal to ask on; pass --yes to go ahead");
    ensure!(super::agrees("Go ahead?").context("cannot ask")?, "nothing was changed");
    Ok(())
}

fn run_all(
    args: &Args,
    state_dir: &Path,
    rounds: &mut Rounds,
    planned: Vec<(Scenario, String)>,
) -> anyhow::Result<Vec<Outcome>> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}, {eta} left")?;
    let progress =
        ProgressBar::new(planned.len() as u64 * u64::from(args.rounds)).with_style(style);
    // With --json this is the progress. A reader that leaves must not turn a failure into a pass.
    let say = |line: String| {
        let _ = progress.suspend(|| match args.json {
            true => writeln!(io::stderr(), "{line}"),
            false => writeln!(io::stdout(), "{line}"),
        });
    };
    say(format!("\n{LEGEND}"));
    let mut outcomes = Vec::new();
    for (scenario, command) in planned {
        progress.set_message(scenario.label());
        say(format!("\n{scenario}"));
        let mut results = Vec::new();
        for number in 1..=args.rounds {
            // Someone may have paused the daemon since the last round.
            let round = ensure_repairing(state_dir).and_then(|_| rounds.run(scenario));
            let round = round.inspect_err(|_| progress.finish_and_clear())?;
            say(format!("{number:>4} {round}"));
            let recovered = round.recovery_seconds.is_some();
            results.push(round);
            // Another round would only be another outage.
            progress.inc(if recovered { 1 } else { (args.rounds - number + 1).into() });
            if !recovered {
                break;
            }
        }
        let outcome = Outcome::judge(scenario, command, results, args.max_recovery);
        say(outcome.to_string());
        outcomes.push(outcome);
    }
    progress.finish_and_clear();
    Ok(outcomes)
}
