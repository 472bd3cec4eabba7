//! The results as Markdown.

use std::collections::BTreeMap;

use crate::options::Contender::{Alone, Floor, Nfmend, Replay, Script, Standby};
use crate::options::Damage::Flush;
use crate::options::{Contender, Damage, Size};
use crate::results::{Cost, Results, Run, median};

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

/// The published tables. Every other figure is in `performance.json` only.
pub fn summary(results: &Results) -> String {
    let mut text = settings(results);
    text += &table(
        "After a full flush: the median outage, in ms",
        "mode | size | script | replay alone | nfmend | nfmend --standby | rules back \
         | connections lost by default",
        results.runs.iter().filter(|run| run.outage(Nfmend, Flush).is_some()).map(outages),
    );
    text += &table(
        "Against the targets (a miss is in bold)",
        "mode | size | outage ÷ replay | CPU per change ÷ kube-proxy's | CPU per repair, ms \
         | connection rate, standby up ÷ down | RSS ÷ kube-proxy's | idle CPU % | block noticed, ms",
        results.runs.iter().filter(|run| !run.costs.is_empty()).map(targets),
    );
    text += &table(
        "At ten times the size",
        "mode | size | CPU per repair ÷ that at a tenth | rules back ÷ floor",
        results.runs.iter().filter_map(|run| growth(results, run)),
    );
    text += &table(
        "Beside 50 foreign commits a second",
        "mode | size | repair, busy ÷ quiet | ready, busy ÷ quiet",
        results.runs.iter().filter_map(beside_commits),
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
    text += &table(
        "Routes and neighbours back after a tunnel has gone down and up",
        "nodes | repair, ms | repair ÷ `ip -batch`",
        results.paths.iter().map(|it| {
            vec![it.nodes.to_string(), figure(it.repair_ms), figure(it.repair_ms / it.batch_ms)]
        }),
    );
    text.trim_end().to_owned() + "\n"
}

fn row(run: &Run, cells: impl IntoIterator<Item = String>) -> Vec<String> {
    [run.mode.clone(), run.size.to_string()].into_iter().chain(cells).collect()
}

fn p50(run: &Run, contender: Contender, damage: Damage) -> f64 {
    run.outage(contender, damage).map_or(f64::NAN, |outage| median(&outage.outage_ms))
}

fn cost(run: &Run, contender: Contender, field: fn(&Cost) -> f64) -> f64 {
    run.cost(contender).map_or(f64::NAN, field)
}

fn over_alone(run: &Run, field: fn(&Cost) -> f64) -> f64 {
    cost(run, Nfmend, field) / cost(run, Alone, field)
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

fn repair_cpu_ms(run: &Run) -> f64 {
    run.outage(Nfmend, Flush).and_then(|outage| outage.cpu_ms).unwrap_or(f64::NAN)
}

fn outages(run: &Run) -> Vec<String> {
    let times = [Script, Replay, Nfmend, Standby].map(|it| figure(p50(run, it, Flush)));
    let default = run.outage(Nfmend, Flush).into_iter().flat_map(|flush| {
        let (lost, all) = (flush.failed + flush.broken, flush.connections);
        let mark = if lost > 0 && run.mode != "nftables" { "**" } else { "" };
        [figure(median(&flush.reported_ms)), format!("{mark}{lost}{mark} of {all}")]
    });
    row(run, times.into_iter().chain(default))
}

fn targets(run: &Run) -> Vec<String> {
    let is_legacy = run.legacy_read_ms.is_some();
    let if_large = if run.size.is_large() { 1.0 } else { f64::INFINITY };
    let per_change = over_alone(run, |cost| cost.cpu_ms_per_change);
    let handshake = run.costs.iter().find_map(|cost| cost.standby_connect_ratio);
    let rate = 1.0 / handshake.unwrap_or(f64::NAN);
    let rss = over_alone(run, |cost| cost.rss_mb.max(cost.rss_after_mb.unwrap_or(0.0)));
    let cells = [
        at_most(p50(run, Nfmend, Flush) / p50(run, Replay, Flush), 0.2),
        at_most(per_change, if_large * if is_legacy { 0.5 } else { 0.05 }),
        figure(repair_cpu_ms(run)),
        judged(rate, rate < 0.95),
        at_most(rss, if_large * 0.5),
        at_most(cost(run, Nfmend, |cost| cost.idle_cpu_percent), if is_legacy { 0.5 } else { 0.1 }),
        figure(run.tracing.as_ref().map_or(f64::NAN, |it| it.noticed_ms)),
    ];
    row(run, cells)
}

/// A merge with other people's rules needs one read of a legacy table, which the floor skips.
fn growth(results: &Results, run: &Run) -> Option<Vec<String>> {
    let tenth = Size { services: run.size.services / 10, ..run.size };
    let small = results.runs.iter().find(|it| it.mode == run.mode && it.size == tenth)?;
    let floor = p50(run, Floor, Flush) + run.legacy_read_ms.unwrap_or(0.0);
    let limit = if run.legacy_read_ms.is_some() { 1.5 } else { 1.25 };
    let cpu = at_most(repair_cpu_ms(run) / repair_cpu_ms(small), 12.0);
    Some(row(run, [cpu, at_most(p50(run, Replay, Flush) / floor, limit)]))
}

fn beside_commits(run: &Run) -> Option<Vec<String>> {
    let busy = run.busy.as_ref()?;
    let repair = median(&busy.outage.outage_ms) / p50(run, Replay, Flush);
    Some(row(run, [at_most(repair, 1.5), at_most(busy.ready_ms / busy.quiet_ready_ms, 2.0)]))
}
