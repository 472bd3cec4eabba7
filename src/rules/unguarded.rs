//! The rules that nobody guards: those that are there, by writer, and those that a wipe took.

use std::collections::{BTreeMap, BTreeSet};

use super::ir::{Action, Verdict};
use super::{decoder_of, dialect_of};
use crate::model::incident::{LostRules, MAX_NAMED, NotRestored};
use crate::model::key::{Backend, Key, Kind};
use crate::model::object::{Item, Object, Ruleset, items_of};
use crate::model::owner::BUILT_IN_CHAINS;
use crate::model::status::Unguarded;

const MAX_GROUPS: usize = 100;
const MAX_LISTED: usize = 200;
const MAX_LINE_CHARS: usize = 300;

fn blocks(key: &Key, rule: &Item) -> bool {
    let rule = dialect_of(key).rule(key, rule);
    rule.actions()
        .any(|action| matches!(action, Action::Verdict(Verdict::Drop) | Action::Reject(_)))
}

/// `None` if nothing was lost.
pub fn not_restored(lost: &[LostRules]) -> Option<NotRestored> {
    let mut chains = Vec::new();
    // Each line goes with whether it let traffic pass, so that the others sort first.
    let (mut lines, mut all) = (Vec::new(), NotRestored::default());
    for LostRules { key, chain, has_lost_drop_policy } in lost {
        let mut blocking = usize::from(*has_lost_drop_policy);
        lines.extend(has_lost_drop_policy.then(|| (false, format!("{key}: policy drop"))));
        for rule in &chain.items {
            let is_blocking = blocks(key, rule);
            blocking += usize::from(is_blocking);
            if lines.len() < MAX_NAMED || is_blocking && all.blocking_count + blocking <= MAX_NAMED
            {
                let shown = decoder_of(key).show_item(key, chain, rule);
                lines.push((!is_blocking, format!("{key}: {shown:.MAX_LINE_CHARS$}")));
            }
        }
        all.rule_count += chain.items.len();
        all.blocking_count += blocking;
        chains.push((blocking == 0, key));
    }
    chains.sort();
    lines.sort_by_key(|(passes, _)| *passes);
    all.chain_count = chains.len();
    all.chains = chains.iter().take(MAX_NAMED).map(|(_, key)| key.to_string()).collect();
    all.rules = lines.into_iter().take(MAX_NAMED).map(|(_, line)| line).collect();
    (all.chain_count > 0).then_some(all)
}

/// Who wrote an object, or with a fingerprint one rule of it, where that is known.
pub type Author<'a> = &'a dyn Fn(&Key, Option<u64>) -> Option<String>;

#[derive(Default)]
struct Group {
    chains: BTreeSet<String>,
    tables: BTreeSet<String>,
    plain_rules: BTreeSet<String>,
    rules: usize,
    blocking: usize,
}

impl Group {
    fn count(&mut self, key: &Key, rules: &[Item]) {
        self.rules += rules.len();
        self.blocking += rules.iter().filter(|rule| blocks(key, rule)).count();
    }
}

/// The first word of a name, which a program's chains tend to share.
fn stem(name: &str) -> &str {
    name.split(['-', '_']).find(|word| !word.is_empty()).unwrap_or(name)
}

/// The rules in `stores` that `protected` lacks. Where the writer is unknown, like names go together.
pub fn discover(stores: &[Ruleset], protected: &Ruleset, author: Author<'_>) -> Vec<Unguarded> {
    let is_chain = |(key, _): &(&Key, _)| key.kind == Kind::Chain;
    let chains: BTreeMap<&Key, &Object> =
        stores.iter().flatten().filter(is_chain).map(|(key, it)| (key, &**it)).collect();
    let is_shared = |key: &Key| {
        key.scope.backend != Backend::Nftables && BUILT_IN_CHAINS.iter().any(|&it| key.name == *it)
    };
    let mut writers = BTreeMap::new();
    for &key in chains.keys().filter(|key| !is_shared(key)) {
        writers.extend(
            author(key, None).map(|writer| (stem(&key.name.to_string()).to_owned(), writer)),
        );
    }
    let group_of = |key: &Key, chain: &Object| {
        let is_native = key.scope.backend == Backend::Nftables || chain.is_base_chain;
        let name = if is_native {
            key.scope.table.to_string()
        } else {
            stem(&key.name.to_string()).to_owned()
        };
        let writer =
            author(key, None).or_else(|| writers.get(&name).filter(|_| !is_native).cloned());
        (writer.clone(), writer.unwrap_or(name))
    };
    let mut groups: BTreeMap<(Option<String>, String), Group> = BTreeMap::new();
    for (&key, &chain) in &chains {
        if is_shared(key) {
            let guarded = items_of(protected.get(key));
            for rule in
                chain.items.iter().filter(|it| guarded.iter().all(|other| other.hash != it.hash))
            {
                let target =
                    decoder_of(key).refs(key, rule).into_iter().find(|it| it.kind == Kind::Chain);
                let id = match target.as_ref().and_then(|it| chains.get_key_value(it)) {
                    Some((target, chain)) => group_of(target, chain),
                    None => author(key, Some(rule.hash))
                        .map_or((None, "site".into()), |it| (Some(it.clone()), it)),
                };
                let group = groups.entry(id).or_default();
                group.count(key, std::slice::from_ref(rule));
                let line = format!(
                    "-t {} {}",
                    key.scope.table,
                    decoder_of(key).show_item(key, chain, rule)
                );
                match target {
                    Some(target) if !protected.contains_key(&target) => {
                        group.chains.insert(target.name.to_string());
                    }
                    None if line.contains(" -A ") && group.plain_rules.len() < MAX_LISTED => {
                        group.plain_rules.insert(line);
                    }
                    _ => {}
                }
            }
        } else if !protected.contains_key(key) && !chain.items.is_empty() {
            let group = groups.entry(group_of(key, chain)).or_default();
            group.count(key, &chain.items);
            if key.scope.backend == Backend::Nftables || chain.is_base_chain {
                group.tables.insert(format!("{} {}", key.scope.family, key.scope.table));
            } else {
                group.chains.insert(key.name.to_string());
                let targets = chain.items.iter().flat_map(|rule| decoder_of(key).refs(key, rule));
                let unguarded =
                    targets.filter(|it| it.kind == Kind::Chain && !protected.contains_key(it));
                group.chains.extend(unguarded.map(|it| it.name.to_string()));
            }
        }
    }
    let unguarded = |((writer, name), group): ((Option<String>, String), Group)| Unguarded {
        name,
        writer,
        rule_count: group.rules,
        blocking_count: group.blocking,
        chains: globs(&group.chains),
        rules: group.plain_rules.into_iter().collect(),
        tables: group.tables.into_iter().take(MAX_LISTED).collect(),
    };
    groups.into_iter().take(MAX_GROUPS).map(unguarded).collect()
}

/// The names, with a long run of like ones as their common prefix and a star.
fn globs(names: &BTreeSet<String>) -> Vec<String> {
    const MAX_LIKE_NAMES: usize = 6;
    let names: Vec<_> = names.iter().collect();
    let mut globs = Vec::new();
    for like in names.chunk_by(|a, b| stem(a) == stem(b)) {
        match like {
            // A glob over KUBE- would cover the canary chains.
            [first, .., last] if like.len() > MAX_LIKE_NAMES && stem(first) != "KUBE" => {
                let common = first.chars().zip(last.chars()).take_while(|(a, b)| a == b);
                globs.push(common.map(|(it, _)| it).chain(['*']).collect());
            }
            _ => globs.extend(like.iter().map(|&name| name.clone())),
        }
    }
    globs.truncate(MAX_LISTED);
    globs
}
