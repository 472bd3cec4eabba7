//! Expressions that the kernel dumps in a form that it refuses in a request.
//!
//! They are corrected on their way to the kernel, not when they are stored, because saved states
//! hold the dumped bytes and their hashes.

use super::uapi::*;
use crate::wire::netlink::attr::{Attrs, Put};

/// Whether an expression of this name may differ between a dump and a request.
pub fn may_differ(name: &[u8]) -> bool {
    matches!(name, b"exthdr" | b"osf" | b"dynset")
}

/// Copies a dumped expression's attributes as a request must have them.
pub fn put_data(out: &mut Vec<u8>, name: &[u8], data: &Attrs<'_>) {
    match name {
        b"exthdr" => put_exthdr(out, data),
        b"osf" => put_osf(out, data),
        b"dynset" => put_dynset(out, data),
        _ => put_without(out, data, &[]),
    }
}

/// Copies attributes, less those of some kinds.
pub fn put_without(out: &mut Vec<u8>, data: &Attrs<'_>, kinds: &[u16]) {
    data.clone().filter(|attr| !kinds.contains(&attr.kind)).for_each(|attr| out.put_attr(attr));
}

/// Reading, setting and removing an option are all dumped with the attributes of reading one.
fn put_exthdr(out: &mut Vec<u8>, data: &Attrs<'_>) {
    let refused: &[u16] = if data.get(NFTA_EXTHDR_DREG).is_some() {
        &[]
    } else if data.get(NFTA_EXTHDR_SREG).is_some() {
        &[NFTA_EXTHDR_FLAGS]
    } else {
        &[NFTA_EXTHDR_FLAGS, NFTA_EXTHDR_OFFSET, NFTA_EXTHDR_LEN]
    };
    put_without(out, data, refused);
}

/// There is one flag. A request must have it or no attribute; a dump has zero for none, and may
/// have it in either byte order.
fn put_osf(out: &mut Vec<u8>, data: &Attrs<'_>) {
    put_without(out, data, &[NFTA_OSF_FLAGS]);
    if data.be32(NFTA_OSF_FLAGS).is_some_and(|flags| flags != 0) {
        out.put_be32(NFTA_OSF_FLAGS, NFT_OSF_F_VERSION);
    }
}

/// A list of statements needs a flag that dumps leave out.
fn put_dynset(out: &mut Vec<u8>, data: &Attrs<'_>) {
    if data.get(NFTA_DYNSET_EXPRESSIONS).is_none() {
        return put_without(out, data, &[]);
    }
    put_without(out, data, &[NFTA_DYNSET_FLAGS]);
    out.put_be32(NFTA_DYNSET_FLAGS, data.be32(NFTA_DYNSET_FLAGS).unwrap_or(0) | NFT_DYNSET_F_EXPR);
}
