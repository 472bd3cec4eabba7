//! Has the scheduler wake the repair thread promptly.

/// The shortest slice that the kernel allows.
const SLICE_NANOS: u64 = 100_000;

/// Asks for a short time slice, for this thread and those that it starts. From Linux 6.12 that lets
/// it preempt a running task when it wakes, needs no privilege, and changes no share of the CPU.
///
/// The standby must ask for the kernel's commit lock before the tool that flushed the rules exits,
/// which holds that lock until the rules are freed: about 140 ms at 30,000 rules.
pub fn request_short_slice() {
    let Ok(nice) = rustix::process::getpriority_process(None) else { return };
    // SAFETY: the call only reads this thread's policy.
    if unsafe { libc::sched_getscheduler(0) } != libc::SCHED_OTHER {
        return;
    }
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER as u32,
        sched_flags: 0,
        sched_nice: nice,
        sched_priority: 0,
        sched_runtime: SLICE_NANOS,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the kernel reads `size` bytes of `attributes`. If it refuses, nothing changes.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}
