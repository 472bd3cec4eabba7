//! Keeps the state file current, on a thread of its own.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::reconciler::StoreReconciler;
use super::state_file::{self, Identity, SavedState, SavedStore, Unusable};
use crate::channel::worker::Worker;
use crate::channel::{LoopEnd, Report};
use crate::guard::node::impact::SavedOutage;

const MIN_REST: Duration = Duration::from_millis(25);
/// Saving takes at most one part in this many of a core.
const REST_PER_WORK: u32 = 50;
const MAX_REST: Duration = Duration::from_secs(30);
const AFTER_FAILURE: Duration = Duration::from_secs(5);
/// The file's time says until when it was right, which dates damage done while nfmend is down.
const TOUCH_INTERVAL: Duration = Duration::from_secs(10);
const MAX_FILE_BYTES: u64 = 2 << 30;
const STATE_UNUSED: &str = "cannot use the saved state, so the live rules are taken as expected";

/// What tells one state from another.
#[derive(Default, PartialEq)]
struct Mark {
    /// Each guard's revision and its store's generation.
    stores: Vec<(u64, Option<u32>)>,
    outages: Vec<SavedOutage>,
}

enum Job {
    Save(SavedState),
    Touch,
}

/// Decides when the state is saved, and has a worker write it.
pub struct Saver {
    /// A save answers with the time that it took, unless it failed.
    worker: Worker<Job, Option<Duration>>,
    saved: Mark,
    is_busy: bool,
    is_stale: bool,
    rest_until: Instant,
    touched: Instant,
}

/// What the last run left.
#[derive(Default)]
pub struct LoadedState {
    state: SavedState,
    age: Duration,
}

impl LoadedState {
    /// A store's state, and the time up to which it was right.
    pub fn take(&mut self, name: &str) -> Option<(SavedStore, Instant)> {
        let stores = &mut self.state.stores;
        let store = stores.swap_remove(stores.iter().position(|store| store.name == name)?);
        let now = Instant::now();
        Some((store, now.checked_sub(self.age).unwrap_or(now)))
    }

    pub fn outages(self) -> Vec<SavedOutage> {
        self.state.outages
    }
}

fn mark(reconcilers: &[StoreReconciler], outages: &[SavedOutage]) -> Mark {
    let stores = reconcilers.iter().map(|it| (it.guard.revision(), it.store.generation()));
    Mark { stores: stores.collect(), outages: outages.to_vec() }
}

impl Saver {
    pub fn start(state_dir: &Path, channels: &LoopEnd) -> anyhow::Result<(Self, LoadedState)> {
        let (path, reporter) = (state_dir.join("state"), channels.reporter.clone());
        let identity =
            identity().context("cannot identify this boot and namespace; is /proc mounted?")?;
        let loaded = load_state(&path, &identity);
        let mut last_error = None;
        let work = move |job| {
            let began = Instant::now();
            let result = match job {
                Job::Save(state) => save(&path, &identity, &state),
                Job::Touch => {
                    File::open(&path).and_then(|file| file.set_modified(SystemTime::now()))
                }
            };
            let took = began.elapsed();
            return_free_memory();
            let error = result.err().map(|error| error.to_string());
            if error.is_some() {
                reporter.send(Report::SaveFailed);
            }
            // A full disk fails every save in the same way; once is enough for the log.
            if error.is_some() && error != last_error {
                tracing::warn!(?path, error, "cannot save the expected state; repairs go on");
            }
            last_error = error;
            last_error.is_none().then_some(took)
        };
        let (worker, now) = (Worker::start("saver", 2, work, channels.waker())?, Instant::now());
        Ok((
            Self {
                worker,
                saved: Mark::default(),
                is_busy: false,
                is_stale: false,
                rest_until: now,
                touched: now,
            },
            loaded,
        ))
    }

    pub fn next_due(&self) -> Option<Instant> {
        (self.is_stale && !self.is_busy).then_some(self.rest_until)
    }

    pub fn tend(&mut self, reconcilers: &[StoreReconciler], outages: &[SavedOutage], now: Instant) {
        if let Some(took) = self.worker.collect().last() {
            self.is_busy = false;
            self.rest_until = now
                + took
                    .map_or(AFTER_FAILURE, |took| (took * REST_PER_WORK).clamp(MIN_REST, MAX_REST));
            if took.is_none() {
                self.saved = Mark::default();
            }
        }
        let mark = mark(reconcilers, outages);
        self.is_stale = mark != self.saved;
        let is_wanted = self.is_stale || now >= self.touched + TOUCH_INTERVAL;
        if is_wanted && !self.is_busy && now >= self.rest_until {
            self.begin(reconcilers, outages);
            (self.saved, self.is_stale, self.touched) = (mark, false, now);
        }
    }

    fn begin(&mut self, reconcilers: &[StoreReconciler], outages: &[SavedOutage]) {
        let job = if self.is_stale {
            let stores = reconcilers.iter().map(StoreReconciler::save).collect();
            Job::Save(SavedState { stores, outages: outages.to_vec() })
        } else {
            Job::Touch
        };
        self.is_busy = self.worker.offer(job).is_ok();
    }

    pub fn finish(&mut self, reconcilers: &[StoreReconciler], outages: &[SavedOutage]) {
        self.is_stale = true;
        self.begin(reconcilers, outages);
        self.worker.finish();
    }
}

fn identity() -> io::Result<Identity> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    let (mut cookie, mut length) = (0u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes to `cookie`, and nothing if it fails.
    unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &raw mut length,
        )
    };
    Ok(Identity {
        boot: fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned(),
        namespace_inode: fs::metadata("/proc/thread-self/ns/net")?.ino(),
        namespace_cookie: cookie,
    })
}

/// Reads the state file, and sets it aside if it cannot be used.
fn load_state(path: &Path, identity: &Identity) -> LoadedState {
    let load = || -> io::Result<Result<LoadedState, Unusable>> {
        let metadata = fs::metadata(path)?;
        if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
            return Ok(Err(Unusable::NotOurs));
        }
        let age = metadata.modified()?.elapsed().unwrap_or_default();
        Ok(state_file::read(&fs::read(path)?, identity).map(|state| LoadedState { state, age }))
    };
    let (why, is_routine) = match load() {
        Ok(Ok(loaded)) => return loaded,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return LoadedState::default(),
        Ok(Err(why)) => (why.to_string(), why == Unusable::OtherBoot),
        Err(error) => (error.to_string(), false),
    };
    let aside = path.with_extension("unusable");
    match fs::rename(path, &aside) {
        Ok(()) if is_routine => tracing::info!(?path, why, ?aside, "{STATE_UNUSED}"),
        Ok(()) => tracing::warn!(?path, why, ?aside, "{STATE_UNUSED}"),
        Err(error) => tracing::warn!(?path, why, %error, "{STATE_UNUSED}; cannot set it aside"),
    }
    LoadedState::default()
}

/// The file is of no use after a reboot, so it need not reach the disk: there is no `fsync`.
fn save(path: &Path, identity: &Identity, state: &SavedState) -> io::Result<()> {
    let temporary = path.with_extension("new");
    let _ = fs::remove_file(&temporary);
    let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&temporary)?;
    // Unlike renaming over a file, an exchange does not make ext4 write it out at once.
    let result = state_file::write(file, identity, state).and_then(|()| {
        renameat_with(CWD, &temporary, CWD, path, RenameFlags::EXCHANGE)
            .or_else(|_| fs::rename(&temporary, path))
    });
    let _ = fs::remove_file(&temporary);
    result
}

/// Stops glibc from keeping the buffers of a large repair for the next one.
pub fn return_large_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a parameter of the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}

fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only hands unused pages back to the kernel.
    unsafe {
        libc::malloc_trim(0);
    }
}
