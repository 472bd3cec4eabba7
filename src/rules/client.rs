//! What can be told of a test from the frontend and from what is known of the client.

use ipnet::IpNet;

use super::ir::{Condition, Field, Lookup, Set, Test};
use super::machine::{Host, Matcher, Truth};
use super::sets;
use super::trace::Path;
use super::view::View;

/// Of a test itself, whether or not its rule negates it.
pub enum Answer {
    Known(bool),
    /// True for a client that came within so many seconds, and so false for a new one.
    Remembered(u32),
    Chance(u32),
    /// It depends on this.
    Open(Test),
}

/// `known` is what the client has passed or failed so far.
pub fn ask(view: &View<'_>, matcher: &Matcher<'_>, known: &[Condition], test: &Test) -> Answer {
    match test {
        Test::Chance(times) => Answer::Chance(*times),
        Test::Recent { seconds, .. } => Answer::Remembered(*seconds),
        Test::Member(lookup) => member(view, matcher, known, lookup),
        _ => match matcher.test(test) {
            holds @ (Truth::Yes | Truth::No) => Answer::Known(holds == Truth::Yes),
            _ => implied(known, test.clone()),
        },
    }
}

/// For a set that traffic fills, how long it remembers a client.
pub fn remembers_seconds(view: &View<'_>, matcher: &Matcher<'_>, set: &Set) -> Option<u32> {
    view.dialect.remembers_seconds(view.rules.get(&set.key(&matcher.chain.key.scope)?)?)
}

/// Reads a lookup as a test of the one address in its key that the frontend leaves open.
fn member(view: &View<'_>, matcher: &Matcher<'_>, known: &[Condition], lookup: &Lookup) -> Answer {
    if let Some(seconds) = remembers_seconds(view, matcher, &lookup.set) {
        return Answer::Remembered(seconds);
    }
    // kube-proxy 1.36 asks this of every packet, and a node's address is never a cluster IP.
    let is_node_port = matcher.packet.destination.host == Host::Unknown;
    if is_node_port && matches!(&lookup.set, Set::Named(name) if name == "cluster-ips") {
        return Answer::Known(false);
    }
    let found = matcher.look_up(lookup);
    let mut open = lookup.key.iter().enumerate().filter(|(_, it)| matcher.value(it).is_err());
    match (found.holds, open.next(), open.next()) {
        (Truth::Yes | Truth::No, ..) => Answer::Known(found.holds == Truth::Yes),
        (_, Some((at, Field::Address { side, .. })), None) if !found.elements.is_empty() => {
            let nets = sets::field_networks(&lookup.key, at, &found.elements);
            implied(known, Test::Address(*side, nets))
        }
        _ => implied(known, Test::Member(lookup.clone())),
    }
}

fn implied(known: &[Condition], test: Test) -> Answer {
    let within = |inner: &[IpNet], outer: &[IpNet]| {
        inner.iter().all(|net| outer.iter().any(|wider| wider.contains(net)))
    };
    let overlap = |a: &[IpNet], b: &[IpNet]| {
        a.iter().any(|a| b.iter().any(|b| a.contains(b) || b.contains(a)))
    };
    let settles = |fact: &Condition| match (&fact.test, &test) {
        (same, _) if *same == test => Some(!fact.negated),
        (Test::Address(a, is), Test::Address(b, asked)) if a == b => match fact.negated {
            true => within(asked, is).then_some(false),
            false if within(is, asked) => Some(true),
            false => (!overlap(is, asked)).then_some(false),
        },
        _ => None,
    };
    known.iter().find_map(settles).map_or(Answer::Open(test), Answer::Known)
}

/// Takes out each test whose two sides fare alike. The paths agree on their first `depth` tests.
pub fn simplify(paths: Vec<Path>, depth: usize) -> Vec<Path> {
    let Some(first) = paths.first().and_then(|path| path.client.get(depth)).cloned() else {
        return paths;
    };
    if !paths.iter().all(|path| path.client.get(depth).is_some_and(|it| it.test == first.test)) {
        return paths;
    }
    let (passing, failing) = paths.into_iter().partition(|path| !path.client[depth].negated);
    let (mut passing, failing) = (simplify(passing, depth + 1), simplify(failing, depth + 1));
    let alike = |(a, b): (&Path, &Path)| {
        a.client[depth + 1..] == b.client[depth + 1..]
            && (a.share, a.mark, a.cleared, a.hairpin, &a.chains, &a.end)
                == (b.share, b.mark, b.cleared, b.hairpin, &b.chains, &b.end)
    };
    if passing.len() == failing.len() && passing.iter().zip(&failing).all(alike) {
        for path in &mut passing {
            path.client.remove(depth);
        }
    } else {
        passing.extend(failing);
    }
    passing
}
