//! One call of a stock tool that does a fault's damage.

use anyhow::{anyhow, ensure};
use iptables::IPTables;
use nftables::helper::{DEFAULT_ARGS, DEFAULT_NFT, apply_ruleset_raw};
use serde::{Deserialize, Serialize};

use super::tools;
use crate::model::key::{Backend, Family, Scope, printable};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    /// `arguments` act on the table of `scope`.
    Iptables { scope: Scope, arguments: String },
    /// `typed` is the same command as one would type it.
    Nft { json: String, typed: String },
    /// A program that neither crate runs.
    Other { words: Vec<String>, input: String },
    /// Calls of `tool`, run by one `sh -e`. No line holds a single quote.
    Script { tool: String, lines: Vec<String> },
}

impl Call {
    /// A call of any program, whose `words` are split at spaces.
    pub fn other(words: &str, input: String) -> Self {
        Self::Other { words: words.split(' ').map(String::from).collect(), input }
    }

    pub fn program(&self) -> &str {
        match self {
            Self::Iptables { scope, .. } => iptables_program(scope),
            Self::Nft { .. } => "nft",
            Self::Other { words, .. } => words.first().map_or("", String::as_str),
            Self::Script { tool, .. } => tool,
        }
    }

    pub fn is_script(&self) -> bool {
        matches!(self, Self::Script { .. })
    }

    /// As one would type it.
    pub fn show(&self) -> String {
        let program = self.program();
        match self {
            Self::Iptables { scope, arguments } => {
                format!("{program} -w 5 -t {} {arguments}", scope.table)
            }
            Self::Nft { typed, .. } => format!("{program} {typed}"),
            Self::Other { words, input } if input.is_empty() => words.join(" "),
            Self::Other { words, input } => {
                format!("printf '{}' | {}", input.replace('\n', "\\n"), words.join(" "))
            }
            Self::Script { lines, .. } => format!("sh -ec '{}'", lines.join("; ")),
        }
    }

    pub fn run(&self) -> anyhow::Result<()> {
        match self {
            Self::Iptables { scope, arguments } => {
                // The crate's own `--wait` has no limit.
                let cmd = iptables_program(scope);
                let tool = IPTables { cmd, has_check: true, has_wait: false, is_numeric: false };
                let output = tool.execute(&scope.table.to_string(), &format!("-w 5 {arguments}"));
                let output = output.map_err(|error| anyhow!("cannot start `{cmd}`: {error}"))?;
                let complaint = printable(output.stderr.trim_ascii());
                ensure!(output.status.success(), "`{}` failed: {complaint}", self.show());
                Ok(())
            }
            Self::Nft { json, .. } => apply_ruleset_raw(json, DEFAULT_NFT, DEFAULT_ARGS)
                .map(drop)
                .map_err(|error| anyhow!("`{}` failed: {error}", self.show())),
            Self::Other { words, input } => tools::run(words, input),
            Self::Script { lines, .. } => tools::run(&["sh", "-e"], &(lines.join("\n") + "\n")),
        }
    }
}

/// By its full name, since plain `iptables` may mean the other back end.
pub fn iptables_program(scope: &Scope) -> &'static str {
    match (scope.family, scope.backend) {
        (Family::Ipv6, Backend::IptablesLegacy) => "ip6tables-legacy",
        (Family::Ipv6, _) => "ip6tables-nft",
        (_, Backend::IptablesLegacy) => "iptables-legacy",
        (_, _) => "iptables-nft",
    }
}
