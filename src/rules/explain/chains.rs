//! Explains a frontend that chains translate: the iptables and nftables modes, and hostPorts.

use indexmap::IndexMap;

use super::{Clients, Explained, Outcome, Way};
use crate::model::key::Key;
use crate::model::service::Frontend;
use crate::rules::client::{self, Answer};
use crate::rules::dialect::Hook;
use crate::rules::dispatch::{DispatchRule, DispatchRules};
use crate::rules::exempt::exemptions;
use crate::rules::ir::{Condition, LOCAL, Side, Test};
use crate::rules::machine::{Chain, Packet};
use crate::rules::masquerade::masquerade;
use crate::rules::nft::show::show_condition;
use crate::rules::trace::{End, Path, Trace, trace};
use crate::rules::view::View;

const NAT_HOOKS: [(Hook, &str); 2] =
    [(Hook::Prerouting, "pods and other hosts"), (Hook::Output, "the node itself")];

pub fn explain(
    view: &View<'_>,
    dispatch_rules: &DispatchRules,
    frontend: &Frontend,
    service: Option<&str>,
) -> Explained {
    let own = &dispatch_rules.of[frontend];
    let mut it = Explained::new(frontend, own[0].way.chain.scope.backend, service.map(Into::into));
    let met = NAT_HOOKS.map(|(hook, _)| dispatch_rules.at(frontend, hook, true));
    let filter = if frontend.address.is_some() { Hook::Forward } else { Hook::Input };
    let filters = dispatch_rules.at(frontend, filter, false);
    let orphans: Vec<_> =
        own.iter().filter(|dispatch_rule| dispatch_rule.way.entry.is_none()).collect();
    let translates = |dispatch_rules: &[&DispatchRule]| {
        dispatch_rules.iter().any(|dispatch_rule| dispatch_rule.way.entry.is_some_and(|it| it.nat))
    };

    if let Some(chain) = orphans.first().and_then(|dispatch_rule| dispatch_rule.way.chains().next())
    {
        it.breaks.push(format!(
            "nothing leads to {chain}: the jump is gone, or a rule ahead ends the walk"
        ));
    }
    for (index, (hook, who)) in NAT_HOOKS.into_iter().enumerate() {
        if translates(&met[index]) {
            note_exemptions(view, frontend, &met[index], &mut it);
        } else if translates(&met[1 - index]) {
            it.breaks.push(format!(
                "nothing at {} leads here, so connections from {who} fail",
                hook.name()
            ));
        }
    }
    let followed = met.iter().find(|dispatch_rules| translates(dispatch_rules)).unwrap_or(
        match orphans.is_empty() {
            true => &met[0],
            false => &orphans,
        },
    );
    let shown = if followed.is_empty() {
        filters.clone()
    } else {
        [&met[0][..], &met[1], &orphans].concat()
    };
    for dispatch_rule in shown.iter().filter(|dispatch_rule| !dispatch_rule.is_common) {
        let map = dispatch_rule.element.iter().map(|(set, _)| format!("@{}", set.name));
        let entry: Vec<_> =
            dispatch_rule.way.chains().map(|key| key.name.to_string()).chain(map).collect();
        if !it.entries.contains(&entry) {
            it.entries.push(entry);
        }
    }

    let traced = trace(view, frontend, followed);
    let refusal = trace(view, frontend, &filters)
        .paths
        .into_iter()
        .find(|path| matches!(path.end, End::Dropped | End::Rejected));
    let refusal = refusal
        .zip(filters.first())
        .map(|(path, dispatch_rule)| (path.end, &dispatch_rule.way.chain));
    it.affinity_seconds = traced.affinity;
    describe(view, &traced, refusal, &mut it);
    it.is_host_port = own.iter().any(DispatchRule::is_host_port);
    if it.is_host_port {
        it.notes.push("a pod's hostPort, written by the portmap plugin".into());
    } else {
        check_masquerading(view, frontend, &traced.paths, &mut it);
    }
    it
}

/// Notes a break if connections are marked for masquerading that nothing does.
pub fn check_masquerading(
    view: &View<'_>,
    frontend: &Frontend,
    paths: &[Path],
    it: &mut Explained,
) {
    let family = View::new(view.dialect, view.rules).only(frontend.family);
    if masquerade(&family).is_none() && paths.iter().any(|path| path.mark | path.hairpin != 0) {
        it.breaks.push(
            "connections are marked for masquerading, but no rule at postrouting does it".into(),
        );
        it.clients.iter_mut().for_each(|clients| clients.masqueraded = false);
    }
}

fn is_on_destination(condition: &Condition) -> bool {
    matches!(
        condition.test,
        Test::Address(Side::Destination, _) | Test::AddressType(Side::Destination, _)
    )
}

fn describe(view: &View<'_>, traced: &Trace, refusal: Option<(End, &Key)>, it: &mut Explained) {
    for key in &traced.broken {
        let fault = match view.rules.get(key) {
            Some(chain) if !chain.items.is_empty() => "lets connections through untranslated",
            _ => "is empty",
        };
        push_new(&mut it.breaks, format!("{key} {fault}"));
    }
    for paths in traced.classes() {
        let first = &paths[0];
        // A node port does not answer on every address, and that is no fault.
        let is_elsewhere = first.client.iter().any(is_on_destination) && first.chains.is_empty();
        if is_elsewhere && first.end == End::Untranslated {
            continue;
        }
        let mut way = |path: &Path| {
            let mut chains: Vec<_> = path.chains.iter().map(|key| key.name.to_string()).collect();
            let mut end = &path.end;
            if let (End::Untranslated | End::Exempt, Some((refused, chain))) = (end, &refusal) {
                end = refused;
                chains.push(chain.name.to_string());
            }
            let (outcome, endpoint) = match end {
                End::Endpoint(endpoint) => (Outcome::Endpoint, Some(*endpoint)),
                End::Dropped => (Outcome::Dropped, None),
                End::Rejected => (Outcome::Rejected, None),
                End::Unclear(what) => {
                    push_new(&mut it.notes, format!("cannot follow {what}"));
                    (Outcome::Unknown, None)
                }
                End::Untranslated | End::Exempt => {
                    let place = path.chains.last().map_or("the list".into(), Key::to_string);
                    if !traced.broken.iter().any(|key| path.chains.contains(key)) {
                        push_new(&mut it.breaks, format!("connections leave {place} untranslated"));
                    }
                    (Outcome::Untranslated, None)
                }
            };
            Way { share: path.share, outcome, endpoint, chains }
        };
        let ways = merged(paths.iter().map(&mut way));
        let masqueraded = paths.iter().any(|it| it.mark != 0 && matches!(it.end, End::Endpoint(_)));
        push_new(&mut it.clients, Clients { from: who(&first.client), masqueraded, paths: ways });
    }
    if traced.paths.iter().any(|path| path.hairpin & !path.mark != 0) {
        it.notes.push("a pod that is sent to itself is masqueraded too".into());
    }
    if !it.clients.is_empty()
        && it.clients.iter().flat_map(|it| &it.paths).all(|way| way.outcome == Outcome::Rejected)
    {
        it.notes.push("the Service has no ready endpoints".into());
    }
}

/// Adds up the shares of ways that are otherwise the same.
fn merged(ways: impl Iterator<Item = Way>) -> Vec<Way> {
    let mut shares = IndexMap::<_, f64>::new();
    for Way { share, outcome, endpoint, chains } in ways {
        *shares.entry((outcome, endpoint, chains)).or_default() += share;
    }
    let way = |((outcome, endpoint, chains), share)| Way { share, outcome, endpoint, chains };
    shares.into_iter().map(way).collect()
}

pub fn push_new<T: PartialEq>(list: &mut Vec<T>, item: T) {
    if !list.contains(&item) {
        list.push(item);
    }
}

/// Names the clients that are left by the kinds before them and pass these tests.
pub fn who(client: &[Condition]) -> String {
    let about_client = || client.iter().filter(|condition| !is_on_destination(condition));
    let words = |condition: &Condition| match &condition.test {
        Test::Address(Side::Source, nets) => {
            nets.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or ")
        }
        Test::AddressType(Side::Source, LOCAL) => "this node".into(),
        _ => show_condition(condition, "th"),
    };
    let passed: Vec<_> = about_client().filter(|condition| !condition.negated).map(words).collect();
    match (passed.is_empty(), about_client().next()) {
        (false, _) => passed.join(" and "),
        (true, Some(_)) => "anywhere else".into(),
        (true, None) => "anywhere".into(),
    }
}

/// Other people's rules ahead of the jump that may let this frontend's traffic past it.
fn note_exemptions(
    view: &View<'_>,
    frontend: &Frontend,
    dispatch_rules: &[&DispatchRule],
    it: &mut Explained,
) {
    let Some((entry, place)) =
        dispatch_rules.last().and_then(|dispatch_rule| dispatch_rule.way.hops.first())
    else {
        return;
    };
    let (chain, packet) = (Chain::new(entry, None), Packet::to(frontend));
    'next: for exemption in exemptions(view, entry, *place).found {
        let mut open = Vec::new();
        for condition in &exemption.when {
            match client::ask(view, &view.matcher(&chain, &packet), &[], &condition.test) {
                Answer::Known(holds) if holds == condition.negated => continue 'next,
                Answer::Known(_) => {}
                _ => open.push(show_condition(condition, "th")),
            }
        }
        let said = format!("a rule in {} ahead of the jump", exemption.chain);
        match (open.is_empty(), exemption.exact) {
            (true, true) => push_new(&mut it.breaks, format!("{said} exempts it from NAT")),
            (true, false) => push_new(&mut it.notes, format!("{said} may exempt it from NAT")),
            _ => push_new(&mut it.notes, format!("{said} exempts from NAT: {}", open.join(" "))),
        }
    }
}
