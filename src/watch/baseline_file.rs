//! Keeps the baseline in the state directory. Unlike the saved state, it outlasts a reboot.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::channel::LoopEnd;
use crate::channel::worker::Worker;
use crate::guard::node::baseline::{Baseline, News};
use crate::guard::node::probes::Proven;
use crate::rules::connection::PodRoutes;

const NAME: &str = "baseline";
/// Any change to `Baseline`, or to how its hashes are made, needs a new version and a migration.
const VERSION: u32 = 1;
/// Far more than the largest baseline.
const MAX_BYTES: u64 = 32 << 20;
/// Between two writes, unless the news is urgent.
const REST: Duration = Duration::from_secs(30);

/// The file's content.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stored {
    version: u32,
    #[serde(flatten)]
    pub baseline: Baseline,
    #[serde(default)]
    pub proven_probes: Proven,
    #[serde(default)]
    pub pod_routes: PodRoutes,
}

impl Default for Stored {
    fn default() -> Self {
        let (baseline, proven_probes, pod_routes) = Default::default();
        Self { version: VERSION, baseline, proven_probes, pod_routes }
    }
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

/// Why a baseline cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("it is truncated or corrupt: {0}")]
    Corrupt(#[from] serde_json::Error),
    #[error("it has format version {0}, and this nfmend reads version {VERSION}")]
    OtherVersion(u32),
}

fn decode(bytes: &[u8]) -> Result<Stored, Unusable> {
    match serde_json::from_slice::<Header>(bytes)?.version {
        VERSION => Ok(serde_json::from_slice(bytes)?),
        other => Err(Unusable::OtherVersion(other)),
    }
}

/// The stored baseline, if there is one.
pub fn read(state_dir: &Path) -> Result<Option<Stored>, Unusable> {
    // Without the flag, opening a pipe would wait for its writer.
    let opened =
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open(state_dir.join(NAME));
    let file = match opened {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other?,
    };
    let mut bytes = Vec::new();
    file.take(MAX_BYTES).read_to_end(&mut bytes)?;
    decode(&bytes).map(Some)
}

/// For the daemon: a file that cannot be used is set aside, which makes this a first start.
pub fn load(state_dir: &Path) -> Option<Stored> {
    read(state_dir).unwrap_or_else(|why| {
        let path = state_dir.join(NAME);
        let is_set_aside = fs::rename(&path, path.with_extension("unusable")).is_ok();
        tracing::warn!(
            ?path, %why, is_set_aside,
            "cannot use the baseline, so the blocks that are there now are taken as meant"
        );
        None
    })
}

fn write(path: &Path, stored: &Stored) -> io::Result<()> {
    let temporary = path.with_extension("new");
    let _ = fs::remove_file(&temporary);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&temporary)?;
    file.write_all(&serde_json::to_vec(stored)?)?;
    file.sync_all()?;
    fs::rename(temporary, path)?;
    path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}

/// Has a worker write each new baseline.
pub struct BaselineSaver {
    worker: Worker<Stored, io::Result<()>>,
    path: PathBuf,
    latest: Stored,
    unsaved: News,
    is_busy: bool,
    is_failing: bool,
    rest_until: Instant,
}

impl BaselineSaver {
    /// `latest` is what the file holds.
    pub fn start(
        state_dir: &Path,
        latest: Stored,
        channels: &LoopEnd,
        now: Instant,
    ) -> io::Result<Self> {
        let (path, target) = (state_dir.join(NAME), state_dir.join(NAME));
        let work = move |stored| write(&target, &stored);
        Ok(Self {
            worker: Worker::start("baseline", 2, work, channels.waker())?,
            path,
            latest,
            unsaved: News::None,
            is_busy: false,
            is_failing: false,
            rest_until: now,
        })
    }

    /// Takes a baseline that has changed.
    pub fn update(&mut self, baseline: Baseline, news: News) {
        self.latest.baseline = baseline;
        self.unsaved = self.unsaved.max(news);
    }

    /// Takes the probes that have worked on this node.
    pub fn update_probes(&mut self, proven: Proven) {
        self.latest.proven_probes = proven;
        self.unsaved = News::Urgent;
    }

    /// Takes the routes that have led to pods.
    pub fn update_pod_routes(&mut self, routes: PodRoutes) {
        if std::mem::replace(&mut self.latest.pod_routes, routes) != self.latest.pod_routes {
            self.unsaved = self.unsaved.max(News::Routine);
        }
    }

    /// Starts a write if one is due. One that fails is tried again after the rest.
    pub fn tend(&mut self, now: Instant) {
        if let Some(result) = self.worker.collect().last() {
            if let (Err(error), false) = (&result, self.is_failing) {
                tracing::warn!(path = ?self.path, %error, "cannot save the baseline; trying again");
            }
            self.is_busy = false;
            self.is_failing = result.is_err();
            if self.is_failing {
                self.unsaved = self.unsaved.max(News::Routine);
            }
        }
        let is_due =
            self.unsaved == News::Urgent || self.unsaved == News::Routine && now >= self.rest_until;
        if is_due && !self.is_busy {
            self.is_busy = self.worker.offer(self.latest.clone()).is_ok();
            self.unsaved = News::None;
            self.rest_until = now + REST;
        }
    }

    /// Writes what is unsaved, and waits for that.
    pub fn finish(&mut self) {
        if self.unsaved != News::None {
            let _ = self.worker.offer(self.latest.clone());
        }
        self.worker.finish();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guard::node::baseline::Learner;
    use crate::guard::node::verdict::Block;
    use crate::model::key::Family;
    use crate::model::obstacle::Obstacle;
    use crate::model::service::{Frontend, Protocol};
    use crate::model::traffic::{Blocker, BlockerKind, Extent, Origin, Traced};

    /// One rule keeps outsiders off node ports as meant, and another has caused an outage.
    const VERSION_1: &[u8] = include_bytes!("../../tests/fixtures/baseline-v1.json");

    #[test]
    fn a_version_1_file_opens_whole() {
        let folder = tempfile::tempdir().unwrap();
        write(&folder.path().join(NAME), &decode(VERSION_1).unwrap()).unwrap();
        assert_eq!(fs::read(folder.path().join(NAME)).unwrap(), VERSION_1.trim_ascii_end());
    }

    #[test]
    fn the_connections_in_a_version_1_file_are_still_recognised() {
        let learner = Learner::resume(decode(VERSION_1).unwrap().baseline);
        let text = "the rule `-A PREROUTING -i v-client -p tcp -m tcp --dport 30000:32767 -j DROP` \
                    in chain ip mangle PREROUTING";
        let (kind, extent) = (BlockerKind::Rule, Extent::Specific);
        let blocker = Blocker { kind, extent, text: text.into(), keys: vec![], rule: None }.into();
        for (port, is_meant) in [(30000, true), (30001, false)] {
            let frontend =
                Frontend { family: Family::Ipv4, protocol: Protocol::Tcp, address: None, port };
            let traced = Traced {
                pod: None,
                frontend,
                service: None,
                is_cluster_ip: false,
                path: None,
                passages: vec![],
            };
            let origin = Origin::Outside("v-client".into());
            let block =
                Block { traced: &traced, origin: &origin, blocker: &blocker, endpoints: &[] };
            assert_eq!(learner.means(&Obstacle::new(text, 0), block.connection()), is_meant);
        }
    }

    #[test]
    fn a_bad_file_is_set_aside() {
        for length in 0..VERSION_1.trim_ascii_end().len() {
            assert!(matches!(decode(&VERSION_1[..length]), Err(Unusable::Corrupt(_))));
        }
        let (folder, newer) = (tempfile::tempdir().unwrap(), br#"{"version": 2, "other": []}"#);
        fs::write(folder.path().join(NAME), newer).unwrap();
        assert!(matches!(read(folder.path()), Err(Unusable::OtherVersion(2))));
        assert_eq!(load(folder.path()), None);
        assert_eq!(fs::read(folder.path().join("baseline.unusable")).unwrap(), newer);
    }
}
