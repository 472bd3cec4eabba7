//! The numbers of the nf_tables netlink protocol.

use crate::model::key::{Backend, Family, Scope};
use crate::wire::netlink::attr::Attrs;
use crate::wire::netlink::message::Message;

pub const SUBSYSTEM: u16 = 10;
pub const EVENT_GROUP: u32 = 1 << (7 - 1);
pub const BATCH_BEGIN: u16 = 16;
pub const BATCH_END: u16 = 17;
pub const BATCH_GENERATION: u16 = 1;
/// The size of `nfgenmsg`, which precedes the attributes.
pub const HEADER: usize = 4;

pub mod msg {
    pub const NEW_TABLE: u16 = 0;
    pub const GET_TABLE: u16 = 1;
    pub const DEL_TABLE: u16 = 2;
    pub const NEW_CHAIN: u16 = 3;
    pub const GET_CHAIN: u16 = 4;
    pub const DEL_CHAIN: u16 = 5;
    pub const NEW_RULE: u16 = 6;
    pub const GET_RULE: u16 = 7;
    pub const DEL_RULE: u16 = 8;
    pub const NEW_SET: u16 = 9;
    pub const GET_SET: u16 = 10;
    pub const DEL_SET: u16 = 11;
    pub const NEW_ELEMENTS: u16 = 12;
    pub const GET_ELEMENTS: u16 = 13;
    pub const DEL_ELEMENTS: u16 = 14;
    pub const NEW_GENERATION: u16 = 15;
    pub const GET_GENERATION: u16 = 16;
    pub const NEW_OBJECT: u16 = 18;
    pub const GET_OBJECT: u16 = 19;
    pub const DEL_OBJECT: u16 = 20;
    pub const NEW_FLOWTABLE: u16 = 22;
    pub const GET_FLOWTABLE: u16 = 23;
    pub const DEL_FLOWTABLE: u16 = 24;
}

/// Every message names its table in its first attribute.
pub const TABLE_NAME: u16 = 1;

pub mod table {
    pub const FLAGS: u16 = 2;
    pub const NFTA_TABLE_USE: u16 = 3;
    pub const HANDLE: u16 = 4;
    pub const USERDATA: u16 = 6;
}

pub mod chain {
    pub const HANDLE: u16 = 2;
    pub const NAME: u16 = 3;
    pub const HOOK: u16 = 4;
    pub const POLICY: u16 = 5;
    pub const TYPE: u16 = 7;
    pub const FLAGS: u16 = 10;
    pub const USERDATA: u16 = 12;
    pub const FLAG_BINDING: u32 = 4;
}

pub mod rule {
    pub const CHAIN: u16 = 2;
    pub const HANDLE: u16 = 3;
    pub const EXPRESSIONS: u16 = 4;
    pub const COMPAT: u16 = 5;
    pub const POSITION: u16 = 6;
    pub const USERDATA: u16 = 7;
}

pub mod set {
    pub const NAME: u16 = 2;
    pub const FLAGS: u16 = 3;
    pub const KEY_TYPE: u16 = 4;
    pub const KEY_LENGTH: u16 = 5;
    pub const DATA_TYPE: u16 = 6;
    pub const DATA_LENGTH: u16 = 7;
    pub const POLICY: u16 = 8;
    pub const DESCRIPTION: u16 = 9;
    pub const ID: u16 = 10;
    pub const TIMEOUT: u16 = 11;
    pub const GC_INTERVAL: u16 = 12;
    pub const USERDATA: u16 = 13;
    pub const OBJECT_TYPE: u16 = 15;
    pub const HANDLE: u16 = 16;
    pub const EXPRESSION: u16 = 17;
    pub const EXPRESSIONS: u16 = 18;
    pub const DESCRIPTION_SIZE: u16 = 1;
    pub const FLAG_ANONYMOUS: u32 = 0x1;
    pub const FLAG_INTERVAL: u32 = 0x4;
    pub const FLAG_TIMEOUT: u32 = 0x10;
    pub const FLAG_DYNAMIC: u32 = 0x20;
    pub const FLAG_CONCAT: u32 = 0x80;
}

pub mod element {
    pub const LIST_SET: u16 = 2;
    pub const LIST: u16 = 3;
    pub const KEY: u16 = 1;
    pub const DATA: u16 = 2;
    pub const FLAGS: u16 = 3;
    pub const USERDATA: u16 = 6;
    pub const EXPRESSION: u16 = 7;
    pub const OBJECT: u16 = 9;
    pub const KEY_END: u16 = 10;
    pub const EXPRESSIONS: u16 = 11;
    pub const FLAG_INTERVAL_END: u32 = 1;
}

pub mod object {
    pub const NAME: u16 = 2;
    pub const TYPE: u16 = 3;
    pub const DATA: u16 = 4;
    pub const HANDLE: u16 = 6;
    pub const USERDATA: u16 = 8;
}

pub mod flowtable {
    pub const NAME: u16 = 2;
    pub const HOOK: u16 = 3;
    pub const HANDLE: u16 = 5;
    pub const FLAGS: u16 = 7;
}

pub mod generation {
    pub const ID: u16 = 1;
    pub const THREAD: u16 = 2;
    pub const NAME: u16 = 3;
}

/// The type of each entry of a list.
pub const LIST_ENTRY: u16 = 1;

const FAMILIES: [(Family, u8); 6] = [
    (Family::Inet, 1),
    (Family::Ipv4, 2),
    (Family::Arp, 3),
    (Family::Netdev, 5),
    (Family::Bridge, 7),
    (Family::Ipv6, 10),
];

pub fn family_number(family: Family) -> u8 {
    FAMILIES.iter().find(|(known, _)| *known == family).map_or(0, |(_, number)| *number)
}

pub const fn message_type(operation: u16) -> u16 {
    SUBSYSTEM << 8 | operation
}

pub fn put_header(out: &mut Vec<u8>, family: u8) {
    out.extend_from_slice(&[family, 0, 0, 0]);
}

pub fn scope(family: Family, table: &[u8]) -> Scope {
    let is_iptables = matches!(family, Family::Ipv4 | Family::Ipv6)
        && matches!(table, b"filter" | b"nat" | b"mangle" | b"raw" | b"security");
    Scope::new(if is_iptables { Backend::IptablesNft } else { Backend::Nftables }, family, table)
}

/// Whether `scope` is that table, without making a `Scope` of it.
pub fn is_scope(scope: &Scope, family: Family, table: &[u8]) -> bool {
    scope.family == family && scope.table.as_bytes() == table
}

/// A message's operation, with `destroy` read as `delete`.
pub fn operation(message: &Message<'_>) -> Option<u16> {
    (message.kind >> 8 == SUBSYSTEM).then_some(match message.kind & 0xff {
        26 => msg::DEL_TABLE,
        27 => msg::DEL_CHAIN,
        28 => msg::DEL_RULE,
        29 => msg::DEL_SET,
        30 => msg::DEL_ELEMENTS,
        31 => msg::DEL_OBJECT,
        32 => msg::DEL_FLOWTABLE,
        other => other,
    })
}

/// The family and table that a message is about, and its attributes.
pub fn subject<'a>(message: &Message<'a>) -> Option<(Family, &'a [u8], Attrs<'a>)> {
    let number = *message.payload.first()?;
    let (family, _) = FAMILIES.iter().find(|(_, known)| *known == number)?;
    let attrs = message.attrs(HEADER);
    Some((*family, attrs.text(TABLE_NAME)?, attrs))
}
