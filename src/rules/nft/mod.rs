//! The decoder of nf_tables, for iptables-nft's tables and native ones alike.

mod decode;
pub(super) mod expr;
mod listed;
mod origin;
mod print;
mod rewrite;
pub mod show;
pub mod wire;

use std::net::SocketAddr;

use super::dialect::{Dialect, Entry, Hook};
use super::iptables;
use super::ir::{Element, Rule};
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Key, Kind};
use crate::model::object::{Item, Object, Ruleset, Version};
use crate::model::service::{Frontend, Listed, ServicePaths};
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::codec::{self, INLINE_ELEMENT};
use crate::wire::nftables::uapi::*;

/// Gives meaning to the stored bytes of nf_tables objects.
pub struct NftDecoder;

impl RuleDecoder for NftDecoder {
    fn refs(&self, key: &Key, item: &Item) -> Vec<Key> {
        let to_chain = |name| key.scope.key(Kind::Chain, name);
        if key.kind == Kind::Set {
            return wire::target(&Attrs(&item.body), NFTA_SET_ELEM_DATA)
                .map(to_chain)
                .into_iter()
                .collect();
        }
        if key.kind != Kind::Chain {
            return Vec::new();
        }
        let mut refs = Vec::new();
        for (name, attrs) in wire::expressions(&item.body) {
            let set = match name {
                b"immediate" => {
                    refs.extend(wire::target(&attrs, NFTA_IMMEDIATE_DATA).map(to_chain));
                    continue;
                }
                b"lookup" => attrs.text(NFTA_LOOKUP_SET),
                b"dynset" => attrs.text(NFTA_DYNSET_SET_NAME),
                b"objref" => attrs.text(NFTA_OBJREF_SET_NAME),
                _ => continue,
            };
            let named = set.filter(|set| !wire::is_anonymous(set));
            refs.extend(named.map(|set| key.scope.key(Kind::Set, set)));
        }
        for inline in Attrs(&item.body).filter(|attr| attr.kind == INLINE_ELEMENT) {
            refs.extend(wire::target(&inline.nested(), NFTA_SET_ELEM_DATA).map(to_chain));
        }
        refs
    }

    fn empty_accepting(&self, key: &Key, lost: &Object) -> Object {
        let attrs = match key.kind {
            Kind::Table => rewrite::replace(&lost.attrs, NFTA_TABLE_FLAGS, |flags| {
                (flags.be32().unwrap_or(0) & !NFT_TABLE_F_DORMANT).to_be_bytes().into()
            }),
            Kind::Chain => {
                rewrite::replace(&lost.attrs, NFTA_CHAIN_POLICY, |_| NF_ACCEPT.to_be_bytes().into())
            }
            _ => lost.attrs.to_vec(),
        };
        Object { attrs: attrs.into(), ..lost.with_items(Vec::new()) }
    }

    fn blocks_traffic(&self, key: &Key, object: &Object) -> bool {
        let attrs = Attrs(&object.attrs);
        match key.kind {
            Kind::Table => attrs.be32(NFTA_TABLE_FLAGS).unwrap_or(0) & NFT_TABLE_F_DORMANT != 0,
            Kind::Chain => attrs.be32(NFTA_CHAIN_POLICY) == Some(NF_DROP.cast_unsigned()),
            _ => false,
        }
    }

    fn same_meaning(&self, key: &Key, one: &Item, other: &Item) -> bool {
        // A state that the first release saved has no names for meters.
        let lacks_names = |old: &Item, new: &Item| {
            codec::inline_sets(old) > 0 && *old.body == codec::without_meter_names(&new.body)
        };
        super::meaning::is_same(key, one, other)
            || lacks_names(one, other)
            || lacks_names(other, one)
    }

    fn paths(&self, rules: &Ruleset) -> ServicePaths {
        crate::rules::routes(self, rules)
    }

    fn hides_frontends(&self, rules: &Ruleset) -> bool {
        super::hides_frontends(self, rules)
    }

    fn without(
        &self,
        rules: &Ruleset,
        stale: &dyn Fn(&Frontend, &SocketAddr) -> bool,
    ) -> Vec<(Key, Version)> {
        super::without(self, rules, stale)
    }

    fn without_targets(
        &self,
        key: &Key,
        item: &Item,
        is_gone: &dyn Fn(&Key) -> bool,
    ) -> Option<Item> {
        if !self.refs(key, item).iter().any(is_gone) {
            return Some(item.clone());
        }
        super::without::without_choices(self, key, item, is_gone)
    }

    fn listed(&self, key: &Key, set: &Object) -> Vec<(usize, Listed)> {
        let elements = self.elements(set);
        elements.iter().filter_map(|it| Some((it.index, listed::listed(key, it)?))).collect()
    }

    fn show_object(&self, key: &Key, object: &Object) -> String {
        if origin::is_native_object(key, object) {
            return show::object(key, object);
        }
        match (key.kind, self.blocks_traffic(key, object)) {
            (Kind::Table, false) => format!("*{}", key.name),
            (Kind::Chain, true) => format!(":{} DROP", key.name),
            (Kind::Chain, false) => {
                format!(":{} {}", key.name, if object.is_base_chain { "ACCEPT" } else { "-" })
            }
            _ => show::object(key, object),
        }
    }

    fn show_item(&self, key: &Key, object: &Object, item: &Item) -> String {
        if key.kind == Kind::Set {
            show::set_item(object, item)
        } else if origin::is_native_rule(key, object, item) {
            print::rule(key.scope.family, item)
        } else {
            iptables::show_item(&key.name, &self.rule(key, item), item)
        }
    }
}

impl Dialect for NftDecoder {
    fn rule(&self, key: &Key, item: &Item) -> Rule {
        decode::rule(&key.scope, &item.body)
    }

    fn with_chance(&self, _key: &Key, item: &Item, chance: Option<u32>) -> Option<Item> {
        Some(rewrite::with_chance(item, chance))
    }

    fn entry(&self, _key: &Key, object: &Object) -> Option<Entry> {
        let attrs = Attrs(&object.attrs);
        let hook = attrs.inside(NFTA_CHAIN_HOOK);
        Some(Entry {
            hook: *Hook::ALL.get(hook.be32(NFTA_HOOK_HOOKNUM)? as usize)?,
            priority: hook.be32(NFTA_HOOK_PRIORITY)?.cast_signed(),
            nat: attrs.text(NFTA_CHAIN_TYPE) == Some(b"nat"),
        })
    }

    fn is_dormant(&self, key: &Key, table: &Object) -> bool {
        self.blocks_traffic(key, table)
    }

    fn elements(&self, object: &Object) -> Vec<Element> {
        wire::elements(&Attrs(&object.attrs), object.items.iter().map(|item| &*item.body))
    }

    fn is_listed(&self, object: &Object) -> bool {
        !codec::is_volatile(object) && Attrs(&object.attrs).get(codec::UNREAD_ELEMENTS).is_none()
    }

    fn remembers_seconds(&self, object: &Object) -> Option<u32> {
        let attrs = Attrs(&object.attrs);
        let seconds = attrs.be64(NFTA_SET_TIMEOUT).unwrap_or(0) / 1000;
        let is_dynamic = attrs.be32(NFTA_SET_FLAGS)? & NFT_SET_EVAL != 0;
        is_dynamic.then(|| seconds.try_into().unwrap_or(u32::MAX))
    }

    fn with_choices(&self, item: &Item, kept: &[usize]) -> Option<Item> {
        rewrite::with_choices(item, kept)
    }
}
