//! kube-proxy's jumps in the shared chains, and the traffic that never gets as far as them.

use super::copy::HookPoint;
use super::expr;
use crate::model::key::Key;
use crate::owners::is_kube_proxys;
use crate::rules::exempt::{Exemptions, exemptions};
use crate::rules::ir::Condition;
use crate::rules::view::View;

const MAX_RULES: usize = 256;

/// What stands ahead of the last of kube-proxy's jumps that one hook point stands in for.
#[derive(Default)]
pub struct ExemptionRules {
    /// The base chain and the fingerprints of those jumps.
    jumps: Option<(Key, Vec<u64>)>,
    seen: Option<Exemptions>,
    /// The standby lets a packet be if all the conditions of any of these hold.
    pub exempt: Vec<Vec<Condition>>,
    /// The chain with an exemption that had to be widened.
    pub widened: Option<Key>,
}

impl ExemptionRules {
    /// `jumps` are base chains of `expected` with places in them.
    pub fn aim(&mut self, expected: &View<'_>, jumps: &[&(Key, usize)]) {
        // An accept in a table of its own skips nothing in kube-proxy's.
        let shared = || jumps.iter().filter(|(key, _)| !is_kube_proxys(key));
        self.jumps = shared().next().map(|(chain, _)| {
            let rule =
                |(key, at): &&(Key, usize)| Some(expected.rules.get(key)?.items.get(*at)?.hash);
            (chain.clone(), shared().filter(|(key, _)| key == chain).filter_map(rule).collect())
        });
    }

    pub fn depends_on(&self, key: &Key) -> bool {
        self.seen.as_ref().is_some_and(|seen| seen.read.contains(key))
    }

    pub fn look(&mut self, live: &View<'_>) {
        let Some((chain, jumps)) = &self.jumps else { return *self = Self::default() };
        let items = live.rules.get(chain).map_or(&[][..], |chain| &chain.items);
        let places = jumps.iter().map(|jump| items.iter().position(|item| item.hash == *jump));
        let count = match places.collect::<Option<Vec<_>>>() {
            Some(places) => places.into_iter().max().unwrap_or(0),
            // With a jump gone there is no "ahead": the last healthy state stands.
            None if self.seen.is_some() => return,
            None => items.len(),
        };
        let seen = exemptions(live, chain, count);
        (self.exempt, self.widened) = (Vec::new(), None);
        for exemption in &seen.found {
            let when: Vec<_> =
                exemption.when.iter().filter(|it| expr::can_test(it)).cloned().collect();
            let spread = expr::alternatives(&when, MAX_RULES.saturating_sub(self.exempt.len()));
            if !exemption.exact || when.len() < exemption.when.len() || spread.is_none() {
                self.widened = Some(exemption.chain.clone());
            }
            self.exempt.extend(spread.unwrap_or_else(|| vec![Vec::new()]));
        }
        self.seen = Some(seen);
    }

    pub fn is_shut(&self) -> bool {
        self.exempt.iter().any(Vec::is_empty)
    }

    /// Whether the standby takes all the traffic that kube-proxy's rules would.
    pub fn is_exact(&self) -> bool {
        self.widened.is_none() && !self.is_shut()
    }

    pub fn note(&self, point: HookPoint) -> Option<String> {
        let chain = self.widened.as_ref().or(self.jumps.as_ref().map(|(chain, _)| chain))?;
        let work = match point {
            super::layout::POSTROUTING => "masquerades",
            HookPoint { nat: true, .. } => "translates",
            HookPoint { nat: false, .. } => "refuses",
        };
        let hook = point.hook.name();
        if self.is_shut() {
            return Some(format!(
                "{work} nothing at {hook}: a rule in {chain} may exempt any traffic"
            ));
        }
        self.widened.as_ref().map(|_| {
            format!("{work} less at {hook}: an exemption in {chain} cannot be copied exactly, so it is widened")
        })
    }
}
