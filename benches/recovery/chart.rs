//! The median outage after a full flush, as bars on a logarithmic scale.

use crate::options::{Contender, Damage};
use crate::results::{Outage, Results, Run, median};
use crate::support::Mode;
use crate::table::figure;

const COLOURS: [(Contender, &str); 6] = [
    (Contender::Alone, "#d55e00"),
    (Contender::Script, "#e69f00"),
    (Contender::Floor, "#999999"),
    (Contender::Replay, "#56b4e9"),
    (Contender::Nfmend, "#0072b2"),
    (Contender::Standby, "#009e73"),
];
const TICKS: [&str; 6] = ["1 ms", "10 ms", "100 ms", "1 s", "10 s", "100 s"];
const DECADE: f64 = 62.0;
const PANEL: f64 = 430.0;
const LEFT: f64 = 76.0;
const TOP: f64 = 92.0;
const BAR: f64 = 12.0;
const GROUP: f64 = 7.0 * BAR;

fn text(x: f64, y: f64, style: &str, content: &str) -> String {
    format!("<text x='{x:.0}' y='{y:.0}' {style}>{content}</text>\n")
}

fn rect(x: f64, y: f64, width: f64, height: f64, colour: &str) -> String {
    format!(
        "<rect x='{x:.0}' y='{y:.0}' width='{width:.0}' height='{height:.0}' fill='{colour}'/>\n"
    )
}

pub fn render(results: &Results) -> String {
    let panels = [Mode::IptablesNft, Mode::Nftables].map(|mode| {
        let runs = results.runs.iter().filter(|run| run.mode == mode.backend());
        (mode.backend(), runs.collect::<Vec<_>>())
    });
    let groups = panels.iter().map(|(_, runs)| runs.len()).max().unwrap_or(0);
    let (width, bottom) = (2.0 * PANEL + 45.0, TOP + GROUP * groups as f64);
    let height = bottom + 28.0;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' width='{width}' \
         font-family='sans-serif' font-size='11' fill='#222'>\n"
    );
    svg += &rect(0.0, 0.0, width, height, "#fff");
    let title = "Median outage after a full flush, by Services × endpoints (log scale)";
    svg += &text(16.0, 26.0, "font-size='15' font-weight='bold'", title);
    let mut x = 16.0;
    for (contender, colour) in COLOURS {
        svg += &rect(x, 40.0, 10.0, 10.0, colour);
        svg += &text(x + 14.0, 49.0, "", contender.label());
        x += 36.0 + 6.0 * contender.label().len() as f64;
    }
    for (index, (mode, runs)) in panels.iter().enumerate() {
        svg += &panel(LEFT + PANEL * index as f64, bottom, mode, runs);
    }
    svg + "</svg>\n"
}

fn panel(left: f64, bottom: f64, mode: &str, runs: &[&Run]) -> String {
    let mut svg = text(left, TOP - 12.0, "font-size='13' font-weight='bold'", mode);
    for (decade, tick) in TICKS.iter().enumerate() {
        let x = left + DECADE * decade as f64;
        svg += &rect(x, TOP - 4.0, 1.0, bottom - TOP, "#e4e4e4");
        svg += &text(x, bottom + 10.0, "text-anchor='middle' fill='#666'", tick);
    }
    for (group, run) in runs.iter().enumerate() {
        let top = TOP + GROUP * group as f64;
        svg += &text(left - 8.0, top + 3.3 * BAR, "text-anchor='end'", &run.size.to_string());
        for (row, (contender, colour)) in COLOURS.into_iter().enumerate() {
            let Some(outage) = run.outage(contender, Damage::Flush) else { continue };
            let length = (median(&outage.outage_ms).log10() * DECADE).max(2.0);
            let y = top + BAR * row as f64;
            svg += &rect(left, y, length, BAR - 2.0, colour);
            svg += &text(left + length + 4.0, y + 9.0, "font-size='10'", &label(outage));
        }
    }
    svg
}

fn label(outage: &Outage) -> String {
    let millis = median(&outage.outage_ms);
    let time = match millis {
        ..1000.0 => format!("{} ms", figure(millis)),
        _ => format!("{} s", figure(millis / 1000.0)),
    };
    match outage {
        Outage { capped: true, .. } => format!("not back in {time}"),
        Outage { failed: 0, .. } => "no connection lost".into(),
        _ => time,
    }
}
