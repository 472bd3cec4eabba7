//! Has glibc hand back the memory that a large change or repair has used.

use std::time::{Duration, Instant};

/// Handing pages back takes milliseconds, and the next change has to fault them in again.
const MIN_INTERVAL: Duration = Duration::from_secs(10);

/// When free pages were last handed back, and whether the rules have changed since.
#[derive(Default)]
pub struct FreeMemory {
    returned_at: Option<Instant>,
    is_due: bool,
}

impl FreeMemory {
    /// Other threads may still be at work on a change, so the call after it counts as one too.
    pub fn tend(&mut self, has_changed: bool, now: Instant) {
        self.is_due |= has_changed;
        if self.is_due && self.returned_at.is_none_or(|at| now >= at + MIN_INTERVAL) {
            (self.returned_at, self.is_due) = (Some(now), has_changed);
            #[cfg(target_env = "gnu")]
            // SAFETY: it only hands unused pages back to the kernel.
            unsafe {
                libc::malloc_trim(0);
            }
        }
    }
}

/// Stops glibc from keeping the buffers of a large repair for the next one.
pub fn return_large_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a parameter of the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}
