//! A throwaway network namespace for tests that need the real kernel.

use std::cell::Cell;
use std::process::Command;

use rustix::thread::{UnshareFlags, unshare_unsafe};

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `test` on a thread in a new network namespace, which ends with it.
pub fn in_namespace<T: Send>(test: impl FnOnce() -> T + Send) -> T {
    let run = || {
        // SAFETY: only the network namespace is unshared, so every descriptor stays valid.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }
            .expect("kernel tests need root: run scripts/test");
        INSIDE.set(true);
        test()
    };
    std::thread::scope(|scope| scope.spawn(run).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Runs a shell script in the namespace and returns its output. Any failure panics.
pub fn sh(script: &str) -> String {
    assert!(INSIDE.get(), "sh() may only be called inside in_namespace()");
    let path = format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
    let output = Command::new("sh").args(["-ec", script]).env("PATH", path).output().expect("sh");
    assert!(
        output.status.success(),
        "`{script}` failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}
