//! Owners: programs, the objects that they manage and how they write them.

use std::time::Instant;

use ipnet::IpNet;

use super::key::{Backend, Family, Key, Kind, Scope, labelled};
use super::update::{Process, WriterProcess};

/// The chains of iptables that every program shares.
pub const BUILT_IN_CHAINS: [&str; 5] = ["INPUT", "FORWARD", "OUTPUT", "PREROUTING", "POSTROUTING"];

/// Stands before the owner's name in the key of a route that nothing else shows to be that owner's.
pub const OWNER_SUFFIX: &str = " for ";

labelled! {
    /// What is undone when another program changes an owner's objects.
    Mode {
        /// Every change.
        Strict = "strict",
        /// Only a wipe that takes no notice of whose they are, and only while the owner runs.
        RestoreOnly = "restore-only",
        /// Nothing, but every change is reported.
        Audit = "audit",
    }
}

/// A program and the objects that it manages.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Owner {
    pub name: String,
    /// Program names or absolute paths. With none, the objects are pinned.
    pub writers: Vec<String>,
    /// For a pod: its container's main process, which writes by itself or through its children.
    pub main_process: Option<u32>,
    /// Other programs whose writes count as the owner's, but not as a sign of its life.
    pub co_writers: Vec<String>,
    /// Where two owners claim an object, the first one has it.
    pub claims: Vec<Claim>,
    /// Its rules in built-in chains that jump to none of its chains, as globs over lines such as
    /// `-t nat -A POSTROUTING -o docker0 -j MASQUERADE`.
    pub plain_rules: Vec<String>,
    /// `None` where none was given, which means strict.
    pub mode: Option<Mode>,
    /// nfmend knows it without being told, and mentions it only where it has objects.
    pub is_detected: bool,
    pub profile: WriteProfile,
}

/// What is known of how an owner writes. The default assumes nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WriteProfile {
    pub style: Style,
    /// Chains that it edits rule by rule, whatever its style.
    pub edited: Vec<Claim>,
    /// It runs all the time, so its absence means that its rules are going stale.
    pub resident: bool,
    /// It never goes through a shell, so a shell that it started is someone else.
    pub direct: bool,
    /// It puts its jumps first in a shared chain.
    pub jumps_first: bool,
    /// Its objects route Services, so they can be compared with the Kubernetes API.
    pub routes_services: bool,
    /// Chains that every sync refills, their tables in the order of its commits.
    pub every_sync: Vec<Claim>,
    /// Chains that only a full sync refills.
    pub full_sync: Vec<Claim>,
    /// Objects that such a sync sets whole, even where that shows no event.
    pub rewritten_on_sync: Vec<Claim>,
    /// Objects that say nothing of any Service, and that it never removes while it runs.
    pub static_objects: Vec<Claim>,
    /// Chains whose name decides their rules, and that it never writes again while they exist.
    pub written_once: Vec<Claim>,
    /// Programs that can do its job in another way, and then remove its rules even while it runs.
    pub successors: Vec<String>,
    /// Chains that it makes for the admin's own rules.
    pub admin_chains: Vec<Claim>,
    /// Chains whose absence makes it write everything again.
    pub canaries: Vec<Claim>,
    /// The names that it is known to give. An object that it was not seen to write is its own only
    /// under one of these, or if its own rules lead there. With none, the claims are exact.
    pub exact_names: Vec<Claim>,
}

/// How an owner changes a chain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Style {
    #[default]
    Unknown,
    /// It flushes and refills a chain in one commit.
    Rewrites,
    /// It adds and deletes single rules.
    Edits,
}

/// Whether one of an owner's writers runs in this network namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// `since` is the start of the youngest such process.
    Running {
        since: Instant,
    },
    Gone,
}

/// A set of keys. `None` matches anything.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub backends: Vec<Backend>,
    pub family: Option<Family>,
    pub table: Option<String>,
    pub kind: Option<Kind>,
    pub name: Pattern,
}

/// Which names a claim covers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// `*` stands for any run of characters, `?` for one.
    Glob(String),
    /// A prefix, then exactly `length` characters of `alphabet`.
    Hashed { prefix: &'static str, alphabet: &'static str, length: usize },
    /// Routes to within a prefix, in one table, or both.
    Route { to: Option<IpNet>, table: Option<u32> },
    /// Everything in one of iptables' tables but the table itself and its built-in chains.
    NotBuiltIn,
}

impl WriteProfile {
    /// Whether a refill of this chain shows that the owner has synced.
    pub fn is_sync_marker(&self, key: &Key) -> bool {
        covered(&self.every_sync, key) || covered(&self.full_sync, key)
    }

    /// Whether a sync may leave this chain empty, as it does KUBE-NODEPORTS without node ports.
    pub fn may_be_left_empty(&self, key: &Key) -> bool {
        key.kind == Kind::Chain
            && covered(&self.rewritten_on_sync, key)
            && !self.is_sync_marker(key)
    }

    /// Whether it is started for each job, as a CNI plugin is.
    pub fn is_one_shot(&self) -> bool {
        self.direct && !self.resident
    }

    /// Whether this is one of the back ends among which the owner chooses for its rules.
    pub fn syncs_to(&self, backend: Backend) -> bool {
        self.every_sync.iter().chain(&self.full_sync).any(|it| it.backends.contains(&backend))
    }
}

impl Owner {
    pub fn mode(&self) -> Mode {
        self.mode.unwrap_or(Mode::Strict)
    }

    pub fn claims_on(&self, backend: Backend) -> bool {
        self.claims.iter().any(|claim| claim.backends.contains(&backend))
            || !self.plain_rules.is_empty() && Claim::chains("").backends.contains(&backend)
    }

    /// Whether a rule, shown as in `plain_rules`, has a form that the owner writes.
    pub fn has_plain_rule(&self, line: &str) -> bool {
        self.plain_rules.iter().any(|glob| glob_matches(glob.as_bytes(), line.as_bytes()))
    }

    /// Whether everything that a store reports for this back end is the owner's.
    pub fn claims_all_of(&self, backend: Backend) -> bool {
        self.claims.contains(&Claim::named(backend, "*"))
    }

    /// Whether it has no writers, so that its objects stay as they were found.
    pub fn is_pinned(&self) -> bool {
        self.writers.is_empty() && !self.is_detected
    }

    pub fn style_of(&self, key: &Key) -> Style {
        if covered(&self.profile.edited, key) { Style::Edits } else { self.profile.style }
    }

    /// Whether a write by this process is the owner's.
    pub fn wrote(&self, writer: &WriterProcess) -> bool {
        let is_ours = |process: &Process| {
            self.writers.iter().chain(&self.co_writers).any(|name| process.is(name))
        };
        let through_shell = !self.profile.direct && is_shell(&writer.program.name);
        is_ours(&writer.program)
            || self.main_process.is_some_and(|pid| writer.descends_from(pid))
            || is_ours(&writer.tool)
            || through_shell && writer.parent.as_ref().is_some_and(is_ours)
    }
}

/// Whether a process with this name is a shell.
pub fn is_shell(name: &str) -> bool {
    const SHELLS: &str = "sh bash dash ash zsh ksh ksh93 mksh yash fish csh tcsh";
    SHELLS.split(' ').any(|shell| shell == name)
}

impl Claim {
    /// Objects of one back end, by name.
    pub fn named(backend: Backend, glob: &str) -> Self {
        let name = Pattern::Glob(glob.to_owned());
        Self { backends: vec![backend], family: None, table: None, kind: None, name }
    }

    /// iptables chains, on either of its back ends.
    pub fn chains(glob: &str) -> Self {
        Self {
            backends: vec![Backend::IptablesNft, Backend::IptablesLegacy],
            kind: Some(Kind::Chain),
            ..Self::named(Backend::IptablesNft, glob)
        }
    }

    /// iptables chains whose names end in a hash.
    pub fn hashed_chains(prefix: &'static str, alphabet: &'static str, length: usize) -> Self {
        Self { name: Pattern::Hashed { prefix, alphabet, length }, ..Self::chains("") }
    }

    /// A whole nftables table.
    pub fn table(family: Option<Family>, name: &str) -> Self {
        Self { family, ..Self::named(Backend::Nftables, "*").in_table(name) }
    }

    /// The routes that a pattern picks.
    pub fn routes(name: Pattern) -> Self {
        Self { kind: Some(Kind::Route), name, ..Self::named(Backend::Route, "") }
    }

    /// The routes, neighbours and addresses on the links with such a name.
    pub fn links(glob: &str) -> Self {
        Self::named(Backend::Route, &format!("* dev {glob}"))
    }

    /// The routes, ip rules and neighbours that the store has found to be this owner's.
    pub fn paths_of(owner: &str) -> Self {
        Self::named(Backend::Route, &format!("*{OWNER_SUFFIX}{owner}"))
    }

    pub fn ip_rule(priority: u32) -> Self {
        Self { kind: Some(Kind::IpRule), ..Self::named(Backend::Route, &priority.to_string()) }
    }

    pub fn ipsets(glob: &str) -> Self {
        Self { kind: Some(Kind::Set), ..Self::named(Backend::Ipset, glob) }
    }

    pub fn in_table(self, table: &str) -> Self {
        Self { table: Some(table.to_owned()), ..self }
    }

    pub fn covers(&self, key: &Key) -> bool {
        self.covers_scope(&key.scope)
            && self.kind.is_none_or(|kind| kind == key.kind)
            && self.name.matches(key.name.as_bytes())
            && (key.kind != Kind::Table || self.name != Pattern::NotBuiltIn)
    }

    pub fn covers_scope(&self, scope: &Scope) -> bool {
        self.backends.contains(&scope.backend)
            && self.family.is_none_or(|family| family == scope.family)
            && self.table.as_deref().is_none_or(|table| scope.table == *table)
    }

    /// The one key in `scope` of a claim that has a kind and a plain name.
    pub fn key_in(&self, scope: &Scope) -> Option<Key> {
        let Pattern::Glob(name) = &self.name else { return None };
        self.covers_scope(scope).then_some(scope.key(self.kind?, name.as_str()))
    }
}

/// Whether any of the claims covers the key.
pub fn covered(claims: &[Claim], key: &Key) -> bool {
    claims.iter().any(|claim| claim.covers(key))
}

impl Pattern {
    fn matches(&self, name: &[u8]) -> bool {
        match self {
            Self::Glob(glob) => glob_matches(glob.as_bytes(), name),
            Self::Hashed { prefix, alphabet, length } => {
                name.strip_prefix(prefix.as_bytes()).is_some_and(|hash| {
                    hash.len() == *length && hash.iter().all(|c| alphabet.as_bytes().contains(c))
                })
            }
            Self::Route { to, table } => {
                let mut words = str::from_utf8(name).unwrap_or_default().split(' ');
                let prefix = words.next().and_then(|word| word.parse::<IpNet>().ok());
                let in_table = words.skip_while(|&word| word != "table").nth(1);
                let in_table =
                    in_table.map_or(Some(libc::RT_TABLE_MAIN.into()), |it| it.parse().ok());
                prefix.is_some_and(|inner| to.is_none_or(|outer| outer.contains(&inner)))
                    && table.is_none_or(|table| Some(table) == in_table)
            }
            Self::NotBuiltIn => BUILT_IN_CHAINS.iter().all(|chain| chain.as_bytes() != name),
        }
    }
}

fn glob_matches(glob: &[u8], name: &[u8]) -> bool {
    let (mut at_glob, mut at_name, mut last_star) = (0, 0, None);
    while at_name < name.len() {
        match (glob.get(at_glob), last_star) {
            (Some(b'*'), _) if at_glob + 1 == glob.len() => return true,
            (Some(b'*'), _) => {
                at_glob += 1;
                last_star = Some((at_glob, at_name));
            }
            (Some(&c), _) if c == b'?' || c == name[at_name] => {
                (at_glob, at_name) = (at_glob + 1, at_name + 1);
            }
            (_, Some((after_star, tried))) => {
                (at_glob, at_name) = (after_star, tried + 1);
                last_star = Some((after_star, at_name));
            }
            (_, None) => return false,
        }
    }
    glob[at_glob..].iter().all(|&c| c == b'*')
}

impl Process {
    /// Whether this is `program`, a name or an absolute path.
    pub fn is(&self, program: &str) -> bool {
        const MAX_NAME_BYTES: usize = 15;
        fn base(path: &str) -> &str {
            path.rsplit('/').next().unwrap_or(path)
        }
        let wanted = base(program).as_bytes();
        let named = self.name.as_bytes() == &wanted[..wanted.len().min(MAX_NAME_BYTES)];
        match &self.exe {
            // A script's executable is its interpreter, and a link's is its target.
            Some(exe) if program.starts_with('/') => {
                let mut words = self.cmdline.iter().flat_map(|line| line.split(' ').take(3));
                exe == program || named && words.any(|word| word == program)
            }
            Some(exe) => named || base(exe) == program,
            None => named,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn globs() {
        for (glob, name, matches) in [
            ("KUBE-SEP-*", "KUBE-SEP-ABC", true),
            ("KUBE-SEP-*", "KUBE-SEP", false),
            ("*-X-*Z", "A-X-Y-X-ZZ", true),
            ("CNI-??", "CNI-abc", false),
            ("*", "", true),
        ] {
            assert_eq!(glob_matches(glob.as_bytes(), name.as_bytes()), matches, "{glob} {name}");
        }
    }

    #[test]
    fn a_path_is_stricter_than_a_name() {
        let exe = Some("/opt/a-very-long-program-name".to_owned());
        let process = Process { name: "a-very-long-pro".into(), exe, ..Process::default() };
        assert!(process.is("a-very-long-program-name"));
        assert!(process.is("/opt/a-very-long-program-name"));
        assert!(!process.is("/usr/bin/a-very-long-program-name"));
        assert!(!process.is("a-very"));
    }
}
