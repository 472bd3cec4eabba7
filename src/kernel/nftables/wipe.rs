//! Tells from a commit's first events that it wipes the rules that route Services.
//!
//! kube-proxy's full sync also starts with thousands of deletions, and the writer is named only at
//! the end of a commit. But kube-proxy empties each chain with a request of its own, and its
//! `iptables-restore` never touches a built-in chain.

use std::time::Duration;

use super::events::Events;
use crate::model::key::{Backend, Key, Kind, Scope};
use crate::model::object::Ruleset;
use crate::model::owner::{Owner, covered};
use crate::wire::netlink::message::Message;
use crate::wire::nftables::uapi::{self, *};

/// A table with fewer chains and rules is back about as soon as the standby would be up.
const MIN_TABLE_SIZE: usize = 200;
/// So many of kube-proxy's rules, deleted along with a built-in chain's, are no targeted edit.
const MIN_DELETED_RULES: usize = 64;
/// Enough to get past `KUBE-SERVICES` with 5,000 Services.
const MAX_PEEKED_BYTES: usize = 4 << 20;
/// The loop asks again before each update, so a backlog need not be searched to its end.
const MAX_PEEKED_COMMITS: usize = 16;
/// The first event wakes us while the kernel is still sending the others.
const MAX_EVENT_GAP: Duration = Duration::from_millis(1);

/// Whether the waiting events start a large wipe. Commits from `own_port` are repairs.
pub fn is_under_way(events: &mut Events, live: &Ruleset, owners: &[Owner], own_port: u32) -> bool {
    let Some(proxy) = owners.iter().find(|owner| owner.profile.routes_services) else {
        return false;
    };
    let (mut offset, mut commit, mut commits) = (0, None, 0);
    while offset < MAX_PEEKED_BYTES {
        let Some(messages) = events.peek(&mut offset) else {
            if commit.is_some() && events.wait(MAX_EVENT_GAP) {
                continue;
            }
            break;
        };
        for message in messages {
            // A repair is long, and seldom has anything behind it.
            if message.port == own_port {
                return false;
            }
            if uapi::operation(&message) == Some(NFT_MSG_NEWGEN) {
                (commit, commits) = (None, commits + 1);
                if commits == MAX_PEEKED_COMMITS {
                    return false;
                }
            } else if let Some(is_wipe) =
                commit.get_or_insert_with(Deletions::default).take(&message, live, proxy)
            {
                return is_wipe;
            }
        }
    }
    false
}

/// What one commit has deleted so far from the table that it is working on.
#[derive(Default)]
struct Deletions {
    /// The table, and whether it routes many Services.
    table: Option<(Scope, bool)>,
    /// The last rule's chain, and the sequence number of the request that deleted it.
    last: Option<(Key, u32)>,
    from_built_in_chain: bool,
    proxy_rules: usize,
}

impl Deletions {
    /// Whether the commit is a wipe, once this message settles that.
    fn take(&mut self, message: &Message<'_>, live: &Ruleset, proxy: &Owner) -> Option<bool> {
        let (family, table, attrs) = uapi::subject(message)?;
        if !self.table.as_ref().is_some_and(|(scope, _)| uapi::is_scope(scope, family, table)) {
            let scope = uapi::scope(family, table);
            let is_large = routes_many_services(&scope, live, proxy);
            *self = Self { table: Some((scope, is_large)), ..Self::default() };
        }
        let Some((scope, true)) = &self.table else { return None };
        match uapi::operation(message)? {
            NFT_MSG_DELRULE => {}
            NFT_MSG_NEWRULE | NFT_MSG_NEWCHAIN => return Some(false),
            _ => return None,
        }
        let chain = scope.key(Kind::Chain, attrs.text(NFTA_RULE_CHAIN)?);
        // Only a request about the whole table deletes rules from two chains.
        if self.last.take().is_some_and(|last| last.1 == message.sequence && last.0 != chain) {
            return Some(true);
        }
        // `iptables -F` names each chain, the built-in ones first.
        if scope.backend == Backend::IptablesNft {
            self.from_built_in_chain |= live.get(&chain).is_some_and(|chain| chain.is_base_chain);
            if self.from_built_in_chain && covered(&proxy.claims, &chain) {
                self.proxy_rules += 1;
            }
        }
        self.last = Some((chain, message.sequence));
        (self.proxy_rules >= MIN_DELETED_RULES).then_some(true)
    }
}

fn routes_many_services(scope: &Scope, live: &Ruleset, proxy: &Owner) -> bool {
    let may_route = match scope.backend {
        Backend::IptablesNft => scope.table == *"nat",
        _ => covered(&proxy.claims, &scope.table_key()),
    };
    if !may_route {
        return false;
    }
    let mut size = 0;
    live.iter().filter(|(key, _)| key.scope == *scope && covered(&proxy.claims, key)).any(
        |(_, object)| {
            size += 1 + object.items.len();
            size >= MIN_TABLE_SIZE
        },
    )
}
