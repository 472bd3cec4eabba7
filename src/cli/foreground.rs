//! Runs a command in this process's stead: same terminal, same streams, and the same signals.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};

use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, sigset_t};

const AWAITED: [i32; 8] = [SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGCHLD];

/// Waits for the command's end, and passes signals on to it meanwhile. The calling thread must be
/// the only one, or another would take the signals.
pub fn run(command: &mut Command) -> io::Result<ExitStatus> {
    // SAFETY: all zeros is a valid set, and the calls write only to these locals. Restoring
    // SIGCHLD's default installs no code; if the caller ignored it, there would be no status.
    let (awaited, inherited) = unsafe {
        let (mut awaited, mut inherited) = (std::mem::zeroed(), std::mem::zeroed());
        for signal in AWAITED {
            libc::sigaddset(&mut awaited, signal);
        }
        libc::signal(SIGCHLD, libc::SIG_DFL);
        libc::pthread_sigmask(libc::SIG_BLOCK, &awaited, &mut inherited);
        (awaited, inherited)
    };
    // SAFETY: the closure makes one system call, and allocates nothing.
    let child = unsafe { command.pre_exec(move || set_mask(&inherited)) }.spawn();
    let status = child.and_then(|child| relay_signals(child, &awaited));
    set_mask(&inherited)?;
    status
}

fn set_mask(mask: &sigset_t) -> io::Result<()> {
    // SAFETY: the call only reads the set.
    match unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, mask, std::ptr::null_mut()) } {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

fn relay_signals(mut child: Child, awaited: &sigset_t) -> io::Result<ExitStatus> {
    loop {
        // SAFETY: all zeros is a valid `siginfo_t`, which is all that the call writes to.
        let (signal, info) = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            (libc::sigwaitinfo(awaited, &mut info), info)
        };
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // The terminal sends Ctrl-C to the whole process group, so the command has it already.
        let is_from_keyboard =
            matches!(signal, SIGINT | SIGQUIT) && info.si_code == libc::SI_KERNEL;
        if signal > 0 && signal != SIGCHLD && !is_from_keyboard {
            // SAFETY: the call touches no memory. The child is not reaped, so the id is still its.
            unsafe { libc::kill(child.id() as libc::pid_t, signal) };
        }
    }
}
