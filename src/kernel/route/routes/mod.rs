//! The paths that some owner claims. Events say when to read, and who wrote.

mod blame;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use libc::{RTM_DELADDR, RTM_DELLINK, RTM_NEWLINK, RTM_NEWNEIGH, RTM_NEWROUTE, RTM_NEWRULE};

use super::authors::{self, Heard};
use super::claims::{Claims, full_key};
use super::losses::{Loss, Losses};
use super::{links, requests};
use crate::config::Settings;
use crate::kernel::netlink::socket::Socket;
use crate::kernel::polled::attribution::Tool;
use crate::kernel::polled::{self, Changes, Subsystem, attribution};
use crate::kernel::process::ProcessTracker;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Key, Kind};
use crate::model::object::Ruleset;
use crate::model::owner::Owner;
use crate::model::update::{Edit, Writer, WriterProcess};
use crate::model::{HashMap, HashSet};
use crate::owners::neighbours::{is_network_manager, is_routing_daemons};
use crate::rules::route::RouteDecoder;
use crate::wire::netlink::message::Message;
use crate::wire::path::{self, Entry};
use crate::wire::route::{self, Link};

/// Links; IPv4 addresses, routes and rules; the same for IPv6. The kernel drops the IPv4 routes of
/// a link or an address without an event of their own.
pub(super) const GROUPS: u32 = 1 | 1 << 4 | 1 << 6 | 1 << 7 | 1 << 8 | 1 << 10 | 1 << 18;
const NEIGHBOUR_GROUP: u32 = 1 << 2;
/// A bounce at 5,000 nodes sends an event for each neighbour and IPv6 route, and so does its repair.
const QUEUE_BYTES: usize = 32 << 20;
const MAX_UNCLAIMED: usize = 64;
/// A network manager is taken to be done after this long without a deletion.
const MANAGER_PAUSE: Duration = Duration::from_millis(100);

/// The routes, ip rules, neighbours and addresses of the owners.
pub struct Routes {
    processes: ProcessTracker,
    socket: Socket,
    /// Only while something is claimed, or pods may become owners.
    events: Option<Socket>,
    observes: bool,
    /// One entry from each of the last few programs that added what nobody claims.
    unclaimed: Vec<(Key, WriterProcess)>,
    claims: Claims,
    links: Vec<Link>,
    /// The links as of the last update.
    reported_links: Vec<Link>,
    /// The guarded neighbours. The event of a deletion does not say that one was permanent.
    neighbours: HashSet<Key>,
    heard: Heard,
    listened_at: Instant,
    /// The program that was last heard to sweep, and when.
    sweeper: Option<(Arc<WriterProcess>, Instant)>,
    losses: Losses,
    /// What the last changes took in a sweep, and what they showed to be of no more use.
    swept: HashSet<Key>,
    obsolete: Vec<Key>,
}

/// The writer behind each port, asked for once.
type Writers = HashMap<u32, Option<Arc<WriterProcess>>>;

/// The key of the route or ip rule that an event is about.
pub(super) fn key_of(message: Message<'_>) -> Option<Key> {
    match message.kind {
        RTM_NEWROUTE | libc::RTM_DELROUTE => route::route_key(message.payload),
        RTM_NEWRULE | libc::RTM_DELRULE => route::rule_key(message.payload),
        _ => None,
    }
}

/// Whether a program deletes without regard to whose the entries are.
fn sweeps(writer: &WriterProcess) -> bool {
    is_network_manager(&writer.program.name) || authors::is_flush(&writer.tool)
}

impl Routes {
    pub fn open(processes: ProcessTracker) -> io::Result<Self> {
        Ok(Self {
            processes,
            socket: Socket::open(None, 0)?,
            events: None,
            observes: false,
            unclaimed: Vec::new(),
            claims: Claims::default(),
            links: Vec::new(),
            reported_links: Vec::new(),
            neighbours: HashSet::default(),
            heard: Heard::default(),
            listened_at: Instant::now(),
            sweeper: None,
            losses: Losses::default(),
            swept: HashSet::default(),
            obsolete: Vec::new(),
        })
    }

    fn listen(&mut self) -> io::Result<Heard> {
        let (mut heard, mut writers, now) = (Heard::default(), Writers::default(), Instant::now());
        let Some(mut events) = self.events.take() else { return Ok(heard) };
        let lost = polled::drain(&mut events, |event| {
            if event.port != self.socket.port() {
                self.hear(event, &mut heard, &mut writers);
            }
        });
        (self.events, self.listened_at) = (Some(events), now);
        heard.lost |= lost?;
        Ok(heard)
    }

    fn hear(&mut self, event: Message<'_>, heard: &mut Heard, writers: &mut Writers) {
        heard.links |= event.kind < RTM_NEWROUTE;
        if event.kind == RTM_DELADDR {
            heard.unaddressed.extend(path::link_index(event.payload).map(|it| (it, event.port)));
        }
        // A bridge tells of its ports in messages of the same kinds.
        if matches!(event.kind, RTM_NEWLINK | RTM_DELLINK)
            && event.payload.first() == Some(&0)
            && let Some(link) = links::decode(event)
        {
            if !link.up || event.kind == RTM_DELLINK {
                heard.downed.insert(link.index);
            }
            // A route may be the first thing on a link that the last read did not list.
            self.links.retain(|known| known.index != link.index);
            self.links.push(link);
        }
        let Some(entry) = path::entry(event, &self.links) else { return };
        if !entry.is_static && !self.neighbours.contains(&entry.key) {
            return;
        }
        let is_new = matches!(event.kind, RTM_NEWROUTE | RTM_NEWRULE | RTM_NEWNEIGH);
        self.note_author(&entry, (is_new && entry.is_static).then_some(event.port), writers);
        if self.claims.key_of(&entry).is_none() {
            return;
        }
        if !is_new && let Some(writer) = self.writer(event.port, writers).filter(|it| sweeps(it)) {
            self.sweeper = Some((writer, Instant::now()));
        }
        // Only some of a neighbour's events have a port.
        let port = if entry.key.kind == Kind::Neighbour { 0 } else { event.port };
        heard.note(entry.key, Some(port));
    }

    /// `port` is that of the request which added the entry, if one did.
    fn note_author(&mut self, entry: &Entry, port: Option<u32>, writers: &mut Writers) {
        let port = port.filter(|_| !is_routing_daemons(entry.protocol));
        let author = port.and_then(|port| self.writer(port, writers));
        self.claims.set_author(entry, author.clone());
        if let Some(author) = author
            && self.unclaimed.len() < MAX_UNCLAIMED
            && self.unclaimed.iter().all(|(_, other)| other.program.pid != author.program.pid)
            && self.claims.key_of(entry).is_none()
        {
            self.unclaimed.push((entry.key.clone(), WriterProcess::clone(&author)));
        }
    }

    fn writer(&self, port: u32, writers: &mut Writers) -> Option<Arc<WriterProcess>> {
        if port == 0 {
            return None;
        }
        let writer = writers.entry(port).or_insert_with(|| {
            match authors::writer(&self.processes, &self.claims.owners, port, self.listened_at) {
                Writer::Known(writer) => Some(writer.into()),
                _ => None,
            }
        });
        writer.clone()
    }
}

impl Subsystem for Routes {
    const BACKEND: &'static [Backend; 1] = &[Backend::Route];
    const IDLE_SHARE: u32 = 400;

    fn decoder(&self) -> &'static dyn RuleDecoder {
        &RouteDecoder
    }

    fn configure(&mut self, settings: &Settings, owners: &[Owner]) {
        self.claims.owners = attribution::claimants(owners, Backend::Route);
        self.observes = settings.detect;
        if self.claims.owners.is_empty() && !self.observes {
            self.events = None;
        }
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        self.events.as_ref().map(AsFd::as_fd)
    }

    fn has_changes(&mut self) -> io::Result<bool> {
        let heard = self.listen()?;
        self.heard.merge(&heard);
        Ok(!self.heard.is_empty())
    }

    /// `ip route flush` goes on until it finds nothing left, so it would delete a repair too.
    fn is_being_written(&self) -> bool {
        self.sweeper.as_ref().is_some_and(|(writer, at)| {
            if Tool::Ip.is(&writer.tool) {
                self.processes.is_tool_running(writer)
            } else {
                at.elapsed() < MANAGER_PAUSE
            }
        })
    }

    fn read(&mut self, live: &Ruleset) -> io::Result<Ruleset> {
        // Without claims, only the links' names are needed, for the events.
        let is_current = self.events.is_some() && !self.heard.links || !self.observes;
        if self.claims.owners.is_empty() && is_current {
            return Ok(Ruleset::default());
        }
        if self.events.is_none() {
            let events = Socket::open(None, GROUPS | NEIGHBOUR_GROUP)?;
            self.events.insert(events).enlarge_queue(QUEUE_BYTES)?;
        }
        self.links = links::all(&mut self.socket)?;
        if self.claims.owners.is_empty() {
            return Ok(Ruleset::default());
        }
        self.claims.keep(live.keys().chain(self.losses.keys()));
        for (key, rules) in live.iter().filter(|(key, _)| key.kind == Kind::IpRule) {
            rules.items.iter().for_each(|rule| self.claims.follow(key, &rule.body));
        }
        let found = requests::read(&mut self.socket, &mut self.claims, &self.links)?;
        self.neighbours =
            found.keys().filter(|it| it.kind == Kind::Neighbour).map(full_key).collect();
        Ok(found)
    }

    fn blame(&mut self, changes: &Changes, live: &Ruleset, since: Instant) -> Vec<Writer> {
        // What came during the read may or may not show in it, so it counts now and next time.
        let listed = self.links.clone();
        let late = self.listen().unwrap_or_default();
        self.links = listed;
        let mut heard = std::mem::replace(&mut self.heard, late);
        heard.merge(&self.heard);
        self.swept.clear();
        let (writers, deleted) = self.judge(changes, live, &heard, since);
        self.obsolete = self.losses.take_obsolete(deleted, &self.links, &self.claims);
        self.obsolete.retain(|key| !live.contains_key(key) || self.swept.contains(key));
        self.reported_links.clone_from(&self.links);
        writers
    }

    fn take_unclaimed(&mut self) -> Vec<(Key, WriterProcess)> {
        std::mem::take(&mut self.unclaimed)
    }

    fn is_swept(&self, key: &Key) -> bool {
        self.swept.contains(key)
    }

    fn take_obsolete(&mut self) -> Vec<Key> {
        std::mem::take(&mut self.obsolete)
    }

    fn write(&mut self, edit: &Edit) -> io::Result<()> {
        if let Some(rival) = self.losses.rival_for(&edit.key, Instant::now()) {
            return Err(io::Error::other(format!(
                "{} removes it again after each repair; set it to leave foreign routes alone",
                rival.name
            )));
        }
        if let Err(error) = requests::write(&mut self.socket, edit, &self.links) {
            // After a restart, only the plan tells what is still lost.
            if let Some(want) =
                edit.want.as_ref().filter(|_| self.claims.is_restore_only(&edit.key))
            {
                self.losses.insert(&edit.key, Loss::of(&edit.key, want, &self.links));
            }
            return Err(error);
        }
        self.losses.note_restored(&edit.key, Instant::now());
        if edit.key.kind == Kind::Neighbour {
            self.neighbours.insert(full_key(&edit.key));
        }
        Ok(())
    }
}
