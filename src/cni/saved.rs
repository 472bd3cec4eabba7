//! Keeps the pods' links across a restart. Without the file, only rules that were lost while
//! nfmend was down go unrestored, so a bad one is ignored and a failed write waits for the next.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::tracker::PodLinks;

const VERSION: u32 = 1;
const MAX_BYTES: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    #[serde(flatten)]
    pods: PodLinks,
}

pub fn decode(bytes: &[u8]) -> Option<PodLinks> {
    let saved: Saved = serde_json::from_slice(bytes).ok()?;
    (saved.version == VERSION).then_some(saved.pods)
}

pub fn load(file: &Path) -> PodLinks {
    let mut bytes = Vec::new();
    let read = File::open(file).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
    read.ok().and_then(|_| decode(&bytes)).unwrap_or_default()
}

/// Writes the latest links on a thread that starts with the first pod.
pub struct Saver {
    file: PathBuf,
    latest: Arc<Mutex<Option<PodLinks>>>,
    wakeup_fd: Option<SyncSender<()>>,
}

impl Saver {
    pub fn new(file: PathBuf) -> Self {
        Self { file, latest: Arc::default(), wakeup_fd: None }
    }

    pub fn save(&mut self, pods: PodLinks) {
        if let Ok(mut latest) = self.latest.lock() {
            *latest = Some(pods);
        }
        if self.wakeup_fd.is_none() {
            let ((wakeup_fd, rings), file, latest) =
                (sync_channel(1), self.file.clone(), self.latest.clone());
            let work = move || {
                let take = |()| latest.lock().ok()?.take();
                rings.iter().filter_map(take).for_each(|pods| _ = write(&file, pods));
            };
            self.wakeup_fd =
                std::thread::Builder::new().name("pods".into()).spawn(work).ok().map(|_| wakeup_fd);
        }
        // A bell that has already rung will do.
        let _ = self.wakeup_fd.as_ref().map(|wakeup_fd| wakeup_fd.try_send(()));
    }
}

fn write(file: &Path, pods: PodLinks) -> std::io::Result<()> {
    let draft = file.with_extension("new");
    fs::write(&draft, serde_json::to_vec(&Saved { version: VERSION, pods })?)?;
    fs::rename(draft, file)
}
