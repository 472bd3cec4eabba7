//! One CPU's ring of fork, exec and exit records.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::record::{Event, Record, decode_perf};

/// Room for the lives of about 250 processes.
const MIN_RING_BYTES: usize = 64 << 10;
/// Few CPUs get larger rings, because a burst of processes is no smaller there.
const ALL_RINGS_BYTES: usize = 512 << 10;
const MAX_RECORD_BYTES: usize = 192;
/// Offsets of `data_head` and `data_tail` in the ring's first page.
const HEAD: usize = 1024;
const TAIL: usize = 1032;

const TYPE_SOFTWARE: u32 = 1;
const COUNT_NOTHING: u64 = 9;
const SAMPLE_TIME: u64 = 1 << 2;
const CLOSE_ON_EXEC: libc::c_ulong = 1 << 3;
/// exclude_kernel, exclude_hv, comm, task, watermark, sample_id_all, comm_exec, use_clockid.
const FLAGS: [u32; 8] = [5, 6, 9, 13, 14, 18, 24, 25];
/// Adds records of namespaces. It takes CAP_PERFMON, however lax `perf_event_paranoid` is.
const NAMESPACES: u32 = 28;

/// `perf_event_attr` as of Linux 4.1.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    kind: u32,
    size: u32,
    config: u64,
    period: u64,
    sample_type: u64,
    read_format: u64,
    flags: u64,
    wakeup_bytes: u32,
    unused: [u32; 10],
    clock: i32,
}

pub struct Ring {
    fd: OwnedFd,
    map: *mut u8,
    page: usize,
    size: usize,
}

// SAFETY: the mapping belongs to this value alone, and is read only through `&mut self`.
unsafe impl Send for Ring {}

impl Ring {
    pub fn open(cpu: u32, cpus: usize) -> io::Result<Self> {
        let size = (ALL_RINGS_BYTES / cpus.next_power_of_two()).max(MIN_RING_BYTES);
        Self::open_with(cpu, size, &[NAMESPACES]).or_else(|_| Self::open_with(cpu, size, &[]))
    }

    fn open_with(cpu: u32, size: usize, more_flags: &[u32]) -> io::Result<Self> {
        let bit = |n: &u32| if cfg!(target_endian = "big") { 1 << (63 - n) } else { 1u64 << n };
        let attributes = Attributes {
            kind: TYPE_SOFTWARE,
            size: size_of::<Attributes>() as u32,
            config: COUNT_NOTHING,
            sample_type: SAMPLE_TIME,
            flags: FLAGS.iter().chain(more_flags).map(bit).sum(),
            wakeup_bytes: 1,
            clock: libc::CLOCK_MONOTONIC,
            ..Attributes::default()
        };
        // SAFETY: the kernel only reads `attributes`, which is as long as its `size` says.
        let fd = unsafe {
            libc::syscall(libc::SYS_perf_event_open, &attributes, -1, cpu, -1, CLOSE_ON_EXEC)
        };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the call has just made this descriptor, and nothing else holds it.
        let fd = unsafe { OwnedFd::from_raw_fd(fd as RawFd) };
        let page = rustix::param::page_size();
        let size = size.max(page);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let map = unsafe { mmap(null_mut(), page + size, access, MapFlags::SHARED, &fd, 0) }?;
        Ok(Self { fd, map: map.cast(), page, size })
    }

    fn cursor(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: both cursors are aligned words in the first page, mapped while `self` lives.
        unsafe { AtomicU64::from_ptr(self.map.add(offset).cast()) }
    }

    pub fn drain(&mut self, records: &mut Vec<Record>) {
        let head = self.cursor(HEAD).load(Ordering::Acquire);
        let tail = self.cursor(TAIL).load(Ordering::Relaxed);
        if head == tail {
            return;
        }
        let length = (head.wrapping_sub(tail) as usize).min(self.size);
        let start = tail as usize % self.size;
        let before_wrap = length.min(self.size - start);
        let part = |start: usize, length: usize| {
            // SAFETY: inside the mapping, and the kernel leaves it alone until the tail moves.
            unsafe { std::slice::from_raw_parts(self.map.add(self.page + start), length) }
        };
        let bytes = [part(start, before_wrap), part(0, length - before_wrap)].concat();
        self.cursor(TAIL).store(head, Ordering::Release);
        decode_perf(&bytes, records);
        // The kernel tells of a loss only with this CPU's next record, which may be far off.
        if length + MAX_RECORD_BYTES > self.size {
            records.push(Record { time: 0, event: Event::Lost });
        }
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `open` made, and no borrow of it is left.
        let _ = unsafe { munmap(self.map.cast(), self.page + self.size) };
    }
}
