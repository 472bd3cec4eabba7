//! The owners that a guard knows, each under an id that a reload keeps.

use std::ops::Index;

use crate::model::key::{Key, Kind};
use crate::model::owner::{Mode, Owner, Pattern};

/// Names one owner for as long as the guard lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OwnerId(usize);

/// The configured owners. Those that a reload has removed keep their ids, so none is ever reused.
#[derive(Clone, Default)]
pub struct Roster {
    known: Vec<Owner>,
    /// The present owners, in order of precedence.
    current: Vec<OwnerId>,
}

impl OwnerId {
    /// Its place in a list that has an entry for every id of the roster.
    pub fn index(self) -> usize {
        self.0
    }
}

impl Roster {
    /// A roster of `owners`, in which each name that is known already keeps its id.
    pub fn with(&self, owners: &[Owner]) -> Self {
        let (mut known, mut current) = (self.known.clone(), Vec::new());
        for owner in owners {
            let index = known.iter().position(|it| it.name == owner.name).unwrap_or(known.len());
            match known.get_mut(index) {
                Some(earlier) => *earlier = owner.clone(),
                None => known.push(owner.clone()),
            }
            current.push(OwnerId(index));
        }
        Self { known, current }
    }

    /// Every id that was ever given out.
    pub fn all_ids(&self) -> impl Iterator<Item = OwnerId> + use<> {
        (0..self.known.len()).map(OwnerId)
    }

    /// The present owners' ids, in the order of the policy.
    pub fn ids(&self) -> &[OwnerId] {
        &self.current
    }

    pub fn iter(&self) -> impl Iterator<Item = (OwnerId, &Owner)> {
        self.current.iter().map(|&id| (id, &self[id]))
    }

    pub fn named(&self, name: &str) -> Option<OwnerId> {
        self.iter().find(|(_, owner)| owner.name == name).map(|(id, _)| id)
    }

    /// The owner whose rules route Services.
    pub fn proxy(&self) -> Option<OwnerId> {
        self.iter().find(|(_, owner)| owner.profile.routes_services).map(|(id, _)| id)
    }

    pub fn is_restore_only(&self, id: OwnerId) -> bool {
        self[id].mode() == Mode::RestoreOnly
    }

    /// The owner that pins the whole table of a built-in chain. The chain's hook and policy are then
    /// that owner's, and so is each rule in it that is no other owner's.
    pub fn pinner(&self, chain: &Key) -> Option<OwnerId> {
        let mut pinned =
            self.iter().filter(|(id, it)| it.is_pinned() && !self.is_restore_only(*id));
        let found = pinned.find(|(_, owner)| {
            let mut claims = owner.claims.iter();
            claims.any(|it| it.name == Pattern::NotBuiltIn && it.covers_scope(&chain.scope))
        });
        found.map(|(id, _)| id).filter(|_| chain.kind == Kind::Chain)
    }

    /// The first owner that claims the name, whoever made the object.
    pub fn claimant(&self, key: &Key) -> Option<OwnerId> {
        let mut last_resort = None;
        for (id, owner) in self.iter() {
            match owner.claims.iter().find(|claim| claim.covers(key)) {
                // A claim on a whole table of iptables' leaves the other owners their chains.
                Some(claim) if claim.name == Pattern::NotBuiltIn => {
                    last_resort = last_resort.or(Some(id))
                }
                Some(_) => return Some(id),
                None => {}
            }
        }
        last_resort
    }
}

impl Index<OwnerId> for Roster {
    type Output = Owner;

    fn index(&self, id: OwnerId) -> &Owner {
        &self.known[id.0]
    }
}
