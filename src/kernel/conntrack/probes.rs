//! Remembers where nfmend's own probes came from, so that they do not count as a Service's flows.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Mutex;

use rustix::net;

use crate::model::lock;

/// Enough for the two minutes that conntrack keeps an unanswered SYN.
const MAX_SOURCES: usize = 256;

static SOURCES: Mutex<VecDeque<SocketAddr>> = Mutex::new(VecDeque::new());

/// Connects a probe's non-blocking socket. No count sees its flow before it is known as a probe's.
pub fn connect(socket: &OwnedFd, to: SocketAddr) -> rustix::io::Result<()> {
    let mut sources = lock(&SOURCES);
    let result = net::connect(socket, &to);
    if let Some(source) = net::getsockname(socket).ok().and_then(|it| it.try_into().ok()) {
        sources.truncate(MAX_SOURCES - 1);
        sources.push_front(source);
    }
    result
}

pub(super) fn is_source(address: SocketAddr) -> bool {
    lock(&SOURCES).contains(&address)
}
