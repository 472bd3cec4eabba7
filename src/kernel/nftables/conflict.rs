//! Whether the commits that got ahead of a repair have any bearing on it.

use super::events::Events;
use super::interest::Filter;
use super::renames::Renames;
use crate::model::HashSet;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Key, Kind};
use crate::model::object::{Item, Ruleset};
use crate::model::owner::{Owner, covered};
use crate::model::update::Edit;
use crate::wire::netlink::message::Message;
use crate::wire::nftables::batch::Batch;
use crate::wire::nftables::codec;
use crate::wire::nftables::commit::{Commit, distance};
use crate::wire::nftables::uapi::{self, *};

/// Beyond this many bytes of events, the loop had better take them before it repairs.
const MAX_PEEKED_BYTES: usize = 64 << 20;

/// What a batch was made from, and so relies on.
pub struct Premises<'a> {
    pub plan: &'a [Edit],
    pub batch: &'a Batch,
    pub live: &'a Ruleset,
    pub owners: &'a [Owner],
    pub decoder: &'a dyn RuleDecoder,
    pub renames: &'a Renames,
}

/// A look through the events after the ruleset that a plan was made from. They stay in the queue.
pub struct Scan {
    /// The generation up to which no commit conflicts.
    pub generation: u32,
    offset: usize,
    /// The plan's keys, gathered at the first need.
    planned: Option<HashSet<Key>>,
}

impl Scan {
    pub fn new(generation: u32) -> Self {
        Self { generation, offset: 0, planned: None }
    }

    /// Goes on through the waiting events, and says whether one conflicts or a commit is missing.
    pub fn finds_conflict(
        &mut self,
        events: &mut Events,
        filter: &mut Filter,
        premises: &Premises<'_>,
    ) -> bool {
        while let Some(messages) = events.peek(&mut self.offset) {
            for message in messages {
                match Commit::parse(&message) {
                    Some(commit) => match distance(self.generation, commit.generation) {
                        ..=0 => {}
                        1 => self.generation = commit.generation,
                        _ => return true,
                    },
                    None if self.conflicts(&message, filter, premises) => return true,
                    None => {}
                }
            }
            if self.offset > MAX_PEEKED_BYTES {
                return true;
            }
        }
        events.has_failed()
    }

    fn conflicts(
        &mut self,
        message: &Message<'_>,
        filter: &mut Filter,
        premises: &Premises<'_>,
    ) -> bool {
        let Some((key, attrs)) = filter.object(message) else { return false };
        let Premises { plan, batch, live, owners, decoder, renames } = premises;
        let planned =
            self.planned.get_or_insert_with(|| plan.iter().map(|edit| edit.key.clone()).collect());
        let matters = |key: &Key| {
            planned.contains(key)
                || owners.iter().any(|owner| !owner.is_detected && covered(&owner.claims, key))
        };
        if batch.exceeds_plan() || key.kind == Kind::Table || matters(&key) {
            return true;
        }
        match uapi::operation(message) {
            // An owner's jump is guarded in whichever chain it stands.
            Some(NFT_MSG_NEWRULE | NFT_MSG_DELRULE) => {
                let mut body = Vec::new();
                codec::put_rule(&mut body, &attrs, |_| None);
                let handle = attrs.be64(NFTA_RULE_HANDLE).unwrap_or(0);
                // A replacement's events may not show the rule that it replaced.
                let items = live.get(&key).map_or(&[][..], |chain| &chain.items);
                let replaced = items.iter().filter(|item| item.handle == handle);
                [&Item::rule(handle, &body)]
                    .into_iter()
                    .chain(replaced)
                    .any(|item| decoder.refs(&key, item).iter().any(matters))
            }
            Some(NFT_MSG_NEWCHAIN) => {
                let handle = attrs.be64(NFTA_CHAIN_HANDLE).unwrap_or(0);
                let is_known = live.get(&key).is_some_and(|chain| chain.handle == handle);
                !is_known && renames.is_old_handle(&key.scope, handle)
            }
            _ => false,
        }
    }
}
