//! Gives up the expected objects that break Services, and no others. Putting them back would undo
//! an operator's cure.

use super::{Role, Roles};
use crate::guard::roster::OwnerId;
use crate::guard::ruling::{Amendment, Ruling};
use crate::guard::view::View;
use crate::model::HashSet;
use crate::model::key::Key;
use crate::model::owner::covered;
use crate::model::reason::Reason;

/// Follows what someone has done to the faulty objects. A deleted one comes back empty, so that the
/// jumps to it can, and its Services are still seen to be broken.
pub fn judge(view: &View<'_>, faults: &[Key], roles: &Roles) -> Vec<Ruling<'static>> {
    let Some(proxy) =
        view.roster.proxy().filter(|id| !faults.is_empty() && roles[id] != Role::Owner)
    else {
        return Vec::new();
    };
    let mut keys = view.drift.keys_of(proxy);
    keys.retain(|key| view.rules.owner_of(key) == Some(proxy));
    // The tracer blames only the first fault on a connection's way.
    keys.retain(|key| {
        faults.contains(key)
            || is_emptied_for_good(view, proxy, key)
                && faults.iter().any(|it| it.scope == key.scope)
    });
    let (mut amendments, mut gone) = (Vec::new(), HashSet::default());
    for key in keys.iter().cloned() {
        if view.rules.live().contains_key(&key) {
            amendments.push(Amendment::Adopt(key, None));
        } else if is_written_once(view, proxy, &key) {
            gone.insert(key);
        } else {
            amendments.push(Amendment::Expect(key.clone(), view.rules.empty_accepting(&key)));
        }
    }
    let why = (!gone.is_empty()).then_some("it has to write a faulty endpoint's chain anew");
    amendments.push(Amendment::LeaveOut(gone));
    let mut rulings = vec![Ruling::amend(Reason::BrokenState, amendments).naming(keys)];
    rulings.extend(why.map(|why| Ruling::resync(Reason::BrokenState, why)));
    rulings
}

/// In nftables mode kube-proxy takes an `endpoint-` chain that exists for a sound one, even at its
/// start. So the empty and the faulty ones must go before it is restarted.
pub fn before_restart(view: &View<'_>) -> Option<Ruling<'static>> {
    let proxy = view.roster.proxy()?;
    let mut gone: HashSet<_> = view.rules.standing_faults().into_iter().collect();
    gone.retain(|key| is_written_once(view, proxy, key));
    let keys = view.rules.expected().keys();
    gone.extend(keys.filter(|key| is_emptied_for_good(view, proxy, key)).cloned());
    Some(Ruling::amend(Reason::BrokenState, [Amendment::LeaveOut(gone)]))
}

fn is_written_once(view: &View<'_>, owner: OwnerId, key: &Key) -> bool {
    covered(&view.roster[owner].profile.written_once, key)
        && view.rules.owner_of(key) == Some(owner)
}

/// Whether a chain is expected empty, and its owner will not fill it while it exists.
fn is_emptied_for_good(view: &View<'_>, owner: OwnerId, key: &Key) -> bool {
    view.rules.expected().get(key).is_some_and(|chain| chain.items.is_empty())
        && is_written_once(view, owner, key)
}
