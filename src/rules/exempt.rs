//! The traffic that other people's rules accept or divert ahead of kube-proxy's jump in a shared chain.

use super::ir::{Action, Condition, Verdict};
use super::view::{MAX_DEPTH, View};
use crate::model::key::{Key, Kind};
use crate::owners::is_kube_proxys;

/// Beyond these, everything is taken to be exempt.
const MAX_EXEMPTIONS: usize = 256;
const MAX_RULES: usize = 4096;

/// Traffic that a foreign rule keeps from kube-proxy's jump.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exemption {
    pub when: Vec<Condition>,
    /// The chain that holds the rule.
    pub chain: Key,
    /// If not, `when` holds for more traffic than is exempt; never for less.
    pub exact: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exemptions {
    pub found: Vec<Exemption>,
    /// The chains that they depend on.
    pub read: Vec<Key>,
    rules_seen: usize,
}

/// Reads the first `count` rules of an base chain.
pub fn exemptions(view: &View<'_>, entry: &Key, count: usize) -> Exemptions {
    let mut all = Exemptions::default();
    let start = Exemption { when: Vec::new(), chain: entry.clone(), exact: true };
    all.walk(view, start.clone(), count, true, 0);
    if all.is_too_much() {
        all.found = vec![Exemption { exact: false, ..start }];
    }
    all
}

impl Exemptions {
    fn is_too_much(&self) -> bool {
        self.found.len() > MAX_EXEMPTIONS || self.rules_seen > MAX_RULES
    }

    /// With `is_entry`, to return is to leave the hook.
    fn walk(
        &mut self,
        view: &View<'_>,
        mut so_far: Exemption,
        count: usize,
        is_entry: bool,
        depth: usize,
    ) {
        let key = so_far.chain.clone();
        self.read.push(key.clone());
        for item in view.rules.get(&key).iter().flat_map(|chain| &chain.items).take(count) {
            self.rules_seen += if depth > MAX_DEPTH { MAX_RULES } else { 1 };
            if self.is_too_much() {
                return;
            }
            let rule = view.dialect.rule(&key, item);
            let mut here = so_far.clone();
            here.when.extend(rule.conditions().cloned());
            for action in rule.actions() {
                match action {
                    // Not `Masquerade`: that is what kube-proxy's chain would do too.
                    Action::Verdict(Verdict::Accept)
                    | Action::Dnat { .. }
                    | Action::OtherNat(_) => self.found.push(here.clone()),
                    Action::Verdict(Verdict::Return | Verdict::Goto(_)) if is_entry => {
                        self.found.push(here.clone());
                    }
                    Action::Verdict(verdict @ (Verdict::Jump(name) | Verdict::Goto(name))) => {
                        let chain = key.scope.key(Kind::Chain, name.clone());
                        if !is_kube_proxys(&chain) {
                            let inside = Exemption { chain, ..here.clone() };
                            self.walk(view, inside, usize::MAX, false, depth + 1);
                        }
                        so_far.exact &= matches!(verdict, Verdict::Jump(_));
                    }
                    Action::Verdict(Verdict::Return) => so_far.exact = false,
                    Action::Unknown(name) if MERE_EDITS.contains(&name.as_str()) => {}
                    Action::Unknown(_) | Action::VerdictMap(_) | Action::DnatMap(_) => {
                        self.found.push(Exemption { exact: false, ..here.clone() });
                    }
                    _ => {}
                }
                if action.is_final() && rule.conditions().next().is_none() {
                    return;
                }
            }
        }
    }
}

/// Targets after which the next rule runs.
pub const MERE_EDITS: [&str; 6] = ["CONNMARK", "SET", "DSCP", "TOS", "CLASSIFY", "AUDIT"];
