//! Which tables are followed. Other programs' native tables can be large and busy, and have no
//! bearing on what is guarded.

use std::sync::Arc;

use crate::model::key::{Backend, Key, Kind, Scope};
use crate::model::owner::{Claim, covered};
use crate::wire::netlink::attr::Attrs;
use crate::wire::netlink::message::Message;
use crate::wire::nftables::codec;
use crate::wire::nftables::uapi::{self, *};

/// Says whether a table is followed.
pub type Interest = Arc<dyn Fn(&Scope) -> bool + Send + Sync>;

pub fn everything() -> Interest {
    Arc::new(|_| true)
}

/// iptables' tables, which are shared, and the native ones that `claims` name.
pub fn of_claims(claims: Vec<Claim>) -> Interest {
    Arc::new(move |scope| {
        scope.backend == Backend::IptablesNft || covered(&claims, &scope.table_key())
    })
}

/// Picks the messages about tables of interest. They come in runs, so it keeps its last answer.
pub struct Filter {
    interest: Interest,
    last: Option<(Scope, bool)>,
}

impl Filter {
    pub fn new(interest: Interest) -> Self {
        Self { interest, last: None }
    }

    pub fn interest(&self) -> &Interest {
        &self.interest
    }

    /// A message's table and attributes, if that table is of interest.
    pub fn table<'a>(&mut self, message: &Message<'a>) -> Option<(Scope, Attrs<'a>)> {
        let (family, table, attrs) = uapi::subject(message)?;
        self.last.take_if(|(scope, _)| !uapi::is_scope(scope, family, table));
        let (scope, is_wanted) = self.last.get_or_insert_with(|| {
            let scope = uapi::scope(family, table);
            let is_wanted = (self.interest)(&scope);
            (scope, is_wanted)
        });
        is_wanted.then(|| (scope.clone(), attrs))
    }

    /// Like `table`, with the object that the message is about: for a rule its chain, for elements
    /// their set.
    pub fn object<'a>(&mut self, message: &Message<'a>) -> Option<(Key, Attrs<'a>)> {
        let (scope, attrs) = self.table(message)?;
        let kind = match uapi::operation(message)? {
            NFT_MSG_NEWRULE | NFT_MSG_DELRULE => {
                return Some((scope.key(Kind::Chain, attrs.text(NFTA_RULE_CHAIN)?), attrs));
            }
            NFT_MSG_NEWSETELEM | NFT_MSG_DELSETELEM => {
                return Some((scope.key(Kind::Set, attrs.text(NFTA_SET_ELEM_LIST_SET)?), attrs));
            }
            NFT_MSG_NEWTABLE | NFT_MSG_DELTABLE => Kind::Table,
            NFT_MSG_NEWCHAIN | NFT_MSG_DELCHAIN => Kind::Chain,
            NFT_MSG_NEWSET | NFT_MSG_DELSET => Kind::Set,
            NFT_MSG_NEWOBJ | NFT_MSG_DELOBJ => Kind::Stateful,
            NFT_MSG_NEWFLOWTABLE | NFT_MSG_DELFLOWTABLE => Kind::Flowtable,
            _ => return None,
        };
        Some((Key { scope, kind, name: codec::key_name(kind, &attrs)? }, attrs))
    }
}
