//! `nfmend discover`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;

use crate::config::{Options, Settings, describe_owner};
use crate::daemon::control::client;
use crate::kernel::{nftables, xtables};
use crate::model::key::{Family, printable};
use crate::model::owner::{Claim, Mode, Owner, is_shell};
use crate::model::status::Unguarded;
use crate::report::summary::describe_unguarded;
use crate::watch::discover_once;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    /// Print the groups of rules as one JSON array
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let settings = args.options.load()?.settings;
    let groups = match client::discover(&settings.state_dir) {
        Ok(groups) => groups,
        Err(_) => {
            let mut rules = nftables::read().context("cannot read the rules; try sudo")?;
            rules.extend(xtables::read().context("cannot read legacy iptables; try sudo")?);
            discover_once(rules, &settings)
        }
    };
    let text =
        if args.json { serde_json::to_string(&groups)? } else { as_config(&groups, &settings) };
    writeln!(io::stdout(), "{text}")?;
    Ok(ExitCode::SUCCESS)
}

/// A config file, with the findings as comments.
fn as_config(groups: &[Unguarded], settings: &Settings) -> String {
    if groups.is_empty() {
        return "# Every rule on this node is guarded.".into();
    }
    let owners = settings.all_owners().into_iter().chain(Settings::default().all_owners());
    let mut taken: Vec<_> = owners.map(|owner| owner.name).collect();
    let mut lines = vec!["# Rules that a flush would take for good. Add the entries that you want to the config file.".to_owned()];
    for group in groups {
        lines.extend([
            String::new(),
            format!("# {}", printable(describe_unguarded(group).as_bytes())),
        ]);
        let mut owner = owner(group);
        while taken.contains(&owner.name) {
            owner.name += "-more";
        }
        taken.push(owner.name.clone());
        if !owner.claims.is_empty() || !owner.plain_rules.is_empty() {
            lines.push("[[owner]]".into());
            lines.extend(
                describe_owner(&owner)
                    .into_iter()
                    .filter(|line| !line.ends_with("= []") && !line.ends_with("= false")),
            );
        }
    }
    lines.join("\n")
}

fn owner(group: &Unguarded) -> Owner {
    let is_plain = |name: &&String| !name.contains(char::is_whitespace);
    let mut claims: Vec<_> =
        group.chains.iter().filter(is_plain).map(|it| Claim::chains(it)).collect();
    for (family, name) in group.tables.iter().filter_map(|table| table.split_once(' ')) {
        if !name.contains([' ', '*', '?']) {
            claims.push(Claim::table(Family::from_label(family), name));
        }
    }
    let name = group.name.to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    // Every script's writer is a shell, so its own flush would count as the owner's.
    let writers =
        group.writer.iter().filter(|it| !is_shell(it) && !it.contains([' ', '*', ',', '/']));
    Owner {
        name: format!("{name:.40}"),
        writers: writers.cloned().collect(),
        claims,
        plain_rules: group.rules.clone(),
        mode: Some(Mode::RestoreOnly),
        ..Owner::default()
    }
}
