//! Reads the links, routes and forwarding settings for the tracer, and tells who changed them.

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
use crate::model::topology::{Settings, Topology};
use crate::model::update::{Process, Writer};
use crate::wire::netlink::message::{Message, NLM_F_DUMP};
use crate::wire::{route, topology};

/// A node that holds a full BGP table is traced without its routes.
const MAX_ROUTES: usize = 50_000;
const MAX_CHANGES: usize = 256;

/// The few settings whose changes are not announced, and so must be polled.
pub fn settings() -> Settings {
    let is_on =
        |name| fs::read(format!("/proc/sys/net/{name}")).is_ok_and(|it| it.trim_ascii() != b"0");
    Settings {
        forwards_ipv6: is_on("ipv6/conf/all/forwarding"),
        routes_localnet: is_on("ipv4/conf/all/route_localnet"),
        bridges_call_iptables: is_on("bridge/bridge-nf-call-iptables"),
        bridges_call_ip6tables: is_on("bridge/bridge-nf-call-ip6tables"),
    }
}

/// A change during the read is announced too, so a dump that it interrupts serves until the next.
pub fn read() -> io::Result<Topology> {
    let mut socket = Socket::open(None, 0)?;
    let mut dump = |kind, header, each: &mut dyn FnMut(&[u8])| {
        let fill = |out: &mut Vec<u8>| out.resize(out.len() + header, 0);
        match socket.request(kind, NLM_F_DUMP, fill, |reply: Message<'_>| each(reply.payload)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(()),
            // A kernel without policy routing has no rules to list.
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(()),
            result => result,
        }
    };
    let (mut links, mut routes, mut rules) = (Vec::new(), Vec::new(), Vec::new());
    dump(libc::RTM_GETLINK, route::LINK_HEADER, &mut |it| links.extend(topology::link(it)))?;
    links.sort_by_key(|link| link.index);
    dump(libc::RTM_GETADDR, route::ADDRESS_HEADER, &mut |payload| {
        if let Some((index, address)) = topology::address(payload)
            && let Ok(at) = links.binary_search_by_key(&index, |link| link.index)
        {
            links[at].addresses.push(address);
        }
    })?;
    dump(libc::RTM_GETROUTE, route::HEADER, &mut |payload| {
        if routes.len() <= MAX_ROUTES {
            routes.extend(topology::route(payload));
        }
    })?;
    dump(libc::RTM_GETRULE, route::HEADER, &mut |it| rules.extend(topology::ip_rule(it)))?;
    let routes = (routes.len() <= MAX_ROUTES).then_some(routes);
    Ok(Topology { links, routes, rules, settings: settings() })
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
}

impl TopologyEvents {
    pub fn subscribe(processes: ProcessTracker) -> io::Result<Self> {
        let socket = Socket::open(None, routes::GROUPS | NETCONF_GROUPS)?;
        Ok(Self { socket, processes, changes: VecDeque::new(), drained: [Instant::now(); 2] })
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
