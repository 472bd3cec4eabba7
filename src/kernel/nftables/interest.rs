//! Which tables are followed. Other programs' native tables can be large and busy, and have no
//! bearing on what is guarded.

use std::sync::Arc;

use crate::model::key::{Backend, Key, Kind, Scope};
use crate::model::owner::{Claim, covered};
use crate::wire::netlink::attr::Attrs;
use crate::wire::netlink::message::Message;
use crate::wire::nftables::codec;
use crate::wire::nftables::uapi;
use crate::wire::nftables::uapi::{element, msg, rule};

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
            msg::NEW_RULE | msg::DEL_RULE => {
                return Some((scope.key(Kind::Chain, attrs.text(rule::CHAIN)?), attrs));
            }
            msg::NEW_ELEMENTS | msg::DEL_ELEMENTS => {
                return Some((scope.key(Kind::Set, attrs.text(element::LIST_SET)?), attrs));
            }
            msg::NEW_TABLE | msg::DEL_TABLE => Kind::Table,
            msg::NEW_CHAIN | msg::DEL_CHAIN => Kind::Chain,
            msg::NEW_SET | msg::DEL_SET => Kind::Set,
            msg::NEW_OBJECT | msg::DEL_OBJECT => Kind::Stateful,
            msg::NEW_FLOWTABLE | msg::DEL_FLOWTABLE => Kind::Flowtable,
            _ => return None,
        };
        Some((Key { scope, kind, name: codec::key_name(kind, &attrs)? }, attrs))
    }
}
