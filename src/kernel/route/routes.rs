//! The routes and ip rules that some owner claims. Events say when to read, and who wrote.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use super::authors::{self, Heard};
use super::links;
use crate::config::Settings;
use crate::kernel::netlink::socket::Socket;
use crate::kernel::polled;
use crate::kernel::polled::{Changes, Subsystem, attribution, only_in};
use crate::kernel::process::ProcessTracker;
use crate::model::HashMap;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Key, Kind};
use crate::model::object::{Item, Ruleset, Version, items_of};
use crate::model::owner::{Claim, Owner, covered};
use crate::model::update::{Edit, Process, Writer, WriterProcess};
use crate::rules::route::RouteDecoder;
use crate::wire::netlink::message::{Message, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP};
use crate::wire::route;
use crate::wire::route::Link;

const RTM_NEWROUTE: u16 = 24;
const RTM_DELROUTE: u16 = 25;
const RTM_GETROUTE: u16 = 26;
const RTM_NEWRULE: u16 = 32;
const RTM_DELRULE: u16 = 33;
const RTM_GETRULE: u16 = 34;
const NLM_F_REPLACE: u16 = 0x100;
/// Links; IPv4 addresses, routes and rules; the same for IPv6. The kernel drops the IPv4 routes of
/// a link or an address without an event of their own.
pub(super) const GROUPS: u32 = 1 | 1 << 4 | 1 << 6 | 1 << 7 | 1 << 8 | 1 << 10 | 1 << 18;

/// The routes and ip rules that owners declare.
pub struct Routes {
    processes: ProcessTracker,
    socket: Socket,
    /// Only while something is claimed, so that a busy BGP speaker costs nothing otherwise.
    events: Option<Socket>,
    owners: Vec<Owner>,
    claims: Vec<Claim>,
    links: Vec<Link>,
    heard: Heard,
}

pub(super) fn key_of(message: Message<'_>) -> Option<Key> {
    match message.kind {
        RTM_NEWROUTE | RTM_DELROUTE => route::route_key(message.payload),
        RTM_NEWRULE | RTM_DELRULE => route::rule_key(message.payload),
        _ => None,
    }
}

/// The key under which a route or an ip rule is claimed, if it is. A detected owner's routes are
/// known by their protocol or link, so those are added to the name.
fn claimed_key(message: Message<'_>, claims: &[Claim], links: &[Link]) -> Option<Key> {
    let key = key_of(message)?;
    if covered(claims, &key) {
        return Some(key);
    }
    let (header, attrs) = route::split(message.payload).filter(|_| key.kind == Kind::Route)?;
    let index = route::word(&attrs, libc::RTA_OIF);
    let link =
        links.iter().find(|link| Some(link.index) == index).map(|link| link.name.to_string());
    let name =
        format!("{} proto {} dev {}", key.name, header[5], link.as_deref().unwrap_or("none"));
    Some(Key { name: name.as_str().into(), ..key }).filter(|key| covered(claims, key))
}

impl Routes {
    pub fn open(processes: ProcessTracker) -> io::Result<Self> {
        let (socket, heard) = (Socket::open(None, 0)?, Heard::default());
        Ok(Self {
            processes,
            socket,
            events: None,
            owners: Vec::new(),
            claims: Vec::new(),
            links: Vec::new(),
            heard,
        })
    }

    fn listen(&mut self) -> io::Result<Heard> {
        let mut heard = Heard::default();
        let Some(events) = &mut self.events else { return Ok(heard) };
        let lost = polled::drain(events, |event| {
            if event.port == self.socket.port() {
                return;
            }
            // A route may be the first thing on a link that the last read did not list.
            if event.kind == libc::RTM_NEWLINK {
                self.links.extend(
                    links::decode(event)
                        .filter(|new| self.links.iter().all(|it| it.index != new.index)),
                );
            }
            match claimed_key(event, &self.claims, &self.links) {
                Some(key) => heard.note(key, Some(event.port)),
                None => heard.links |= event.kind < RTM_NEWROUTE,
            }
        })?;
        heard.lost |= lost;
        Ok(heard)
    }

    /// Whether a key lost routes with their link, and nothing else. A route to a single address on a
    /// link that is gone was a pod's, and went with that pod.
    fn fell_with_link(&self, key: &Key, old: &Version, new: &Version) -> bool {
        let mut names = only_in(old, new).flat_map(|item| route::link_names(&item.body)).peekable();
        let is_pods =
            only_in(old, new).any(|item| route::is_on_link_host(key.scope.family, &item.body));
        only_in(new, old).next().is_none()
            && names.peek().is_some()
            && (!is_pods || names.all(|name| self.links.iter().any(|link| link.name == name)))
    }

    /// The owner, if its own run of `ip` may have changed the link. Otherwise the kernel stands
    /// for whoever did.
    fn link_writer(&self, key: &Key, since: Instant) -> Writer {
        let runs =
            attribution::writers(&self.processes, attribution::Tool::Ip, since).unwrap_or_default();
        let holder = attribution::holder(&self.owners, key);
        let by_owner = runs.into_iter().rfind(|run| {
            holder.is_some_and(|it| it.wrote(run))
                && run.tool.cmdline.as_ref().is_some_and(|it| it.contains(" link del"))
        });
        let program = Process { name: "kernel".into(), ..Process::default() };
        Writer::Known(Box::new(by_owner.unwrap_or(WriterProcess {
            tool: program.clone(),
            program,
            ..WriterProcess::default()
        })))
    }

    fn send(&mut self, kind: u16, flags: u16, request: &[u8]) -> Result<(), String> {
        let sent = self.socket.request(kind, flags, |out| out.extend(request), |_| ());
        sent.map_err(|error| format!("the kernel refused the route or rule: {error}"))
    }

    fn write_routes(&mut self, edit: &Edit) -> Result<(), String> {
        let requests = |from, other| {
            let bodies =
                only_in(from, other).map(|item| route::route_request(&item.body, &self.links));
            bodies.collect::<Result<Vec<_>, _>>()
        };
        // Before anything is deleted, so that a stand-in stays while the route's link is down.
        let (new, old) = (requests(&edit.want, &edit.live)?, requests(&edit.live, &edit.want)?);
        if let ([request], [_], [_]) = (&new[..], &old[..], items_of(edit.live.as_ref())) {
            return self.send(RTM_NEWROUTE, NLM_F_CREATE | NLM_F_REPLACE, request);
        }
        old.iter().try_for_each(|request| self.send(RTM_DELROUTE, 0, request))?;
        new.iter()
            .try_for_each(|request| self.send(RTM_NEWROUTE, NLM_F_CREATE | NLM_F_APPEND, request))
    }

    /// A new rule goes last among those of its priority, and a deletion takes the first that fits.
    /// So adding all and then deleting the old ones restores their order too, without a gap.
    fn write_rules(&mut self, edit: &Edit) -> Result<(), String> {
        for (version, kind, flags) in
            [(&edit.want, RTM_NEWRULE, NLM_F_CREATE), (&edit.live, RTM_DELRULE, 0)]
        {
            let mut rules: Vec<_> = items_of(version.as_ref()).iter().collect();
            rules.sort_by_key(|rule| rule.handle);
            rules.iter().try_for_each(|rule| self.send(kind, flags, &rule.body))?;
        }
        Ok(())
    }
}

impl Subsystem for Routes {
    const BACKEND: &'static [Backend; 1] = &[Backend::Route];
    const IDLE_SHARE: u32 = 400;

    fn decoder(&self) -> &'static dyn RuleDecoder {
        &RouteDecoder
    }

    fn configure(&mut self, _settings: &Settings, owners: &[Owner]) {
        let is_ours = |claim: &Claim| claim.backends.contains(&Backend::Route);
        self.owners = attribution::claimants(owners, Backend::Route);
        self.claims =
            self.owners.iter().flat_map(|owner| owner.claims.clone()).filter(is_ours).collect();
        if self.claims.is_empty() {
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

    fn read(&mut self, _live: &Ruleset) -> io::Result<Ruleset> {
        if self.claims.is_empty() {
            return Ok(Ruleset::default());
        }
        if self.events.is_none() {
            self.events.insert(Socket::open(None, GROUPS)?).enlarge_queue(4 << 20)?;
        }
        self.links = links::all(&mut self.socket)?;
        let (mut found, mut raced) = (HashMap::<Key, Vec<Item>>::default(), false);
        let mut keep = |reply: Message<'_>| {
            let Some(key) = claimed_key(reply, &self.claims, &self.links) else { return };
            let is_rule = key.kind == Kind::IpRule;
            let body = if is_rule {
                route::rule_body(reply.payload)
            } else {
                route::route_body(reply.payload, &self.links)
            };
            let Some(body) = body else { return raced = true };
            let items = found.entry(key).or_default();
            // The kernel allows twins, and each needs an identity of its own.
            let twins = items.iter().filter(|item| is_rule && *item.body == *body).count();
            let mut item = Item::member(&[&body[..], &twins.to_ne_bytes()].concat(), &body);
            item.handle = if is_rule { items.len() as u64 + 1 } else { 0 };
            items.push(item);
        };
        for kind in [RTM_GETROUTE, RTM_GETRULE] {
            self.socket.request(
                kind,
                NLM_F_DUMP,
                |out| out.extend([0; route::HEADER]),
                &mut keep,
            )?;
        }
        if raced {
            return Err(io::ErrorKind::Interrupted.into());
        }
        Ok(found
            .into_iter()
            .map(|(key, items)| (key, polled::with_members(0, &[], items)))
            .collect())
    }

    fn blame(&mut self, changes: &Changes, live: &Ruleset, since: Instant) -> Vec<Writer> {
        // What came during the read may or may not show in it, so it counts now and next time.
        let late = self.listen().unwrap_or_default();
        let mut heard = std::mem::replace(&mut self.heard, late);
        heard.merge(&self.heard);
        let mut named = HashMap::default();
        let writer = |(key, new): &(Key, Version)| match heard.port(key) {
            Some(0) if heard.links && self.fell_with_link(key, &live.get(key).cloned(), new) => {
                self.link_writer(key, since)
            }
            Some(0) | None => Writer::Unknown(None),
            Some(port) => {
                let name = || authors::writer(&self.processes, &self.owners, port, since);
                named.entry(port).or_insert_with(name).clone()
            }
        };
        changes.iter().map(writer).collect()
    }

    fn write(&mut self, edit: &Edit) -> Result<(), String> {
        if edit.key.kind == Kind::IpRule { self.write_rules(edit) } else { self.write_routes(edit) }
    }
}
