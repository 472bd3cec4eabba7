//! The Service addresses that kube-proxy binds to `kube-ipvs0`.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use super::authors::{self, Heard};
use libc::{RTM_DELLINK, RTM_NEWLINK};

use super::links::{self, link_index};
use crate::config::Settings;
use crate::kernel::netlink::socket::Socket;
use crate::kernel::polled::attribution;
use crate::kernel::polled::attribution::Tool;
use crate::kernel::polled::{self, Changes, Subsystem};
use crate::kernel::process::ProcessTracker;
use crate::model::HashMap;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Key};
use crate::model::object::{Object, Ruleset, Version};
use crate::model::owner::Owner;
use crate::model::update::{Edit, Process, Writer};
use crate::owners::processes::IPVS_LINK;
use crate::rules::route::RouteDecoder;
use crate::wire::netlink::message::{Message, NLM_F_CREATE, NLM_F_EXCL};
use crate::wire::route;

const RTM_NEWADDR: u16 = 20;
const RTM_DELADDR: u16 = 21;
const RTM_GETADDR: u16 = 22;
/// Links, and the addresses of both families.
const GROUPS: u32 = 1 | 1 << 4 | 1 << 8;

/// The addresses of kube-proxy's dummy link in IPVS mode.
pub struct Addresses {
    processes: ProcessTracker,
    socket: Socket,
    events: Socket,
    owners: Vec<Owner>,
    link: Option<u32>,
    heard: Heard,
    /// The port of the last request that changed an address here.
    last_port: u32,
    /// kube-proxy deletes the link when it cleans up, so it is made again only after `ip` did.
    deleted_by_hand: bool,
}

impl Addresses {
    pub fn open(processes: ProcessTracker) -> io::Result<Self> {
        let events = Socket::open(None, GROUPS)?;
        events.enlarge_queue(4 << 20)?;
        Ok(Self {
            processes,
            socket: Socket::open(None, 0)?,
            events,
            owners: Vec::new(),
            link: None,
            heard: Heard::default(),
            last_port: 0,
            deleted_by_hand: false,
        })
    }

    fn listen(&mut self) -> io::Result<Heard> {
        let mut heard = Heard::default();
        let lost = polled::drain(&mut self.events, |event| {
            if matches!(event.kind, RTM_NEWLINK | RTM_DELLINK) {
                let is_ours =
                    |link: route::Link| link.name == *IPVS_LINK || Some(link.index) == self.link;
                heard.links |= links::decode(event).is_some_and(is_ours);
            } else if let Some((index, key, _)) = route::address(event.payload)
                && Some(index) == self.link
                && event.port != self.socket.port()
            {
                self.last_port = if event.port == 0 { self.last_port } else { event.port };
                heard.note(key, Some(event.port));
            }
        })?;
        heard.lost |= lost;
        Ok(heard)
    }

    /// Events about IPv6 addresses and whole links carry no port. kube-proxy never runs `ip`, so
    /// a run of it that names the link, or that also took IPv4 addresses, is the writer.
    fn by_hand(&self, since: Instant) -> Writer {
        let aimed_here = |process: &Process| {
            let names_link = || {
                attribution::arguments(process)
                    .is_some_and(|mut words| words.any(|word| word == IPVS_LINK))
            };
            Tool::Ip.may_write(process) && (process.pid == self.last_port || names_link())
        };
        attribution::sole_writer(
            self.processes.writers_since(since, &aimed_here).unwrap_or_default(),
        )
    }

    fn send(&mut self, kind: u16, flags: u16, address: &Object, link: u32) -> io::Result<()> {
        let (header, attrs) = address
            .attrs
            .split_at_checked(route::ADDRESS_HEADER)
            .ok_or(io::ErrorKind::InvalidData)?;
        let request = [&header[..4], &link.to_ne_bytes(), attrs].concat();
        self.socket.request(kind, flags, |out| out.extend(request), |_| ())
    }

    fn replace(&mut self, edit: &Edit) -> io::Result<()> {
        if self.link.is_none() && self.deleted_by_hand {
            links::create_dummy(&mut self.socket, IPVS_LINK)?;
            self.link = link_index(&mut self.socket, IPVS_LINK)?;
        }
        let link = self.link.ok_or_else(|| {
            io::Error::other("the link is gone, as after kube-proxy's own cleanup")
        })?;
        if let Some(live) = &edit.live {
            self.send(RTM_DELADDR, 0, live, link)?;
        }
        edit.want
            .as_ref()
            .map_or(Ok(()), |want| self.send(RTM_NEWADDR, NLM_F_CREATE | NLM_F_EXCL, want, link))
    }
}

impl Subsystem for Addresses {
    const BACKEND: &'static [Backend; 1] = &[Backend::Address];
    const IDLE_SHARE: u32 = 1000;

    fn decoder(&self) -> &'static dyn RuleDecoder {
        &RouteDecoder
    }

    fn configure(&mut self, _settings: &Settings, owners: &[Owner]) {
        self.owners = attribution::claimants(owners, Backend::Address);
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        Some(self.events.as_fd())
    }

    fn has_changes(&mut self) -> io::Result<bool> {
        let heard = self.listen()?;
        self.heard.merge(&heard);
        Ok(!self.heard.is_empty())
    }

    fn read(&mut self, _live: &Ruleset) -> io::Result<Ruleset> {
        let mut found = Ruleset::default();
        self.link = link_index(&mut self.socket, IPVS_LINK)?;
        let Some(link) = self.link else { return Ok(found) };
        let keep = |reply: Message<'_>| {
            if let Some((index, key, body)) = route::address(reply.payload)
                && index == link
                // The kernel gives the link one of these if someone sets it up.
                && !key.name.as_bytes().starts_with(b"fe80:")
            {
                found.insert(key, polled::with_members(0, &body, Vec::new()));
            }
        };
        self.socket.dump(RTM_GETADDR, &[0; route::ADDRESS_HEADER], keep)?;
        Ok(found)
    }

    fn blame(&mut self, changes: &Changes, _live: &Ruleset, since: Instant) -> Vec<Writer> {
        // What came during the read may or may not show in it, so it counts now and next time.
        let late = self.listen().unwrap_or_default();
        let mut heard = std::mem::replace(&mut self.heard, late);
        heard.merge(&self.heard);
        if changes.is_empty() {
            return Vec::new();
        }
        let mut portless = self.by_hand(since);
        let is_gone = matches!(link_index(&mut self.socket, IPVS_LINK), Ok(None));
        self.deleted_by_hand = is_gone && matches!(portless, Writer::Known(_));
        if is_gone && !self.deleted_by_hand {
            portless = attribution::cleanup(&self.processes, &self.owners, since);
        }
        let mut named = HashMap::default();
        let writer = |(key, _): &(Key, Version)| match heard.port(key) {
            Some(0) => portless.clone(),
            None if is_gone => portless.clone(),
            None => Writer::Unknown(None),
            Some(port) => {
                let name = || authors::writer(&self.processes, &self.owners, port, since);
                named.entry(port).or_insert_with(name).clone()
            }
        };
        changes.iter().map(writer).collect()
    }

    fn write(&mut self, edit: &Edit) -> io::Result<()> {
        self.replace(edit).map_err(|error| {
            io::Error::other(format!("cannot restore {} on {IPVS_LINK}: {error}", edit.key))
        })
    }
}
