//! The message that ends each commit.

use super::uapi::{self, *};
use crate::wire::netlink::message::Message;

/// Stands for commits whose events were lost. No process has this port.
pub const UNSEEN_PORT: u32 = 0;

/// The `NFT_MSG_NEWGEN` that ends a commit.
#[derive(Clone)]
pub struct Commit {
    pub generation: u32,
    /// The port of the socket that sent the batch.
    pub port: u32,
    /// The writer's thread id in the initial PID namespace, and its name.
    pub thread: Option<u32>,
    pub name: Option<Vec<u8>>,
}

impl Commit {
    pub fn parse(message: &Message<'_>) -> Option<Self> {
        if uapi::operation(message)? != NFT_MSG_NEWGEN {
            return None;
        }
        let attrs = message.attrs(uapi::HEADER);
        Some(Self {
            generation: attrs.be32(NFTA_GEN_ID)?,
            port: message.port,
            thread: attrs.be32(NFTA_GEN_PROC_PID),
            name: attrs.text(NFTA_GEN_PROC_NAME).map(<[u8]>::to_vec),
        })
    }
}

/// The number of commits from `earlier` to `later`; negative if they are the other way round.
/// Generations wrap, and skip zero.
pub fn distance(earlier: u32, later: u32) -> i32 {
    let distance = later.wrapping_sub(earlier) as i32;
    if distance > 0 && later < earlier { distance - 1 } else { distance }
}

#[cfg(test)]
mod tests {
    #[test]
    fn generations_wrap_past_zero() {
        let distances = [(5, 6), (6, 5), (u32::MAX, 1), (7, 7)].map(|(a, b)| super::distance(a, b));
        assert_eq!(distances, [1, -1, 1, 0]);
    }
}
