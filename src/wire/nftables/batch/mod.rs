//! Turns a plan into one nf_tables transaction.

mod encode;
mod widen;

use self::encode::Encoder;
use self::widen::Work;

use super::codec;
use super::uapi::*;
use crate::model::HashMap;
use crate::model::diff::{Step, steps};
use crate::model::key::{Key, Kind};
use crate::model::object::{Item, Object, Ruleset, items_of};
use crate::model::update::Edit;
use crate::wire::netlink::attr::Attrs;

/// Finds the chains and sets that an item refers to.
pub type Refs<'a> = &'a dyn Fn(&Key, &Item) -> Vec<Key>;

/// Gives the elements for a set flagged `timeout` or `dynamic` that is created as this object.
pub type Volatile<'a> = &'a dyn Fn(&Key, &Object) -> Vec<Vec<u8>>;

/// The sequence number of the elements for the first such set. No plan is as long.
const FIRST_VOLATILE_SEQUENCE: u32 = 1 << 31;

/// The messages for an edit carry its position in the plan, from 1, as their sequence number.
pub struct Batch {
    bytes: Vec<u8>,
    exceeds_plan: bool,
    /// The sets that it adds volatile elements to.
    volatile_sets: Vec<Key>,
}

impl Batch {
    /// The kernel refuses it unless it is at `generation`; 0 stands for any.
    pub fn new(plan: &[Edit], live: &Ruleset, refs: Refs<'_>, generation: u32) -> Self {
        Self::with_volatile(plan, live, refs, &|_, _| Vec::new(), generation)
    }

    /// Like `new`, and fills the sets flagged `timeout` or `dynamic` that it creates.
    pub fn with_volatile(
        plan: &[Edit],
        live: &Ruleset,
        refs: Refs<'_>,
        volatile: Volatile<'_>,
        generation: u32,
    ) -> Self {
        let work = widen::widen(plan, live, refs);
        let diffs: Vec<_> = work.iter().map(diff).collect();
        let added = diffs.iter().flatten().map(|step| match step {
            Step::Add(item) => item.body.len() + 128,
            _ => 0,
        });
        let mut out = Encoder::begin(generation, added.sum::<usize>() + 256 * work.len());
        let all = || work.iter().zip(&diffs);

        // References go before what they refer to, and come back after it.
        all().for_each(|(work, diff)| remove_items(&mut out, work, diff));
        for kind in [Kind::Set, Kind::Stateful, Kind::Flowtable, Kind::Chain, Kind::Table] {
            for work in work.iter().filter(|work| work.key.kind == kind && work.deletes()) {
                // An anonymous chain goes with the rule that jumps to it.
                if !work.live.as_deref().is_some_and(|object| is_bound(&work.key, object)) {
                    out.delete(work);
                }
            }
        }
        for kind in [Kind::Table, Kind::Stateful, Kind::Flowtable, Kind::Set] {
            work.iter().filter(|work| work.key.kind == kind).for_each(|work| out.declare(work));
        }
        let bound =
            |work: &Work| work.want.as_deref().is_some_and(|object| is_bound(&work.key, object));
        let constant =
            |work: &Work| work.want.as_deref().is_some_and(|it| is_constant(&work.key, it));
        let may_go_early = !work.iter().any(|work| bound(work) || constant(work));
        let (early, late): (Vec<_>, Vec<_>) =
            all().partition(|(work, diff)| may_go_early && adds_inline_set(work, diff));
        declare_chains(&mut out, &work, &early, refs);
        // A constant set takes no elements once a rule uses it.
        let (sets, late): (Vec<_>, Vec<_>) = late.into_iter().partition(|(work, _)| constant(work));
        sets.iter().for_each(|(work, diff)| add_items(&mut out, work, diff));
        let inner = late.iter().rev().filter(|(work, _)| bound(work));
        for (work, diff) in inner.chain(late.iter().filter(|(work, _)| !bound(work))) {
            add_items(&mut out, work, diff);
        }
        let exceeds_plan = work.iter().any(Work::reaches_others);
        let volatile_sets = add_volatile_elements(&mut out, &work, volatile);
        Self { bytes: out.end(), exceeds_plan, volatile_sets }
    }

    /// Gives chains their names back, by handle. Each comes with its sequence number.
    pub fn renaming(chains: &[(u32, &Key, u64)], generation: u32) -> Self {
        let mut out = Encoder::begin(generation, 0);
        chains.iter().for_each(|&(sequence, key, handle)| out.rename(sequence, key, handle));
        Self { bytes: out.end(), exceeds_plan: true, volatile_sets: Vec::new() }
    }

    pub fn empty() -> Self {
        Self { bytes: Encoder::begin(0, 0).end(), exceeds_plan: false, volatile_sets: Vec::new() }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Whether it may also rewrite or delete objects that the plan does not name.
    pub fn exceeds_plan(&self) -> bool {
        self.exceeds_plan
    }

    /// The set to which the messages with this sequence number add volatile elements.
    pub fn volatile_set(&self, sequence: u32) -> Option<&Key> {
        self.volatile_sets.get(sequence.checked_sub(FIRST_VOLATILE_SEQUENCE)? as usize)
    }

    /// Moves the condition of a batch that has one to another generation.
    pub fn set_generation(&mut self, generation: u32) {
        encode::set_generation(&mut self.bytes, generation);
    }
}

/// Returns the sets that got any, in the order of their sequence numbers.
fn add_volatile_elements(out: &mut Encoder, work: &[Work], volatile: Volatile<'_>) -> Vec<Key> {
    let mut sets = Vec::new();
    let creates_set =
        |work: &&Work| work.key.kind == Kind::Set && (work.live.is_none() || work.recreate);
    for work in work.iter().filter(creates_set) {
        let Some(want) = &work.want else { continue };
        let bodies = volatile(&work.key, want);
        if bodies.is_empty() {
            continue;
        }
        let mut bodies: Vec<_> = bodies.iter().map(Vec::as_slice).collect();
        codec::sort_elements(&mut bodies);
        let work = Work { sequence: FIRST_VOLATILE_SEQUENCE + sets.len() as u32, ..work.clone() };
        out.add_elements(&work, work.key.name.as_bytes(), &bodies);
        sets.push(work.key);
    }
    sets
}

fn adds_inline_set(work: &Work, diff: &[Step<'_>]) -> bool {
    let has_one = |item: &Item| Attrs(&item.body).get(codec::INLINE_SET).is_some();
    work.key.kind == Kind::Chain
        && diff.iter().any(|step| matches!(step, Step::Add(item) if has_one(item)))
}

/// Declares the chains in order, and fills each of `early` as soon as its targets exist. For every
/// anonymous set the kernel walks the whole transaction so far, so that had best be short.
fn declare_chains(
    out: &mut Encoder,
    work: &[Work],
    early: &[(&Work, &Vec<Step<'_>>)],
    refs: Refs<'_>,
) {
    let chains: Vec<_> = work.iter().filter(|work| work.key.kind == Kind::Chain).collect();
    let counts: HashMap<_, _> =
        chains.iter().take_while(|_| !early.is_empty()).map(|work| &work.key).zip(1..).collect();
    let mut declared = 0;
    for (work, diff) in early {
        let targets = items_of(work.want.as_ref()).iter().flat_map(|item| refs(&work.key, item));
        let needed = targets.chain([work.key.clone()]).filter_map(|key| counts.get(&key).copied());
        let needed = needed.fold(declared, usize::max);
        chains[declared..needed].iter().for_each(|work| out.declare(work));
        declared = needed;
        add_items(out, work, diff);
    }
    chains[declared..].iter().for_each(|work| out.declare(work));
}

fn is_bound(key: &Key, object: &Object) -> bool {
    key.kind == Kind::Chain
        && Attrs(&object.attrs)
            .be32(NFTA_CHAIN_FLAGS)
            .is_some_and(|flags| flags & NFT_CHAIN_BINDING != 0)
}

fn is_constant(key: &Key, object: &Object) -> bool {
    key.kind == Kind::Set && codec::set_flags(object) & NFT_SET_CONSTANT != 0
}

fn diff(work: &Work) -> Vec<Step<'_>> {
    let (live, want) = (items_of(work.live.as_ref()), items_of(work.want.as_ref()));
    // The two ends of a plain interval are separate elements, which cannot be edited alone.
    if work.recreate
        || work.refill
        || work.key.kind == Kind::Set && work.live.as_deref().is_some_and(codec::has_paired_ends)
    {
        live.iter().map(Step::Remove).chain(want.iter().map(Step::Add)).collect()
    } else {
        steps(live, want)
    }
}

fn remove_items(out: &mut Encoder, work: &Work, diff: &[Step<'_>]) {
    let removed = diff.iter().filter_map(|step| match step {
        Step::Remove(item) => Some(*item),
        _ => None,
    });
    let removed: Vec<_> = removed.collect();
    // The kernel does not empty these while a rule uses them, but deletes them whole.
    let goes_whole = |object: &Object| {
        is_bound(&work.key, object) || is_constant(&work.key, object) && work.deletes()
    };
    if removed.is_empty() || work.live.as_deref().is_some_and(goes_whole) {
        return;
    }
    if removed.len() == items_of(work.live.as_ref()).len() {
        out.flush(work);
    } else if work.key.kind == Kind::Chain {
        removed.iter().for_each(|item| out.delete_rule(work, item.handle));
    } else {
        out.delete_elements(work, &removed);
    }
}

fn add_items(out: &mut Encoder, work: &Work, diff: &[Step<'_>]) {
    let mut waiting = Vec::new();
    for step in diff {
        match step {
            Step::Add(item) => waiting.push(&*item.body),
            Step::Keep(next) if work.key.kind == Kind::Chain => {
                waiting.drain(..).for_each(|body| out.add_rule(work, body, Some(next.handle)));
            }
            _ => {}
        }
    }
    if work.key.kind == Kind::Chain {
        waiting.into_iter().for_each(|body| out.add_rule(work, body, None));
    } else {
        codec::sort_elements(&mut waiting);
        out.add_elements(work, work.key.name.as_bytes(), &waiting);
    }
}
