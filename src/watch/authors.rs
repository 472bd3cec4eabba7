//! Remembers who wrote what, guarded or not, so that a rule in the way can be put down to someone.

use std::sync::Arc;

use indexmap::IndexMap;

use crate::model::HashSet;
use crate::model::key::{Key, Scope};
use crate::model::object::{Ruleset, Version, items_of};
use crate::model::traffic::Blocker;
use crate::model::update::{Update, Writer};

const MAX_OBJECTS_PER_WRITE: usize = 128;
const MAX_REMEMBERED: usize = 4096;

/// One write, as far as it can be noted without holding a repair up.
pub struct Write {
    writer: Arc<Writer>,
    /// Some of the objects, each before and after.
    objects: Vec<(Key, Version, Version)>,
    /// A table that is not followed, of which only the name is known.
    table: Option<Scope>,
}

impl Write {
    pub fn of(update: &Update, live: &Ruleset) -> Self {
        let changes = update.changes.iter().take(MAX_OBJECTS_PER_WRITE);
        let objects = changes.map(|(key, new)| (key.clone(), live.get(key).cloned(), new.clone()));
        Self { writer: update.writer.clone().into(), objects: objects.collect(), table: None }
    }

    pub fn to_table(scope: Scope, writer: Writer) -> Self {
        Self { writer: writer.into(), objects: Vec::new(), table: Some(scope) }
    }

    fn touches(&self, scope: &Scope) -> bool {
        self.table.as_ref() == Some(scope)
            || self.objects.iter().any(|(key, ..)| key.scope == *scope)
    }

    fn added_rules(&self) -> impl Iterator<Item = u64> {
        self.objects.iter().filter(|(key, ..)| key.kind.is_ordered()).flat_map(|(_, old, new)| {
            let old: HashSet<_> = items_of(old.as_ref()).iter().map(|item| item.hash).collect();
            items_of(new.as_ref()).iter().map(|item| item.hash).filter(move |it| !old.contains(it))
        })
    }
}

/// The writers of the latest rules and objects.
#[derive(Default)]
pub struct Authors {
    rules: IndexMap<u64, Arc<Writer>>,
    objects: IndexMap<Key, Arc<Writer>>,
}

impl Authors {
    pub fn learn(&mut self, writes: &[Write]) {
        for write in writes.iter().filter(|it| !it.writer.runs().is_empty()) {
            self.rules.extend(write.added_rules().map(|hash| (hash, write.writer.clone())));
            let keys = write.objects.iter().map(|(key, ..)| key.clone());
            let keys = keys.chain(write.table.iter().map(Scope::table_key));
            self.objects.extend(keys.map(|key| (key, write.writer.clone())));
        }
        self.rules.drain(..self.rules.len().saturating_sub(MAX_REMEMBERED));
        self.objects.drain(..self.objects.len().saturating_sub(MAX_REMEMBERED));
    }

    pub fn of_rule(&self, hash: u64) -> Option<&Writer> {
        self.rules.get(&hash).map(Arc::as_ref)
    }

    /// The last program to write an object, or else the table that it is in.
    pub fn of_object(&self, key: &Key) -> Option<&Writer> {
        self.objects.get(key).or_else(|| self.objects.get(&key.scope.table_key())).map(Arc::as_ref)
    }

    /// Who made a rule block. `recent` are the writes since the last trace: an old DROP begins to
    /// block when someone removes the ACCEPT ahead of it.
    pub fn blame(&self, blocker: &Blocker, recent: &[Write]) -> Writer {
        let latest = |is_cause: &dyn Fn(&Write) -> bool| {
            recent.iter().rfind(|it| is_cause(it)).map(|it| &*it.writer)
        };
        let found = latest(&|write| write.added_rules().any(|hash| Some(hash) == blocker.rule))
            .or_else(|| {
                latest(&|write| write.objects.iter().any(|(key, ..)| blocker.keys.contains(key)))
            })
            .or_else(|| {
                latest(&|write| blocker.keys.first().is_none_or(|key| write.touches(&key.scope)))
            })
            .or_else(|| self.of_rule(blocker.rule?))
            .or_else(|| self.of_object(blocker.keys.first()?));
        found.cloned().unwrap_or(Writer::Unknown(None))
    }
}
