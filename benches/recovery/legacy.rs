//! Reading and replacing the legacy `nat` table, independently of nfmend.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Instant;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, ipproto};

use crate::results::median;
use crate::support::Netns;

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const SET_REPLACE: i32 = 64;
const NAME: [u8; 32] = *b"nat\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

/// `struct ipt_getinfo`.
#[repr(C)]
#[derive(Default)]
struct Info {
    name: [u8; 32],
    valid_hooks: u32,
    hooks_and_underflows: [u32; 10],
    entries: u32,
    size: u32,
}

fn open(netns: &Netns) -> OwnedFd {
    let (family, flags) = (AddressFamily::INET, SocketFlags::CLOEXEC);
    let socket =
        netns.enter(|| net::socket_with(family, SocketType::RAW, flags, Some(ipproto::RAW)));
    socket.expect("a raw socket")
}

fn get<T: ?Sized>(socket: &OwnedFd, option: i32, value: &mut T) {
    let mut length = size_of_val(value) as libc::socklen_t;
    let value = (value as *mut T).cast();
    // SAFETY: the kernel writes at most `length` bytes, and both callers pass plain integers.
    let code = unsafe { libc::getsockopt(socket.as_raw_fd(), 0, option, value, &mut length) };
    assert_eq!(code, 0, "reading the nat table: {}", io::Error::last_os_error());
}

fn info(socket: &OwnedFd) -> Info {
    let mut info = Info { name: NAME, ..Info::default() };
    get(socket, GET_INFO, &mut info);
    info
}

fn read(socket: &OwnedFd) -> (Info, Vec<u8>) {
    let info = info(socket);
    let mut answer = [&NAME[..], &info.size.to_ne_bytes(), &[0; 4]].concat();
    let header = answer.len();
    answer.resize(header + info.size as usize, 0);
    get(socket, GET_ENTRIES, &mut answer[..]);
    answer.drain(..header);
    (info, answer)
}

/// The median time of one read, in milliseconds.
pub fn read_time(netns: &Netns) -> f64 {
    let socket = open(netns);
    let once = |_| {
        let start = Instant::now();
        read(&socket);
        start.elapsed().as_secs_f64() * 1e3
    };
    median(&(0..9).map(once).collect::<Vec<_>>())
}

/// The present table as a `struct ipt_replace`, ready to send.
pub struct Replacement {
    socket: OwnedFd,
    bytes: Vec<u8>,
    /// Where the kernel puts the counters of the table that it replaces.
    old_counters: Vec<[u64; 2]>,
}

impl Replacement {
    const OLD_COUNT: usize = 84;
    const OLD_COUNTERS: usize = 88;

    pub fn new(netns: &Netns) -> Self {
        let socket = open(netns);
        let (info, entries) = read(&socket);
        let words = [&[info.valid_hooks, info.entries, info.size][..], &info.hooks_and_underflows];
        let words: Vec<u8> = words.concat().into_iter().flat_map(u32::to_ne_bytes).collect();
        let bytes = [&NAME[..], &words, &[0; 12], &entries].concat();
        Self { socket, bytes, old_counters: Vec::new() }
    }

    pub fn send(&mut self) {
        let count = info(&self.socket).entries;
        self.old_counters.resize(count as usize, [0; 2]);
        let address = self.old_counters.as_mut_ptr() as u64;
        self.bytes[Self::OLD_COUNT..][..4].copy_from_slice(&count.to_ne_bytes());
        self.bytes[Self::OLD_COUNTERS..][..8].copy_from_slice(&address.to_ne_bytes());
        let (value, length) = (self.bytes.as_ptr().cast(), self.bytes.len() as libc::socklen_t);
        // SAFETY: the kernel reads `length` bytes, and writes the `count` counters that fit.
        let code =
            unsafe { libc::setsockopt(self.socket.as_raw_fd(), 0, SET_REPLACE, value, length) };
        assert_eq!(code, 0, "replacing the nat table: {}", io::Error::last_os_error());
    }
}
