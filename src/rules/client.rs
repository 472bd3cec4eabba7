//! What can be told of a test from the frontend and from what is known of the client.

use ipnet::IpNet;

use super::ir::{self, Condition, Field, Lookup, Set, Side, Test};
use super::sets;
use super::trace::Path;
use super::view::View;
use crate::model::key::{Key, Kind};
use crate::model::service::Frontend;

/// Of a test itself, whether or not its rule negates it.
pub enum Answer {
    Known(bool),
    /// True for a client that came within so many seconds, and so false for a new one.
    Remembered(u32),
    Chance(u32),
    /// It depends on this.
    Open(Test),
}

pub fn ask(
    view: &View<'_>,
    chain: &Key,
    frontend: &Frontend,
    known: &[Condition],
    is_dispatch: bool,
    condition: &Condition,
) -> Answer {
    let is_host = |net: &IpNet| net.prefix_len() == net.max_prefix_len();
    let holds = match (&condition.test, frontend.address) {
        (Test::Protocol(number), _) => *number == frontend.protocol.number(),
        (Test::Port(Side::Destination, ranges), _) => {
            ranges.iter().any(|&(low, high)| (low..=high).contains(&frontend.port))
        }
        (Test::Address(Side::Destination, nets), Some(address)) => {
            nets.iter().any(|net| net.contains(&address))
        }
        // A Service's chain asks for its cluster IP, which is never a node's address.
        (Test::Address(Side::Destination, nets), None)
            if !is_dispatch && nets.iter().all(is_host) =>
        {
            false
        }
        (Test::State(states), _) => states & ir::STATE_NEW != 0,
        (Test::Chance(times), _) => return Answer::Chance(*times),
        (Test::Recent { seconds, .. }, _) => return Answer::Remembered(*seconds),
        (Test::Member(lookup), _) => return member(view, chain, frontend, known, lookup),
        (test, _) => return implied(known, test.clone()),
    };
    Answer::Known(holds)
}

/// Reads a lookup as a test of the one address in its key that the frontend leaves open.
fn member(
    view: &View<'_>,
    chain: &Key,
    frontend: &Frontend,
    known: &[Condition],
    lookup: &Lookup,
) -> Answer {
    if let Set::Named(name) = &lookup.set
        && let Some(set) = view.rules.get(&chain.scope.key(Kind::Set, name.clone()))
        && let Some(seconds) = view.dialect.remembers_seconds(set)
    {
        return Answer::Remembered(seconds);
    }
    // kube-proxy 1.36 asks this of every packet, and a node's address is never a cluster IP.
    if frontend.address.is_none()
        && matches!(&lookup.set, Set::Named(name) if name == "cluster-ips")
    {
        return Answer::Known(false);
    }
    let value = |field: &Field| match field {
        Field::Address { side: Side::Destination, .. } => frontend.address.map(sets::octets),
        Field::Protocol => Some(vec![frontend.protocol.number()]),
        Field::Port(Side::Destination) => Some(frontend.port.to_be_bytes().into()),
        _ => None,
    };
    let values: Vec<_> = lookup.key.iter().map(value).collect();
    let open: Vec<_> = (0..values.len()).filter(|&at| values[at].is_none()).collect();
    let elements = view.elements(&chain.scope, &lookup.set);
    if let [Some(only)] = &values[..] {
        let after = elements.partition_point(|element| element.key <= *only);
        let nearest = elements[..after].last();
        return Answer::Known(
            nearest.is_some_and(|it| only <= it.last.as_ref().unwrap_or(&it.key)),
        );
    }
    let fields = |key| ir::split(lookup.key.iter().map(Field::length), key);
    let mut fitting = elements.iter().filter_map(|element| {
        let last = element.last.as_ref().unwrap_or(&element.key);
        let ranges: Vec<_> = fields(&element.key).zip(fields(last)).collect();
        let fits = values.iter().zip(&ranges).all(|(value, (low, high))| {
            value.as_deref().is_none_or(|value| *low <= value && value <= *high)
        });
        fits.then_some(ranges)
    });
    match (&open[..], open.first().map(|&at| &lookup.key[at])) {
        ([], _) => Answer::Known(fitting.next().is_some()),
        (&[at], Some(&Field::Address { side, .. })) => {
            let nets = fitting.flat_map(|ranges| sets::networks(ranges[at].0, ranges[at].1));
            implied(known, Test::Address(side, nets.collect()))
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
    let is_empty = matches!(&test, Test::Address(_, nets) if nets.is_empty());
    known
        .iter()
        .find_map(settles)
        .or(is_empty.then_some(false))
        .map_or(Answer::Open(test), Answer::Known)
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
            && (a.share, a.mark, a.hairpin, &a.chains, &a.end)
                == (b.share, b.mark, b.hairpin, &b.chains, &b.end)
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
