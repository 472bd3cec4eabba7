//! What legacy rules mean, by way of the IR that both iptables back ends share.

use std::net::SocketAddr;

use super::dialect::Dialect;
use super::ir;
use super::ir::{Action, Rule, Side, Step, Test, Verdict};
use super::{iptables, xt};
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Family, Key, Kind, printable};
use crate::model::object::{Item, Object, Ruleset, Version};
use crate::model::service::{Frontend, ServicePaths};
use crate::rules;
use crate::wire::references::body_with_names;
use crate::wire::xtables::codec;
use crate::wire::xtables::entry;
use crate::wire::xtables::entry::{Entry, before_nul};

const INTERFACE: usize = 16;

/// Decodes the entries of legacy iptables.
pub struct LegacyDecoder;

/// The tests in `struct ipt_ip` or `ip6t_ip6`. Returns whether a jump is a goto.
fn read_header(family: Family, entry: &Entry<'_>, steps: &mut Vec<Step>) -> Option<bool> {
    let v6 = family == Family::Ipv6;
    let width = if v6 { 16 } else { 4 };
    let (addresses, rest) = entry.bytes.split_at_checked(4 * width)?;
    let (interfaces, rest) = rest.split_at_checked(4 * INTERFACE)?;
    let protocol = u16::from_ne_bytes(*rest.first_chunk()?);
    let &[flags, inverted] = rest.get(if v6 { 3.. } else { 2.. })?.first_chunk()?;

    for (nth, side) in [Side::Source, Side::Destination].into_iter().enumerate() {
        let field = |nth: usize| &addresses[nth * width..][..width];
        let negated = inverted & 8 << nth != 0;
        if negated || field(nth + 2).iter().any(|&byte| byte != 0) {
            steps.push(Step::test(ir::masked_address(side, field(nth), field(nth + 2)), negated));
        }
        let field = |nth: usize| &interfaces[nth * INTERFACE..][..INTERFACE];
        let name = before_nul(field(nth));
        // An exact name's mask covers its NUL too.
        let prefix = field(nth + 2).get(name.len()).is_none_or(|&mask| mask == 0);
        let name = printable(name.strip_suffix(b"+").unwrap_or(name));
        if !field(nth).starts_with(&[0]) {
            steps
                .push(Step::test(Test::Interface { side, name, prefix }, inverted & 1 << nth != 0));
        }
    }
    if protocol != 0 {
        steps.push(Step::test(Test::Protocol(protocol as u8), inverted & 0x40 != 0));
    }
    if !v6 && flags & 1 != 0 {
        steps.push(Step::test(Test::Other("-f".into()), inverted & 0x20 != 0));
    }
    Some(flags & if v6 { 4 } else { 2 } != 0)
}

fn read_rule(family: Family, body: &[u8]) -> Option<Rule> {
    let (entry, chain) = Entry::split(family, body)?;
    let mut steps = Vec::new();
    let goto = read_header(family, &entry, &mut steps)?;
    for part in entry.matches() {
        xt::read_match(family, part.name, part.revision, part.data, &mut steps);
    }
    let verdict = |verdict| Step::Do(Action::Verdict(verdict));
    steps.push(match entry.verdict() {
        None => {
            xt::read_target(family, entry.target.name, entry.target.revision, entry.target.data)
        }
        Some(entry::ACCEPT) => verdict(Verdict::Accept),
        Some(entry::DROP) => verdict(Verdict::Drop),
        Some(entry::RETURN) => verdict(Verdict::Return),
        Some(..0) => Step::Do(Action::Unknown("QUEUE".into())),
        Some(_) if chain.is_empty() => verdict(Verdict::Continue),
        Some(_) if goto => verdict(Verdict::Goto(chain.into())),
        Some(_) => verdict(Verdict::Jump(chain.into())),
    });
    Some(Rule { steps })
}

/// A rule's bytes, with zeros for those that the kernel ignores. The names of its ipsets are left
/// out, since an older state file has none.
fn comparable(key: &Key, rule: &Item) -> Vec<u8> {
    let (family, body) = (key.scope.family, body_with_names(key, &rule.body, &[]));
    let mut cleared = body.clone();
    for part in Entry::split(family, &body).into_iter().flat_map(|(entry, _)| entry.matches()) {
        let used = xt::used_length(family, part.name, part.revision.into(), part.data);
        cleared[part.data_range()][used..].fill(0);
    }
    cleared
}

impl Dialect for LegacyDecoder {
    fn rule(&self, key: &Key, item: &Item) -> Rule {
        read_rule(key.scope.family, &item.body).unwrap_or_default()
    }

    fn with_chance(&self, key: &Key, item: &Item, chance: Option<u32>) -> Option<Item> {
        let (entry, chain) = Entry::split(key.scope.family, &item.body)?;
        let statistic = entry.matches().find(|part| part.name == b"statistic")?;
        let mut body = Vec::new();
        if let Some(chance) = chance {
            body.extend_from_slice(entry.bytes);
            xt::set_chance(&mut body[statistic.data_range()], chance);
        } else {
            entry.put_without(statistic, &mut body);
        }
        body.extend_from_slice(chain);
        Some(Item::rule(0, &body))
    }
}

impl RuleDecoder for LegacyDecoder {
    fn refs(&self, key: &Key, item: &Item) -> Vec<Key> {
        let chain = Entry::split(key.scope.family, &item.body).map(|(_, chain)| chain);
        let chain = chain.filter(|chain| !chain.is_empty());
        chain.map(|chain| key.scope.key(Kind::Chain, chain)).into_iter().collect()
    }

    fn empty_accepting(&self, _key: &Key, lost: &Object) -> Object {
        let attrs = if lost.is_base_chain {
            entry::ACCEPT.to_ne_bytes().into()
        } else {
            lost.attrs.clone()
        };
        Object { attrs, ..lost.with_items(Vec::new()) }
    }

    fn blocks_traffic(&self, _key: &Key, object: &Object) -> bool {
        codec::policy(object) == Some(entry::DROP)
    }

    fn same_meaning(&self, key: &Key, one: &Item, other: &Item) -> bool {
        comparable(key, one) == comparable(key, other)
    }

    fn paths(&self, rules: &Ruleset) -> ServicePaths {
        rules::routes(self, rules)
    }

    fn without(
        &self,
        rules: &Ruleset,
        stale: &dyn Fn(&Frontend, &SocketAddr) -> bool,
    ) -> Vec<(Key, Version)> {
        rules::without(self, rules, stale)
    }

    fn show_object(&self, key: &Key, object: &Object) -> String {
        match codec::policy(object) {
            _ if key.kind == Kind::Table => format!("*{}", key.name),
            Some(entry::DROP) => format!("-P {} DROP", key.name),
            Some(_) => format!("-P {} ACCEPT", key.name),
            None => format!("-N {}", key.name),
        }
    }

    fn show_item(&self, key: &Key, _object: &Object, item: &Item) -> String {
        iptables::show_item(&key.name, &self.rule(key, item), item)
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    use crate::model::key::{Backend, Scope};
    for family in [Family::Ipv4, Family::Ipv6] {
        let key = Scope::new(Backend::IptablesLegacy, family, "nat").key(Kind::Chain, "A");
        let chain = Object { items: vec![Item::rule(0, data)], ..Object::default() };
        LegacyDecoder.show_item(&key, &chain, &chain.items[0]);
        LegacyDecoder.with_chance(&key, &chain.items[0], None);
        let _ = codec::encode(family, 0, &[(&key.name, &chain)], 0);

        let mut blob = data.to_vec();
        codec::scrub(family, &mut blob);
        let info = codec::Info { hooks: 1, ..Default::default() };
        if let Some(table) = codec::Table::parse(family, &info, &blob) {
            table.chains.iter().for_each(|chain| drop(table.object(chain, None)));
        }
    }
}
