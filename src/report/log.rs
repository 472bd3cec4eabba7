//! The daemon's log. One thread writes it, so a stuck reader costs lines and nothing else.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use tracing::Dispatch;
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::layer::SubscriberExt;

use super::summary::summary;
use super::worker::Worker;
use crate::model::incident::Incident;
use crate::model::key::printable;

const THREAD: &str = "log";

static WRITER: OnceLock<Worker<Line>> = OnceLock::new();
static DROPPED: AtomicU64 = AtomicU64::new(0);

enum Line {
    Info(String),
    Warning(String),
    Error(String),
    Incident(Box<Incident>),
}

/// Lines logged before this are discarded.
pub fn start() -> io::Result<()> {
    // Not the global subscriber: a library's own event would block the thread that it came from.
    let output = journald().unwrap_or_else(|| {
        let lines = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false);
        lines.log_internal_errors(false).finish().into()
    });
    let write = move |line| tracing::dispatcher::with_default(&output, || write(line));
    let _ = WRITER.set(Worker::spawn(THREAD, write)?);
    Ok(())
}

pub fn info(text: impl Into<String>) {
    queue(Line::Info(text.into()));
}

pub fn warning(text: impl Into<String>) {
    queue(Line::Warning(text.into()));
}

pub fn error(text: impl Into<String>) {
    queue(Line::Error(text.into()));
}

/// Logs an error just before an exit, and waits a bounded time for it to be written.
pub fn last_error(text: String) {
    if std::thread::current().name() == Some(THREAD) {
        // With stderr gone, the exit status is all that is left to say.
        let _ = writeln!(io::stderr(), "{}", printable(text.as_bytes()));
        return;
    }
    // Makes room, in case the queue is full.
    drain();
    error(text);
    drain();
}

pub fn incident(incident: &Incident) {
    queue(Line::Incident(Box::new(incident.clone())));
}

pub fn dropped() -> u64 {
    DROPPED.load(Ordering::Relaxed)
}

pub fn drain() {
    WRITER.get().map(Worker::drain);
}

fn queue(line: Line) {
    if WRITER.get().is_some_and(|writer| !writer.offer(line)) {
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
        Line::Info(text) => tracing::info!("{}", printable(text.as_bytes())),
        Line::Warning(text) => tracing::warn!("{}", printable(text.as_bytes())),
        Line::Error(text) => tracing::error!("{}", printable(text.as_bytes())),
        Line::Incident(incident) => write_incident(&incident),
    }
}

fn write_incident(incident: &Incident) {
    let Incident { program, parent, tool, .. } = incident;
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
        object_count = incident.object_count,
        objects = incident.objects.join(", "),
        service_count = incident.service_count,
        services = incident.services.join(", "),
        damaged_at = incident.time,
        detection_seconds = incident.detection_seconds,
        recovery_seconds = incident.recovery_seconds,
        outage_seconds = incident.outage_seconds,
        flows_released = incident.flows_released,
        standby = incident.standby,
        follow_up = incident.follow_up,
        "incident {}",
        summary(incident),
    );
}
