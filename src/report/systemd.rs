//! Tells systemd that the daemon is ready, alive or stopping. Without systemd it does nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use sd_notify::NotifyState;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::channel::Heartbeat;
use crate::model::status::Status;

/// The guard loop beats at least once a second.
const MISSED_BEATS: Duration = Duration::from_secs(3);
/// After this, one failing watcher no longer holds back the start: systemd would end a daemon
/// that guards everything else.
const PATIENCE: Duration = Duration::from_secs(20);

fn tell(states: &[NotifyState]) {
    // A message that does not arrive shows as a timeout on systemd's side.
    let _ = sd_notify::notify(states);
}

pub fn stopping() {
    tell(&[NotifyState::Stopping]);
}

pub async fn attend(heartbeat: Arc<Heartbeat>, status: watch::Receiver<Option<Status>>) {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return std::future::pending().await;
    }
    let started = Instant::now();
    let partly_ready = || {
        let working = |status: &Status| status.watchers.iter().any(|one| one.error.is_none());
        started.elapsed() > PATIENCE && status.borrow().as_ref().is_some_and(working)
    };
    while !heartbeat.is_ready() && !partly_ready() {
        sleep(Duration::from_millis(20)).await;
    }
    tell(&[NotifyState::Ready]);

    let watchdog = sd_notify::watchdog_enabled();
    let interval = watchdog.map_or(MISSED_BEATS, |limit| (limit / 4).min(MISSED_BEATS));
    let mut told = "";
    loop {
        if watchdog.is_some() && heartbeat.silence() < MISSED_BEATS {
            tell(&[NotifyState::Watchdog]);
        }
        let now = status.borrow().as_ref().map_or("starting", headline);
        if now != told {
            tell(&[NotifyState::Status(now)]);
            told = now;
        }
        sleep(interval).await;
    }
}

fn headline(status: &Status) -> &'static str {
    if status.services.as_ref().is_some_and(|services| services.broken > 0) {
        "Services are broken; see `nfmend status`"
    } else if status.paused_seconds_left.is_some() {
        "paused"
    } else if status.watchers.iter().any(|watcher| watcher.error.is_some()) {
        "a watcher is failing; see `nfmend status`"
    } else if status.owners.iter().any(|owner| !owner.in_sync) {
        "out of sync; see `nfmend check`"
    } else if !super::health::gone_owners(status).is_empty() {
        "an owner of rules is not running; see `nfmend status`"
    } else if status.audit {
        "auditing, in sync"
    } else {
        "guarding, in sync"
    }
}
