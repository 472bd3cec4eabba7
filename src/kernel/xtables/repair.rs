//! Replaces one table with its live chains, as a plan edits them. The caller holds the lock.

use std::io;

use super::socket::{Counter, REPLACE_HEADER, Snapshot};
use super::table::Watched;
use crate::model::key::{Key, Kind, Name};
use crate::model::object::{Object, Ruleset};
use crate::model::update::{ApplyError, Edit};
use crate::model::{HashMap, diff};
use crate::wire::xtables::codec;
use crate::wire::xtables::codec::{Encoded, Flaw, Info, Table};

/// The most tables tried on the kernel to find out which chain it refuses.
const MAX_TRIALS: usize = 24;

/// One table's replacement, ready to commit.
pub struct Repair<'a> {
    table: &'a Watched,
    live: &'a Ruleset,
    edits: Vec<&'a Edit>,
    old: Snapshot,
}

impl<'a> Repair<'a> {
    /// Checks that the table is still what the plan was made from.
    pub fn prepare(
        table: &'a mut Watched,
        plan: &'a [Edit],
        live: &'a Ruleset,
    ) -> Result<Self, ApplyError> {
        let old = table.unchanged().map_err(|error| match error.kind() {
            io::ErrorKind::Interrupted => ApplyError::Conflict,
            _ => ApplyError::Whole(format!(
                "cannot read legacy {}: {error}",
                table.scope.table_key()
            )),
        })?;
        let (old, table) = (old.ok_or(ApplyError::Conflict)?, &*table);
        let here = |edit: &&Edit| edit.key.kind == Kind::Chain && edit.key.scope == table.scope;
        Ok(Self { table, live, edits: plan.iter().filter(here).collect(), old })
    }

    pub fn edits(&self) -> &[&'a Edit] {
        &self.edits
    }

    /// Returns the new table's shape and digest.
    pub fn commit(&self) -> Result<(Info, u64), ApplyError> {
        let chains =
            self.chains(self.edits.iter().map(|edit| (&edit.key.name, edit.want.as_deref())));
        let mut new = self.encode(&chains).map_err(|flaw| self.blame_flaw(&flaw))?;
        match self.table.socket.replace(&mut new, self.old.info.entries) {
            Ok(old) => {
                // The rules are in. Failing to carry the counters over is no reason to say otherwise.
                if let Some(counters) = self.carry_over(&old, &chains) {
                    let _ = self.table.socket.add_counters(&counters);
                }
                Ok((new.info, codec::digest(&new.bytes[REPLACE_HEADER..])))
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(ApplyError::Conflict),
            Err(error) => Err(self.blame_refusal(&error)),
        }
    }

    /// The live chains with some put in, replaced or left out, sorted.
    fn chains<'b>(
        &'b self,
        changed: impl Iterator<Item = (&'b Name, Option<&'b Object>)>,
    ) -> Vec<(&'b Name, &'b Object)> {
        let changed: HashMap<_, _> = changed.collect();
        let stays = |key: &Key| {
            key.kind == Kind::Chain
                && key.scope == self.table.scope
                && !changed.contains_key(&key.name)
        };
        let kept = self.live.iter().filter(|(key, _)| stays(key));
        let mut chains: Vec<_> = kept.map(|(key, chain)| (&key.name, &**chain)).collect();
        chains.extend(changed.iter().filter_map(|(&name, &chain)| Some((name, chain?))));
        codec::sort(&mut chains);
        chains
    }

    fn encode(&self, chains: &[(&Name, &Object)]) -> Result<Encoded, Flaw> {
        codec::encode(self.table.scope.family, self.old.info.hooks, chains, REPLACE_HEADER)
    }

    /// The counters for each new entry: a rule that stays keeps its own, and so does a policy.
    fn carry_over(&self, old: &[Counter], chains: &[(&Name, &Object)]) -> Option<Vec<Counter>> {
        let table = Table::parse(self.table.scope.family, &self.old.info, self.old.blob())?;
        let extents: HashMap<_, _> = table.chains.iter().map(|chain| (chain.name, chain)).collect();
        let mut new = Vec::new();
        for &(name, chain) in chains {
            let first = new.len() + usize::from(!chain.is_base_chain);
            new.resize(first + chain.items.len() + 1, Counter::default());
            let Some(extent) = extents.get(name.as_bytes()) else { continue };
            let old = old.get(extent.first..=extent.first + extent.rules)?;
            if old.iter().any(|counter| *counter != Counter::default()) {
                let was = self.live.get(&self.table.scope.key(Kind::Chain, name.clone()))?;
                let policy = (extent.rules, chain.items.len());
                for (from, to) in diff::common(&was.items, &chain.items).into_iter().chain([policy])
                {
                    new[first + to] = *old.get(from)?;
                }
            }
        }
        new.push(Counter::default());
        Some(new)
    }

    fn blame_flaw(&self, flaw: &Flaw) -> ApplyError {
        let named = |name: &Name| self.edits.iter().find(|edit| edit.key.name == *name);
        let edit = match flaw {
            Flaw::Dangling { from, to } => named(to).or_else(|| named(from)),
            Flaw::Malformed(name) => named(name),
        };
        match edit {
            Some(edit) => {
                ApplyError::Objects { keys: vec![edit.key.clone()], reason: flaw.to_string() }
            }
            None => ApplyError::Whole(flaw.to_string()),
        }
    }

    /// The kernel does not say which rule it dislikes, so halve the edits until one is left.
    fn blame_refusal(&self, error: &io::Error) -> ApplyError {
        let table = self.table.scope.table_key();
        let (mut keys, mut open, mut trials) = (Vec::new(), vec![&self.edits[..]], 0);
        if matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM)) || !self.passes(&[]) {
            open.clear();
        }
        while let Some(group) = open.pop() {
            if group.len() == 1 || trials >= MAX_TRIALS {
                keys.extend(group.iter().map(|edit| edit.key.clone()));
                continue;
            }
            let (front, back) = group.split_at(group.len() / 2);
            open.extend([front, back].into_iter().filter(|half| !self.passes(half)));
            trials += 2;
        }
        let mut reason = format!("the kernel refused legacy {table}: {error}");
        if error.kind() == io::ErrorKind::NotFound {
            reason += "; a rule needs a module, ipset or nfacct object that is missing";
        }
        if keys.is_empty() {
            ApplyError::Whole(reason)
        } else {
            ApplyError::Objects { keys, reason }
        }
    }

    /// A dry run of some edits, with the other new chains empty. The kernel checks every rule
    /// before it finds that the count of old entries is wrong.
    fn passes(&self, edits: &[&Edit]) -> bool {
        let empty = Object::default();
        let new = self.edits.iter().filter(|edit| edit.live.is_none());
        let wanted = edits.iter().filter(|edit| edit.want.is_some());
        let chains = self.chains(
            new.map(|edit| (&edit.key.name, Some(&empty)))
                .chain(wanted.map(|edit| (&edit.key.name, edit.want.as_deref()))),
        );
        // Every table has at least two entries, so this count can never be right.
        let tried = self.encode(&chains).map(|mut table| self.table.socket.replace(&mut table, 1));
        matches!(tried, Ok(Err(error)) if error.kind() == io::ErrorKind::WouldBlock)
    }
}
