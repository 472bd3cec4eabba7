//! Where the control socket is. Its place is the state directory. While that cannot take it, as on a
//! full or read-only disk, it is in a spare folder under `/run`.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::net::UnixListener;
use xxhash_rust::xxh3::xxh3_64;

const SOCKET: &str = "control.sock";
const SPARE_FOLDERS: &str = "/run/nfmend";

/// Why a folder cannot hold the socket.
#[derive(Debug, thiserror::Error)]
pub enum FolderError {
    #[error(
        "another nfmend is already running with the state directory {0}; give this one its own \
         with --state-dir"
    )]
    Taken(PathBuf),
    #[error("cannot write to {0}: {1}; mend that, or choose another folder with --state-dir")]
    Unwritable(PathBuf, io::Error),
}

impl FolderError {
    /// Unlike a wrong path or user, a faulty disk is no reason to leave the node unguarded.
    fn is_disk_fault(&self) -> bool {
        let Self::Unwritable(_, error) = self else { return false };
        let code = error.raw_os_error();
        matches!(code, Some(libc::ENOSPC | libc::EDQUOT | libc::EROFS | libc::EIO | libc::EUCLEAN))
    }
}

/// The daemon's socket, which moves between the two folders as need be.
pub struct ControlSocket {
    state_dir: PathBuf,
    bound: Option<Bound>,
    /// Why it is not in the state directory.
    pub problem: Option<FolderError>,
}

impl ControlSocket {
    /// Also creates and locks the state directory.
    pub fn open(state_dir: &Path) -> Result<Self, FolderError> {
        let mut socket = Self { state_dir: state_dir.to_owned(), bound: None, problem: None };
        match Bound::new(state_dir) {
            Ok(bound) => socket.bound = Some(bound),
            Err(error) if error.is_disk_fault() => socket.use_spare(error),
            Err(error) => return Err(error),
        }
        Ok(socket)
    }

    /// Makes the socket again if it has gone, or is in the spare folder. True if the state directory
    /// has thereby come back. Blocks on the disk.
    pub fn renew(&mut self) -> bool {
        // Dropped first, since it may still hold the folder's lock.
        self.bound.take_if(|bound| !bound.is_in_place());
        if self.bound.is_some() && self.problem.is_none() {
            return false;
        }
        match Bound::new(&self.state_dir) {
            Ok(bound) => {
                self.remove_spare();
                (self.bound, self.problem) = (Some(bound), None);
                tracing::warn!(state_dir = ?self.state_dir, "made the control socket again");
            }
            Err(error) => self.use_spare(error),
        }
        self.problem.is_none()
    }

    fn use_spare(&mut self, error: FolderError) {
        if self.bound.is_none() {
            self.bound = Bound::new(&spare_folder(&self.state_dir)).ok();
        }
        if self.problem.is_none() {
            let commands_work = self.bound.is_some();
            tracing::warn!(%error, commands_work, "nothing can be saved; repairs go on");
        }
        self.problem = Some(error);
    }

    fn remove_spare(&mut self) {
        if let Some(spare) = self.bound.take_if(|bound| bound.folder != self.state_dir) {
            // What stays behind is only a socket that refuses connections.
            let _ = fs::remove_dir_all(&spare.folder);
        }
    }

    /// Never returns while neither folder holds the socket.
    pub async fn accept(&self) -> io::Result<tokio::net::UnixStream> {
        let Some(bound) = &self.bound else { return std::future::pending().await };
        Ok(bound.listener.accept().await?.0)
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        self.remove_spare();
    }
}

/// A socket in a folder that this daemon has locked.
struct Bound {
    folder: PathBuf,
    listener: UnixListener,
    inode: u64,
    _lock: File,
}

impl Bound {
    fn new(folder: &Path) -> Result<Self, FolderError> {
        let bound = Self::try_new(folder);
        let bound = bound.map_err(|error| FolderError::Unwritable(folder.into(), error))?;
        bound.ok_or_else(|| FolderError::Taken(folder.into()))
    }

    /// `None` if another daemon has locked the folder.
    fn try_new(folder: &Path) -> io::Result<Option<Self>> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let lock =
            File::options().append(true).create(true).mode(0o600).open(folder.join("lock"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => return Ok(None),
            locked => locked?,
        }
        let listener = listen(folder)?;
        let inode = folder.join(SOCKET).metadata()?.ino();
        Ok(Some(Self { folder: folder.to_owned(), listener, inode, _lock: lock }))
    }

    fn is_in_place(&self) -> bool {
        self.folder.join(SOCKET).metadata().is_ok_and(|file| file.ino() == self.inode)
    }
}

/// The caller holds the folder's lock, so a socket found there is a dead daemon's.
fn listen(folder: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(folder.join(SOCKET));
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    // The file takes its mode from the socket, so it is never open to others.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    with_address(folder, |address| Ok(net::bind(&socket, &SocketAddrUnix::new(address)?)?))?;
    net::listen(&socket, 128)?;
    UnixListener::from_std(socket.into())
}

/// The client's end. An error is the state directory's, not the spare folder's.
pub fn connect(state_dir: &Path) -> io::Result<UnixStream> {
    match connect_in(state_dir) {
        Err(error) if error.kind() != ErrorKind::PermissionDenied => {
            connect_in(&spare_folder(state_dir)).or(Err(error))
        }
        outcome => outcome,
    }
}

fn connect_in(folder: &Path) -> io::Result<UnixStream> {
    with_address(folder, |address| UnixStream::connect(address))
}

/// One for each state directory, since each network namespace may have its own daemon.
fn spare_folder(state_dir: &Path) -> PathBuf {
    let absolute = std::path::absolute(state_dir).unwrap_or_else(|_| state_dir.to_owned());
    let plain = PathBuf::from_iter(absolute.components());
    Path::new(SPARE_FOLDERS).join(format!("{:016x}", xxh3_64(plain.as_os_str().as_bytes())))
}

/// A socket's address holds only 107 bytes, so this names it through a descriptor of its folder.
fn with_address<T>(folder: &Path, act: impl FnOnce(&str) -> io::Result<T>) -> io::Result<T> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = rustix::fs::open(folder, flags, Mode::empty())?;
    act(&format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()))
}
