//! Sends one round of probes, on a thread of its own.

use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::kernel::conntrack::probes;
use crate::model::probe::ProbeTarget;
use crate::model::service::Protocol;

/// A target fails only if all of these do, so one lost packet or one dead endpoint rarely counts.
const ATTEMPTS: usize = 4;
const ATTEMPT_TIME: Duration = Duration::from_secs(1);
/// A query's header: its id, no flags, and one question.
const DNS_HEADER: [u8; 12] = [0x6e, 0x66, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0];
/// The end of the name, then the type PTR and the class IN.
const DNS_PTR_IN: [u8; 5] = [0, 0, 12, 0, 1];
const DNS_RESPONSE: u8 = 0x80;

/// Each target with its error, if it failed. One for which no socket could be had is left out,
/// since that says nothing of the Service.
pub fn probe(mut targets: Vec<ProbeTarget>) -> Vec<(ProbeTarget, Option<String>)> {
    let mut results = Vec::new();
    for left in (0..ATTEMPTS).rev() {
        let deadline = Instant::now() + ATTEMPT_TIME;
        for (target, result) in attempt(std::mem::take(&mut targets), deadline) {
            match result {
                Err(_) if left > 0 => targets.push(target),
                _ => results.push((target, result.err().map(|error| error.to_string()))),
            }
        }
        if targets.is_empty() {
            break;
        }
        // A refusal comes at once, and a server that restarts needs a moment.
        std::thread::sleep(deadline.saturating_duration_since(Instant::now()));
    }
    results
}

fn attempt(targets: Vec<ProbeTarget>, deadline: Instant) -> Vec<(ProbeTarget, io::Result<()>)> {
    let mut results = Vec::new();
    let mut waiting = Vec::new();
    for target in targets {
        let Ok(socket) = open(&target) else { continue };
        match send(&socket, &target) {
            Ok(()) => waiting.push((target, socket)),
            Err(error) => results.push((target, Err(error.into()))),
        }
    }
    while let Some(index) = next_answer(&waiting, deadline) {
        let (target, socket) = waiting.swap_remove(index);
        let result = read_answer(&socket, &target);
        results.push((target, result));
    }
    results.extend(
        waiting.into_iter().map(|(target, _)| (target, Err(io::Error::other("no answer")))),
    );
    results
}

fn open(target: &ProbeTarget) -> rustix::io::Result<OwnedFd> {
    let family = if target.address.is_ipv6() { AddressFamily::INET6 } else { AddressFamily::INET };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    if target.protocol == Protocol::Udp {
        return net::socket_with(family, SocketType::DGRAM, flags, None);
    }
    // With the last ACK held back and a reset in its place, the server never accepts the
    // connection. So the API server logs no failed TLS handshake.
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    sockopt::set_tcp_quickack(&socket, false)?;
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
    Ok(socket)
}

fn send(socket: &OwnedFd, target: &ProbeTarget) -> rustix::io::Result<()> {
    match probes::connect(socket, target.address) {
        Ok(()) if target.protocol == Protocol::Udp => {
            net::send(socket, &dns_query(target.address.ip()), SendFlags::empty()).map(drop)
        }
        Err(Errno::INPROGRESS) => Ok(()),
        other => other,
    }
}

/// Asks for the name of the Service's own address. Cluster DNS knows that whatever the cluster's
/// domain is, and so asks no server upstream.
fn dns_query(address: IpAddr) -> Vec<u8> {
    let mut labels = Vec::new();
    match address {
        IpAddr::V4(address) => {
            labels.extend(address.octets().iter().rev().map(u8::to_string));
            labels.push("in-addr".into());
        }
        IpAddr::V6(address) => {
            labels.extend(format!("{:032x}", address.to_bits()).chars().rev().map(String::from));
            labels.push("ip6".into());
        }
    }
    labels.push("arpa".into());
    let mut query = DNS_HEADER.to_vec();
    for label in labels {
        query.push(label.len() as u8);
        query.extend(label.bytes());
    }
    query.extend(DNS_PTR_IN);
    query
}

/// The place of a socket that has an answer or an error, unless the time is up.
fn next_answer(waiting: &[(ProbeTarget, OwnedFd)], deadline: Instant) -> Option<usize> {
    let mut polled = Vec::new();
    for (target, socket) in waiting {
        let event = if target.protocol == Protocol::Udp { PollFlags::IN } else { PollFlags::OUT };
        polled.push(PollFd::new(socket, event));
    }
    if polled.is_empty() {
        return None;
    }
    let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok()?;
    rustix::io::retry_on_intr(|| poll(&mut polled, Some(&left))).ok()?;
    polled.iter().position(|socket| !socket.revents().is_empty())
}

/// Any DNS response will do: even a refusal shows that the way there and back is open.
fn read_answer(socket: &OwnedFd, target: &ProbeTarget) -> io::Result<()> {
    if target.protocol != Protocol::Udp {
        return Ok(sockopt::socket_error(socket)??);
    }
    let mut header = [0; DNS_HEADER.len()];
    net::recv(socket, &mut header, RecvFlags::empty())?;
    if header[..2] == DNS_HEADER[..2] && header[2] & DNS_RESPONSE != 0 {
        Ok(())
    } else {
        Err(io::Error::other("the answer is not DNS"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_query_is_for_the_reverse_name() {
        let query = dns_query([10, 96, 0, 10].into());
        assert_eq!(query[12..], *b"\x0210\x010\x0296\x0210\x07in-addr\x04arpa\0\0\x0c\0\x01");
        let query = dns_query("fd00::a".parse().unwrap());
        assert_eq!(query[12..16], *b"\x01a\x010");
        assert_eq!(query[72..], *b"\x01d\x01f\x03ip6\x04arpa\0\0\x0c\0\x01");
    }
}
