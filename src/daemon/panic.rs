//! Ends the daemon when any thread panics. Without one of its workers it would look healthy while
//! it no longer saved its state or reported; systemd or kubelet starts a whole one instead.

use std::thread;

use crate::report::log;

/// From now on a panic is logged, and the process exits with status 2.
pub fn exit_on_any() {
    std::panic::set_hook(Box::new(|panic| {
        let thread = thread::current();
        log::last_error(&format!("exiting: thread {} {panic}", thread.name().unwrap_or("unnamed")));
        std::process::exit(2);
    }));
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    const IN_CHILD: &str = "NFMEND_TEST_PANIC";

    /// The hook is the whole process's, so the test runs itself again as a child.
    #[test]
    fn a_panic_in_a_worker_is_logged_and_ends_the_process() {
        if std::env::var_os(IN_CHILD).is_some() {
            log::start(None).unwrap();
            exit_on_any();
            let worker = thread::Builder::new().name("saver".into()).spawn(|| panic!("on purpose"));
            // As in the daemon, nobody looks at how the worker ended.
            return drop(worker.unwrap().join());
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", thread::current().name().unwrap()]).env(IN_CHILD, "1");
        let output = child.output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "{log}");
        assert!(log.contains("thread saver panicked") && log.contains("on purpose"), "{log}");
    }
}
