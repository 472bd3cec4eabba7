//! The results as Markdown.

use std::collections::BTreeMap;

use crate::options::Contender::{Alone, Floor, Nfmend, Replay, Script, Standby};
use crate::options::Damage::{Flush, Rule};
use crate::options::{Contender, Damage, MODES};
use crate::results::{Cost, Outage, Results, Run, median, percentile};

/// With three significant digits or so; a dash for what was not measured.
pub fn figure(value: f64) -> String {
    match value {
        _ if !value.is_finite() => "–".into(),
        0.0 => "0".into(),
        ..1.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => format!("{value:.0}"),
    }
}

fn table(title: &str, columns: &str, rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: String = rows.map(|row| format!("| {} |\n", row.join(" | "))).collect();
    if rows.is_empty() {
        return String::new();
    }
    let rule = "| --- ".repeat(columns.split('|').count());
    format!("### {title}\n\n| {columns} |\n{rule}|\n{rows}\n")
}

fn settings(results: &Results) -> String {
    let mut settings = BTreeMap::<&str, Vec<String>>::new();
    for run in &results.runs {
        settings.entry(&run.setting).or_default().push(format!("{} {}", run.mode, run.size));
    }
    let mut text = String::new();
    for (setting, runs) in &settings {
        let which = if settings.len() > 1 { format!(" ({})", runs.join(", ")) } else { "".into() };
        text += &format!("Measured on {setting}{which}.\n\n");
    }
    text
}

/// The few tables that a user needs.
pub fn summary(results: &Results) -> String {
    let mut text = settings(results);
    text += &table(
        "Median outage after a full flush, in ms",
        "mode | size | kube-proxy alone | script | replay alone | nfmend | nfmend --standby",
        results
            .runs
            .iter()
            .map(|run| medians(run, Flush, &[Alone, Script, Replay, Nfmend, Standby])),
    );
    text += &table(
        "Against the targets (a miss is in bold)",
        "mode | size | outage ÷ replay alone | rules back ÷ floor | lost with `--standby` \
         | repair, busy ÷ quiet | ready, busy ÷ quiet | idle CPU % | RSS ÷ kube-proxy's",
        results.runs.iter().map(main_targets),
    );
    text += &table(
        "Noticing that another program's rule blocks every Service",
        "mode | size | noticed after, ms | idle CPU %",
        results.runs.iter().filter_map(|run| {
            let it = run.tracing.as_ref()?;
            let figures = [it.noticed_ms, it.idle_cpu_percent].map(figure);
            Some([[run.mode.clone(), run.size.to_string()], figures].concat())
        }),
    );
    text += &table(
        "Guarding a Calico-like pod network",
        "rules | ipset members | RSS, MB | idle CPU % | repair, ms | repair ÷ `iptables-restore`",
        results.pod_networks.iter().map(|it| {
            let figures = [it.rss_mb, it.idle_cpu_percent, it.repair_ms, it.repair_ms / it.load_ms];
            [it.rules.to_string(), it.members.to_string()]
                .into_iter()
                .chain(figures.map(figure))
                .collect()
        }),
    );
    text.trim_end().to_owned() + "\n"
}

/// Everything else.
pub fn details(results: &Results) -> String {
    let (mut text, runs) = (settings(results), || results.runs.iter());
    text += &table(
        "Median outage after one lost rule, in ms",
        "mode | size | script | floor | nfmend",
        runs().map(|run| medians(run, Rule, &[Script, Floor, Nfmend])),
    );
    text += &table(
        "The course of a full flush with default settings, in ms",
        "mode | size | traffic back | standby loaded | rules back | floor",
        runs().map(course),
    );
    text += &table(
        "Beside 50 foreign commits a second, in ms",
        "mode | size | repair, quiet | repair, busy | ready, quiet | ready, busy",
        runs().filter_map(|run| {
            let busy = run.busy.as_ref()?;
            let (quiet, repair) = (p50(run, Replay, Flush), median(&busy.outage.outage_ms));
            Some(row(run, [quiet, repair, busy.quiet_ready_ms, busy.ready_ms].map(figure)))
        }),
    );
    text += &table(
        "Against the other targets (a miss is in bold)",
        "mode | size | replay ÷ floor | lost rule ÷ floor | script ÷ flush | script ÷ lost rule \
         | planning ms | sync time ÷ alone | same, standby | handshake, standby ÷ paused",
        runs().map(other_targets),
    );
    for mode in MODES.map(|mode| mode.backend()) {
        let runs = || runs().filter(|run| run.mode == mode);
        text += &table(
            &format!("Outages, {mode}"),
            "size | damage | contender | rounds | p50 ms | p99 ms | failed connections \
             | broken long-lived | reported outage ms | reported recovery ms",
            runs().flat_map(|run| {
                let mut outages: Vec<_> = run.outages.iter().collect();
                outages.sort_by_key(|outage| outage.damage as u8);
                outages.into_iter().map(|outage| outage_row(run, outage))
            }),
        );
        text += &table(
            &format!("Costs, {mode}"),
            "size | process | RSS MB | RSS after repairs | idle CPU % | CPU ms per change \
             | of that, following | kube-proxy's sync ms | handshake µs",
            runs().flat_map(|run| run.costs.iter().map(|cost| cost_row(run, cost))),
        );
    }
    text.trim_end().to_owned() + "\n"
}

fn millis(outage: &Outage, percent: usize) -> String {
    let over = if outage.capped { "> " } else { "" };
    format!("{over}{}", figure(percentile(&outage.outage_ms, percent)))
}

fn row(run: &Run, cells: impl IntoIterator<Item = String>) -> Vec<String> {
    [run.mode.clone(), run.size.to_string()].into_iter().chain(cells).collect()
}

fn medians(run: &Run, damage: Damage, contenders: &[Contender]) -> Vec<String> {
    let outages = contenders.iter().map(|&contender| run.outage(contender, damage));
    row(run, outages.map(|outage| outage.map_or("–".into(), |outage| millis(outage, 50))))
}

fn outage_row(run: &Run, outage: &Outage) -> Vec<String> {
    vec![
        run.size.to_string(),
        outage.damage.label().into(),
        outage.contender.label().into(),
        outage.outage_ms.len().to_string(),
        millis(outage, 50),
        millis(outage, 99),
        format!("{} of {}", outage.failed, outage.connections),
        outage.broken.to_string(),
        figure(median(&outage.reported_outage_ms)),
        figure(median(&outage.reported_ms)),
    ]
}

fn cost_row(run: &Run, cost: &Cost) -> Vec<String> {
    let figures = [
        cost.rss_mb,
        cost.rss_after_mb.unwrap_or(f64::NAN),
        cost.idle_cpu_percent,
        cost.cpu_ms_per_change,
        cost.guard_ms_per_change.unwrap_or(f64::NAN),
        cost.proxy_sync_ms,
        cost.connect_us,
    ];
    let names = [run.size.to_string(), cost.contender.label().into()];
    names.into_iter().chain(figures.map(figure)).collect()
}

fn p50(run: &Run, contender: Contender, damage: Damage) -> f64 {
    run.outage(contender, damage).map_or(f64::NAN, |outage| median(&outage.outage_ms))
}

fn cost(run: &Run, contender: Contender, field: fn(&Cost) -> f64) -> f64 {
    run.cost(contender).map_or(f64::NAN, field)
}

fn over_alone(run: &Run, contender: Contender, field: fn(&Cost) -> f64) -> f64 {
    cost(run, contender, field) / cost(run, Alone, field)
}

fn judged(value: f64, is_miss: bool) -> String {
    match value.is_finite() {
        true if is_miss => format!("**{value:.2}**"),
        true => format!("{value:.2}"),
        false => figure(value),
    }
}

fn at_most(value: f64, limit: f64) -> String {
    judged(value, value > limit)
}

fn at_least(value: f64, limit: f64) -> String {
    judged(value, value < limit)
}

/// A merge with other people's rules needs one read of a legacy table, which the floor skips.
fn over_floor(run: &Run, millis: f64, damage: Damage) -> String {
    let floor = p50(run, Floor, damage) + run.legacy_read_ms.unwrap_or(0.0);
    at_most(millis / floor, if run.legacy_read_ms.is_some() { 1.5 } else { 1.25 })
}

/// How long the standby took to load after a full flush, if most rounds raised it.
fn standby_load_ms(run: &Run) -> Option<f64> {
    let flush = run.outage(Nfmend, Flush)?;
    (2 * flush.carried > flush.outage_ms.len()).then(|| median(&flush.reported_outage_ms))
}

/// The probe cannot see a repair behind the standby, so the incidents tell how much later it was.
fn rules_back_ms(run: &Run) -> f64 {
    run.outage(Nfmend, Flush).map_or(f64::NAN, |flush| {
        median(&flush.outage_ms) + median(&flush.reported_ms) - median(&flush.reported_outage_ms)
    })
}

fn course(run: &Run) -> Vec<String> {
    let loaded = standby_load_ms(run).unwrap_or(f64::NAN);
    row(
        run,
        [p50(run, Nfmend, Flush), loaded, rules_back_ms(run), p50(run, Floor, Flush)].map(figure),
    )
}

fn main_targets(run: &Run) -> Vec<String> {
    let (endpoints, replay) = (run.size.services * run.size.endpoints, p50(run, Replay, Flush));
    let max_share_of_replay = match run.mode.as_str() {
        "nftables" if endpoints >= 500 => 0.35,
        "iptables-nft" if endpoints >= 500 => 0.4,
        _ => 1.1,
    };
    // On legacy iptables an incident's clock starts at the last clean poll, before the damage, so
    // its figure for the standby's load would allow too much.
    let standby_allowance =
        if run.legacy_read_ms.is_some() { 0.0 } else { standby_load_ms(run).unwrap_or(0.0) };
    let kept_up = run.outages.iter().filter(|outage| outage.contender == Standby);
    let lost = kept_up.map(|outage| outage.failed + outage.broken).reduce(|a, b| a + b);
    let (busy_repair, busy_ready) = run.busy.as_ref().map_or((f64::NAN, f64::NAN), |busy| {
        (median(&busy.outage.outage_ms) / replay, busy.ready_ms / busy.quiet_ready_ms)
    });
    let idle = cost(run, Nfmend, |cost| cost.idle_cpu_percent);
    let rss = over_alone(run, Nfmend, |cost| cost.rss_mb.max(cost.rss_after_mb.unwrap_or(0.0)));
    let cells = [
        at_most(p50(run, Nfmend, Flush) / replay, max_share_of_replay),
        over_floor(run, rules_back_ms(run) - standby_allowance, Flush),
        lost.map_or("–".into(), |lost| if lost == 0 { "0".into() } else { format!("**{lost}**") }),
        at_most(busy_repair, 1.5),
        at_most(busy_ready, 2.0),
        at_most(idle, if run.legacy_read_ms.is_some() { 0.5 } else { 0.1 }),
        at_most(rss, if endpoints <= 500 { 0.4 } else { 0.75 }),
    ];
    row(run, cells)
}

fn other_targets(run: &Run) -> Vec<String> {
    let is_large = run.size.services * run.size.endpoints >= 5000 && run.legacy_read_ms.is_none();
    let planning = run.outage(Replay, Flush).map_or(f64::NAN, |one| median(&one.planning_ms));
    let cells = [
        over_floor(run, p50(run, Replay, Flush), Flush),
        over_floor(run, p50(run, Nfmend, Rule), Rule),
        at_least(p50(run, Script, Flush) / p50(run, Nfmend, Flush), 1.0),
        at_least(p50(run, Script, Rule) / p50(run, Nfmend, Rule), if is_large { 7.0 } else { 1.0 }),
        at_most(planning, (p50(run, Floor, Flush) / 10.0).max(1.0)),
        at_most(over_alone(run, Nfmend, |cost| cost.proxy_sync_ms), 1.25),
        at_most(over_alone(run, Standby, |cost| cost.proxy_sync_ms), 1.25),
        at_most(cost(run, Standby, |cost| cost.standby_connect_ratio.unwrap_or(f64::NAN)), 1.1),
    ];
    row(run, cells)
}
