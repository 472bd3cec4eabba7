//! Reads and writes the parts of paths over rtnetlink.

use std::io;

use libc::{RTM_DELADDR, RTM_DELNEIGH, RTM_DELROUTE, RTM_DELRULE};
use libc::{RTM_GETADDR, RTM_GETNEIGH, RTM_GETROUTE, RTM_GETRULE};
use libc::{RTM_NEWADDR, RTM_NEWNEIGH, RTM_NEWROUTE, RTM_NEWRULE};

use super::claims::Claims;
use crate::kernel::netlink::socket::Socket;
use crate::kernel::polled::{only_in, with_members};
use crate::model::HashMap;
use crate::model::key::{Family, Key, Kind};
use crate::model::object::{Item, Ruleset, Version, items_of};
use crate::model::update::Edit;
use crate::wire::netlink::message::{NLM_F_APPEND, NLM_F_CREATE};
use crate::wire::path;
use crate::wire::route::{self, Link};

const NLM_F_REPLACE: u16 = 0x100;
/// Each dump's request, family and header length. What leads to other entries comes first.
const DUMPS: [(u16, i32, usize); 5] = [
    (RTM_GETRULE, libc::AF_UNSPEC, route::HEADER),
    (RTM_GETROUTE, libc::AF_UNSPEC, route::HEADER),
    (RTM_GETNEIGH, libc::AF_UNSPEC, route::HEADER),
    (RTM_GETNEIGH, libc::AF_BRIDGE, route::HEADER),
    (RTM_GETADDR, libc::AF_UNSPEC, route::ADDRESS_HEADER),
];

/// Everything that is claimed. A link that came after `links` interrupts the read.
pub fn read(socket: &mut Socket, claims: &mut Claims, links: &[Link]) -> io::Result<Ruleset> {
    let (mut found, mut has_raced) = (HashMap::<Key, Vec<Item>>::default(), false);
    for (kind, family, length) in DUMPS {
        let mut header = vec![0; length];
        header[0] = family as u8;
        socket.dump(kind, &header, |reply| {
            let entry = path::entry(reply, links).filter(|entry| entry.is_static);
            let Some(key) = entry.and_then(|entry| claims.key_of(&entry)) else { return };
            let Some(body) = path::body(key.kind, reply.payload, links) else {
                return has_raced = true;
            };
            claims.follow(&key, &body);
            add(key.kind, &body, found.entry(key).or_default());
        })?;
    }
    if has_raced {
        return Err(io::ErrorKind::Interrupted.into());
    }
    // A plan goes by handles.
    let objects = found.into_iter().map(|(key, items)| {
        let rank = items.first().map_or(0, |item| path::rank(key.kind, &item.body));
        (key, with_members(rank, &[], items))
    });
    Ok(objects.collect())
}

fn add(kind: Kind, body: &[u8], items: &mut Vec<Item>) {
    let is_rule = kind == Kind::IpRule;
    // The kernel allows twin ip rules, and each needs an identity of its own.
    let twins = items.iter().filter(|item| is_rule && *item.body == *body).count();
    let mut item = Item::member(&[body, &twins.to_ne_bytes()].concat(), body);
    item.handle = if is_rule { items.len() as u64 + 1 } else { 0 };
    items.push(item);
}

/// Makes one edit. It fails with `WouldBlock` while a link or a gateway is not there.
pub fn write(socket: &mut Socket, edit: &Edit, links: &[Link]) -> io::Result<()> {
    let (create, delete) = match edit.key.kind {
        Kind::IpRule => return write_rules(socket, edit),
        Kind::Address => (RTM_NEWADDR, RTM_DELADDR),
        Kind::Neighbour => (RTM_NEWNEIGH, RTM_DELNEIGH),
        _ => (RTM_NEWROUTE, RTM_DELROUTE),
    };
    // Before anything is deleted, so that a stand-in stays while the route's link is down.
    let new = requests(&edit.key, &edit.want, &edit.live, links)?;
    let old = requests(&edit.key, &edit.live, &edit.want, links)?;
    // The kernel may have learnt a neighbour in the meantime.
    let replaces = match edit.key.kind {
        Kind::Route => (new.len(), old.len(), items_of(edit.live.as_ref()).len()) == (1, 1, 1),
        kind => {
            kind == Kind::Neighbour && edit.key.scope.family != Family::Bridge && new.len() == 1
        }
    };
    if !replaces {
        old.iter().try_for_each(|request| send(socket, delete, 0, request))?;
    }
    let flags = NLM_F_CREATE | if replaces { NLM_F_REPLACE } else { NLM_F_APPEND };
    new.iter().try_for_each(|request| send(socket, create, flags, request))
}

fn requests(
    key: &Key,
    from: &Version,
    other: &Version,
    links: &[Link],
) -> io::Result<Vec<Vec<u8>>> {
    let requests = only_in(from, other).map(|item| path::request(key.kind, &item.body, links));
    requests.collect::<Result<_, _>>().map_err(|why| io::Error::new(io::ErrorKind::WouldBlock, why))
}

/// A new rule goes last among those of its priority, and a deletion takes the first that fits.
/// So adding all and then deleting the old ones restores their order too, without a gap.
fn write_rules(socket: &mut Socket, edit: &Edit) -> io::Result<()> {
    for (version, kind, flags) in
        [(&edit.want, RTM_NEWRULE, NLM_F_CREATE), (&edit.live, RTM_DELRULE, 0)]
    {
        let mut rules: Vec<_> = items_of(version.as_ref()).iter().collect();
        rules.sort_by_key(|rule| rule.handle);
        rules.iter().try_for_each(|rule| send(socket, kind, flags, &rule.body))?;
    }
    Ok(())
}

fn send(socket: &mut Socket, kind: u16, flags: u16, request: &[u8]) -> io::Result<()> {
    socket.request(kind, flags, |out| out.extend(request), |_| ()).map_err(|error| {
        match error.raw_os_error() {
            Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENETDOWN) => io::Error::new(
                io::ErrorKind::WouldBlock,
                "its gateway cannot be reached; it returns when the link has its address again",
            ),
            _ => io::Error::other(format!("the kernel refused it: {error}")),
        }
    })
}
