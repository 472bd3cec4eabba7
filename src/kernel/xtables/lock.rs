//! The xtables lock file: closed by every writer when it is done, and taken by nfmend to write.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, epoll, eventfd};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use rustix::io::Errno;

use super::waiter::{Stage, Waiter};
use crate::model::update::ApplyError;

/// The kernel merges equal events that follow each other, so a close can go uncounted. After this
/// long without any event, nobody is taken to have the file open.
const SILENCE: Duration = Duration::from_secs(1);

/// Watches and takes the xtables lock.
pub struct Lock {
    path: PathBuf,
    /// An epoll of `events`, `arrivals` and `grants`.
    wakeup: OwnedFd,
    events: Option<OwnedFd>,
    /// New files in its directory. They queue apart, since nearly all are other programs' in `/run`.
    arrivals: Option<OwnedFd>,
    grants: Arc<OwnedFd>,
    /// The watch is on the file itself: a bind-mounted one tells its directory nothing.
    watch: Option<i32>,
    opens: u64,
    closes: u64,
    heard_at: Instant,
    /// Kept open, since closing it would wake nfmend up.
    file: Option<Arc<File>>,
    waiter: Option<Waiter>,
    is_held: bool,
}

impl Lock {
    pub fn new(path: PathBuf) -> io::Result<Self> {
        let wakeup = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let grants = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let [events, arrivals] =
            [(); 2].map(|()| inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok());
        for source in events.iter().chain(&arrivals).chain([&grants]) {
            epoll::add(&wakeup, source, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        }
        if let Some(arrivals) = &arrivals {
            let directory = path.parent().filter(|parent| *parent != Path::new(""));
            let new_files = WatchFlags::CREATE | WatchFlags::MOVED_TO;
            // Without this watch, polling finds the file.
            let _ = inotify::add_watch(arrivals, directory.unwrap_or(Path::new(".")), new_files);
        }
        Ok(Self {
            path,
            wakeup,
            events,
            arrivals,
            grants: Arc::new(grants),
            watch: None,
            opens: 0,
            closes: 0,
            heard_at: Instant::now(),
            file: None,
            waiter: None,
            is_held: false,
        })
    }

    pub fn wakeup(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }

    /// Whether anyone may have let go of the lock since the last call.
    pub fn was_released(&mut self, now: Instant) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut arrived = false;
        if let Some(arrivals) = &self.arrivals {
            let mut reader = inotify::Reader::new(arrivals, &mut buffer);
            while reader.next().is_ok() {
                arrived = true;
            }
        }
        let Some(events) = &self.events else { return false };
        if now > self.heard_at + SILENCE {
            self.closes = self.closes.max(self.opens);
        }
        let mut reader = inotify::Reader::new(events, &mut buffer);
        let (before, mut is_unsure) = (self.closes, false);
        while let Ok(event) = reader.next() {
            let flags = event.events();
            if Some(event.wd()) != self.watch || flags.contains(ReadFlags::IGNORED) {
                is_unsure |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
            } else if flags.contains(ReadFlags::OPEN) {
                (self.opens, self.heard_at) = (self.opens + 1, now);
            } else {
                self.closes += 1;
                (self.opens, self.heard_at) = (self.opens.max(self.closes), now);
            }
            arrived = true;
        }
        if arrived || self.watch.is_none() {
            let watch = self.watch_file();
            is_unsure |= watch != std::mem::replace(&mut self.watch, watch);
        }
        if is_unsure {
            (self.opens, self.closes) = (self.opens + 2, self.closes + 2);
        }
        self.closes != before
    }

    /// The same watch as before, unless the path now leads to another file.
    fn watch_file(&self) -> Option<i32> {
        let uses = WatchFlags::OPEN | WatchFlags::CLOSE | WatchFlags::MASK_ADD;
        inotify::add_watch(self.events.as_ref()?, &self.path, uses).ok()
    }

    /// How many users of the lock had finished at the last `was_released`.
    pub fn finished(&self) -> u64 {
        self.closes
    }

    /// Whether at most one program has used the lock, beyond those that had `finished`.
    pub fn had_one_user_since(&self, finished: u64) -> bool {
        self.opens <= finished + 1 && self.is_undisturbed()
    }

    /// Whether it is certain that nobody has come for the lock or left it since `was_released`.
    pub fn is_undisturbed(&self) -> bool {
        let events = self.watch.and(self.events.as_ref());
        events.is_some_and(|events| rustix::io::ioctl_fionread(events) == Ok(0))
            && self.watch_file() == self.watch
    }

    /// Takes over the lock if a wait for it has just ended.
    pub fn was_granted(&mut self) -> bool {
        let _ = rustix::io::read(&self.grants, &mut [0; 8]);
        let Some(stage) = self.waiter.as_ref().map(Waiter::claim) else { return false };
        if stage != Stage::Waiting {
            (self.waiter, self.is_held) = (None, stage == Stage::Granted);
        }
        stage != Stage::Waiting
    }

    /// Takes the lock until `release`, or else queues for it. It never sleeps. A lock that comes
    /// free later is kept for `patience`, for `was_granted` to take over.
    pub fn take(&mut self, patience: Duration) -> Result<(), ApplyError> {
        self.was_granted();
        let outcome = self.try_or_queue(patience).map_err(|error| {
            format!("cannot take the xtables lock {}: {error}", self.path.display())
        });
        outcome.map_err(ApplyError::Whole)?;
        self.obstacle().map_or(Ok(()), |reason| Err(ApplyError::Locked(reason)))
    }

    fn try_or_queue(&mut self, patience: Duration) -> io::Result<()> {
        self.reopen()?;
        if let Some(waiter) = &mut self.waiter {
            waiter.ask_for_holder(Instant::now());
        } else if let Some(file) = &self.file {
            match flock(file, FlockOperation::NonBlockingLockExclusive) {
                Ok(()) => self.is_held = true,
                Err(Errno::AGAIN) => {
                    self.waiter = Some(Waiter::start(file, &self.grants, patience)?);
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    pub fn release(&mut self) {
        if std::mem::take(&mut self.is_held)
            && let Some(file) = &self.file
        {
            let _ = flock(file, FlockOperation::Unlock);
        }
    }

    /// Why a repair is waiting, if one is.
    pub fn obstacle(&self) -> Option<String> {
        let holder = self.waiter.as_ref()?.holder();
        Some(format!("the xtables lock {} is held by {holder}", self.path.display()))
    }

    fn reopen(&mut self) -> io::Result<()> {
        let identity = |metadata: std::fs::Metadata| (metadata.dev(), metadata.ino());
        let current = std::fs::metadata(&self.path).ok().map(identity);
        let opened = self.file.as_ref().and_then(|file| file.metadata().ok()).map(identity);
        if current.is_some() && current == opened {
            return Ok(());
        }
        self.release();
        self.waiter = None;
        let create = if current.is_none() { OFlags::CREATE } else { OFlags::empty() };
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | create;
        self.file = match rustix::fs::open(&self.path, flags, Mode::RUSR | Mode::WUSR) {
            Ok(fd) => Some(Arc::new(fd.into())),
            // Nobody holds a lock that does not exist.
            Err(_) if current.is_none() => None,
            Err(error) => return Err(error.into()),
        };
        // nfmend's own open is no writer's.
        self.closes += u64::from(current.is_some() && self.watch.is_some());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_the_lock_file_itself_counts_as_a_disturbance() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("xtables.lock");
        fs::write(&path, "").unwrap();
        let mut lock = Lock::new(path.clone()).unwrap();
        lock.was_released(Instant::now());

        fs::write(directory.path().join("sshd.pid"), "").unwrap();
        assert!(lock.is_undisturbed());
        fs::read(&path).unwrap();
        assert!(!lock.is_undisturbed());

        assert!(lock.was_released(Instant::now()));
        fs::rename(&path, directory.path().join("old")).unwrap();
        fs::write(&path, "").unwrap();
        assert!(!lock.is_undisturbed() && lock.was_released(Instant::now()));
    }
}
