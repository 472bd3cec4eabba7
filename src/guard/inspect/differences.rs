//! How the drifted objects differ from what is expected, for `nfmend check` and `accept`.

use std::sync::Arc;

use crate::guard::drift::DriftTracker;
use crate::guard::expected::Rulesets;
use crate::model::decoder::RuleDecoder;
use crate::model::diff::{Step, steps};
use crate::model::key::Key;
use crate::model::object::{Object, Ruleset, Version};
use crate::model::status::Difference;

const MAX_LINES: usize = 200;

/// One store's drift, to be written up on another thread. It shares the objects.
pub struct DriftSnapshot {
    pub decoder: &'static dyn RuleDecoder,
    pub expected: Ruleset,
    objects: Vec<DriftedObject>,
}

struct DriftedObject {
    key: Key,
    owner: String,
    is_owned: bool,
    /// Its guarded part.
    live: Version,
}

impl DriftSnapshot {
    pub(in crate::guard) fn new(rules: &Rulesets, drift: &DriftTracker) -> Self {
        let mut objects = Vec::new();
        for (key, drifted) in drift.iter() {
            let owners: Vec<_> =
                drifted.owners.iter().map(|&id| &*rules.roster()[id].name).collect();
            objects.push(DriftedObject {
                key: key.clone(),
                owner: owners.join(", "),
                is_owned: rules.owner_of(key).is_some(),
                live: rules.guarded_live(key),
            });
        }
        let expected = if drift.is_empty() { Ruleset::default() } else { rules.expected().clone() };
        Self { decoder: rules.decoder(), expected, objects }
    }

    pub fn keys(&self) -> Vec<Key> {
        self.objects.iter().map(|object| object.key.clone()).collect()
    }

    /// How the first `limit` objects differ, in their stock tool's syntax.
    pub fn differences(&self, limit: usize) -> Vec<Difference> {
        let mut objects: Vec<_> = self.objects.iter().collect();
        objects.sort_by_key(|object| &object.key);
        objects.into_iter().take(limit).map(|object| self.difference(object)).collect()
    }

    fn difference(&self, object: &DriftedObject) -> Difference {
        let (decoder, key) = (self.decoder, &object.key);
        let (live, expected) = (object.live.as_deref(), self.expected.get(key).map(Arc::as_ref));
        let mut lines = Vec::new();
        let declarations = live.zip(expected).map(|(live, expected)| live.attrs == expected.attrs);
        if declarations.is_none_or(|are_equal| object.is_owned && !are_equal) {
            lines.extend(expected.map(|object| format!("- {}", decoder.show_object(key, object))));
            lines.extend(live.map(|object| format!("+ {}", decoder.show_object(key, object))));
        }
        let nothing = Object::default();
        let (live, expected) = (live.unwrap_or(&nothing), expected.unwrap_or(&nothing));
        let mut edits =
            steps(&live.items, &expected.items).into_iter().filter_map(|step| match step {
                Step::Add(item) => Some(('-', expected, item)),
                Step::Remove(item) => Some(('+', live, item)),
                Step::Keep(_) => None,
            });
        for (sign, holder, item) in edits.by_ref().take(MAX_LINES) {
            lines.push(format!("{sign} {}", decoder.show_item(key, holder, item)));
        }
        if let more @ 1.. = edits.count() {
            lines.push(format!("  and {more} more"));
        }
        let (owner, backend) = (object.owner.clone(), key.scope.backend);
        Difference { owner, backend, object: key.to_string(), lines }
    }
}
