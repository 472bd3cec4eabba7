//! A table's blob, to chains and back. No I/O.

use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use super::entry;
use super::entry::Entry;
use crate::model::HashMap;
use crate::model::key::{Family, Name};
use crate::model::object::{Item, Object};

pub const BUILTIN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];

/// `struct ipt_getinfo`, less the name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Info {
    pub hooks: u32,
    pub starts: [u32; 5],
    pub policies: [u32; 5],
    pub entries: u32,
    pub size: u32,
}

impl Info {
    fn hooks(&self) -> impl Iterator<Item = usize> {
        (0..BUILTIN.len()).filter(|hook| self.hooks >> hook & 1 != 0)
    }

    /// Whether there is more than the built-in chains' policies and the closing entry.
    pub fn is_used(&self) -> bool {
        self.entries > self.hooks.count_ones() + 1
    }
}

/// A built-in chain's attributes are its policy; other chains have none.
pub fn policy(chain: &Object) -> Option<i32> {
    Some(i32::from_ne_bytes(*chain.attrs.first_chunk()?))
}

/// Zeroes what traffic and the kernel write into a blob, so that equal rules give equal bytes.
pub fn scrub(family: Family, blob: &mut [u8]) {
    let mut at = 0;
    while let Some((entry, _)) = Entry::split(family, &blob[at..]) {
        let size = entry.bytes.len();
        blob[at..][entry::volatile(family)].fill(0);
        at += size;
    }
}

pub fn digest(blob: &[u8]) -> u64 {
    xxh3_64(blob)
}

/// Where one chain lies in a blob.
#[derive(Clone, Debug)]
pub struct Extent<'a> {
    pub name: &'a [u8],
    builtin: bool,
    /// The offset and the index of its first rule.
    start: usize,
    pub first: usize,
    /// The offset of its last entry, which is its policy, and the count of rules before that.
    end: usize,
    pub rules: usize,
    policy: Option<i32>,
}

/// A scrubbed blob, cut into chains.
pub struct Table<'a> {
    family: Family,
    blob: &'a [u8],
    pub chains: Vec<Extent<'a>>,
}

impl<'a> Table<'a> {
    /// `None` for a layout that iptables would not have written.
    pub fn parse(family: Family, info: &Info, blob: &'a [u8]) -> Option<Self> {
        let (mut chains, mut rest) = (Vec::<Extent>::new(), blob);
        for index in 0.. {
            let at = blob.len() - rest.len();
            let (entry, after) = Entry::split(family, rest)?;
            rest = after;
            let extent = |name, builtin, start, first| Extent {
                name,
                builtin,
                start,
                first,
                end: start,
                rules: 0,
                policy: None,
            };
            if let Some(name) = entry.label() {
                if rest.is_empty() {
                    break;
                }
                chains.push(extent(name, false, at + entry.bytes.len(), index + 1));
                continue;
            }
            if let Some(hook) = info.hooks().find(|&hook| info.starts[hook] as usize == at) {
                chains.push(extent(BUILTIN[hook].as_bytes(), true, at, index));
            }
            let chain = chains.last_mut()?;
            (chain.end, chain.rules, chain.policy) = (at, index - chain.first, entry.verdict());
        }
        let closed = |chain: &Extent| match chain.policy {
            Some(verdict) if chain.builtin => verdict < 0,
            verdict => verdict == Some(entry::RETURN) && !chain.name.is_empty(),
        };
        chains.iter().all(closed).then_some(Self { family, blob, chains })
    }

    /// Reads one chain, sharing with `known` whatever has not changed. `None` for a jump into the
    /// middle of a chain.
    pub fn object(&self, chain: &Extent, known: Option<&Arc<Object>>) -> Option<Arc<Object>> {
        let known_items = known.map_or(&[][..], |known| &known.items);
        let (mut items, mut body) = (Vec::with_capacity(chain.rules), Vec::new());
        let mut rest = &self.blob[chain.start..chain.end];
        while !rest.is_empty() {
            let (entry, after) = Entry::split(self.family, rest)?;
            rest = after;
            body.clear();
            body.extend_from_slice(entry.bytes);
            if let Some(Ok(to)) = entry.verdict().map(usize::try_from) {
                body[entry.verdict_range()].fill(0);
                // A rule without a target jumps to the rule after it.
                if to != chain.end - rest.len() {
                    let found = self.chains.binary_search_by_key(&to, |chain| chain.start).ok()?;
                    body.extend_from_slice(self.chains[found].name);
                }
            }
            let same = known_items.get(items.len()).filter(|item| *item.body == *body);
            items.push(same.cloned().unwrap_or_else(|| Item::rule(0, &body)));
        }
        let policy = if chain.builtin { chain.policy.map(i32::to_ne_bytes) } else { None };
        let attrs = policy.map(Arc::from).unwrap_or_default();
        let object = Object { handle: 0, is_base_chain: chain.builtin, attrs, items };
        let same = known.filter(|known| known.same_content(&object));
        Some(same.cloned().unwrap_or_else(|| Arc::new(object)))
    }
}

/// Why chains do not make a table.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("chain {from} jumps to {to}, which would not exist")]
    Dangling { from: Name, to: Name },
    #[error("chain {0} is missing, or holds something that is no rule")]
    Malformed(Name),
}

/// A table as the kernel takes it, after `room` bytes left free for the request's header.
pub struct Encoded {
    pub info: Info,
    pub bytes: Vec<u8>,
}

/// Puts chains in the order that iptables keeps: built-in ones by hook, the others by name.
pub fn sort(chains: &mut [(&Name, &Object)]) {
    let rank = |name: &Name| BUILTIN.iter().position(|builtin| name == *builtin);
    chains.sort_unstable_by_key(|&(name, chain)| {
        (!chain.is_base_chain, chain.is_base_chain.then(|| rank(name)), name)
    });
}

/// Lays out sorted chains.
pub fn encode(
    family: Family,
    hooks: u32,
    chains: &[(&Name, &Object)],
    room: usize,
) -> Result<Encoded, Flaw> {
    let mut starts = HashMap::default();
    starts.reserve(chains.len());
    let mut size = 0;
    for &(name, chain) in chains {
        size += if chain.is_base_chain { 0 } else { entry::label_size(family) };
        starts.insert(name.as_bytes(), size);
        for item in &chain.items {
            size += split_body(family, name, item)?.0.target.data_range().end;
        }
        size += entry::verdict_size(family);
    }

    let mut info = Info { hooks, entries: 1, ..Info::default() };
    let mut out = Vec::with_capacity(room + size + entry::label_size(family));
    out.resize(room, 0);
    for &(name, chain) in chains {
        if !chain.is_base_chain {
            entry::put_label(family, name.as_bytes(), &mut out);
        }
        let start = out.len() - room;
        for item in &chain.items {
            let (entry, to) = split_body(family, name, item)?;
            let at = out.len();
            entry.put_with_notes(&[], &mut out);
            if entry.verdict() == Some(0) {
                let offset =
                    if to.is_empty() { Some(out.len() - room) } else { starts.get(to).copied() };
                let offset =
                    offset.ok_or_else(|| Flaw::Dangling { from: name.clone(), to: to.into() })?;
                out[at..][entry.verdict_range()].copy_from_slice(&(offset as u32).to_ne_bytes());
            }
        }
        if let Some(hook) =
            BUILTIN.iter().position(|builtin| chain.is_base_chain && name == *builtin)
        {
            (info.starts[hook], info.policies[hook]) = (start as u32, (out.len() - room) as u32);
        }
        entry::put_verdict(family, policy(chain).unwrap_or(entry::RETURN), &mut out);
        info.entries += chain.items.len() as u32 + if chain.is_base_chain { 1 } else { 2 };
    }
    entry::put_label(family, b"ERROR", &mut out);
    info.size = (out.len() - room) as u32;
    let missing = info.hooks().find(|&hook| !starts.contains_key(BUILTIN[hook].as_bytes()));
    match missing {
        Some(hook) => Err(Flaw::Malformed(BUILTIN[hook].into())),
        None => Ok(Encoded { info, bytes: out }),
    }
}

fn split_body<'a>(
    family: Family,
    chain: &Name,
    item: &'a Item,
) -> Result<(Entry<'a>, &'a [u8]), Flaw> {
    Entry::split(family, &item.body).ok_or_else(|| Flaw::Malformed(chain.clone()))
}
