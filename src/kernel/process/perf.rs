//! One CPU's ring of fork, exec and exit records.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};

use perf_event_open_sys::bindings::{
    PERF_COUNT_SW_DUMMY, PERF_FLAG_FD_CLOEXEC, PERF_SAMPLE_TIME, PERF_TYPE_SOFTWARE,
    perf_event_attr, perf_event_mmap_page,
};
use perf_event_open_sys::perf_event_open;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use super::record::{Event, Record, decode_perf};

/// Room for the lives of about 250 processes.
const MIN_RING_BYTES: usize = 64 << 10;
/// Few CPUs get larger rings, because a burst of processes is no smaller there.
const ALL_RINGS_BYTES: usize = 512 << 10;
const MAX_RECORD_BYTES: usize = 192;
const HEAD: usize = offset_of!(perf_event_mmap_page, data_head);
const TAIL: usize = offset_of!(perf_event_mmap_page, data_tail);

/// A perf event and its mapped buffer.
pub struct Ring {
    fd: OwnedFd,
    map: *mut u8,
    page: usize,
    size: usize,
    pub has_namespaces: bool,
}

// SAFETY: the mapping belongs to this value alone, and is read only through `&mut self`.
unsafe impl Send for Ring {}

impl Ring {
    pub fn open(cpu: u32, cpus: usize) -> io::Result<Self> {
        let size = (ALL_RINGS_BYTES / cpus.next_power_of_two()).max(MIN_RING_BYTES);
        // Records of namespaces take CAP_PERFMON, however lax `perf_event_paranoid` is.
        Self::open_with(cpu, size, true).or_else(|_| Self::open_with(cpu, size, false))
    }

    fn open_with(cpu: u32, size: usize, has_namespaces: bool) -> io::Result<Self> {
        let mut attributes = perf_event_attr {
            type_: PERF_TYPE_SOFTWARE,
            size: size_of::<perf_event_attr>() as u32,
            config: PERF_COUNT_SW_DUMMY.into(),
            sample_type: PERF_SAMPLE_TIME.into(),
            clockid: libc::CLOCK_MONOTONIC,
            ..perf_event_attr::default()
        };
        attributes.__bindgen_anon_2.wakeup_watermark = 1;
        attributes.set_exclude_kernel(1);
        attributes.set_exclude_hv(1);
        attributes.set_comm(1);
        attributes.set_comm_exec(1);
        attributes.set_task(1);
        attributes.set_namespaces(has_namespaces.into());
        attributes.set_watermark(1);
        attributes.set_sample_id_all(1);
        attributes.set_use_clockid(1);
        // SAFETY: `attributes` is as long as its `size` says.
        let fd = unsafe {
            perf_event_open(&mut attributes, -1, cpu as i32, -1, PERF_FLAG_FD_CLOEXEC.into())
        };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the call has just made this descriptor, and nothing else holds it.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        let page = rustix::param::page_size();
        let size = size.max(page);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let map = unsafe { mmap(null_mut(), page + size, access, MapFlags::SHARED, &fd, 0) }?;
        Ok(Self { fd, map: map.cast(), page, size, has_namespaces })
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
