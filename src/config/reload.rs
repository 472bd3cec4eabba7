//! Notices that the config file has changed.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

/// Covers what inotify cannot: a folder that does not exist yet, or no watches left.
const POLL: Duration = Duration::from_secs(3);
/// How long a file must stay the same before it is read.
const SETTLE: Duration = Duration::from_millis(150);

/// Differs whenever the path leads to another file, or the file was written.
#[derive(Clone, PartialEq)]
struct Stamp {
    target: PathBuf,
    inode: u64,
    length: u64,
    modified: Option<SystemTime>,
}

pub struct FileWatch {
    path: PathBuf,
    seen: Option<Stamp>,
    touched: Arc<Notify>,
    watcher: Option<RecommendedWatcher>,
}

impl FileWatch {
    /// Create this before reading the file, so that no change falls in between.
    pub fn new(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        Self { seen: stamp(&path), path, touched: Arc::default(), watcher: None }
    }

    /// Waits until the file exists and is different. Editors and ConfigMaps remove the file on
    /// the way to a new one, so its absence is no change.
    pub async fn changed(&mut self) {
        loop {
            if self.watcher.is_none() {
                self.watcher = self.watch_folders();
            }
            let told = timeout(POLL, self.touched.notified()).await.is_ok();
            let now = stamp(&self.path);
            // An empty file that nobody has closed is one that a slow writer has just truncated.
            let unfinished = |stamp: &Stamp| stamp.length == 0 && !told;
            if now == self.seen || now.as_ref().is_none_or(unfinished) {
                continue;
            }
            sleep(SETTLE).await;
            if stamp(&self.path) == now {
                (self.seen, self.watcher) = (now, None);
                return;
            }
        }
    }

    /// Folders rather than the file, because a rename or a swapped link replaces it.
    fn watch_folders(&self) -> Option<RecommendedWatcher> {
        let folder = self.path.parent().filter(|folder| folder.is_dir())?;
        let target = self.seen.as_ref().map_or(&self.path, |stamp| &stamp.target);
        let (touched, files) = (self.touched.clone(), [self.path.clone(), target.clone()]);
        let mut watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
            if event.is_ok_and(|event| concerns(&event, &files)) {
                touched.notify_one();
            }
        })
        .ok()?;
        watcher.watch(folder, RecursiveMode::NonRecursive).ok()?;
        if let Some(other) = target.parent().filter(|other| *other != folder) {
            // The poll stands in if this fails.
            let _ = watcher.watch(other, RecursiveMode::NonRecursive);
        }
        Some(watcher)
    }
}

fn concerns(event: &Event, files: &[PathBuf]) -> bool {
    let named = |path: &PathBuf| files.contains(path) || path.ends_with("..data");
    let finishes = matches!(
        event.kind,
        EventKind::Access(AccessKind::Close(AccessMode::Write))
            | EventKind::Modify(ModifyKind::Name(_))
            | EventKind::Create(_)
    );
    finishes && event.paths.iter().any(named)
}

fn stamp(path: &Path) -> Option<Stamp> {
    let about = path.metadata().ok()?;
    let target = path.canonicalize().ok()?;
    Some(Stamp { target, inode: about.ino(), length: about.len(), modified: about.modified().ok() })
}
