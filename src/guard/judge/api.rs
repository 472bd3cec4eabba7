//! What follows from the Kubernetes API's word. It undoes writes that were followed without knowing
//! their writer, and takes stale endpoints out of a repair, before or after it.

use std::sync::Arc;
use std::time::Instant;

use super::unused;
use crate::guard::node::comparison::Reversal;
use crate::guard::repair_check::UncheckedRepairs;
use crate::guard::roster::OwnerId;
use crate::guard::ruling::{Amendment, Ruling};
use crate::guard::view::View;
use crate::model::HashSet;
use crate::model::key::{Key, Kind};
use crate::model::object::{Version, items_of};
use crate::model::reason::Reason;
use crate::model::service::DesiredState;
use crate::model::update::Plan;

/// Goes back to what the API agrees with, unless any of it has been written again since. Also
/// returns the time of the first write that is undone.
pub fn revert(view: &View<'_>, reversal: &Reversal) -> Option<(Ruling<'static>, Instant)> {
    let (mut keys, mut since) = (Vec::new(), view.now);
    for (key, compared) in reversal {
        if compared.as_ref().map(Arc::as_ptr) != view.rules.expected().get(key).map(Arc::as_ptr) {
            return None;
        }
        since = since.min(view.rules.undo_log().unverified().get(key)?.since);
        keys.push(key.clone());
    }
    let amendments = keys.iter().cloned().map(Amendment::Revert);
    Some((Ruling::amend(Reason::ContradictedByApi, amendments).naming(keys), since))
}

/// Whether a view of the API is newer than the rules that were lost. What kube-proxy has written
/// since is in the kernel, so a busy cluster does not put that moment off.
pub fn is_recent_enough(view: &View<'_>, proxy: OwnerId, desired: &DesiredState) -> bool {
    let lost_rules_written = view.owners.state(proxy).last_write.min(view.drift.newest(proxy));
    lost_rules_written.is_none_or(|written| desired.as_of >= written)
}

/// Takes the endpoints that the API no longer lists out of the damage, which makes it safe to replay.
pub fn prune(
    view: &View<'_>,
    proxy: OwnerId,
    desired: &DesiredState,
    was_maybe_stale: bool,
) -> Vec<Ruling<'static>> {
    let pruned = view
        .rules
        .decoder()
        .without(view.rules.expected(), &|frontend, endpoint| !desired.allows(frontend, endpoint));
    let kept = pruned
        .iter()
        .map(|(key, it)| Amendment::Expect(key.clone(), with_live_items(view, key, it)));
    let kept = Ruling::amend(Reason::StaleEndpoints, kept);
    // The orphans go before the live items return, so that no lost chain is restored for their sake.
    let [mut thinned, orphans] = unused::replace(view, Reason::StaleEndpoints, proxy, pruned);
    thinned.keys.retain(|key| view.drift.holds(key));
    let mut rulings = vec![thinned, orphans, kept];
    if was_maybe_stale {
        let why = "the restored rules may lack what it wrote unseen";
        rulings.push(Ruling::resync(Reason::MaybeStale, why));
    }
    rulings
}

/// A pruned object with what the kernel still has of its expected version. That stays kube-proxy's
/// business, and may be newer than the view.
fn with_live_items(view: &View<'_>, key: &Key, pruned: &Version) -> Version {
    let earlier = view.rules.expected().get(key);
    if !view.drift.holds(key) {
        return earlier.cloned();
    }
    let (Kind::Set, Some(earlier)) = (key.kind, earlier) else { return pruned.clone() };
    let staying = items_of(pruned.as_ref()).iter().chain(items_of(view.rules.live().get(key)));
    let staying: HashSet<_> = staying.map(|item| item.hash).collect();
    let items = earlier.items.iter().filter(|item| staying.contains(&item.hash));
    Some(Arc::new(earlier.with_items(items.cloned().collect())))
}

/// kube-proxy, if one process has run since before the repairs. A new one deletes what is stale in
/// its first sync. That fails if nfmend deletes it first, and kube-proxy 1.34 does not try again.
fn proxy_that_missed(view: &View<'_>, repairs: &UncheckedRepairs) -> Option<OwnerId> {
    let repaired = repairs.last_repair()?;
    view.holds().guarded_proxy().filter(|&proxy| view.owners.state(proxy).is_same_run(repaired))
}

/// Takes out of the last repairs what the API has dropped, unless it has been written again since.
pub fn correct(view: &View<'_>, repairs: &UncheckedRepairs, edits: &Plan) -> Vec<Ruling<'static>> {
    let Some(proxy) = proxy_that_missed(view, repairs) else { return Vec::new() };
    if edits.iter().any(|edit| edit.live.as_ref() != view.rules.expected().get(&edit.key)) {
        return Vec::new();
    }
    let versions: Vec<_> = edits.iter().map(|edit| (edit.key.clone(), edit.want.clone())).collect();
    let released = view.rules.targets(edits.iter().map(|edit| &edit.key));
    let orphans = unused::orphans(view, &unused::amended(view, &versions), proxy, released);
    let restored = orphans.into_iter().filter(|key| repairs.holds(key));
    vec![
        Ruling::expect(Reason::StaleEndpoints, versions),
        Ruling::amend(Reason::StaleEndpoints, restored.map(|key| Amendment::Expect(key, None))),
    ]
}

/// A full sync that listed the table while it was gone empties none of the chains that it no longer
/// uses. So the restored ones that nothing leads to are taken out.
pub fn drop_unlisted(view: &View<'_>, repairs: &UncheckedRepairs) -> Option<Ruling<'static>> {
    let (proxy, expected) = (proxy_that_missed(view, repairs)?, view.rules.expected());
    let mut unused = unused::orphans(view, expected, proxy, repairs.chains_in_gap());
    // kube-proxy has emptied those that it knows of, and will delete them itself.
    unused.retain(|key| repairs.holds(key) && !items_of(expected.get(key)).is_empty());
    Some(Ruling::amend(
        Reason::StaleEndpoints,
        unused.into_iter().map(|it| Amendment::Expect(it, None)),
    ))
}
