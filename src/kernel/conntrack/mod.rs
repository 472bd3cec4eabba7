//! Counts the Services' flows, and releases those that began while their rules were missing.
//!
//! NAT is decided on a flow's first packet. One that met no rule stays untranslated for as long as
//! its entry lives, and every retransmission keeps the entry alive.

pub mod probes;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::net::netlink;

use super::netlink::socket::Socket;
use crate::model::HashSet;
use crate::model::flows::FlowCount;
use crate::model::key::Family;
use crate::model::service::{Frontend, Protocol};
use crate::wire::conntrack::{Flow, deletion, put_dump, put_translated_dump};
use crate::wire::netlink::message::{Message, NLM_F_DUMP};
use crate::wire::nftables::uapi::*;
use crate::wire::route::{ADDRESS_HEADER, own_address};

const GET: u16 = NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_CT_GET;
const DELETE: u16 = NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_CT_DELETE;

/// Entries by frontend. Those with none are left out.
pub type Counts = BTreeMap<Frontend, FlowCount>;

/// Frontends, each paired with one of its endpoints.
pub type Routes = BTreeSet<(Frontend, SocketAddr)>;

/// How many of each frontend's flows were deleted.
pub type Released = BTreeMap<Frontend, usize>;

/// Deletes the entries of stuck TCP and UDP flows to `frontends`.
pub fn release_each(frontends: &BTreeSet<Frontend>) -> io::Result<Released> {
    delete(frontends, put_dump, |_, flow| flow.is_stuck())
}

/// Deletes the entries of the flows that take one of `routes`, so that each is routed anew.
pub fn unpin(routes: &Routes) -> io::Result<()> {
    let frontends = routes.iter().map(|(frontend, _)| *frontend).collect();
    delete(&frontends, put_translated_dump, |to, flow| routes.contains(&(to, flow.replier)))?;
    Ok(())
}

fn delete(
    frontends: &BTreeSet<Frontend>,
    put_request: fn(&mut Vec<u8>, u8),
    is_unwanted: impl Fn(Frontend, &Flow) -> bool,
) -> io::Result<BTreeMap<Frontend, usize>> {
    if frontends.is_empty() {
        return Ok(BTreeMap::new());
    }
    // Deleting on a second socket, as the dump goes by, keeps nothing in memory.
    let mut deleter = Socket::open(Some(netlink::NETFILTER), 0)?;
    let (mut released, mut failure) = (BTreeMap::new(), None);
    walk(frontends, put_request, |frontend, flow, entry| {
        if !is_unwanted(frontend, &flow) {
            return;
        }
        let attrs = entry.attrs(HEADER);
        let Some(request) = entry.payload.first().and_then(|&it| deletion(it, &attrs)) else {
            return;
        };
        match deleter.request(DELETE, 0, |out| out.extend(request), |_| ()) {
            Ok(()) => *released.entry(frontend).or_default() += 1,
            // It has expired, or made way for a new flow.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => failure = Some(error),
        }
    })?;
    failure.map_or(Ok(released), Err)
}

/// Counts the flows to `frontends`, but for probes. It reads the whole table, so it is slower than
/// `release`.
pub fn count(frontends: &BTreeSet<Frontend>) -> io::Result<Counts> {
    let mut counts = Counts::new();
    walk(frontends, put_header, |frontend, flow, _| {
        if probes::is_source(flow.source) {
            return;
        }
        let count = counts.entry(frontend).or_default();
        count.all += 1;
        count.stuck += usize::from(flow.is_stuck());
    })?;
    Ok(counts)
}

/// Visits the entries that `put_request` asks for, and that go to one of `frontends`.
fn walk(
    frontends: &BTreeSet<Frontend>,
    put_request: fn(&mut Vec<u8>, u8),
    mut visit: impl FnMut(Frontend, Flow, Message<'_>),
) -> io::Result<()> {
    let wanted =
        |family| frontends.iter().any(|to| to.family == family && to.protocol != Protocol::Sctp);
    // Each dump walks the whole hash table, so two families share one.
    let family = match (wanted(Family::Ipv4), wanted(Family::Ipv6)) {
        (false, false) => return Ok(()),
        (true, false) => libc::AF_INET,
        (false, true) => libc::AF_INET6,
        (true, true) => libc::AF_UNSPEC,
    };
    let node_ports = frontends.iter().any(|frontend| frontend.address.is_none());
    let own = if node_ports { own_addresses()? } else { HashSet::default() };
    let is_local = |address: IpAddr| address.is_loopback() || own.contains(&address);
    let each = |entry: Message<'_>| {
        if let Some(flow) = Flow::parse(&entry.attrs(HEADER))
            && let Some(frontend) = flow.frontend(frontends, is_local)
        {
            visit(frontend, flow, entry);
        }
    };
    let mut reader = Socket::open(Some(netlink::NETFILTER), 0)?;
    reader.request(GET, NLM_F_DUMP, |out| put_request(out, family as u8), each)
}

fn own_addresses() -> io::Result<HashSet<IpAddr>> {
    let mut addresses = HashSet::default();
    let each = |reply: Message<'_>| addresses.extend(own_address(reply.payload).map(|it| it.1));
    match Socket::open(None, 0)?.dump(libc::RTM_GETADDR, &[0; ADDRESS_HEADER], each) {
        // Whatever was listed is the node's own, even if a pod's link came or went meanwhile.
        Err(error) if error.kind() != io::ErrorKind::Interrupted => Err(error),
        _ => Ok(addresses),
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let message = Message { kind: 0, flags: 0, sequence: 0, port: 0, payload: data };
    let attrs = message.attrs(HEADER);
    let _ = (Flow::parse(&attrs).map(|flow| flow.is_stuck()), deletion(2, &attrs));
}
