//! Queues for the xtables lock on a thread of its own. Mere tries would never find it free among
//! writers that queue.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{FlockOperation, flock};

/// `/proc/locks` stalls every locker while it is read, so only a long wait is worth a name.
const NAME_AFTER: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Waiting,
    /// The lock is held, for the repair thread to claim.
    Granted,
    Over,
}

/// Waits for the xtables lock on a thread of its own.
pub struct Waiter {
    stage: Arc<Mutex<Stage>>,
    file: Arc<File>,
    /// `None` once the holder has been asked for.
    name_at: Option<Instant>,
    holder: Arc<OnceLock<String>>,
}

impl Waiter {
    /// Writes to the eventfd `wakeup` once it has the lock, and lets go unless that is claimed
    /// within `patience`.
    pub fn start(file: &Arc<File>, wakeup: &Arc<OwnedFd>, patience: Duration) -> io::Result<Self> {
        let stage = Arc::new(Mutex::new(Stage::Waiting));
        let (shared, locked, wakeup) = (stage.clone(), file.clone(), wakeup.clone());
        thread::Builder::new().name("xtables-lock".into()).spawn(move || {
            if flock(&locked, FlockOperation::LockExclusive).is_ok() {
                *enter(&shared) = Stage::Granted;
                let _ = rustix::io::write(&wakeup, &1u64.to_ne_bytes());
                thread::sleep(patience);
            }
            let mut stage = enter(&shared);
            if *stage == Stage::Granted {
                let _ = flock(&locked, FlockOperation::Unlock);
            }
            *stage = Stage::Over;
        })?;
        let name_at = Some(Instant::now() + NAME_AFTER);
        Ok(Self { stage, file: file.clone(), name_at, holder: Arc::default() })
    }

    /// If this returns `Granted`, the lock is the caller's to let go of.
    pub fn claim(&self) -> Stage {
        let mut stage = enter(&self.stage);
        if *stage == Stage::Waiting {
            Stage::Waiting
        } else {
            std::mem::replace(&mut stage, Stage::Over)
        }
    }

    /// Has the holder looked up, once the wait has lasted.
    pub fn ask_for_holder(&mut self, now: Instant) {
        if self.name_at.take_if(|at| now >= *at).is_some() {
            let (file, slot) = (self.file.clone(), self.holder.clone());
            let _ = thread::Builder::new().spawn(move || holder(&file).map(|name| slot.set(name)));
        }
    }

    pub fn holder(&self) -> &str {
        self.holder.get().map_or("another program", String::as_str)
    }
}

fn enter(stage: &Mutex<Stage>) -> MutexGuard<'_, Stage> {
    stage.lock().unwrap_or_else(PoisonError::into_inner)
}

fn holder(file: &File) -> Option<String> {
    let inode = format!(":{}", file.metadata().ok()?.ino());
    let locks = std::fs::read_to_string("/proc/locks").ok()?;
    let pid =
        locks.lines().find_map(|line| match *line.split_whitespace().collect::<Vec<_>>() {
            [_, "FLOCK", _, _, pid, file, ..] if file.ends_with(&inode) => Some(pid),
            _ => None,
        })?;
    let name = std::fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(format!("{} (pid {pid})", crate::model::key::printable(name.trim_ascii_end())))
}
