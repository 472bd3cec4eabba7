//! Just enough nf_tables netlink to replay a dump. It shares no code with nfmend, so that the
//! floor is an independent yardstick.

use std::collections::{BTreeMap, HashSet};
use std::os::fd::OwnedFd;

use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::support::Netns;

const NEW_TABLE: u16 = 0;
const NEW_CHAIN: u16 = 3;
const NEW_RULE: u16 = 6;
const NEW_SET: u16 = 9;
const NEW_ELEMENTS: u16 = 12;
const SUBSYSTEM: u16 = libc::NFNL_SUBSYS_NFTABLES as u16;
const NESTED: u16 = 0x8000;
const HEADER: usize = 16;
const BUFFER: usize = 512 << 20;

pub const IPV4: u8 = libc::NFPROTO_IPV4 as u8;

pub fn socket(netns: &Netns, events: bool) -> OwnedFd {
    let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
    let socket = netns.enter(|| net::socket_with(family, SocketType::RAW, flags, Some(NETFILTER)));
    let socket = socket.expect("a netlink socket");
    let groups = u32::from(events) << (libc::NFNLGRP_NFTABLES - 1);
    net::bind(&socket, &SocketAddrNetlink::new(0, groups)).expect("binding to netlink");
    sockopt::set_socket_send_buffer_size_force(&socket, BUFFER).expect("a send buffer");
    socket
}

fn word(bytes: &[u8], at: usize) -> u16 {
    u16::from_ne_bytes([bytes[at], bytes[at + 1]])
}

fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let length = usize::from(word(bytes.get(..4)?, 0));
        let attribute = (word(bytes, 2), &bytes[4..length]);
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(attribute)
    })
}

fn find(bytes: &[u8], wanted: u16) -> &[u8] {
    attributes(bytes).find(|(kind, _)| kind & !NESTED == wanted).map_or(&[], |(_, value)| value)
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = (value.len() as u16 + 4).to_ne_bytes();
    let mut bytes = [&length, &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn only(bytes: &[u8], kinds: &[u16]) -> Vec<u8> {
    let kept = attributes(bytes).filter(|(kind, _)| kinds.contains(&(kind & !NESTED)));
    kept.flat_map(|(kind, value)| attribute(kind, value)).collect()
}

fn message(kind: u16, flags: i32, family: u8, body: &[u8]) -> Vec<u8> {
    let length = ((HEADER + 4 + body.len()) as u32).to_ne_bytes();
    let flags = ((flags | libc::NLM_F_REQUEST) as u16).to_ne_bytes();
    let netfilter = [family, 0, 0, SUBSYSTEM as u8];
    [&length[..], &kind.to_ne_bytes(), &flags, &[0; 8], &netfilter, body].concat()
}

/// The family and attributes of each object that the message `new` creates.
fn dump(socket: &OwnedFd, new: u16, family: u8, filter: &[u8]) -> Vec<(u8, Vec<u8>)> {
    let request = message(SUBSYSTEM << 8 | (new + 1), libc::NLM_F_DUMP, family, filter);
    net::send(socket, &request, SendFlags::empty()).expect("asking for a dump");
    let (mut objects, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
    loop {
        let length = rustix::io::read(socket, &mut buffer[..]).expect("a dump");
        let mut rest = &buffer[..length];
        while let Some(length) = rest.first_chunk().map(|&bytes| u32::from_ne_bytes(bytes)) {
            let (one, after) = rest.split_at(length as usize);
            match i32::from(word(one, 4)) {
                libc::NLMSG_DONE => return objects,
                libc::NLMSG_ERROR => panic!("a dump failed: {}", error(one)),
                _ => objects.push((one[HEADER], one[HEADER + 4..].to_vec())),
            }
            rest = after;
        }
    }
}

fn error(message: &[u8]) -> std::io::Error {
    let code = message[HEADER..].first_chunk().map_or(0, |&bytes| i32::from_ne_bytes(bytes));
    std::io::Error::from_raw_os_error(-code)
}

/// A dump leaves out NFTA_RULE_COMPAT, which a protocol's xtables match needs.
fn compat(rule: &[u8]) -> Vec<u8> {
    let protocol = attributes(find(rule, 4)).find_map(|(_, expression)| {
        match (find(expression, 1), find(find(expression, 2), 1)) {
            (b"match\0", b"tcp\0") => Some(6u32),
            (b"match\0", b"udp\0") => Some(17),
            _ => None,
        }
    });
    protocol.map_or(Vec::new(), |protocol| {
        let fields = [attribute(1, &protocol.to_be_bytes()), attribute(2, &[0; 4])];
        attribute(NESTED | 5, &fields.concat())
    })
}

/// An object's family, table and name.
type Id = (u8, Vec<u8>, Vec<u8>);
type Objects = BTreeMap<Id, Vec<u8>>;

/// The id of `name` in the table that `neighbour` is in.
fn id(family: u8, neighbour: &[u8], name: &[u8]) -> Id {
    (family, find(neighbour, 1).to_vec(), name.to_vec())
}

fn by_name(objects: Vec<(u8, Vec<u8>)>, name: u16) -> Objects {
    objects.into_iter().map(|(family, it)| (id(family, &it, find(&it, name)), it)).collect()
}

fn is_anonymous(set: &[u8]) -> bool {
    find(set, 3).last().is_some_and(|flags| i32::from(*flags) & libc::NFT_SET_ANONYMOUS != 0)
}

/// The attributes of each of a rule's expressions of one kind.
fn expressions<'a>(rule: &'a [u8], kind: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    let all = attributes(find(rule, 4)).map(|(_, expression)| expression);
    all.filter(move |expression| find(expression, 1) == kind).map(|expression| find(expression, 2))
}

fn set_names(rule: &[u8]) -> impl Iterator<Item = &[u8]> {
    expressions(rule, b"lookup\0").map(|lookup| find(lookup, 1))
}

/// The chain that an `immediate` expression or a map's element leads to; empty if none.
fn verdict_chain(attributes: &[u8]) -> &[u8] {
    find(find(find(attributes, 2), 2), 2)
}

/// One transaction, ready to send.
pub struct Batch {
    socket: OwnedFd,
    bytes: Vec<u8>,
}

impl Batch {
    /// Appends the present rules of one IPv4 table, or of one of its chains.
    pub fn of_rules(netns: &Netns, table: &str, chain: Option<&str>) -> Self {
        let name = |kind, name: &str| attribute(kind, format!("{name}\0").as_bytes());
        let filter = [name(1, table), chain.map_or(Vec::new(), |chain| name(2, chain))].concat();
        Self::build(netns, |batch| batch.add_rules(IPV4, &filter))
    }

    /// Creates the whole present ruleset. For each anonymous set the kernel walks the transaction so
    /// far, so the chains that hold one come first, each with no more than it needs.
    pub fn of_ruleset(netns: &Netns) -> Self {
        Self::build(netns, |batch| {
            // The numbers are the attributes that describe an object: not its handle or use.
            for (family, table) in dump(&batch.socket, NEW_TABLE, 0, &[]) {
                batch.add(NEW_TABLE, family, &only(&table, &[1, 2, 6]));
            }
            let mut chains = by_name(dump(&batch.socket, NEW_CHAIN, 0, &[]), 3);
            let sets = by_name(dump(&batch.socket, NEW_SET, 0, &[]), 2);
            let (mut sets, named): (Objects, Objects) =
                sets.into_iter().partition(|(_, set)| is_anonymous(set));
            named.iter().for_each(|((family, ..), set)| batch.add_set(*family, set));

            let mut rules = dump(&batch.socket, NEW_RULE, 0, &[]);
            let mut first = HashSet::new();
            for (family, rule) in &rules {
                if set_names(rule).any(|set| sets.contains_key(&id(*family, rule, set))) {
                    first.insert(id(*family, rule, find(rule, 2)));
                }
            }
            rules.sort_by_cached_key(|(family, rule)| {
                !first.contains(&id(*family, rule, find(rule, 2)))
            });
            for (family, rule) in rules {
                for name in set_names(&rule) {
                    if let Some(set) = sets.remove(&id(family, &rule, name)) {
                        batch.add_set(family, &set);
                        batch.add_elements(family, &set, &mut chains);
                    }
                }
                let targets = expressions(&rule, b"immediate\0").map(verdict_chain);
                for name in targets.chain([find(&rule, 2)]) {
                    batch.add_chain(&id(family, &rule, name), &mut chains);
                }
                batch.add_rule(family, &rule);
            }
            while let Some(empty) = chains.keys().next().cloned() {
                batch.add_chain(&empty, &mut chains);
            }
            named
                .iter()
                .for_each(|((family, ..), set)| batch.add_elements(*family, set, &mut chains));
        })
    }

    /// Appends an empty rule to a table of its own, which it makes if a flush has taken it.
    pub fn of_new_rule(netns: &Netns, table: &str) -> Self {
        let table = attribute(1, format!("{table}\0").as_bytes());
        Self::build(netns, |batch| {
            batch.add(NEW_TABLE, IPV4, &table);
            batch.add(NEW_CHAIN, IPV4, &[table.clone(), attribute(3, b"list\0")].concat());
            batch.add(NEW_RULE, IPV4, &[table.clone(), attribute(2, b"list\0")].concat());
        })
    }

    /// Adds a chain if it is still among `missing`.
    fn add_chain(&mut self, id: &Id, missing: &mut Objects) {
        if let Some(chain) = missing.remove(id) {
            self.add(NEW_CHAIN, id.0, &only(&chain, &[1, 3, 4, 5, 7, 12]));
        }
    }

    /// An anonymous set keeps its name, which spares the kernel a search for a free one.
    fn add_set(&mut self, family: u8, set: &[u8]) {
        let described = only(set, &[1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13]);
        let unique = attribute(10, &(self.bytes.len() as u32).to_be_bytes());
        self.add(NEW_SET, family, &[described, unique].concat());
    }

    fn add_elements(&mut self, family: u8, set: &[u8], missing_chains: &mut Objects) {
        for (_, elements) in dump(&self.socket, NEW_ELEMENTS, family, &only(set, &[1, 2])) {
            for (_, element) in attributes(find(&elements, 3)) {
                self.add_chain(&id(family, set, verdict_chain(element)), missing_chains);
            }
            if !find(&elements, 3).is_empty() {
                self.add(NEW_ELEMENTS, family, &elements);
            }
        }
    }

    fn build(netns: &Netns, fill: impl FnOnce(&mut Self)) -> Self {
        let bytes = message(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, 0, &[]);
        let mut batch = Self { socket: socket(netns, false), bytes };
        fill(&mut batch);
        batch.bytes.extend(message(libc::NFNL_MSG_BATCH_END as u16, 0, 0, &[]));
        batch
    }

    fn add_rules(&mut self, family: u8, filter: &[u8]) {
        for (family, rule) in dump(&self.socket, NEW_RULE, family, filter) {
            self.add_rule(family, &rule);
        }
    }

    fn add_rule(&mut self, family: u8, rule: &[u8]) {
        self.add(NEW_RULE, family, &[only(rule, &[1, 2, 4, 7]), compat(rule)].concat());
    }

    fn add(&mut self, new: u16, family: u8, body: &[u8]) {
        let append = if new == NEW_RULE { libc::NLM_F_APPEND } else { 0 };
        self.bytes.extend(message(SUBSYSTEM << 8 | new, libc::NLM_F_CREATE | append, family, body));
    }

    pub fn send(&self) {
        net::send(&self.socket, &self.bytes, SendFlags::empty()).expect("sending the batch");
        // The kernel has finished by now, and answers only to complain.
        let mut answer = [0; 64];
        if net::recv(&self.socket, &mut answer, RecvFlags::DONTWAIT).is_ok() {
            panic!("the kernel refused the batch: {}", error(&answer));
        }
    }
}
