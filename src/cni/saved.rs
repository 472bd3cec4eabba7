//! Keeps the pods' links across a restart. Without the file, only rules that were lost while
//! nfmend was down go unrestored, so a bad one is ignored and a failed write waits for the next.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::tracker::PodLinks;
use crate::channel::worker::Worker;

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
    worker: Option<Worker<(), ()>>,
}

impl Saver {
    pub fn new(file: PathBuf) -> Self {
        Self { file, latest: Arc::default(), worker: None }
    }

    pub fn save(&mut self, pods: PodLinks) {
        if let Ok(mut latest) = self.latest.lock() {
            *latest = Some(pods);
        }
        if self.worker.is_none() {
            let (file, latest) = (self.file.clone(), self.latest.clone());
            let work = move |()| {
                if let Some(pods) = latest.lock().ok().and_then(|mut latest| latest.take()) {
                    let _ = write(&file, pods);
                }
            };
            self.worker = Worker::start("pods", 1, work, || {}).ok();
        }
        if let Some(worker) = &self.worker {
            worker.collect().for_each(drop);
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
