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
mod sweep;
#[cfg(test)]
mod tests;
mod untracked;
mod verify;
mod volatile;
mod wipe;

use std::io;
use std::sync::Arc;

pub use store::NftStore;

use crate::model::HashSet;
use crate::model::key::Scope;
use crate::model::object::Ruleset;
use crate::model::owner::Owner;

/// Blocklists can be huge, and what they hold does not decide whether a Service works.
const MAX_UNTRACKED_ELEMENTS: usize = 1024;

/// How the names of the standby's tables start. The rest is new for each table, so that a saved
/// ruleset that holds an earlier one can still be loaded.
pub const STANDBY_TABLE_PREFIX: &str = "nfmend-standby-";

/// Every table of this network namespace, as of one generation.
pub fn read() -> io::Result<Ruleset> {
    Ok(dump::snapshot(&Ruleset::default(), &interest::everything())?.rules)
}

pub fn is_standby(scope: &Scope) -> bool {
    scope.table.as_bytes().starts_with(STANDBY_TABLE_PREFIX.as_bytes())
}

/// The standby tables that the kernel has, whichever process made them.
pub fn standby_tables() -> io::Result<Vec<Scope>> {
    let mut filter = interest::Filter::new(Arc::new(is_standby));
    Ok(reader::Reader::open()?.object_counts(&mut filter)?.into_keys().collect())
}

/// These tables, with all their elements.
pub fn read_whole_tables(tables: Vec<Scope>) -> io::Result<Ruleset> {
    let is_wanted: interest::Interest = Arc::new(move |scope| tables.contains(scope));
    Ok(dump::snapshot(&Ruleset::default(), &is_wanted)?.rules)
}

/// The tables that the store does not follow for these owners, less the standby's. Whatever is
/// unchanged is shared with `earlier`.
pub fn read_untracked(owners: &[Owner], earlier: &Ruleset) -> io::Result<Ruleset> {
    let is_followed = interest::of_claims(owners.iter().flat_map(|it| it.claims.clone()).collect());
    let others: interest::Interest =
        Arc::new(move |scope| !is_followed(scope) && !is_standby(scope));
    Ok(dump::snapshot_within(earlier, &others, Some(MAX_UNTRACKED_ELEMENTS))?.rules)
}

/// Some of the tables that `read_untracked` gave, as they are now.
pub fn read_tables(tables: HashSet<Scope>, earlier: &Ruleset) -> io::Result<Ruleset> {
    let is_wanted: interest::Interest = Arc::new(move |scope| tables.contains(scope));
    Ok(dump::snapshot_within(earlier, &is_wanted, Some(MAX_UNTRACKED_ELEMENTS))?.rules)
}

/// Reads `data` as a stream of events, and plans the way back.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    use crate::model::owner::Claim;
    use crate::model::update::Edit;
    use crate::wire::nftables::batch::Batch;

    let live = Ruleset::default();
    let mut changeset = self::changeset::ChangesetBuilder::default();
    let mut filter = interest::Filter::new(interest::everything());
    for message in crate::wire::netlink::message::Messages(data) {
        changeset.take(&message, &live, &mut filter);
    }
    let selection = volatile::Selection::new(&[Claim::table(None, "bans")]);
    let mut elements = volatile::VolatileElements { selection, ..Default::default() };
    elements.follow(std::mem::take(&mut changeset.volatile), &live);
    let edit = |(key, want)| Edit { key, live: None, want };
    let plan: Vec<_> = changeset.finish(&live).into_iter().map(edit).collect();
    Batch::with_volatile(
        &plan,
        &live,
        &|_, _| Vec::new(),
        &|key, set| elements.requests(key, set),
        1,
    );
}
