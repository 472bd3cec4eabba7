//! Kubernetes Events on the Node. Like incidents share one Event, whose count grows.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use kube::api::{DynamicObject, Patch, PatchParams, PostParams};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::client::{Connector, Failure};
use super::{Shared, locked};
use crate::model::incident::{Incident, Outcome};
use crate::report::metrics::ApiFailure;
use crate::report::summary::{is_obstruction, summary};

/// A series ends after this long without a like incident.
const SERIES_GAP: Duration = Duration::from_secs(600);
const MAX_SERIES: usize = 16;
const REQUEST_TIME: Duration = Duration::from_secs(10);
/// The wait after a request doubles from the first to the last while incidents keep coming.
const FIRST_WAIT: Duration = Duration::from_millis(500);
const LAST_WAIT: Duration = Duration::from_secs(30);
const MAX_MESSAGE_BYTES: usize = 1000;

/// An Event's type and reason.
type Heading = (&'static str, &'static str);

fn heading(incident: &Incident) -> Heading {
    match incident.outcome {
        Outcome::Reported if is_obstruction(incident) => ("Warning", "ServicesBroken"),
        Outcome::Resolved if is_obstruction(incident) => ("Normal", "ServicesRestored"),
        Outcome::Repaired => ("Warning", "RulesRepaired"),
        Outcome::Reported => ("Warning", "RulesDrifted"),
        Outcome::Failed => ("Warning", "RulesRepairFailed"),
        Outcome::Resolved => ("Normal", "RulesResolved"),
        Outcome::Accepted => ("Normal", "RulesAccepted"),
    }
}

#[derive(Clone)]
struct Series {
    heading: Heading,
    /// What like incidents have in common, besides the heading.
    subject: String,
    first: SystemTime,
    last: SystemTime,
    message: String,
    count: u32,
    posted: u32,
}

/// The series that are open, in the order in which they get their turn.
#[derive(Default)]
pub struct Outbox(Vec<Series>);

impl Outbox {
    pub fn add(&mut self, incident: &Incident, now: SystemTime) {
        let subject = format!("{} {} {}", incident.backend, incident.drill, incident.writer_name());
        self.count(heading(incident), subject, &summary(incident), now);
    }

    pub fn add_restart(&mut self, message: &str, now: SystemTime) {
        self.count(("Warning", "KubeProxyRestarted"), String::new(), message, now);
    }

    fn count(&mut self, heading: Heading, subject: String, message: &str, now: SystemTime) {
        self.0.retain(|it| it.last + SERIES_GAP > now || it.posted < it.count);
        let mut found = self.0.iter().position(|it| it.heading == heading && it.subject == subject);
        // Once there are too many, the heading alone makes incidents alike.
        if found.is_none() && self.0.len() >= MAX_SERIES {
            found = self.0.iter().position(|it| it.heading == heading);
        }
        let message = message.chars().take(MAX_MESSAGE_BYTES).collect();
        match found {
            Some(index) => {
                let series = &mut self.0[index];
                (series.count, series.last, series.message) = (series.count + 1, now, message);
            }
            None => {
                let (first, last) = (now, now);
                self.0.push(Series { heading, subject, first, last, message, count: 1, posted: 0 });
            }
        }
    }

    fn next(&mut self) -> Option<Series> {
        let series = self.0.remove(self.0.iter().position(|series| series.posted < series.count)?);
        self.0.push(series.clone());
        Some(series)
    }

    fn posted(&mut self, sent: &Series) {
        let same = self.0.iter_mut().filter(|series| series.first == sent.first);
        same.for_each(|series| series.posted = sent.count);
    }
}

impl Series {
    fn name(&self, node: &str) -> String {
        let nanos = self.first.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let node: String = node.chars().take(200).collect();
        format!("{}.nfmend.{nanos:x}", node.trim_end_matches(['.', '-']))
    }

    fn event(&self, node: &str) -> Value {
        let (kind, reason) = self.heading;
        let time = |time| humantime::format_rfc3339_seconds(time).to_string();
        json!({
            "apiVersion": "v1", "kind": "Event",
            "metadata": { "name": self.name(node), "namespace": "default" },
            // `kubectl describe node` finds Events whose UID is the node's name, as kubelet's is.
            "involvedObject": { "apiVersion": "v1", "kind": "Node", "name": node, "uid": node },
            "source": { "component": "nfmend", "host": node },
            "reportingComponent": "nfmend", "reportingInstance": node,
            "type": kind, "reason": reason, "message": self.message, "count": self.count,
            "firstTimestamp": time(self.first), "lastTimestamp": time(self.last),
        })
    }
}

/// Posts the outbox's Events for as long as the daemon runs.
pub async fn post_all(shared: Arc<Shared>) {
    let (mut wait, mut failing) = (FIRST_WAIT, false);
    loop {
        let Some(series) = locked(&shared.outbox).next() else {
            let idle = Instant::now();
            shared.announced.notified().await;
            if idle.elapsed() > LAST_WAIT {
                wait = FIRST_WAIT;
            }
            continue;
        };
        let outcome = post(&shared, &series).await;
        match &outcome {
            Ok(()) => {
                shared.metrics.api_events.inc();
                locked(&shared.outbox).posted(&series);
            }
            Err(failure) => {
                shared.metrics.api_errors.with_label_values(&[failure.kind.label()]).inc();
                if !failing {
                    tracing::warn!(%failure, "cannot post an Event, and will keep trying");
                    // The watches may be dead too, without knowing it.
                    shared.asked.send_replace(Instant::now());
                }
            }
        }
        failing = outcome.is_err();
        sleep(wait).await;
        wait = (wait * 2).min(LAST_WAIT);
    }
}

/// The Event may have expired, or a create whose answer was lost may have worked, so each way
/// falls back on the other.
async fn post(shared: &Shared, series: &Series) -> Result<(), Failure> {
    let event = serde_json::from_value(series.event(&shared.api.node))?;
    let exists = series.posted > 0;
    match send(&shared.api, &event, exists).await {
        Err(failure) if failure.kind == ApiFailure::Server => {
            send(&shared.api, &event, !exists).await
        }
        outcome => outcome,
    }
}

async fn send(api: &Connector, event: &DynamicObject, exists: bool) -> Result<(), Failure> {
    let name = event.metadata.name.as_deref().unwrap_or_default();
    api.on_events(REQUEST_TIME, |events| async move {
        if exists {
            events.patch(name, &PatchParams::default(), &Patch::Merge(event)).await
        } else {
            events.create(&PostParams::default(), event).await
        }
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::summary::sample;

    #[test]
    fn a_storm_is_counted_in_full_in_a_bounded_number_of_events() {
        let mut outbox = Outbox::default();
        for number in 0..1000 {
            let incident = Incident { writer: format!("w{}", number % 50), ..sample() };
            outbox.add(&incident, UNIX_EPOCH + Duration::from_millis(number));
        }
        let mut counts = Vec::new();
        while let Some(series) = outbox.next() {
            outbox.posted(&series);
            counts.push(series.count);
        }
        assert_eq!((counts.len(), counts.iter().sum()), (MAX_SERIES, 1000));

        outbox.add(&Incident { writer: "w1".into(), ..sample() }, UNIX_EPOCH + 2 * SERIES_GAP);
        assert_eq!(outbox.next().map(|series| series.count), Some(1));
    }
}
