//! `nfmend doctor`.

use std::io::{self, Write};
use std::process::ExitCode;

use crate::config::Options;
use crate::doctor::{Finding, Level, examine};
use crate::model::key::printable;
use crate::report::summary::count;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Print the findings as one JSON array
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let findings = examine(&args.options);
    let text = if args.json { serde_json::to_string(&findings)? } else { as_text(&findings) };
    let fine = findings.iter().all(|finding| finding.level != Level::Problem);
    super::verdict(fine, writeln!(io::stdout(), "{text}"))
}

fn as_text(findings: &[Finding]) -> String {
    let mut text = String::new();
    for Finding { level, topic, detail, mend } in findings {
        text += &format!("{level:8} {topic:13} {}\n", printable(detail.as_bytes()));
        if let Some(mend) = mend {
            text += &format!("{:22} mend: {}\n", "", printable(mend.as_bytes()));
        }
    }
    let number = |level| findings.iter().filter(|finding| finding.level == level).count();
    let (problems, warnings) = (number(Level::Problem), number(Level::Warning));
    format!("{text}\n{}, {}", count(problems, "problem"), count(warnings, "warning"))
}
