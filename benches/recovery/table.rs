//! The results as Markdown.

use std::collections::BTreeMap;

use crate::options::Contender::{Alone, Floor, Nfmend, Script, Standby};
use crate::options::Damage::{Flush, Rule};
use crate::options::{Damage, MODES};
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

pub fn render(results: &Results) -> String {
    let mut settings = BTreeMap::<&str, Vec<String>>::new();
    for run in &results.runs {
        settings.entry(&run.setting).or_default().push(format!("{} {}", run.mode, run.size));
    }
    let mut text = String::new();
    for (setting, runs) in &settings {
        let which = if settings.len() > 1 { format!(" ({})", runs.join(", ")) } else { "".into() };
        text += &format!("Measured on {setting}{which}.\n\n");
    }
    let runs = || results.runs.iter();
    for damage in [Flush, Rule] {
        text += &table(
            &format!(
                "Median outage after {}, in ms",
                if damage == Flush { "a full flush" } else { damage.label() }
            ),
            "mode | size | kube-proxy alone | script | floor | nfmend | nfmend --standby",
            runs().map(|run| medians(run, damage)),
        );
    }
    text += &table(
        "Against the targets (a miss is in bold)",
        "mode | size | flush ÷ floor | lost rule ÷ floor | script ÷ flush | script ÷ lost rule \
         | planning ms | idle CPU % | RSS ÷ kube-proxy's | sync time ÷ alone | same, standby \
         | handshake, standby ÷ paused | lost with standby",
        runs().map(targets),
    );
    for mode in MODES.map(|mode| mode.backend()) {
        let runs = || runs().filter(|run| run.mode == mode);
        text += &table(
            &format!("Outages, {mode}"),
            "size | damage | contender | rounds | p50 ms | p99 ms | failed connections \
             | broken long-lived | reported p50 ms",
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

fn medians(run: &Run, damage: Damage) -> Vec<String> {
    let cell =
        |contender| run.outage(contender, damage).map_or("–".into(), |one| millis(one, 50));
    let cells = [Alone, Script, Floor, Nfmend, Standby].map(cell);
    [run.mode.clone(), run.size.to_string()].into_iter().chain(cells).collect()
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

fn targets(run: &Run) -> Vec<String> {
    let p50 = |contender, damage| {
        run.outage(contender, damage).map_or(f64::NAN, |outage| median(&outage.outage_ms))
    };
    let cost = |contender, field: fn(&Cost) -> f64| run.cost(contender).map_or(f64::NAN, field);
    let beside = |contender, field| cost(contender, field) / cost(Alone, field);
    let judged = |value: f64, missed: bool| match value.is_finite() {
        true if missed => format!("**{value:.2}**"),
        true => format!("{value:.2}"),
        false => figure(value),
    };
    let at_most = |value: f64, limit: f64| judged(value, value > limit);
    let at_least = |value: f64, limit: f64| judged(value, value < limit);

    let (legacy, endpoints) = (run.legacy_read_ms, run.size.services * run.size.endpoints);
    let over_floor = |damage| {
        let floor = p50(Floor, damage) + legacy.unwrap_or(0.0);
        at_most(p50(Nfmend, damage) / floor, if legacy.is_some() { 1.5 } else { 1.25 })
    };
    let planning = run.outage(Nfmend, Flush).map_or(f64::NAN, |one| median(&one.planning_ms));
    let standby = || run.outages.iter().filter(|outage| outage.contender == Standby);
    let lost = standby().map(|outage| outage.failed + outage.broken).reduce(|a, b| a + b);
    let rss = beside(Nfmend, |cost| cost.rss_mb.max(cost.rss_after_mb.unwrap_or(0.0)));
    vec![
        run.mode.clone(),
        run.size.to_string(),
        over_floor(Flush),
        over_floor(Rule),
        at_least(p50(Script, Flush) / p50(Nfmend, Flush), 1.0),
        at_least(
            p50(Script, Rule) / p50(Nfmend, Rule),
            if endpoints >= 5000 && legacy.is_none() { 7.0 } else { 1.0 },
        ),
        at_most(planning, (p50(Floor, Flush) / 10.0).max(1.0)),
        at_most(
            cost(Nfmend, |cost| cost.idle_cpu_percent),
            if legacy.is_some() { 0.5 } else { 0.1 },
        ),
        at_most(rss, if endpoints <= 500 { 0.4 } else { 0.75 }),
        at_most(beside(Nfmend, |cost| cost.proxy_sync_ms), 1.25),
        at_most(beside(Standby, |cost| cost.proxy_sync_ms), 1.25),
        at_most(cost(Standby, |cost| cost.standby_connect_ratio.unwrap_or(f64::NAN)), 1.1),
        lost.map_or("–".into(), |lost| if lost == 0 { "0".into() } else { format!("**{lost}**") }),
    ]
}
