//! Real interpreters, whose `nft` is a shell that tells its process id.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use super::*;
use crate::kernel::process::ProcessTracker;
use crate::kernel::testbed::in_namespace;
use crate::model::status::Attribution;
use crate::model::update::Writer;

/// The first write, which lasts until the test has named its writer.
const FIRST: &str = "nft -c 'echo $$; read go'";

struct Operation {
    child: Child,
    directory: TempDir,
    processes: ProcessTracker,
    writer_process: WriterProcess,
    since: Instant,
}

impl Operation {
    /// In `script`, FIRST stands for the first write. The last one is to create the file `done`.
    fn start(best: Attribution, interpreter: &str, script: &str) -> Self {
        let (directory, processes) = (TempDir::new().unwrap(), ProcessTracker::start_with(best));
        std::os::unix::fs::symlink("/bin/sh", directory.path().join("nft")).unwrap();
        fs::write(directory.path().join("script"), script.replace("FIRST", FIRST)).unwrap();
        let mut command = Command::new(interpreter);
        command.arg("script").current_dir(&directory).process_group(0);
        command.env("PATH", format!("{}:/usr/bin:/bin", directory.path().display()));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let Writer::Known(writer_process) = processes.writer(line.trim().parse().unwrap(), None)
        else {
            panic!("the writer of `{script}` is unknown");
        };
        Self { child, directory, processes, writer_process: *writer_process, since: Instant::now() }
    }

    /// Asks without a pause until the first `false`, and says whether the last write came before.
    fn finishes_before_idle(mut self) -> bool {
        assert!(self.processes.is_working(&self.writer_process, self.since));
        assert!(self.processes.is_tool_running(&self.writer_process));
        self.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        while self.processes.is_working(&self.writer_process, self.since) {
            assert!(self.since.elapsed() < Duration::from_secs(60), "it never came to rest");
        }
        assert!(!self.processes.is_tool_running(&self.writer_process));
        self.directory.path().join("done").exists()
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        let _ = self.child.wait();
    }
}

const SHELL: &str = "FIRST; for i in $(seq 100); do nft -c :; x=$(nft -c : | cat); done
    sleep 0.1; nft -c ': >done'; read rest";
const PERL: &str = "system q(FIRST; :); system 'nft -c :; :' for 1..100;
    system q(nft -c ': >done'); <STDIN>";
const PYTHON: &str = "import os\nos.system(\"FIRST; :\")
for _ in range(100): os.system('nft -c :; :')\nos.system(\"nft -c ': >done'\")\ninput()";

#[test]
fn a_script_works_without_a_gap_until_its_last_write() {
    let sleeper = "system 'nft', '-c', 'echo $$; read go'; sleep 1;
        select undef, undef, undef, 0.1;
        system 'nft', '-c', ': >done'; <STDIN>";
    let pauser = "import os, time\nos.system(\"FIRST; :\")\ntime.sleep(0.1)
os.system(\"nft -c ': >done'\")\ninput()";
    let nested = "sh -c \"nft -c 'echo \\$\\$; read go'; :\"; sleep 0.1; : >done; read rest";
    for best in [Attribution::Perf, Attribution::Proc] {
        for (interpreter, script) in [
            ("sh", SHELL),
            ("bash", SHELL),
            ("sh", nested),
            ("perl", PERL),
            ("perl", sleeper),
            ("python3", PYTHON),
            ("python3", pauser),
        ] {
            let done =
                in_namespace(|| Operation::start(best, interpreter, script).finishes_before_idle());
            assert!(done, "{best:?}: {interpreter}: {script}");
        }
    }
}

#[test]
fn a_lone_command_is_over_whatever_else_its_parent_does() {
    let prompt = "sleep 600 & sleep 0.3; FIRST; read rest";
    let harness = "import ctypes, os, subprocess, time\nos.system(\"FIRST; :\")
subprocess.Popen(['sleep', '600'])
subprocess.Popen(['unshare', '-n', 'sh', '-c', 'sleep 600; :'])
CLONE_NEWNET = 0x40000000\nctypes.CDLL(None).unshare(CLONE_NEWNET)\ntime.sleep(600)";
    for best in [Attribution::Perf, Attribution::Proc] {
        for (interpreter, script) in [("bash", prompt), ("python3", harness)] {
            assert!(!in_namespace(
                || Operation::start(best, interpreter, script).finishes_before_idle()
            ));
        }
    }
}
