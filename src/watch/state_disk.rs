//! Reads and writes the saved state: the file `state`, and `state.changes` beside a large one.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::Serialize;

use super::state_changes::{Base, Changes};
use super::state_file::{self, Identity, SavedState, SavedStore, Unusable};
use crate::guard::node::outages::SavedOutage;

const MAX_FILE_BYTES: u64 = 2 << 30;
const STATE_UNUSED: &str = "cannot use the saved state, so the live rules are taken as expected";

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

/// The files of one daemon.
pub struct StateDisk {
    path: PathBuf,
    identity: Identity,
    /// What this run last wrote to `state`.
    base: Option<Base>,
}

impl StateDisk {
    pub fn new(path: PathBuf) -> io::Result<Self> {
        Ok(Self { path, identity: identity()?, base: None })
    }

    fn changes_path(&self) -> PathBuf {
        self.path.with_extension("changes")
    }

    /// Reads the state, and sets it aside if it cannot be used.
    pub fn load(&self) -> LoadedState {
        let (why, is_routine) = match self.read() {
            Ok(Ok(loaded)) => return loaded,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return LoadedState::default(),
            Ok(Err(why)) => (why.to_string(), why == Unusable::OtherBoot),
            Err(error) => (error.to_string(), false),
        };
        let (path, aside) = (&self.path, self.path.with_extension("unusable"));
        let outages = read_bounded(path).ok().flatten().and_then(|it| state_file::outages(&it));
        match fs::rename(path, &aside) {
            Ok(()) if is_routine => tracing::info!(?path, why, ?aside, "{STATE_UNUSED}"),
            Ok(()) => tracing::warn!(?path, why, ?aside, "{STATE_UNUSED}"),
            Err(error) => tracing::warn!(?path, why, %error, "{STATE_UNUSED}; cannot set it aside"),
        }
        let state = SavedState { outages: outages.unwrap_or_default(), ..SavedState::default() };
        LoadedState { state, age: Duration::ZERO }
    }

    fn read(&self) -> io::Result<Result<LoadedState, Unusable>> {
        let Some(bytes) = read_bounded(&self.path)? else { return Ok(Err(Unusable::NotOurs)) };
        let age = fs::metadata(&self.path)?.modified()?.elapsed().unwrap_or_default();
        let mut state = match state_file::read(&bytes, &self.identity) {
            Ok(state) => state,
            Err(why) => return Ok(Err(why)),
        };
        // Without its changes the state is merely older, and the commits since count as missed.
        if let Ok(Some(later)) = read_bounded(&self.changes_path())
            && let Ok(changes) = state_file::read_current::<Changes>(&later, &self.identity)
        {
            changes.apply(&mut state, state_file::checksum(&bytes));
        }
        Ok(Ok(LoadedState { state, age }))
    }

    /// Writes only what differs from the last whole state, while that is little.
    pub fn save(&mut self, mut state: SavedState) -> io::Result<()> {
        let Some(changes) = self.base.as_ref().and_then(|base| base.changes(&mut state)) else {
            return self.save_whole(state);
        };
        self.replace(&self.changes_path(), &changes)?;
        self.touch()
    }

    pub fn save_whole(&mut self, mut state: SavedState) -> io::Result<()> {
        self.base = None;
        let checksum = self.replace(&self.path, &state)?;
        self.base = Some(Base::new(&mut state, checksum));
        let _ = fs::remove_file(self.changes_path());
        Ok(())
    }

    /// Dates the state to now. If its file has gone, the next save is a whole one.
    pub fn touch(&mut self) -> io::Result<()> {
        let touched = File::open(&self.path).and_then(|file| file.set_modified(SystemTime::now()));
        touched.inspect_err(|_| self.base = None)
    }

    /// The files are of no use after a reboot, so they need not reach the disk: there is no `fsync`.
    fn replace(&self, path: &Path, content: &impl Serialize) -> io::Result<u64> {
        let temporary = self.path.with_extension("new");
        let _ = fs::remove_file(&temporary);
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&temporary)?;
        // Unlike renaming over a file, an exchange does not make ext4 write it out at once.
        let result = state_file::write(file, &self.identity, content).and_then(|checksum| {
            renameat_with(CWD, &temporary, CWD, path, RenameFlags::EXCHANGE)
                .or_else(|_| fs::rename(&temporary, path))?;
            Ok(checksum)
        });
        let _ = fs::remove_file(&temporary);
        result
    }
}

/// `None` for what nfmend cannot have written.
fn read_bounded(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let metadata = fs::metadata(path)?;
    (metadata.is_file() && metadata.len() <= MAX_FILE_BYTES).then(|| fs::read(path)).transpose()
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

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::guard::Saved;
    use crate::model::key::{Backend, Family, Kind, Scope};
    use crate::model::object::{Item, Object, Ruleset};

    /// One chain of ten rules for each number. `version` is in the rules of the first.
    fn state(chains: std::ops::Range<usize>, version: u8) -> SavedState {
        let scope = Scope::new(Backend::IptablesNft, Family::Ipv4, "nat");
        let mut guard = Saved::default();
        for number in chains.clone() {
            let body = [if number == chains.start { version } else { 0 }; 100];
            let chain = Object { items: vec![Item::rule(1, &body); 10], ..Object::default() };
            guard
                .live_mut()
                .insert(scope.key(Kind::Chain, number.to_string().as_str()), Arc::new(chain));
        }
        let (name, generation) = ("nf_tables".into(), Some(version.into()));
        let store = SavedStore { name, generation, guard, volatile_sets: Default::default() };
        SavedState { stores: vec![store], ..SavedState::default() }
    }

    fn content(mut state: SavedState) -> (Option<u32>, Ruleset) {
        let store = &mut state.stores[0];
        (store.generation, store.guard.live_mut().clone())
    }

    #[test]
    fn a_small_change_to_a_large_state_is_a_small_write() {
        let dir = tempfile::tempdir().unwrap();
        let mut disk = StateDisk::new(dir.path().join("state")).unwrap();
        disk.save(state(0..1000, 1)).unwrap();
        let whole = fs::read(&disk.path).unwrap();

        for (chains, version) in [(0..1000, 2), (5..1003, 3), (0..1000, 1)] {
            disk.save(state(chains.clone(), version)).unwrap();
            assert_eq!(content(disk.load().state), content(state(chains, version)));
            assert!(fs::read(&disk.path).unwrap() == whole);
            assert!(fs::read(disk.changes_path()).unwrap().len() < whole.len() / 100);
        }

        let stale = fs::read(disk.changes_path()).unwrap();
        disk.save(state(500..1500, 4)).unwrap();
        assert!(!disk.changes_path().exists());
        // As after a crash between writing the one file and removing the other.
        fs::write(disk.changes_path(), stale).unwrap();
        assert_eq!(content(disk.load().state), content(state(500..1500, 4)));
    }
}
