//! Which of an incident's Services had traffic, going by their conntrack entries.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::incident::{Incident, MAX_NAMED};
use super::service::Frontend;

/// The conntrack entries of one frontend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowCount {
    pub all: usize,
    /// Those that met no rule, and so reach no pod.
    pub stuck: usize,
}

/// A frontend whose way passes through the damage.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HitFrontend {
    pub frontend: Frontend,
    /// `namespace/name`, where the rules say.
    pub service: Option<String>,
    /// Its stuck flows that were deleted after the repair.
    pub released: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceTraffic {
    /// Its name, or its address where the rules hold no names.
    pub service: String,
    pub flows: usize,
    pub flows_hit: usize,
}

impl Incident {
    /// Turns `frontends` into `traffic`, and puts those Services first. `counts` are from after
    /// the release, so they lack the flows that it deleted.
    pub fn rank_services(&mut self, counts: &BTreeMap<Frontend, FlowCount>) {
        let mut totals: BTreeMap<(String, bool), FlowCount> = BTreeMap::new();
        self.flows_hit = self.flows_released;
        for HitFrontend { frontend, service, released } in std::mem::take(&mut self.frontends) {
            let count = counts.get(&frontend).copied().unwrap_or_default();
            self.flows_hit += count.stuck;
            if count.all + released > 0 {
                let is_named = service.is_some();
                let name = service.unwrap_or_else(|| frontend.to_string());
                let total = totals.entry((name, is_named)).or_default();
                total.all += count.all + released;
                total.stuck += count.stuck + released;
            }
        }
        self.busy_service_count = totals.len();
        let mut ranked: Vec<_> = totals.into_iter().collect();
        ranked.sort_by_key(|(_, total)| Reverse((total.stuck, total.all)));
        ranked.truncate(MAX_NAMED);
        let named = ranked.iter().filter(|((_, is_named), _)| *is_named);
        let busy: Vec<_> = named.map(|((name, _), _)| name.clone()).collect();
        self.services.retain(|name| !busy.contains(name));
        self.services.splice(..0, busy);
        self.services.truncate(MAX_NAMED);
        self.traffic = Vec::from_iter(ranked.into_iter().map(|((service, _), total)| {
            ServiceTraffic { service, flows: total.all, flows_hit: total.stuck }
        }));
    }
}
