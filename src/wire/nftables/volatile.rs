//! The elements of sets flagged `timeout` or `dynamic`, with the time that they have left.

use std::collections::BTreeMap;

use super::codec;
use super::uapi::*;
use crate::model::volatile::{VolatileElement, VolatileSet};
use crate::wire::netlink::attr::{Attrs, Put};

/// The kernel rounds down to its ticks, and takes no time left to mean the whole timeout.
const MIN_MILLIS_LEFT: u64 = 20;

/// Elements by the hash of their key.
pub type Elements = BTreeMap<u64, VolatileElement>;

/// An element that the kernel told of at `now`, and the hash of its key.
pub fn element(attrs: &Attrs<'_>, now: u64) -> (u64, VolatileElement) {
    let item = codec::element(attrs);
    let element = VolatileElement {
        body: item.body.as_ref().into(),
        end: None,
        timeout: attrs.be64(NFTA_SET_ELEM_TIMEOUT),
        expires_at: attrs.be64(NFTA_SET_ELEM_EXPIRATION).map(|left| now.saturating_add(left)),
    };
    (item.id, element)
}

pub fn has_expired(element: &VolatileElement, now: u64) -> bool {
    element.expires_at.is_some_and(|at| at < now + MIN_MILLIS_LEFT)
}

/// Moves the end of each range into its start. Only the start has a timeout, and an end that
/// outlived it would cut a later, wider range short.
pub fn join_ranges(elements: &mut Elements) {
    if !elements.values().any(|element| codec::ends_interval(&element.body)) {
        return;
    }
    let mut sorted = Vec::from_iter(std::mem::take(elements));
    sorted
        .sort_by(|(_, a), (_, b)| codec::element_rank(&a.body).cmp(&codec::element_rank(&b.body)));
    let mut sorted = sorted.into_iter().peekable();
    while let Some((id, mut start)) = sorted.next() {
        if codec::ends_interval(&start.body) {
            continue;
        }
        let is_catch_all = Attrs(&start.body).get(NFTA_SET_ELEM_KEY).is_none();
        let end = sorted.next_if(|(_, next)| !is_catch_all && codec::ends_interval(&next.body));
        start.end = end.map(|(_, end)| end.body);
        elements.insert(id, start);
    }
}

/// The elements that have time left at `now`, as a request to add them carries them.
pub fn requests(set: &VolatileSet, now: u64) -> Vec<Vec<u8>> {
    let default_timeout = Attrs(&set.attrs).be64(NFTA_SET_TIMEOUT).unwrap_or(0);
    let mut bodies = Vec::new();
    for element in set.elements.values().filter(|element| !has_expired(element, now)) {
        let (mut body, mut timeout) = (element.body.to_vec(), element.timeout);
        if let Some(left) = element.expires_at.map(|at| at - now) {
            body.put_be64(NFTA_SET_ELEM_EXPIRATION, left);
            // A rule can give an element more time than its timeout, but a request cannot.
            if left > timeout.unwrap_or(default_timeout) {
                timeout = Some(left);
            }
        }
        if let Some(timeout) = timeout {
            body.put_be64(NFTA_SET_ELEM_TIMEOUT, timeout);
        }
        bodies.push(body);
        bodies.extend(element.end.as_deref().map(Vec::from));
    }
    bodies
}
