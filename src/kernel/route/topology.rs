//! Reads the links, routes and forwarding settings for the tracer, and tells who changed them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;
use std::{fs, io};

use super::{authors, routes};
use crate::kernel::netlink::socket::Socket;
use crate::kernel::polled::{self, attribution};
use crate::kernel::process::ProcessTracker;
use crate::kernel::sysctl::NETCONF_GROUPS;
use crate::model::key::Key;
use crate::model::topology::{RouteAnswer, RouteQuery, Settings, Topology};
use crate::model::update::{Process, Writer};
use crate::wire::netlink::message::{Message, NLM_F_DUMP};
use crate::wire::{route, topology};

/// A node that holds a full BGP table is traced without its routes.
const MAX_ROUTES: usize = 50_000;
const MAX_CHANGES: usize = 256;
const NEIGHBOUR_GROUP: u32 = libc::RTMGRP_NEIGH as u32;
const MAX_OVERLAYS: usize = 64;

/// The few settings whose changes are not announced, and so must be polled.
pub fn settings() -> Settings {
    Settings {
        forwards_ipv6: is_on("ipv6/conf/all/forwarding"),
        routes_localnet: is_on("ipv4/conf/all/route_localnet"),
        rp_filter: setting("ipv4/conf/all/rp_filter"),
        bridges_call_iptables: is_on("bridge/bridge-nf-call-iptables"),
        bridges_call_ip6tables: is_on("bridge/bridge-nf-call-ip6tables"),
    }
}

fn setting(name: &str) -> u8 {
    let text = fs::read_to_string(format!("/proc/sys/net/{name}")).unwrap_or_else(|_| "0".into());
    text.trim().parse().unwrap_or(u8::MAX)
}

fn is_on(name: &str) -> bool {
    setting(name) != 0
}

/// Asks the kernel where it would send a packet. No packet is sent.
pub fn router() -> io::Result<impl Fn(&RouteQuery) -> RouteAnswer> {
    let socket = RefCell::new(Socket::open(None, 0)?);
    Ok(move |query: &RouteQuery| look_up(&mut socket.borrow_mut(), query))
}

fn look_up(socket: &mut Socket, query: &RouteQuery) -> RouteAnswer {
    let mut answer = None;
    let result = socket.request(
        libc::RTM_GETROUTE,
        0,
        |out| topology::put_query(out, query),
        |reply| answer = topology::answer(reply.payload),
    );
    match result.err().and_then(|error| error.raw_os_error()) {
        Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EACCES) => RouteAnswer::Unreachable,
        Some(libc::EINVAL | libc::EXDEV) => RouteAnswer::Invalid,
        _ => answer.unwrap_or(RouteAnswer::Unknown),
    }
}

/// A change during the read is announced too, so a dump that it interrupts serves until the next.
pub fn read() -> io::Result<Topology> {
    let mut socket = Socket::open(None, 0)?;
    let mut dump = |kind, header: &[u8], each: &mut dyn FnMut(&[u8])| {
        let fill = |out: &mut Vec<u8>| out.extend(header);
        match socket.request(kind, NLM_F_DUMP, fill, |reply: Message<'_>| each(reply.payload)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
            // A kernel without policy routing has no rules to list.
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(()),
            result => result,
        }
    };
    let (mut links, mut routes, mut rules) = (Vec::new(), Vec::new(), Vec::new());
    dump(libc::RTM_GETLINK, &[0; route::LINK_HEADER], &mut |it| links.extend(topology::link(it)))?;
    links.sort_by_key(|link| link.index);
    dump(libc::RTM_GETADDR, &[0; route::ADDRESS_HEADER], &mut |payload| {
        if let Some((index, address)) = topology::address(payload)
            && let Ok(at) = links.binary_search_by_key(&index, |link| link.index)
        {
            links[at].addresses.push(address);
        }
    })?;
    let has_overlay = links.iter().any(|link| link.overlay.is_some());
    for family in [libc::AF_UNSPEC].into_iter().chain(has_overlay.then_some(libc::AF_BRIDGE)) {
        let mut header = [0; topology::NEIGHBOUR_HEADER];
        header[0] = family as u8;
        dump(libc::RTM_GETNEIGH, &header, &mut |payload| {
            topology::add_neighbour(payload, &mut links);
        })?;
    }
    dump(libc::RTM_GETROUTE, &[0; route::HEADER], &mut |payload| {
        if routes.len() <= MAX_ROUTES {
            routes.extend(topology::route(payload));
        }
    })?;
    dump(libc::RTM_GETRULE, &[0; route::HEADER], &mut |it| rules.extend(topology::ip_rule(it)))?;
    let routes = (routes.len() <= MAX_ROUTES).then_some(routes);
    Ok(Topology { links, routes, rules, settings: settings() })
}

/// Has the kernel drop the events about other links' neighbours, which change all the time.
fn only_neighbours_on(socket: &Socket, links: &[u32]) -> io::Result<()> {
    use libc::{BPF_ABS, BPF_H, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    const KIND_AT: u32 = 4;
    const LINK_AT: u32 = 20;
    // A filter reads numbers in network order. A jump counts the instructions that it skips.
    let [added, deleted] = [libc::RTM_NEWNEIGH, libc::RTM_DELNEIGH].map(|it| u32::from(it.to_be()));
    let count = links.len() as u8;
    let mut program = vec![
        (BPF_LD | BPF_H | BPF_ABS, KIND_AT, 0, 0),
        (BPF_JMP | BPF_JEQ, added, 1, 0),
        (BPF_JMP | BPF_JEQ, deleted, 0, count + 2),
        (BPF_LD | BPF_W | BPF_ABS, LINK_AT, 0, 0),
    ];
    program.extend(
        (0..count).zip(links).map(|(at, it)| (BPF_JMP | BPF_JEQ, it.to_be(), count - at, 0)),
    );
    program.extend([(BPF_RET, 0, 0, 0), (BPF_RET, u32::MAX, 0, 0)]);
    socket.attach_filter(&program)
}

/// One request that changed a route or an ip rule.
struct Change {
    key: Key,
    port: u32,
    /// It had not happened at this time.
    since: Instant,
}

/// The kernel's announcements of changes to the topology.
pub struct TopologyEvents {
    socket: Socket,
    processes: ProcessTracker,
    changes: VecDeque<Change>,
    /// The times of the last two drains.
    drained: [Instant; 2],
    /// The links whose neighbours are announced.
    overlays: RefCell<Vec<u32>>,
}

impl TopologyEvents {
    pub fn subscribe(processes: ProcessTracker) -> io::Result<Self> {
        let socket = Socket::open(None, routes::GROUPS | NETCONF_GROUPS | NEIGHBOUR_GROUP)?;
        only_neighbours_on(&socket, &[])?;
        let (changes, overlays) = Default::default();
        Ok(Self { socket, processes, changes, drained: [Instant::now(); 2], overlays })
    }

    /// Reads the topology, and from now on announces the neighbours of its overlays.
    pub fn read(&self) -> io::Result<Topology> {
        let topology = read()?;
        let overlays = topology.links.iter().filter(|link| link.overlay.is_some());
        let overlays: Vec<_> = overlays.map(|link| link.index).take(MAX_OVERLAYS).collect();
        if self.overlays.replace(overlays.clone()) == overlays {
            return Ok(topology);
        }
        only_neighbours_on(&self.socket, &overlays)?;
        // Entries that were added during the first read were not announced.
        read()
    }

    /// Readable while events wait.
    pub fn descriptor(&self) -> io::Result<OwnedFd> {
        self.socket.as_fd().try_clone_to_owned()
    }

    /// Takes the waiting events, none of which came before `quiet_at`. Says whether there were any.
    pub fn drain(&mut self, quiet_at: Instant) -> io::Result<bool> {
        let (since, mut has_changed) = (quiet_at.max(self.drained[1]), false);
        self.drained = [since, Instant::now()];
        let is_lost = polled::drain(&mut self.socket, |event| {
            has_changed = true;
            if let Some(key) = routes::key_of(event) {
                self.changes.push_front(Change { key, port: event.port, since });
                self.changes.truncate(MAX_CHANGES);
            }
        })?;
        Ok(has_changed || is_lost)
    }

    /// Who has just changed one of these routes or ip rules, or failing that any.
    pub fn route_writer(&self, keys: &[Key]) -> Writer {
        let latest = || self.changes.iter().filter(|change| change.since == self.drained[0]);
        match latest().find(|change| keys.contains(&change.key)).or(latest().next()) {
            Some(change) if change.port != 0 => {
                authors::writer(&self.processes, &[], change.port, change.since)
            }
            _ => Writer::Unknown(None),
        }
    }

    /// The kernel names nobody for a setting, so this is whoever has just run `sysctl`.
    pub fn setting_writer(&self) -> Writer {
        let is_sysctl = |process: &Process| process.name == "sysctl";
        attribution::sole_writer(
            self.processes.writers_since(self.drained[0], &is_sysctl).unwrap_or_default(),
        )
    }
}
