//! The lease: a standby table's rules apply only while one element with a timeout exists. So a
//! table that outlives nfmend soon stops serving its endpoints.

use std::sync::Arc;
use std::time::Duration;

use super::expr::{Builder, put_value};
use crate::model::key::{Family, Kind, Scope};
use crate::model::object::{Item, Object};
use crate::model::update::Edit;
use crate::rules::nft::wire::datatype;
use crate::wire::netlink::attr::Put;
use crate::wire::nftables::uapi::*;

const SET: &str = "lease";
const LENGTH: Duration = Duration::from_secs(180);
/// Renewals are rare, because any commit makes an `iptables-restore` in progress start again.
pub const RENEW_AFTER: Duration = Duration::from_secs(60);
/// How often the guard loop wakes the standby's thread for that. A stuck loop renews nothing.
pub const CHECK_INTERVAL: Duration = Duration::from_secs(30);
const KEY: [u8; 4] = [0; 4];

/// The rule that ends a base chain once the lease has run out.
pub fn check(family: Family) -> Item {
    Builder::when(family, &[]).unless_zero_in(SET).verdict(NF_ACCEPT).item()
}

/// What gives a new table its lease.
pub fn grant(scope: &Scope) -> Edit {
    let mut attrs = Vec::new();
    attrs.put_be32(NFTA_SET_KEY_TYPE, datatype::MARK);
    attrs.put_be32(NFTA_SET_KEY_LEN, KEY.len() as u32);
    attrs.put_be32(NFTA_SET_FLAGS, NFT_SET_TIMEOUT);
    let mut element = Vec::new();
    put_value(&mut element, NFTA_SET_ELEM_KEY, &KEY);
    element.put_be64(NFTA_SET_ELEM_TIMEOUT, LENGTH.as_millis() as u64);
    let items = vec![Item::member(&KEY, &element)];
    let set = Object { attrs: attrs.into(), items, ..Object::default() };
    Edit { key: scope.key(Kind::Set, SET), live: None, want: Some(Arc::new(set)) }
}

/// Empties the set and fills it again: before Linux 6.12, adding an element keeps its old timeout.
pub fn renewal(scope: &Scope) -> Edit {
    let grant = grant(scope);
    let live = grant.want.as_ref().map(|set| Arc::new(set.with_items(vec![Item::rule(0, &[])])));
    Edit { live, ..grant }
}
