//! The single requests that read nf_tables. A commit may spoil any answer; `dump` deals with that.

use std::io;

use rustix::net::netlink::NETFILTER;

use super::interest::Filter;
use crate::kernel::netlink::socket::Socket;
use crate::kernel::references;
use crate::model::key::{Key, Kind, Scope};
use crate::model::object::{Item, Object};
use crate::model::{HashMap, HashSet};
use crate::wire::netlink::attr::{Attrs, Put};
use crate::wire::netlink::message::{Message, NLM_F_DUMP};
use crate::wire::nftables::codec;
use crate::wire::nftables::uapi::{self, *};

const GET_OPERATIONS: [(Kind, u16); 5] = [
    (Kind::Table, NFT_MSG_GETTABLE),
    (Kind::Chain, NFT_MSG_GETCHAIN),
    (Kind::Set, NFT_MSG_GETSET),
    (Kind::Stateful, NFT_MSG_GETOBJ),
    (Kind::Flowtable, NFT_MSG_GETFLOWTABLE),
];

/// Reads whole tables while other programs keep committing.
pub struct Reader {
    socket: Socket,
    /// The sets of the last listing. The kernel finds a set by name only by walking them all.
    listed_sets: HashMap<Key, Object>,
    /// A named set with more elements is marked as unread.
    pub max_elements: Option<usize>,
}

impl Reader {
    pub fn open() -> io::Result<Self> {
        let socket = Socket::open(Some(NETFILTER), 0)?;
        Ok(Self { socket, listed_sets: HashMap::default(), max_elements: None })
    }

    /// Asks about all tables, or about the object that `attribute` names. One that does not exist
    /// gives no replies.
    fn ask(
        &mut self,
        operation: u16,
        flags: u16,
        about: Option<(u16, &Key)>,
        each: impl FnMut(Message<'_>),
    ) -> io::Result<()> {
        let fill = |out: &mut Vec<u8>| match about {
            Some((attribute, key)) => put_subject(out, attribute, key),
            None => uapi::put_header(out, 0),
        };
        ignore_changes(self.socket.request(uapi::message_type(operation), flags, fill, each))
    }

    /// Every object that has a name of its own, without its items.
    pub fn list(&mut self, filter: &mut Filter) -> io::Result<Vec<(Key, Object)>> {
        let mut listed = Vec::new();
        for (kind, operation) in GET_OPERATIONS {
            self.ask(operation, NLM_F_DUMP, None, |reply| {
                if let Some((key, attrs)) = filter.object(&reply) {
                    listed.push((key, codec::object(kind, &attrs)));
                }
            })?;
            if listed.is_empty() {
                break;
            }
        }
        self.listed_sets =
            listed.iter().filter(|(key, _)| key.kind == Kind::Set).cloned().collect();
        listed.retain(|(key, object)| key.kind != Kind::Set || !is_anonymous(object));
        Ok(listed)
    }

    /// Anonymous sets' names are used again, so a listing is good for one round only.
    pub fn forget_listing(&mut self) {
        self.listed_sets = HashMap::default();
    }

    /// How many chains, sets, stateful objects and flowtables the kernel counts in each table.
    pub fn object_counts(&mut self, filter: &mut Filter) -> io::Result<HashMap<Scope, usize>> {
        let mut counts = HashMap::default();
        self.ask(NFT_MSG_GETTABLE, NLM_F_DUMP, None, |reply| {
            if let Some((key, attrs)) = filter.object(&reply) {
                counts.insert(key.scope, attrs.be32(NFTA_TABLE_USE).unwrap_or(0) as usize);
            }
        })?;
        Ok(counts)
    }

    /// One object as `list` would give it.
    pub fn declaration(&mut self, key: &Key) -> io::Result<Option<Object>> {
        Ok(self.get(key)?.filter(|object| key.kind != Kind::Set || !is_anonymous(object)))
    }

    fn get(&mut self, key: &Key) -> io::Result<Option<Object>> {
        let mut found = None;
        if let Some(&(kind, operation)) = GET_OPERATIONS.iter().find(|(kind, _)| *kind == key.kind)
        {
            self.ask(operation, 0, Some((codec::name_attribute(kind), key)), |reply| {
                found = Some(codec::object(kind, &reply.attrs(uapi::HEADER)));
            })?;
        }
        Ok(found)
    }

    /// Reads an object's items into it.
    pub fn fill(&mut self, key: &Key, object: &mut Object) -> io::Result<()> {
        if let (Kind::Set, Some(limit)) = (key.kind, self.max_elements)
            && has_more_elements(key, limit)?
        {
            let mut attrs = object.attrs.to_vec();
            attrs.put(codec::UNREAD_ELEMENTS, &[]);
            object.attrs = attrs.into();
        } else {
            object.items = self.items(key, object)?;
            // `dump` reads a chain again if a rule went in the meantime.
            if let Some(named) = references::with_names(key, object, &[], |_| true)? {
                *object = named;
            }
        }
        Ok(())
    }

    /// A chain's rules, or a set's elements unless traffic writes them.
    fn items(&mut self, key: &Key, object: &Object) -> io::Result<Vec<Item>> {
        match key.kind {
            Kind::Chain => self.rules(key),
            Kind::Set if !codec::is_volatile(object) => self.elements(key),
            _ => Ok(Vec::new()),
        }
    }

    fn elements(&mut self, set: &Key) -> io::Result<Vec<Item>> {
        let mut items = Vec::new();
        self.ask(NFT_MSG_GETSETELEM, NLM_F_DUMP, Some((NFTA_SET_ELEM_LIST_SET, set)), |reply| {
            let entries = reply.attrs(uapi::HEADER).inside(NFTA_SET_ELEM_LIST_ELEMENTS);
            items.extend(entries.map(|entry| codec::element(&entry.nested())));
        })?;
        items.sort_by_key(|item| item.id);
        items.dedup_by_key(|item| item.id);
        items.shrink_to_fit();
        Ok(items)
    }

    /// Passes each of a chain's rules to `each`, with its handle.
    fn each_rule(&mut self, chain: &Key, mut each: impl FnMut(u64, Attrs<'_>)) -> io::Result<()> {
        // A transaction that is open meanwhile, and then fails, can have rules listed twice.
        let mut seen = HashSet::default();
        self.ask(NFT_MSG_GETRULE, NLM_F_DUMP, Some((NFTA_RULE_CHAIN, chain)), |reply| {
            let attrs = reply.attrs(uapi::HEADER);
            if let Some(handle) = attrs.be64(NFTA_RULE_HANDLE).filter(|&handle| seen.insert(handle))
            {
                each(handle, attrs);
            }
        })
    }

    /// The handles of a chain's rules, each with its place.
    pub fn ranks(&mut self, chain: &Key) -> io::Result<HashMap<u64, usize>> {
        let mut ranks = HashMap::default();
        self.each_rule(chain, |handle, _| {
            ranks.insert(handle, ranks.len());
        })?;
        Ok(ranks)
    }

    fn rules(&mut self, chain: &Key) -> io::Result<Vec<Item>> {
        let mut replies = Vec::new();
        self.each_rule(chain, |handle, attrs| replies.push((handle, attrs.0.to_vec())))?;
        let (mut items, mut body) = (Vec::with_capacity(replies.len()), Vec::new());
        for (handle, attrs) in replies {
            let mut failure = None;
            body.clear();
            codec::put_rule(&mut body, &Attrs(&attrs), |name| {
                let set = self.anonymous_set(&chain.scope.key(Kind::Set, name));
                set.map_err(|error| failure = Some(error)).ok()?
            });
            if let Some(error) = failure {
                return Err(error);
            }
            items.push(Item::rule(handle, &body));
        }
        Ok(items)
    }

    /// The set with its elements, if it is an anonymous one.
    fn anonymous_set(&mut self, key: &Key) -> io::Result<Option<Object>> {
        let set = match self.listed_sets.get(key) {
            Some(set) => Some(set.clone()),
            None => self.get(key)?,
        };
        match set {
            Some(set) if is_anonymous(&set) => Ok(Some(set.with_items(self.items(key, &set)?))),
            _ => Ok(None),
        }
    }
}

/// Counts no further than `limit`.
fn has_more_elements(set: &Key, limit: usize) -> io::Result<bool> {
    let mut count = 0;
    each_element_while(set, |_| {
        count += 1;
        count <= limit
    })?;
    Ok(count > limit)
}

/// Passes a set's elements to `each` until it says no, on a socket of its own.
pub fn each_element_while(set: &Key, mut each: impl FnMut(&Attrs<'_>) -> bool) -> io::Result<()> {
    let kind = uapi::message_type(NFT_MSG_GETSETELEM);
    let fill = |out: &mut Vec<u8>| put_subject(out, NFTA_SET_ELEM_LIST_SET, set);
    let result = Socket::open(Some(NETFILTER), 0)?.request_while(kind, NLM_F_DUMP, fill, |reply| {
        let mut entries = reply.attrs(uapi::HEADER).inside(NFTA_SET_ELEM_LIST_ELEMENTS);
        entries.all(|entry| each(&entry.nested()))
    });
    ignore_changes(result)
}

/// An object that changes or goes during a read is no failure.
fn ignore_changes(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::Interrupted | io::ErrorKind::NotFound) =>
        {
            Ok(())
        }
        result => result,
    }
}

fn is_anonymous(set: &Object) -> bool {
    codec::set_flags(set) & NFT_SET_ANONYMOUS != 0
}

fn put_subject(out: &mut Vec<u8>, attribute: u16, key: &Key) {
    uapi::put_header(out, uapi::family_number(key.scope.family));
    out.put_text(NFTA_TABLE_NAME, key.scope.table.as_bytes());
    if key.kind != Kind::Table {
        out.put_text(attribute, codec::kernel_name(key.kind, &key.name));
    }
    if key.kind == Kind::Stateful {
        out.put_be32(NFTA_OBJ_TYPE, codec::stateful_type_number(&key.name));
    }
}
