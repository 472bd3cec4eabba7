//! Netlink messages.

use super::attr::{Attrs, align};

pub const NLM_F_REQUEST: u16 = 0x1;
pub const NLM_F_ACK: u16 = 0x4;
pub const NLM_F_DUMP_INTR: u16 = 0x10;
pub const NLM_F_DUMP: u16 = 0x300;
pub const NLM_F_EXCL: u16 = 0x200;
pub const NLM_F_CREATE: u16 = 0x400;
pub const NLM_F_APPEND: u16 = 0x800;

pub const NLMSG_ERROR: u16 = 2;
pub const NLMSG_DONE: u16 = 3;

const HEADER: usize = 16;

/// One netlink message: its header's fields and its payload.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub kind: u16,
    pub flags: u16,
    pub sequence: u32,
    /// In an event, the port of the socket whose request caused it.
    pub port: u32,
    pub payload: &'a [u8],
}

impl<'a> Message<'a> {
    /// The attributes after a family header of `header` bytes.
    pub fn attrs(&self, header: usize) -> Attrs<'a> {
        Attrs(self.payload.get(header..).unwrap_or_default())
    }

    /// The errno that ends an exchange, 0 for success; `None` for a message that does not end one.
    pub fn errno(&self) -> Option<i32> {
        let code = self.payload.first_chunk().map_or(0, |bytes| i32::from_ne_bytes(*bytes));
        matches!(self.kind, NLMSG_ERROR | NLMSG_DONE).then(|| code.min(0).saturating_neg())
    }
}

/// The messages of one datagram. Iteration ends at the first malformed one.
#[derive(Clone, Debug)]
pub struct Messages<'a>(pub &'a [u8]);

impl<'a> Iterator for Messages<'a> {
    type Item = Message<'a>;

    fn next(&mut self) -> Option<Message<'a>> {
        let header: &[u8; HEADER] = self.0.first_chunk()?;
        let half = |at: usize| u16::from_ne_bytes([header[at], header[at + 1]]);
        let word = |at: usize| {
            u32::from_ne_bytes([header[at], header[at + 1], header[at + 2], header[at + 3]])
        };
        let length = word(0) as usize;
        let payload = self.0.get(HEADER..length)?;
        self.0 = self.0.get(align(length)..).unwrap_or_default();
        Some(Message { kind: half(4), flags: half(6), sequence: word(8), port: word(12), payload })
    }
}

/// Appends a request whose payload `fill` writes.
pub fn put_message(
    out: &mut Vec<u8>,
    kind: u16,
    flags: u16,
    sequence: u32,
    fill: impl FnOnce(&mut Vec<u8>),
) {
    let start = out.len();
    out.extend_from_slice(&[0; 4]);
    out.extend_from_slice(&kind.to_ne_bytes());
    out.extend_from_slice(&(flags | NLM_F_REQUEST).to_ne_bytes());
    out.extend_from_slice(&sequence.to_ne_bytes());
    out.extend_from_slice(&[0; 4]);
    fill(out);
    let length = out.len() - start;
    out[start..start + 4].copy_from_slice(&(length as u32).to_ne_bytes());
    out.resize(start + align(length), 0);
}
