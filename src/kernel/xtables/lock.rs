//! The xtables lock file: closed by every writer when it is done, and taken by nfmend to write.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{FlockOperation, Mode, OFlags, flock};
use rustix::io::Errno;

/// Long enough for a short `iptables` call. The end of a longer one is a wake-up anyway.
const LONGEST_WAIT: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_micros(250);

pub struct Lock {
    path: PathBuf,
    events: Option<OwnedFd>,
    /// The watch is on the file itself: a bind-mounted one tells its directory nothing.
    watch: Option<i32>,
    /// Kept open, since closing it would wake nfmend up.
    file: Option<File>,
}

pub struct Held<'a>(&'a Lock);

impl Held<'_> {
    /// Whether it is certain that nobody has let go of the lock since `was_released`.
    pub fn follows_no_writer(&self) -> bool {
        let events = self.0.events.as_ref().filter(|_| self.0.watch.is_some());
        events.is_some_and(|events| rustix::io::ioctl_fionread(events) == Ok(0))
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        if let Some(file) = &self.0.file {
            let _ = flock(file, FlockOperation::Unlock);
        }
    }
}

impl Lock {
    pub fn new(path: PathBuf) -> Self {
        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        if let Some(events) = &events {
            let directory = path.parent().filter(|parent| *parent != Path::new(""));
            let arrivals = WatchFlags::CREATE | WatchFlags::MOVED_TO;
            // Without this watch, polling finds the file.
            let _ = inotify::add_watch(events, directory.unwrap_or(Path::new(".")), arrivals);
        }
        Self { path, events, watch: None, file: None }
    }

    pub fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        self.events.as_ref().map(AsFd::as_fd)
    }

    /// Whether anyone may have let go of the lock since the last call.
    pub fn was_released(&mut self) -> bool {
        let Some(events) = &self.events else { return false };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(events, &mut buffer);
        let (mut released, mut arrived) = (false, false);
        while let Ok(event) = reader.next() {
            let lost = event.events().contains(ReadFlags::QUEUE_OVERFLOW);
            released |= lost || Some(event.wd()) == self.watch;
            arrived = true;
        }
        if arrived || self.watch.is_none() {
            let watch = inotify::add_watch(events, &self.path, WatchFlags::CLOSE).ok();
            released |= watch != std::mem::replace(&mut self.watch, watch);
        }
        released
    }

    /// Takes the lock, or says why not.
    pub fn take(&mut self) -> Result<Held<'_>, String> {
        let path = self.path.clone();
        let failed = |error| format!("cannot take the xtables lock {}: {error}", path.display());
        self.reopen().map_err(failed)?;
        let Some(file) = &self.file else { return Ok(Held(self)) };
        let deadline = Instant::now() + LONGEST_WAIT;
        loop {
            match flock(file, FlockOperation::NonBlockingLockExclusive) {
                Ok(()) => return Ok(Held(self)),
                Err(Errno::AGAIN) if Instant::now() < deadline => std::thread::sleep(RETRY),
                Err(Errno::AGAIN) => {
                    let by = holder(file).unwrap_or_else(|| "another program".into());
                    return Err(format!("the xtables lock {} is held by {by}", path.display()));
                }
                Err(error) => return Err(failed(error.into())),
            }
        }
    }

    fn reopen(&mut self) -> io::Result<()> {
        let identity = |metadata: std::fs::Metadata| (metadata.dev(), metadata.ino());
        let current = std::fs::metadata(&self.path).ok().map(identity);
        let opened = self.file.as_ref().and_then(|file| file.metadata().ok()).map(identity);
        if current.is_some() && current == opened {
            return Ok(());
        }
        let create = if current.is_none() { OFlags::CREATE } else { OFlags::empty() };
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | create;
        self.file = match rustix::fs::open(&self.path, flags, Mode::RUSR | Mode::WUSR) {
            Ok(fd) => Some(fd.into()),
            // Nobody holds a lock that does not exist.
            Err(_) if current.is_none() => None,
            Err(error) => return Err(error.into()),
        };
        Ok(())
    }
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
