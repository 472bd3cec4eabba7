//! Tells `nft flush ruleset` from `nft delete table`, whose events are the same where there is only
//! one table that the store follows.

use super::interest::{self, Filter};
use super::reader::Reader;
use crate::kernel::polled::attribution;
use crate::model::key::{Backend, Key, Kind, Scope};
use crate::model::object::Version;
use crate::model::update::Writer;

/// Whether a commit deleted a native table without naming it, and spared no other. `created` are
/// the tables that it made, followed or not.
pub fn has_taken_every_table(changes: &[(Key, Version)], created: &[Scope], by: &Writer) -> bool {
    let Writer::Known(by) = by else { return false };
    let words = attribution::arguments(&by.tool).into_iter().flatten();
    let words: Vec<_> = words.flat_map(|word| word.split(';')).collect();
    let is_swept = changes.iter().any(|(key, new)| {
        (key.kind, key.scope.backend) == (Kind::Table, Backend::Nftables)
            && new.is_none()
            && !words.iter().any(|&word| key.name == *word)
    });
    is_swept
        && tables()
            .is_some_and(|all| all.iter().all(|it| created.contains(it) || super::is_standby(it)))
}

fn tables() -> Option<Vec<Scope>> {
    let counts = Reader::open().ok()?.object_counts(&mut Filter::new(interest::everything()));
    Some(counts.ok()?.into_keys().collect())
}
