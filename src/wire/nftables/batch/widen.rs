//! Most attributes cannot be changed in place. Their object must be made anew, which in turn
//! needs everything inside it, or referring to it, taken out and put back.

use super::Refs;
use crate::model::HashMap;
use crate::model::key::{Key, Kind};
use crate::model::object::{Object, Ruleset, Version, items_of};
use crate::model::update::Edit;
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::uapi::*;

/// One object that a batch writes: an edit of the plan, or one that such an edit needs.
#[derive(Clone)]
pub struct Work {
    pub sequence: u32,
    pub key: Key,
    pub live: Version,
    pub want: Version,
    pub recreate: bool,
    /// Every item is written again.
    pub refill: bool,
}

impl Work {
    /// Whether what is inside its object, or refers to it, is written or deleted too.
    pub fn reaches_others(&self) -> bool {
        self.recreate || self.key.kind == Kind::Table && self.deletes()
    }

    pub fn deletes(&self) -> bool {
        self.live.is_some() && (self.want.is_none() || self.recreate)
    }
}

fn needs_recreating(key: &Key, live: &Object, want: &Object) -> bool {
    if super::is_constant(key, live) && !live.same_items(want) {
        return true;
    }
    let changeable = match key.kind {
        Kind::Table => Some(NFTA_TABLE_FLAGS),
        Kind::Chain => Some(NFTA_CHAIN_POLICY),
        _ => None,
    };
    let fixed = |attrs| Attrs(attrs).filter(|attr| Some(attr.kind) != changeable);
    !fixed(&live.attrs).eq(fixed(&want.attrs))
}

/// The plan's edits, and then those of the objects that must be written again with them.
pub fn widen(plan: &[Edit], live: &Ruleset, refs: Refs<'_>) -> Vec<Work> {
    let of_edit = |(edit, sequence): (&Edit, u32)| {
        let Edit { key, live, want } = edit.clone();
        let both = live.as_ref().zip(want.as_ref());
        let recreate = both.is_some_and(|(live, want)| needs_recreating(&key, live, want));
        Work { sequence, key, live, want, recreate, refill: false }
    };
    let mut work: Vec<_> = plan.iter().zip(1..).map(of_edit).collect();
    let recreated: HashMap<Key, u32> = work
        .iter()
        .filter(|work| work.recreate)
        .map(|work| (work.key.clone(), work.sequence))
        .collect();
    if recreated.is_empty() {
        return work;
    }

    let planned: HashMap<Key, usize> =
        work.iter().enumerate().map(|(index, work)| (work.key.clone(), index)).collect();
    let mut others: Vec<_> = live.iter().filter(|(key, _)| key.kind != Kind::Table).collect();
    others.sort_by_key(|(_, object)| object.handle);
    for (key, object) in others {
        let table = recreated.get(&key.scope.table_key());
        let mut referred = items_of(Some(object)).iter().flat_map(|item| refs(key, item));
        let Some(&sequence) = table.or_else(|| referred.find_map(|target| recreated.get(&target)))
        else {
            continue;
        };
        let index = planned.get(key).copied().unwrap_or_else(|| {
            let (live, want) = (Some(object.clone()), Some(object.clone()));
            work.push(Work {
                sequence,
                key: key.clone(),
                live,
                want,
                recreate: false,
                refill: false,
            });
            work.len() - 1
        });
        work[index].recreate |= table.is_some();
        work[index].refill = true;
    }
    work
}
