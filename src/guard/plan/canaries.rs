//! The deletion of kube-proxy's canary chains, whose absence it takes for a flush.

use crate::guard::expected::Rulesets;
use crate::model::owner::{Claim, covered};
use crate::model::update::{Edit, Plan};

fn claims(rules: &Rulesets) -> &[Claim] {
    rules.roster().proxy().map_or(&[], |proxy| &rules.roster()[proxy].profile.canaries)
}

/// Whether kube-proxy has rules in a back end in which it may keep a canary. Damage may have
/// deleted that already.
pub fn may_exist(rules: &Rulesets) -> bool {
    let (Some(proxy), canaries) = (rules.roster().proxy(), claims(rules)) else { return false };
    let mut backends = canaries.iter().flat_map(|claim| &claim.backends);
    backends.any(|&backend| rules.totals().has_objects_on(proxy, backend))
        || rules.live().keys().any(|key| covered(canaries, key))
}

pub fn deletion(rules: &Rulesets) -> Plan {
    let canaries = claims(rules);
    let found = rules.live().iter().filter(|(key, _)| covered(canaries, key));
    found.map(|(key, it)| Edit { key: key.clone(), live: Some(it.clone()), want: None }).collect()
}

pub fn is_deletion(plan: &Plan, rules: &Rulesets) -> bool {
    plan.iter().all(|edit| covered(claims(rules), &edit.key))
}
