//! The API's objects, and the frontends that follow from them. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;
use std::time::Instant;

use serde::de::DeserializeOwned;

use super::CONDITION;
use super::objects::{Metadata, Node, NodeCondition, Service, Slice};
use super::protobuf::{self, Schema};
use super::select::{self, Choice, Here};
use crate::model::HashMap;
use crate::model::service::{Frontend, Wanted, WantedFrontends};

/// `namespace/name`.
type Name = Arc<str>;

/// The Services, slices and Node as last heard of, and the frontends that they make.
#[derive(Default)]
pub struct Cache {
    node: Option<Metadata>,
    /// The Node's condition `ServiceRoutingProblem`; empty if it has none.
    pub condition: NodeCondition,
    /// The Node has been heard of since this was last cleared.
    pub has_node_changed: bool,
    services: HashMap<Name, Entry>,
    /// The Service of each slice, which its labels can change.
    slices: HashMap<Name, Name>,
    /// Services whose frontends must be worked out again.
    dirty: BTreeSet<Name>,
    /// Several Services can claim one external address and port.
    claimants: HashMap<Frontend, Vec<Name>>,
    frontends: Arc<WantedFrontends>,
}

#[derive(Default)]
struct Entry {
    service: Option<Box<Service>>,
    slices: Vec<(Name, Slice)>,
    frontends: Vec<Frontend>,
}

/// A kind of object that the cache holds.
pub trait Resource: DeserializeOwned + Send + 'static {
    const PLURAL: &str;
    const SCHEMA: Schema;
    /// Whether a repair may depend on its being up to date.
    const NEEDS_PROOF: bool = true;
    fn metadata(&self) -> &Metadata;
    fn put(self, cache: &mut Cache);
    fn remove(self, cache: &mut Cache);
    fn clear(cache: &mut Cache);
}

fn name_of(metadata: &Metadata) -> Name {
    format!("{}/{}", metadata.namespace, metadata.name).into()
}

impl Resource for Service {
    const PLURAL: &str = "services";
    const SCHEMA: Schema = protobuf::SERVICE;

    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn put(mut self, cache: &mut Cache) {
        self.may_be_ignored = self.metadata.labels.may_be_ignored();
        let name = name_of(&take(&mut self.metadata));
        cache.touch(name).service = Some(Box::new(self));
    }

    fn remove(self, cache: &mut Cache) {
        cache.touch(name_of(&self.metadata)).service = None;
    }

    fn clear(cache: &mut Cache) {
        cache.touch_all().for_each(|entry| entry.service = None);
    }
}

impl Resource for Slice {
    const PLURAL: &str = "endpointslices";
    const SCHEMA: Schema = protobuf::SLICE;

    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn put(mut self, cache: &mut Cache) {
        let metadata = take(&mut self.metadata);
        self.may_be_ignored = metadata.labels.may_be_ignored();
        let name = name_of(&metadata);
        cache.forget_slice(&name);
        if let Some(service) = metadata.labels.service {
            let service: Name = format!("{}/{service}", metadata.namespace).into();
            cache.slices.insert(name.clone(), service.clone());
            let slices = &mut cache.touch(service).slices;
            slices.reserve_exact(1);
            slices.push((name, self));
        }
    }

    fn remove(self, cache: &mut Cache) {
        cache.forget_slice(&name_of(&self.metadata));
    }

    fn clear(cache: &mut Cache) {
        cache.slices.clear();
        cache.touch_all().for_each(|entry| entry.slices.clear());
    }
}

impl Resource for Node {
    const PLURAL: &str = "nodes";
    const SCHEMA: Schema = protobuf::NODE;
    // Its zone only narrows what is selected, and a repair goes by what is allowed.
    const NEEDS_PROOF: bool = false;

    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn put(self, cache: &mut Cache) {
        if cache.node.as_ref().is_none_or(|old| old.labels != self.metadata.labels) {
            Self::clear(cache);
            cache.node = Some(self.metadata);
        }
        let own = self.status.conditions.into_iter().find(|it| it.r#type == CONDITION);
        (cache.condition, cache.has_node_changed) = (own.unwrap_or_default(), true);
    }

    fn remove(self, cache: &mut Cache) {
        Self::clear(cache);
    }

    fn clear(cache: &mut Cache) {
        cache.node = None;
        cache.dirty.extend(cache.services.keys().cloned());
    }
}

impl Cache {
    pub fn has_node(&self) -> bool {
        self.node.is_some()
    }

    fn touch(&mut self, service: Name) -> &mut Entry {
        self.dirty.insert(service.clone());
        self.services.entry(service).or_default()
    }

    fn touch_all(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.dirty.extend(self.services.keys().cloned());
        self.services.values_mut()
    }

    fn forget_slice(&mut self, name: &Name) {
        if let Some(service) = self.slices.remove(name) {
            self.touch(service).slices.retain(|(other, _)| other != name);
        }
    }

    /// Works only on the Services that changed. The same `Arc` comes back if no frontend did.
    pub fn frontends(&mut self, now: Instant) -> Arc<WantedFrontends> {
        let mut contested = BTreeSet::new();
        for name in take(&mut self.dirty) {
            let choices = self.choices(&name);
            let Some(entry) = self.services.get_mut(&name) else { continue };
            let before = std::mem::replace(&mut entry.frontends, choices.keys().copied().collect());
            if entry.service.is_none() && entry.slices.is_empty() {
                self.services.remove(&name);
            }
            for frontend in before {
                self.claimants.entry(frontend).or_default().retain(|other| *other != name);
                if !choices.contains_key(&frontend) {
                    contested.insert(frontend);
                }
            }
            for (frontend, choice) in choices {
                let claimants = self.claimants.entry(frontend).or_default();
                claimants.reserve_exact(1);
                claimants.push(name.clone());
                if claimants.len() == 1 {
                    self.set(frontend, &name, choice, now);
                } else {
                    contested.insert(frontend);
                }
            }
        }
        contested.into_iter().for_each(|frontend| self.settle(frontend, now));
        self.frontends.clone()
    }

    /// For a frontend that has lost a claimant, or has several.
    fn settle(&mut self, frontend: Frontend, now: Instant) {
        let names = self.claimants.get(&frontend).cloned().unwrap_or_default();
        let choices = names.iter().filter_map(|name| self.choices(name).remove(&frontend));
        match (names.iter().min(), choices.reduce(|one, other| one.or(&other))) {
            (Some(name), Some(choice)) => self.set(frontend, name, choice, now),
            _ => {
                self.claimants.remove(&frontend);
                Arc::make_mut(&mut self.frontends).remove(&frontend);
            }
        }
    }

    fn choices(&self, name: &Name) -> BTreeMap<Frontend, Choice> {
        let Some(Entry { service: Some(service), slices, .. }) = self.services.get(name) else {
            return BTreeMap::new();
        };
        let node = self.node.as_ref();
        let here = node.map(|node| Here { name: &node.name, zone: node.labels.zone.as_deref() });
        let slices: Vec<_> = slices.iter().map(|(_, slice)| slice).collect();
        select::frontends(service, &slices, here)
    }

    fn set(&mut self, frontend: Frontend, service: &str, choice: Choice, now: Instant) {
        let Choice { selected, allowed, refuses_some, health_check_port } = choice;
        let may_refuse = refuses_some || selected.is_empty();
        let same = |old: &Arc<Wanted>| {
            old.service == service
                && old.selected == selected
                && old.allowed == allowed
                && old.may_refuse == may_refuse
                && old.health_check_port == health_check_port
        };
        if !self.frontends.get(&frontend).is_some_and(same) {
            let wanted = Wanted {
                service: service.into(),
                selected,
                allowed,
                may_refuse,
                health_check_port,
                changed_at: now,
            };
            Arc::make_mut(&mut self.frontends).insert(frontend, Arc::new(wanted));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::{from_value, json};

    use super::*;

    fn service(number: u8, external: u8) -> Service {
        let spec = json!({
            "clusterIP": format!("10.0.0.{number}"), "ports": [{ "port": 80 }],
            "externalIPs": [format!("198.51.100.{external}")],
        });
        from_value(json!({ "metadata": { "name": format!("s{number}") }, "spec": spec })).unwrap()
    }

    fn slice(number: u8, service: u8) -> Slice {
        let labels = json!({ "kubernetes.io/service-name": format!("s{service}") });
        from_value(json!({
            "metadata": { "name": format!("e{number}"), "labels": labels },
            "ports": [{ "port": 80 }], "endpoints": [{ "addresses": [format!("10.1.0.{number}")] }],
        }))
        .unwrap()
    }

    #[test]
    fn following_changes_gives_what_a_fresh_list_gives() {
        let (mut random, now) = (fastrand::Rng::with_seed(1), Instant::now());
        let (mut cache, mut services, mut slices) =
            (Cache::default(), BTreeMap::new(), BTreeMap::new());
        for _ in 0..500 {
            for _ in 0..random.u8(1..4) {
                let (one, other) = (random.u8(1..5), random.u8(1..4));
                match random.u8(..6) {
                    0 | 1 => (services.insert(one, other), service(one, other).put(&mut cache)),
                    2 => (services.remove(&one), service(one, other).remove(&mut cache)),
                    3 | 4 => (slices.insert(one, other), slice(one, other).put(&mut cache)),
                    _ => (slices.remove(&one), slice(one, other).remove(&mut cache)),
                };
            }
            let mut fresh = Cache::default();
            services.iter().for_each(|(&one, &other)| service(one, other).put(&mut fresh));
            slices.iter().for_each(|(&one, &other)| slice(one, other).put(&mut fresh));
            assert_eq!(cache.frontends(now), fresh.frontends(now));
            let sizes = |cache: &Cache| (cache.services.len(), cache.claimants.len());
            assert_eq!(sizes(&cache), sizes(&fresh), "something is never freed");
        }
    }

    #[test]
    fn listing_the_same_objects_again_changes_nothing() {
        let (mut cache, start) = (Cache::default(), Instant::now());
        let list = |cache: &mut Cache| {
            Service::clear(cache);
            Slice::clear(cache);
            for number in [1, 2] {
                service(number, 1).put(cache);
                slice(number, number).put(cache);
            }
        };
        list(&mut cache);
        let before = cache.frontends(start);
        let shared = before.values().last().unwrap();
        assert_eq!((shared.selected.len(), shared.allowed.len()), (0, 2));
        list(&mut cache);
        assert!(Arc::ptr_eq(&before, &cache.frontends(start + Duration::from_secs(1))));
    }
}
