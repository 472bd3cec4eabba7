//! One object's change, and what its shape tells.

use super::roster::OwnerId;
use crate::model::HashMap;
use crate::model::incident::DriftKind;
use crate::model::key::Key;
use crate::model::object::{Item, Object, Version, items_of};

/// The versions of one object before and after an update.
pub struct Change {
    pub key: Key,
    pub owner: Option<OwnerId>,
    pub old: Version,
    pub new: Version,
    /// Its table was made anew, so equal handles are a coincidence.
    pub reborn: bool,
}

/// The items of `these` that `those` lacks, counting repeats, by `identity`.
fn lacking<'a>(
    these: &'a [Item],
    those: &[Item],
    identity: impl Fn(&Item) -> (u64, u64),
) -> Vec<&'a Item> {
    let mut lacking = Vec::new();
    if these.is_empty() {
        return lacking;
    }
    let mut counts: HashMap<_, usize> = HashMap::default();
    for item in those {
        *counts.entry(identity(item)).or_default() += 1;
    }
    for item in these {
        match counts.get_mut(&identity(item)) {
            Some(count @ 1..) => *count -= 1,
            _ => lacking.push(item),
        }
    }
    lacking
}

/// The items of `these` whose content `those` lacks.
pub fn missing_from<'a>(these: &'a [Item], those: &[Item]) -> Vec<&'a Item> {
    lacking(these, those, |item| (0, item.hash))
}

impl Change {
    pub fn old_items(&self) -> &[Item] {
        items_of(self.old.as_ref())
    }

    pub fn new_items(&self) -> &[Item] {
        items_of(self.new.as_ref())
    }

    /// Whether handles tell a rule that stayed from one that was written again.
    pub fn has_handles(&self) -> bool {
        self.old_items().iter().chain(self.new_items()).next().is_some_and(|item| item.handle != 0)
    }

    /// Some rule stayed where it was, so the chain was not flushed.
    pub fn is_in_place(&self) -> bool {
        let newest = self.old_items().iter().map(|item| item.handle).max().unwrap_or(0);
        !self.reborn && self.new_items().iter().any(|item| (1..=newest).contains(&item.handle))
    }

    /// It has items, and none of them is an old one that stayed.
    pub fn is_refill(&self) -> bool {
        !self.new_items().is_empty() && !self.is_in_place()
    }

    /// The object is gone, or has lost all its items.
    pub fn is_loss(&self) -> bool {
        self.old.is_some()
            && (self.new.is_none() || self.new_items().is_empty() && !self.old_items().is_empty())
    }

    /// It has lost all its items, but still exists.
    pub fn is_emptied(&self) -> bool {
        self.is_loss() && self.new.is_some()
    }

    /// It is the same kernel object as before, not a new one of the same name.
    pub fn keeps_handle(&self) -> bool {
        let versions = self.old.as_ref().zip(self.new.as_ref());
        !self.reborn && versions.is_some_and(|(old, new)| old.handle == new.handle)
    }

    /// Whether it only takes things away. Other people's rules in a shared chain do not count.
    pub fn is_removal(&self) -> bool {
        self.owner.is_none()
            || self.old.is_some()
                && !self.changes_attrs()
                && missing_from(self.new_items(), self.old_items()).is_empty()
    }

    pub fn changes_attrs(&self) -> bool {
        self.old.as_ref().zip(self.new.as_ref()).is_some_and(|(old, new)| old.attrs != new.attrs)
    }

    pub fn changes_items(&self) -> bool {
        self.old.as_ref().zip(self.new.as_ref()).is_some_and(|(old, new)| !old.same_items(new))
    }

    pub fn added(&self) -> Vec<&Item> {
        lacking(self.new_items(), self.old_items(), |item| (item.handle, item.hash))
    }

    pub fn removed(&self) -> Vec<&Item> {
        lacking(self.old_items(), self.new_items(), |item| (item.handle, item.hash))
    }
}

/// How `live` differs from `expected`.
pub fn drift_kind(expected: Option<&Object>, live: Option<&Object>) -> DriftKind {
    match (expected, live) {
        (None, _) => DriftKind::Added,
        (_, None) => DriftKind::Deleted,
        (Some(expected), Some(live)) if expected.same_items(live) => DriftKind::Attribute,
        (_, Some(live)) if live.items.is_empty() => DriftKind::Flushed,
        (Some(expected), Some(live)) => {
            let lost = !missing_from(&expected.items, &live.items).is_empty();
            match (lost, !missing_from(&live.items, &expected.items).is_empty()) {
                (true, true) => DriftKind::Replaced,
                (true, false) => DriftKind::Deleted,
                (false, true) => DriftKind::Added,
                (false, false) => DriftKind::Reordered,
            }
        }
    }
}
