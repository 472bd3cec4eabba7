//! nf_tables, which holds both iptables-nft's rules and native tables.

mod changeset;
mod conflict;
mod dump;
mod events;
mod interest;
mod reader;
mod renames;
pub mod session;
mod store;
#[cfg(test)]
mod tests;
mod untracked;
mod verify;
mod wipe;

use std::io;

pub use store::NftStore;

use crate::model::object::Ruleset;

/// How the names of the standby's tables start. The rest is new for each table, so that a saved
/// ruleset that holds an earlier one can still be loaded.
pub const STANDBY_TABLE_PREFIX: &str = "nfmend-standby-";

/// Every table of this network namespace, as of one generation.
pub fn read() -> io::Result<Ruleset> {
    Ok(dump::snapshot(&Ruleset::default(), &interest::everything())?.rules)
}

/// Reads `data` as a stream of events, and plans the way back.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    use crate::model::update::Edit;

    let live = Ruleset::default();
    let mut changeset = self::changeset::ChangesetBuilder::default();
    let mut filter = interest::Filter::new(interest::everything());
    for message in crate::wire::netlink::message::Messages(data) {
        changeset.take(&message, &live, &mut filter);
    }
    let edit = |(key, want)| Edit { key, live: None, want };
    let plan: Vec<_> = changeset.finish(&live).into_iter().map(edit).collect();
    crate::wire::nftables::batch::Batch::new(&plan, &live, &|_, _| Vec::new(), 1);
}
