//! The rules that turn kube-proxy's mark into masquerading.

use super::dialect::Hook;
use super::ir::{Action, Field, Rule, STATE_DNAT, Side, Step, Test, Verdict};
use super::view::View;
use crate::model::key::{Key, Kind};
use crate::owners::is_kube_proxys;

/// How kube-proxy masquerades marked packets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Masquerade {
    /// The base chain, and the place in it of the jump.
    pub jump: (Key, usize),
    pub mark: u32,
    pub flags: u32,
    /// The chain that holds the rules.
    pub chain: Key,
    /// Its rules do no more than masquerade marked packets and pods that reach themselves.
    pub is_understood: bool,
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
            let behind = target.filter(is_kube_proxys).and_then(|it| read(&jump, &it, &rules(&it)));
            // Newer layouts have the rules in the base chain itself.
            behind.or_else(|| is_kube_proxys(key).then(|| read(&jump, key, &rules(key)))?)
        })
    })
}

fn read(jump: &(Key, usize), chain: &Key, rules: &[Rule]) -> Option<Masquerade> {
    let tests = || rules.iter().flat_map(Rule::conditions).map(|condition| &condition.test);
    let mark = tests().find_map(|test| match test {
        Test::Mark { mask, .. } => Some(*mask),
        _ => None,
    })?;
    let flags = rules.iter().flat_map(Rule::actions).filter_map(|action| match action {
        Action::Masquerade { flags } => Some(*flags),
        _ => None,
    });
    let is_understood = rules.iter().flat_map(|rule| &rule.steps).all(|step| is_known(step, mark));
    Some(Masquerade {
        jump: jump.clone(),
        mark,
        flags: flags.last()?,
        chain: chain.clone(),
        is_understood,
    })
}

fn is_known(step: &Step, mark: u32) -> bool {
    match step {
        Step::If(condition) => match &condition.test {
            Test::Mark { mask, .. } => *mask == mark,
            Test::State(states) => *states == STATE_DNAT,
            // kube-proxy 1.36 lists hairpins by source, destination, protocol and port.
            Test::Member(lookup) => matches!(
                lookup.key[..],
                [
                    Field::Address { side: Side::Source, .. },
                    Field::Address { side: Side::Destination, .. },
                    ..
                ]
            ),
            _ => false,
        },
        Step::Do(action) => matches!(
            action,
            Action::Mark { .. } | Action::Masquerade { .. } | Action::Verdict(Verdict::Return)
        ),
        Step::Comment(_) | Step::Module(_) | Step::Remark(_) => true,
    }
}
