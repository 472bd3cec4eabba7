//! What a firewall tool's name and arguments say of whether it writes.

use crate::model::update::Process;

/// A tool whose runs stand in for the events that its back end does not send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Iptables,
    Ipset,
    Ipvsadm,
    Ip,
}

/// A process's arguments, where they could be read before it exited.
pub fn arguments(process: &Process) -> Option<impl Iterator<Item = &str> + Clone> {
    Some(process.cmdline.as_deref().filter(|line| !line.is_empty())?.split(' ').skip(1))
}

/// Whether it is `nft` or any flavour of `iptables`, and not known to have been asked to read.
pub fn may_write_rules(process: &Process) -> bool {
    (process.name == "nft" || is_iptables(&process.name)) && !only_reads(process)
}

fn is_iptables(name: &str) -> bool {
    ["iptables", "ip6tables", "xtables-"].iter().any(|start| name.starts_with(start))
}

impl Tool {
    pub fn is(self, process: &Process) -> bool {
        let name = process.name.as_str();
        match self {
            Self::Iptables => {
                let nft = |text: &str| text.contains("tables-nft");
                is_iptables(name) && !nft(name) && !process.exe.as_deref().is_some_and(nft)
            }
            Self::Ipset => name == "ipset",
            Self::Ipvsadm => name == "ipvsadm",
            Self::Ip => name == "ip",
        }
    }

    /// False only where the process is known to have been asked to read.
    pub fn may_write(self, process: &Process) -> bool {
        self.is(process) && self.is_asked_to_write(process)
    }

    fn is_asked_to_write(self, process: &Process) -> bool {
        if process.name.ends_with("-save") {
            return false;
        }
        let Some(mut words) = arguments(process) else { return true };
        let among = |list: &str, word: &str| list.split(' ').any(|known| known == word);
        // The first command word decides, since a later one may be part of a comment.
        let mut command = |reads: &str, writes: &str| {
            let mut commands =
                words.by_ref().filter(|word| among(reads, word) || among(writes, word));
            !commands.next().is_some_and(|word| among(reads, word))
        };
        match self {
            Self::Iptables if process.cmdline.as_deref().is_some_and(is_save) => false,
            Self::Iptables => command(
                "-C -S -L -nL -vL -nvL -vnL -V --check --list --list-rules --version",
                "-A -D -I -R -F -N -X -P -E --append --delete --insert --replace --comment",
            ),
            Self::Ipset => command(
                "list save test version -L -S -T -v --version",
                "add del create destroy flush swap rename restore -A -D -N -X -F -W -E -R",
            ),
            Self::Ipvsadm => command("-L -l -Ln -ln -S -Sn --list --save", ""),
            // A busybox shell may run its `ip` with no exec, and so with the shell's command line.
            Self::Ip => !process.cmdline.as_deref().is_some_and(is_ip) || ip_writes(words),
        }
    }
}

/// `ip [OPTIONS] OBJECT COMMAND`, where any word may be cut short and the default is to show.
fn ip_writes<'a>(mut words: impl Iterator<Item = &'a str>) -> bool {
    while let Some(option) = words.next().filter(|word| word.starts_with('-')) {
        if matches!(option, "-n" | "-netns" | "-f" | "-family") {
            words.next();
        }
    }
    let commands = ["add", "change", "delete", "flush", "replace"];
    words.next().is_some_and(|word| commands.iter().any(|command| command.starts_with(word)))
}

fn is_ip(cmdline: &str) -> bool {
    cmdline.split(' ').next().is_some_and(|program| program.ends_with("ip"))
}

/// The kernel's name for `iptables-legacy-save` is cut short of its last word.
fn is_save(cmdline: &str) -> bool {
    cmdline.split(' ').next().is_some_and(|program| program.ends_with("-save"))
}

/// Whether a tool of any back end is known to have been asked only to read.
pub fn only_reads(process: &Process) -> bool {
    let tool = match process.name.as_str() {
        "nft" => {
            let command = arguments(process).and_then(|mut all| all.find(|w| !w.starts_with('-')));
            return matches!(command, Some("list" | "get" | "monitor"));
        }
        "ipset" => Tool::Ipset,
        "ipvsadm" => Tool::Ipvsadm,
        "ip" => Tool::Ip,
        name if name.contains("tables") => Tool::Iptables,
        _ => return false,
    };
    !tool.is_asked_to_write(process)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn process(cmdline: &str) -> Process {
        let name = cmdline.split(' ').next().unwrap().chars().take(15).collect();
        Process { name, cmdline: Some(cmdline.into()), ..Process::default() }
    }

    #[test]
    fn only_a_sure_reader_is_cleared() {
        for (tool, cmdline, writes) in [
            (Tool::Iptables, "iptables -w 5 -S KUBE-PROXY-CANARY -t mangle", false),
            (Tool::Iptables, "iptables-legacy-save -t nat", false),
            (Tool::Iptables, "iptables-nft -F", false),
            (Tool::Iptables, "iptables -A INPUT -m comment --comment try -L", true),
            (Tool::Iptables, "ip6tables-restore --noflush", true),
            (Tool::Ipset, "ipset list KUBE-CLUSTER-IP", false),
            (Tool::Ipset, "ipset flush list", true),
            (Tool::Ipvsadm, "ipvsadm -Ln", false),
            (Tool::Ipvsadm, "ipvsadm -C", true),
            (Tool::Ip, "ip -o addr show dev kube-ipvs0", false),
            (Tool::Ip, "ip -n node a s kube-ipvs0", false),
            (Tool::Ip, "ip a f kube-ipvs0", true),
        ] {
            assert_eq!(tool.may_write(&process(cmdline)), writes, "{cmdline}");
        }
        assert!(Tool::Iptables.may_write(&Process { cmdline: None, ..process("iptables") }));
        assert!(Tool::Ip.may_write(&Process { name: "ip".into(), ..process("sh -c . script") }));
    }

    #[test]
    fn only_the_command_word_clears_a_writer_of_rules() {
        for (cmdline, writes) in [
            ("nft --json list ruleset", false),
            ("nft monitor", false),
            ("nft flush ruleset", true),
            ("nft flush chain inet filter list", true),
            ("nft add rule inet filter input drop comment deny list", true),
            ("iptables-nft -S", false),
            ("iptables-nft -F", true),
            ("ipset flush", false),
        ] {
            assert_eq!(may_write_rules(&process(cmdline)), writes, "{cmdline}");
        }
        assert!(may_write_rules(&Process { cmdline: None, ..process("nft") }));
    }
}
