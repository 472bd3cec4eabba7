//! The daemon's log. Any thread logs with `tracing`'s macros, which only put a printable line in a
//! queue. One thread writes the lines, so a stuck reader costs lines and nothing else.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, Level, Metadata};
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;

use super::log_filter;
use super::summary::summary;
use crate::channel::worker::Queue;
use crate::model::incident::Incident;
use crate::model::key::printable;

const THREAD: &str = "log";
const MAX_QUEUED: usize = 1024;

static WRITER: OnceLock<Queue<Line>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

enum Line {
    Text(Level, String),
    /// Kept whole, so that journald gets its fields one by one.
    Incident(Box<Incident>),
}

/// Takes the events of every thread to the log's queue, each as one formatted write.
struct Enqueue(Level);

impl MakeWriter<'_> for Enqueue {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self(self.0)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self {
        Self(*event.level())
    }
}

impl Write for Enqueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        queue(Line::Text(self.0, printable(line.trim_ascii())));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Lines logged before this are discarded. `level` is that of `--log-level`.
pub fn start(level: Option<LevelFilter>) -> anyhow::Result<()> {
    // Only the log's own thread uses this subscriber, whose writes can block.
    let output = journald().unwrap_or_else(|| {
        let lines = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false);
        lines.with_max_level(Level::TRACE).log_internal_errors(false).finish().into()
    });
    let write = move |line| tracing::dispatcher::with_default(&output, || write(line));
    let _ = WRITER.set(Queue::start(THREAD, MAX_QUEUED, write)?);

    let directives = std::env::var("RUST_LOG").unwrap_or_default();
    let filter = log_filter::parse(level, &directives).unwrap_or_else(|error| {
        let text = format!("ignoring RUST_LOG: {error}; write it like `debug` or `nfmend=debug`");
        queue(Line::Text(Level::WARN, printable(text.as_bytes())));
        log_filter::own(level)
    });
    let events = tracing_subscriber::fmt::layer().without_time().with_level(false);
    let events = events.with_target(false).with_writer(Enqueue(Level::INFO));
    let subscriber = tracing_subscriber::registry().with(filter).with(events);
    Ok(tracing::subscriber::set_global_default(subscriber)?)
}

/// Logs an error just before an exit, and waits a bounded time for it to be written.
pub fn last_error(text: &str) {
    if std::thread::current().name() == Some(THREAD) {
        // With stderr gone, the exit status is all that is left to say.
        let _ = writeln!(io::stderr(), "{}", printable(text.as_bytes()));
        return;
    }
    // Makes room, in case the queue is full.
    drain();
    tracing::error!("{text}");
    drain();
}

pub fn incident(incident: &Incident) {
    if tracing::enabled!(Level::WARN) {
        queue(Line::Incident(Box::new(incident.clone())));
    }
}

pub fn dropped() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

pub fn drain() {
    WRITER.get().map(Queue::drain);
}

fn queue(line: Line) {
    if WRITER.get().is_some_and(|writer| writer.offer(line).is_err()) {
        DROPPED.fetch_add(1, Ordering::Relaxed);
    }
}

/// journald's own protocol, which keeps fields apart, if stderr leads there anyway.
fn journald() -> Option<Dispatch> {
    let stderr = rustix::fs::fstat(io::stderr()).ok()?;
    if std::env::var("JOURNAL_STREAM").ok()? != format!("{}:{}", stderr.st_dev, stderr.st_ino) {
        return None;
    }
    let priorities = PriorityMappings { info: Priority::Informational, ..PriorityMappings::new() };
    let layer = tracing_journald::layer().ok()?.with_priority_mappings(priorities);
    Some(tracing_subscriber::registry().with(layer.with_field_prefix(Some("NFMEND".into()))).into())
}

fn write(line: Line) {
    match line {
        Line::Text(Level::ERROR, text) => tracing::error!("{text}"),
        Line::Text(Level::WARN, text) => tracing::warn!("{text}"),
        Line::Text(Level::INFO, text) => tracing::info!("{text}"),
        Line::Text(_, text) => tracing::debug!("{text}"),
        Line::Incident(incident) => write_incident(&incident),
    }
}

fn write_incident(incident: &Incident) {
    let Incident { program, parent, tool, .. } = incident;
    let who = incident.who.as_ref();
    let decisions: Vec<_> = incident.decisions.iter().map(|reason| reason.label()).collect();
    tracing::warn!(
        outcome = incident.outcome.label(),
        backend = incident.backend.label(),
        source = incident.source.label(),
        writer = incident.writer,
        pid = program.as_ref().map(|process| process.pid),
        cmdline = program.as_ref().and_then(|process| process.cmdline.as_deref()),
        parent = parent.as_ref().map(|process| &*process.name),
        parent_pid = parent.as_ref().map(|process| process.pid),
        tool = tool.as_ref().map(|process| process.cmdline.as_deref().unwrap_or(&process.name)),
        tool_pid = tool.as_ref().map(|process| process.pid),
        script = who.and_then(|who| who.script.as_deref()),
        unit = who.and_then(|who| who.place.unit.as_deref()),
        namespace = who.and_then(|who| who.namespace.as_deref()),
        pod = who.and_then(|who| who.pod.as_deref()),
        container = who.and_then(|who| who.container.as_deref()),
        user = who.and_then(|who| who.user.as_deref()),
        object_count = incident.object_count,
        objects = incident.objects.join(", "),
        service_count = incident.service_count,
        services = incident.services.join(", "),
        damaged_at = incident.time,
        detection_seconds = incident.detection_seconds,
        recovery_seconds = incident.recovery_seconds,
        outage_seconds = incident.outage_seconds,
        flows_released = incident.flows_released,
        flows_hit = incident.flows_hit,
        drill = incident.drill,
        would = incident.would.as_deref(),
        standby = incident.standby,
        open_connections_at_risk = incident.open_connections_at_risk,
        follow_up = incident.follow_up,
        decisions = decisions.join(", "),
        "incident {}",
        summary(incident),
    );
}
