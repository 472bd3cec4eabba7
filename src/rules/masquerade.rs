//! The rules that turn kube-proxy's mark into masquerading.

use super::dialect::Hook;
use super::ir::{Action, Field, Rule, Side, Test};
use super::view::{self, View};
use crate::model::key::{Key, Kind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Masquerade {
    /// The entry chain, and the place in it of the jump.
    pub jump: (Key, usize),
    pub mark: u32,
    pub flags: u32,
    /// It also masquerades a pod that reaches itself, with no need of a mark.
    pub hairpins: bool,
}

/// `None` if no marked packet would be masqueraded.
pub fn masquerade(view: &View<'_>) -> Option<Masquerade> {
    let rules = |key: &Key| -> Vec<Rule> {
        let items = view.rules.get(key).into_iter().flat_map(|chain| &chain.items);
        items.map(|item| view.dialect.rule(key, item)).collect()
    };
    let entries = view.entries().into_iter();
    let mut entries = entries.filter(|(entry, _)| entry.nat && entry.hook == Hook::Postrouting);
    entries.find_map(|(_, key)| {
        rules(key).iter().enumerate().find_map(|(index, rule)| {
            let target = rule.actions().find_map(|action| match action {
                Action::Verdict(verdict) => {
                    Some(key.scope.key(Kind::Chain, verdict.chain()?.clone()))
                }
                _ => None,
            });
            let jump = (key.clone(), index);
            let behind =
                target.filter(view::is_kube_proxys).and_then(|it| read(&jump, &rules(&it)));
            // Newer layouts have the rules in the base chain itself.
            behind.or_else(|| view::is_kube_proxys(key).then(|| read(&jump, &rules(key)))?)
        })
    })
}

fn read(jump: &(Key, usize), rules: &[Rule]) -> Option<Masquerade> {
    let tests = || rules.iter().flat_map(Rule::conditions).map(|condition| &condition.test);
    let mark = tests().find_map(|test| match test {
        Test::Mark { mask, .. } => Some(*mask),
        _ => None,
    })?;
    let flags = rules.iter().flat_map(Rule::actions).filter_map(|action| match action {
        Action::Masquerade { flags } => Some(*flags),
        _ => None,
    });
    let hairpins = tests().any(|test| {
        matches!(test, Test::Member(lookup) if matches!(
            lookup.key[..],
            [Field::Address { side: Side::Source, .. }, Field::Address { side: Side::Destination, .. }]
        ))
    });
    Some(Masquerade { jump: jump.clone(), mark, flags: flags.last()?, hairpins })
}
