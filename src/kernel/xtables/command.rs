//! What one run of iptables can have changed, going by its name and arguments. No I/O.

use crate::kernel::process::tool::arguments;
use crate::model::key::{Family, Scope};
use crate::model::update::Process;

/// A longer command line may have been cut short of its table.
const MAX_CMDLINE: usize = 500;

/// `None` stands for any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Command {
    family: Option<Family>,
    table: Option<String>,
    pub chain: Option<String>,
    /// It is one command, unlike the input of `iptables-restore`.
    pub is_single: bool,
    pub is_flush: bool,
}

impl Command {
    pub fn of(tool: &Process) -> Self {
        let family = [("iptables", Family::Ipv4), ("ip6tables", Family::Ipv6)]
            .into_iter()
            .find_map(|(prefix, family)| tool.name.starts_with(prefix).then_some(family));
        let is_single = matches!(tool.name.as_str(), "iptables" | "ip6tables");
        let unread = Self { family, is_single, ..Self::default() };
        Self::parse(tool, family).unwrap_or(unread)
    }

    /// Gives up on any word that might be another spelling of a table or of a command.
    fn parse(tool: &Process, family: Option<Family>) -> Option<Self> {
        let line = tool.cmdline.as_deref()?;
        if line.len() > MAX_CMDLINE || line.split(' ').next()?.contains("restore") {
            return None;
        }
        let mut words = arguments(tool)?.peekable();
        let (mut table, mut command, mut has_comment) = (None, None, false);
        while let Some(word) = words.next() {
            let earlier = match word {
                "-t" | "--table" if has_comment => return None,
                "-t" | "--table" => table.replace(words.next()?).is_some(),
                "-A" | "-I" | "-D" | "-R" | "-N" | "-P" | "-X" | "-F" | "--append" | "--insert"
                | "--delete" | "--replace" | "--flush" => {
                    let chain = words.next_if(|next| !next.starts_with('-'));
                    has_comment || command.replace((word, chain)).is_some()
                }
                _ if word.starts_with("--ta") => return None,
                // Short options may be run together, as in `-vtnat`.
                _ if word.starts_with('-') && !word.starts_with("--") && word.len() > 2 => {
                    return None;
                }
                _ => false,
            };
            if earlier {
                return None;
            }
            has_comment |= word == "--comment" || word.ends_with("-prefix");
        }
        let (verb, chain) = command?;
        Some(Self {
            family,
            table: Some(table.unwrap_or("filter").into()),
            chain: chain.map(String::from),
            is_single: true,
            is_flush: matches!(verb, "-F" | "--flush"),
        })
    }

    pub fn may_write(&self, scope: &Scope) -> bool {
        self.family.is_none_or(|family| family == scope.family)
            && self.table.as_ref().is_none_or(|table| table.as_bytes() == scope.table.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_narrowed_only_where_its_words_are_plain() {
        for (line, table, chain) in [
            ("iptables -w 5 -F", Some("filter"), None),
            ("iptables -F -t nat", Some("nat"), None),
            ("iptables-legacy --table nat -A MINE -j RETURN", Some("nat"), Some("MINE")),
            ("iptables -t nat -A MINE -m comment --comment a b", Some("nat"), Some("MINE")),
            ("iptables -A MINE -m comment --comment use -t nat", None, None),
            ("iptables -m comment --comment -A MINE --del OTHER 1", None, None),
            ("iptables -tnat -F", None, None),
            ("iptables --table=nat -F", None, None),
            ("iptables -t nat -E ONE OTHER", None, None),
            ("iptables-restore -w 5 --noflush", None, None),
        ] {
            let name = line.split(' ').next().unwrap().into();
            let tool = Process { name, cmdline: Some(line.into()), ..Process::default() };
            let command = Command::of(&tool);
            assert_eq!(
                (command.table.as_deref(), command.chain.as_deref()),
                (table, chain),
                "{line}"
            );
        }
    }
}
