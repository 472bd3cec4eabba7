//! The names of kernel objects.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// Declares a closed set of values, each with the label that metrics and JSON use.
/// Saved state stores the position of a variant, so new ones go last.
macro_rules! labelled {
    ($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $variant:ident = $label:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$note])* #[serde(rename = $label)] $variant,)+
        }

        impl $name {
            #[allow(dead_code, reason = "not every set is enumerated")]
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub const fn label(self) -> &'static str {
                match self {
                    $(Self::$variant => $label,)+
                }
            }

            #[allow(dead_code, reason = "not every set is read from text")]
            pub fn from_label(label: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|it| it.label() == label)
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.label())
            }
        }
    };
}
pub(crate) use labelled;

labelled! {
    /// Where an object lives, as a user thinks of it.
    Backend {
        IptablesNft = "iptables-nft",
        Nftables = "nftables",
        IptablesLegacy = "iptables-legacy",
        Ipvs = "ipvs",
        Ipset = "ipset",
        Address = "address",
        Route = "route",
        Sysctl = "sysctl",
    }
}

impl Backend {
    /// The kinds of object that its gauges show even at zero.
    pub fn usual_kinds(self) -> &'static [&'static str] {
        match self {
            Self::IptablesNft | Self::IptablesLegacy => &["chain", "rule", "jump"],
            Self::Nftables => &["table", "chain", "rule", "set", "element"],
            Self::Ipvs => &["virtual-server", "element"],
            Self::Ipset => &["set", "element"],
            Self::Address => &["address"],
            Self::Route => &["route", "ip-rule"],
            Self::Sysctl => &["setting"],
        }
    }

    /// About how long it takes to put back `lost` rules or elements beside `chains` chains.
    /// Fitted to the benchmark; only the order of magnitude matters.
    pub fn repair_time(self, lost: usize, chains: usize) -> Duration {
        let micros = match self {
            // An xtables match waits for the kernel to free the deleted ones.
            Self::IptablesNft => 10_000 + 20 * lost + 2 * chains,
            // The whole table is replaced, however little it lacks.
            Self::IptablesLegacy => 300 + 5 * chains,
            _ => 300 + 20 * lost + chains,
        };
        Duration::from_micros(micros as u64)
    }
}

labelled! {
    /// A netfilter address family.
    Family {
        Ipv4 = "ip",
        Ipv6 = "ip6",
        /// Both IP versions, or neither.
        Inet = "inet",
        Arp = "arp",
        Bridge = "bridge",
        Netdev = "netdev",
    }
}

impl Family {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }
}

labelled! {
    /// Ordered so that an object refers only to kinds before it, or to chains.
    Kind {
        Table = "table",
        Chain = "chain",
        /// A named counter, quota, limit or the like.
        Stateful = "object",
        Flowtable = "flowtable",
        /// A set or a map.
        Set = "set",
        VirtualServer = "virtual-server",
        Address = "address",
        Route = "route",
        IpRule = "ip-rule",
        Setting = "setting",
        /// A permanent ARP or NDP entry, or in the bridge family a tunnel's FDB entry.
        Neighbour = "neighbour",
    }
}

/// A name as the kernel holds it: any bytes. A repair looks each one up a dozen times, so it
/// carries its hash.
#[derive(Clone, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Arc<[u8]>", into = "Arc<[u8]>")]
pub struct Name {
    bytes: Arc<[u8]>,
    hash: u64,
}

impl Name {
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn fingerprint(&self) -> u64 {
        self.hash
    }
}

impl From<Arc<[u8]>> for Name {
    fn from(bytes: Arc<[u8]>) -> Self {
        Self { hash: xxh3_64(&bytes), bytes }
    }
}

impl From<Name> for Arc<[u8]> {
    fn from(name: Name) -> Self {
        name.bytes
    }
}

impl From<&[u8]> for Name {
    fn from(bytes: &[u8]) -> Self {
        Arc::<[u8]>::from(bytes).into()
    }
}

impl Default for Name {
    fn default() -> Self {
        "".into()
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        self.hash == other.hash
            && (Arc::ptr_eq(&self.bytes, &other.bytes) || self.bytes == other.bytes)
    }
}

impl Eq for Name {}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        text.as_bytes().into()
    }
}

impl PartialEq<str> for Name {
    fn eq(&self, other: &str) -> bool {
        self.as_bytes() == other.as_bytes()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&printable(&self.bytes))
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The most that one line of output, or one field in it, may take.
const MAX_TEXT_BYTES: usize = 4096;

/// Outside text made fit for any output: its control characters are escaped, so that it cannot
/// forge a log line or steer a terminal, and its length is bounded.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for c in String::from_utf8_lossy(bytes).chars() {
        let steers = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || steers {
            text.extend(c.escape_default());
        } else {
            text.push(c);
        }
    }
    shorten(text, MAX_TEXT_BYTES)
}

/// Cuts the middle out of a text that is too long. A message starts with what is wrong and ends
/// with the mend, so both ends stay.
pub fn shorten(mut text: String, max_bytes: usize) -> String {
    const CUT: &str = "[...]";
    if text.len() <= max_bytes {
        return text;
    }
    let kept = max_bytes.saturating_sub(CUT.len()) / 2;
    let start = (0..=kept).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0);
    let end = (text.len() - kept..).find(|&at| text.is_char_boundary(at)).unwrap_or(text.len());
    text.replace_range(start..end, CUT);
    text.shrink_to_fit();
    text
}

/// A table, or a back end's whole name space where it has no tables (`table` is then empty).
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Scope {
    pub backend: Backend,
    pub family: Family,
    pub table: Name,
}

impl Scope {
    pub fn new(backend: Backend, family: Family, table: impl Into<Name>) -> Self {
        Self { backend, family, table: table.into() }
    }

    pub fn key(&self, kind: Kind, name: impl Into<Name>) -> Key {
        Key { scope: self.clone(), kind, name: name.into() }
    }

    /// The key of the table itself.
    pub fn table_key(&self) -> Key {
        self.key(Kind::Table, self.table.clone())
    }
}

/// Identifies one kernel object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub scope: Scope,
    pub kind: Kind,
    pub name: Name,
}

impl Key {
    /// Whether it is a table or lives in one, as rules do and routes do not.
    pub fn is_in_table(&self) -> bool {
        !self.scope.table.as_bytes().is_empty()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { scope, kind, name } = self;
        if *kind == Kind::Table {
            write!(f, "table {} {name}", scope.family)
        } else if scope.table.as_bytes().is_empty() {
            write!(f, "{kind} {name}")
        } else {
            write!(f, "{kind} {} {} {name}", scope.family, scope.table)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_text_cannot_break_a_line_or_steer_a_terminal() {
        assert_eq!(printable(b"a\nb\x1b[2J\xff"), "a\\nb\\u{1b}[2J\u{fffd}");
        assert_eq!(printable("é\u{202e}".as_bytes()), "é\\u{202e}");
        let long = printable(format!("key {}; mend", "é".repeat(1 << 20)).as_bytes());
        assert!(long.len() <= MAX_TEXT_BYTES && long.starts_with("key é"), "{long}");
        assert!(long.ends_with("é; mend") && printable(long.as_bytes()) == long, "{long}");
    }
}
