//! Keeps the pods' links across a restart. Without the file, only rules that were lost while
//! nfmend was down go unrestored, so a bad one is ignored and a failed write waits for the next.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::tracker::PodLinks;
use crate::channel::worker::Queue;
use crate::model::lock;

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

/// A missing or bad file reads as no pods.
pub fn load(file: &Path) -> PodLinks {
    let mut bytes = Vec::new();
    let read = File::open(file).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes));
    read.ok().and_then(|_| decode(&bytes)).unwrap_or_default()
}

/// Writes the latest links on a thread that starts with the first pod.
pub struct Saver {
    file: PathBuf,
    latest: Arc<Mutex<Option<PodLinks>>>,
    worker: Option<Queue<()>>,
}

impl Saver {
    pub fn new(file: PathBuf) -> Self {
        Self { file, latest: Arc::default(), worker: None }
    }

    pub fn save(&mut self, pods: PodLinks) {
        *lock(&self.latest) = Some(pods);
        if self.worker.is_none() {
            let (file, latest) = (self.file.clone(), self.latest.clone());
            let work = move |()| {
                // The guard loop must not wait for the lock during the write.
                let pods = lock(&latest).take();
                if let Some(pods) = pods {
                    let _ = write(&file, pods);
                }
            };
            self.worker = Queue::start("pods", 1, work).ok();
        }
        if let Some(worker) = &self.worker {
            // A job that is already queued writes the latest links too.
            let _ = worker.offer(());
        }
    }
}

fn write(file: &Path, pods: PodLinks) -> std::io::Result<()> {
    let temporary = file.with_extension("new");
    fs::write(&temporary, serde_json::to_vec(&Saved { version: VERSION, pods })?)?;
    fs::rename(temporary, file)
}
