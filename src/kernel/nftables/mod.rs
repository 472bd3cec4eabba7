//! nf_tables, which holds both iptables-nft's rules and native tables.

pub mod batch;
pub mod codec;
mod commit;
mod draft;
mod dump;
mod events;
mod expr;
mod renames;
pub mod session;
mod store;
#[cfg(test)]
mod tests;
mod wipe;
pub mod wire;

use std::io;

pub use store::NftStore;

use crate::model::object::Ruleset;

/// Every table of this network namespace, as of one generation.
pub fn read() -> io::Result<Ruleset> {
    let mut session = session::Session::open()?;
    Ok(dump::persistently(&mut session, &Ruleset::default(), &|_| true)?.1)
}

/// Reads `data` as a stream of events, and plans the way back.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    use crate::model::update::Edit;

    let live = Ruleset::default();
    let mut draft = draft::Draft::default();
    for message in super::netlink::message::Messages(data) {
        draft.take(&message, &live, &|_| true);
    }
    let edit = |(key, want)| Edit { key, live: None, want };
    let plan: Vec<_> = draft.finish(&live).into_iter().map(edit).collect();
    batch::Batch::new(&plan, &live, &|_, _| Vec::new(), 1);
}
