//! The single messages of a transaction.

use super::widen::Work;
use crate::model::key::{Family, Key, Kind};
use crate::model::object::Item;
use crate::wire::netlink::attr::{Attrs, Put};
use crate::wire::netlink::message::{NLM_F_APPEND, NLM_F_CREATE, put_message};
use crate::wire::nftables::uapi::{self, *};
use crate::wire::nftables::{codec, expr, request};

/// A list of elements is one attribute, so it must stay under 64 KiB.
const ELEMENT_BYTES: usize = 48 << 10;

/// Writes the messages of one batch.
pub struct Encoder {
    out: Vec<u8>,
    generation: u32,
    sets: u32,
}

fn put_bracket(out: &mut Vec<u8>, kind: u16, generation: u32) {
    put_message(out, kind, 0, 0, |out| {
        out.extend_from_slice(&[0, 0]);
        out.extend_from_slice(&NFNL_SUBSYS_NFTABLES.to_be_bytes());
        if generation != 0 {
            out.put_be32(NFNL_BATCH_GENID, generation);
        }
    });
}

/// Writes the first message of a batch again. Its length is the same for every generation but 0.
pub fn set_generation(batch: &mut [u8], generation: u32) {
    let mut begin = Vec::new();
    put_bracket(&mut begin, NFNL_MSG_BATCH_BEGIN, generation);
    batch.iter_mut().zip(begin).for_each(|(old, new)| *old = new);
}

/// The operations that create and delete a kind.
fn operations(kind: Kind) -> (u16, u16) {
    match kind {
        Kind::Chain => (NFT_MSG_NEWCHAIN, NFT_MSG_DELCHAIN),
        Kind::Set => (NFT_MSG_NEWSET, NFT_MSG_DELSET),
        Kind::Stateful => (NFT_MSG_NEWOBJ, NFT_MSG_DELOBJ),
        Kind::Flowtable => (NFT_MSG_NEWFLOWTABLE, NFT_MSG_DELFLOWTABLE),
        _ => (NFT_MSG_NEWTABLE, NFT_MSG_DELTABLE),
    }
}

fn put_name(out: &mut Vec<u8>, key: &Key) {
    if key.kind != Kind::Table {
        out.put_text(codec::name_attribute(key.kind), codec::kernel_name(key.kind, &key.name));
    }
}

impl Encoder {
    pub fn begin(generation: u32, capacity: usize) -> Self {
        let mut out = Vec::with_capacity(capacity);
        put_bracket(&mut out, NFNL_MSG_BATCH_BEGIN, generation);
        Self { out, generation, sets: 0 }
    }

    pub fn end(mut self) -> Vec<u8> {
        put_bracket(&mut self.out, NFNL_MSG_BATCH_END, 0);
        self.out
    }

    fn message(
        &mut self,
        sequence: u32,
        key: &Key,
        operation: u16,
        flags: u16,
        fill: impl FnOnce(&mut Vec<u8>),
    ) {
        put_message(&mut self.out, uapi::message_type(operation), flags, sequence, |out| {
            uapi::put_header(out, uapi::family_number(key.scope.family));
            out.put_text(NFTA_TABLE_NAME, key.scope.table.as_bytes());
            fill(out);
        });
    }

    fn next_set(&mut self) -> u32 {
        self.sets += 1;
        self.sets
    }

    /// Creates the wanted object, or updates its attributes, if there is need.
    pub fn declare(&mut self, work: &Work) {
        let Some(want) = &work.want else { return };
        if !work.recreate && work.live.as_ref().is_some_and(|live| live.attrs == want.attrs) {
            return;
        }
        let id = (work.key.kind == Kind::Set).then(|| self.next_set());
        self.message(work.sequence, &work.key, operations(work.key.kind).0, NLM_F_CREATE, |out| {
            put_name(out, &work.key);
            out.extend_from_slice(&want.attrs);
            id.into_iter().for_each(|id| out.put_be32(NFTA_SET_ID, id));
        });
    }

    pub fn delete(&mut self, work: &Work) {
        let stateful = if work.key.kind == Kind::Stateful { work.live.as_ref() } else { None };
        let object_type = stateful.and_then(|live| Attrs(&live.attrs).get(NFTA_OBJ_TYPE));
        self.message(work.sequence, &work.key, operations(work.key.kind).1, 0, |out| {
            put_name(out, &work.key);
            object_type.into_iter().for_each(|attr| out.put_attr(attr));
        });
    }

    pub fn rename(&mut self, sequence: u32, key: &Key, handle: u64) {
        self.message(sequence, key, NFT_MSG_NEWCHAIN, 0, |out| {
            out.put_be64(NFTA_CHAIN_HANDLE, handle);
            put_name(out, key);
        });
    }

    /// Empties a chain or a set.
    pub fn flush(&mut self, work: &Work) {
        let (operation, attribute) = match work.key.kind {
            Kind::Chain => (NFT_MSG_DELRULE, NFTA_RULE_CHAIN),
            _ => (NFT_MSG_DELSETELEM, NFTA_SET_ELEM_LIST_SET),
        };
        self.message(work.sequence, &work.key, operation, 0, |out| {
            out.put_text(attribute, work.key.name.as_bytes())
        });
    }

    pub fn delete_rule(&mut self, work: &Work, handle: u64) {
        self.message(work.sequence, &work.key, NFT_MSG_DELRULE, 0, |out| {
            out.put_text(NFTA_RULE_CHAIN, work.key.name.as_bytes());
            out.put_be64(NFTA_RULE_HANDLE, handle);
        });
    }

    /// Adds a rule before the one with handle `before`, or last.
    pub fn add_rule(&mut self, work: &Work, body: &[u8], before: Option<u64>) {
        const NFTA_RULE_COMPAT_PROTO: u16 = 1;
        const NFTA_RULE_COMPAT_FLAGS: u16 = 2;
        const NFT_RULE_COMPAT_F_INV: u32 = 2;

        let sets = self.add_inline_sets(work, body);
        let attrs = Attrs(body);
        let expressions = attrs.inside(NFTA_RULE_EXPRESSIONS);
        let needs = expr::needs(expressions.clone());
        let flags = if before.is_some() { NLM_F_CREATE } else { NLM_F_CREATE | NLM_F_APPEND };
        self.message(work.sequence, &work.key, NFT_MSG_NEWRULE, flags, |out| {
            out.put_text(NFTA_RULE_CHAIN, work.key.name.as_bytes());
            before.into_iter().for_each(|handle| out.put_be64(NFTA_RULE_POSITION, handle));
            if sets.is_empty() && !needs.correction {
                out.extend_from_slice(body);
            } else {
                out.nest(NFTA_RULE_EXPRESSIONS, |out| {
                    expr::put_request(out, expressions.clone(), &sets)
                });
                attrs.get(NFTA_RULE_USERDATA).into_iter().for_each(|attr| out.put_attr(attr));
            }
            let ipv6 = work.key.scope.family == Family::Ipv6;
            if needs.protocol
                && let Some((protocol, negated)) = expr::xtables_protocol(expressions, ipv6)
            {
                out.nest(NFTA_RULE_COMPAT, |out| {
                    out.put_be32(NFTA_RULE_COMPAT_PROTO, protocol.into());
                    out.put_be32(
                        NFTA_RULE_COMPAT_FLAGS,
                        if negated { NFT_RULE_COMPAT_F_INV } else { 0 },
                    );
                });
            }
        });
    }

    /// Creates a rule's anonymous sets and returns their names.
    fn add_inline_sets(&mut self, work: &Work, body: &[u8]) -> Vec<Vec<u8>> {
        let mut names = Vec::new();
        let mut attrs = Attrs(body).peekable();
        while let Some(declaration) = attrs.find(|attr| attr.kind == codec::INLINE_SET) {
            let id = self.next_set();
            let name = match declaration.nested().text(NFTA_SET_NAME) {
                Some(meter) => meter.to_vec(),
                // Left to pick a name, the kernel parses those of all the table's other sets.
                None => format!("__{id:x}_{:x}", self.generation).into_bytes(),
            };
            self.message(work.sequence, &work.key, NFT_MSG_NEWSET, NLM_F_CREATE, |out| {
                out.put_text(NFTA_SET_NAME, &name);
                out.put_be32(NFTA_SET_ID, id);
                request::put_without(out, &declaration.nested(), &[NFTA_SET_NAME]);
            });
            let elements =
                std::iter::from_fn(|| attrs.next_if(|attr| attr.kind == codec::INLINE_ELEMENT));
            let bodies: Vec<_> = elements.map(|attr| attr.data).collect();
            self.add_elements(work, &name, &bodies);
            names.push(name);
        }
        names
    }

    pub fn add_elements(&mut self, work: &Work, set: &[u8], bodies: &[&[u8]]) {
        self.elements(work, NFT_MSG_NEWSETELEM, NLM_F_CREATE, set, bodies);
    }

    pub fn delete_elements(&mut self, work: &Work, items: &[&Item]) {
        let keys: Vec<_> =
            items.iter().map(|item| codec::element_key(&Attrs(&item.body))).collect();
        let keys: Vec<_> = keys.iter().map(Vec::as_slice).collect();
        self.elements(work, NFT_MSG_DELSETELEM, 0, work.key.name.as_bytes(), &keys);
    }

    fn elements(&mut self, work: &Work, operation: u16, flags: u16, set: &[u8], bodies: &[&[u8]]) {
        let mut bodies = bodies.iter().peekable();
        while bodies.peek().is_some() {
            self.message(work.sequence, &work.key, operation, flags, |out| {
                out.put_text(NFTA_SET_ELEM_LIST_SET, set);
                out.nest(NFTA_SET_ELEM_LIST_ELEMENTS, |out| {
                    let limit = out.len() + ELEMENT_BYTES;
                    while let Some(body) =
                        bodies.next_if(|body| out.len() < limit || codec::ends_interval(body))
                    {
                        out.nest(NFTA_LIST_ELEM, |out| out.extend_from_slice(body));
                    }
                });
            });
        }
    }
}
