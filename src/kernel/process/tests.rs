//! Real processes under borrowed names.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use super::*;
use crate::kernel::testbed::in_namespace;

/// `kube-proxy` is a shell, `nft` exits at once and `iptables` sleeps.
struct Stage(TempDir);

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = (self.0.kill(), self.0.wait());
    }
}

impl Stage {
    fn new() -> Self {
        let dir = TempDir::new().unwrap();
        for (name, real) in [("kube-proxy", "sh"), ("nft", "true"), ("iptables", "cat")] {
            std::os::unix::fs::symlink(format!("/bin/{real}"), dir.path().join(name)).unwrap();
        }
        Self(dir)
    }

    /// Runs `words` until it has printed a number, which is returned.
    fn run(&self, words: &[&str]) -> (Running, u32) {
        let path = format!("{}:/usr/bin:/bin", self.0.path().display());
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).env("PATH", path).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = Running(command.spawn().unwrap());
        let mut line = String::new();
        BufReader::new(child.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        (child, line.trim().parse().unwrap())
    }
}

fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "it never happened");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn known(writer: Writer) -> Option<WriterProcess> {
    if let Writer::Known(writer_process) = writer { Some(*writer_process) } else { None }
}

fn proxy() -> Owner {
    Owner { name: KUBE_PROXY.into(), writers: vec![KUBE_PROXY.into()], ..Owner::default() }
}

#[test]
fn a_writer_is_named_after_it_and_its_parent_have_gone() {
    in_namespace(|| {
        let (stage, processes) = (Stage::new(), ProcessTracker::start());
        assert_eq!(processes.attribution(), Attribution::Perf);
        for (tool, program) in [("env nice nft", "kube-proxy"), ("sh -c 'exec nft'", "sh")] {
            for _ in 0..25 {
                let since = Instant::now();
                let (parent, pid) =
                    stage.run(&["kube-proxy", "-c", &format!("{tool} & wait; echo $!")]);
                let parent_pid = parent.0.id();
                drop(parent);
                let writer_process = known(processes.writer(pid, Some(b"nft"))).unwrap();
                assert_eq!(
                    (writer_process.tool.pid, &*writer_process.program.name),
                    (pid, program)
                );
                let proxy = if program == "sh" {
                    writer_process.parent.unwrap()
                } else {
                    writer_process.program
                };
                assert_eq!(proxy.pid, parent_pid);
                let found = processes.writers_since(since, &|process| process.pid == pid);
                assert_eq!(found.unwrap()[0].program.name, program);
                let later = processes.writers_since(Instant::now(), &|process| process.pid == pid);
                assert_eq!(later, Some(Vec::new()));
            }
        }
    });
}

#[test]
fn a_tool_in_another_namespace_is_no_candidate_however_brief() {
    in_namespace(|| {
        let (stage, processes) = (Stage::new(), ProcessTracker::start());
        for (tool, candidates) in
            [("nft", 1), ("unshare -n nft", 0), ("unshare -n timeout 9 nft", 0)]
        {
            // Holding the state keeps `/proc` from being asked in time.
            let (since, held) = (Instant::now(), processes.0.current());
            stage.run(&["kube-proxy", "-c", &format!("{tool}; echo 0")]);
            drop(held);
            let found = processes.writers_since(since, &|process| process.name == "nft");
            assert_eq!(found.unwrap().len(), candidates, "{tool}");
        }
    });
}

#[test]
fn a_process_older_than_the_records_keeps_its_namespace_until_it_moves() {
    in_namespace(|| {
        let stage = Stage::new();
        let here = format!("/proc/{}/ns/net", rustix::thread::gettid().as_raw_nonzero());
        for (tool, candidates) in [("nft".into(), 0), (format!("nsenter --net={here} nft"), 1)] {
            let script = format!("echo 0; read _; exec {tool}");
            let (mut shell, _) = stage.run(&["unshare", "-n", "kube-proxy", "-c", &script]);
            let (pid, processes) = (shell.0.id(), ProcessTracker::start());
            eventually(|| processes.0.current().table.get(pid)?.read_network());
            // Holding the state keeps `/proc` from being asked in time.
            let (since, held) = (Instant::now(), processes.0.current());
            drop(shell.0.stdin.take());
            assert!(shell.0.wait().unwrap().success());
            drop(held);
            let found = processes.writers_since(since, &|process| process.pid == pid);
            assert_eq!(found.unwrap().len(), candidates, "{tool}");
        }
    });
}

#[test]
fn a_thread_speaks_for_its_process_and_so_does_a_tool_that_it_starts() {
    in_namespace(|| {
        let (stage, processes) = (Stage::new(), ProcessTracker::start());
        let old_thread = rustix::thread::gettid().as_raw_pid() as u32;
        let (thread, tool) = std::thread::spawn(move || {
            let mut tool = Command::new(stage.0.path().join("nft")).spawn().unwrap();
            tool.wait().unwrap();
            (rustix::thread::gettid().as_raw_pid() as u32, tool.id())
        })
        .join()
        .unwrap();
        for tid in [old_thread, thread, tool] {
            assert_eq!(known(processes.writer(tid, None)).unwrap().program.pid, std::process::id());
        }
    });
}

#[test]
fn a_living_tool_has_its_command_line_with_records_and_without() {
    for best in [Attribution::Perf, Attribution::Proc] {
        in_namespace(move || {
            let (stage, processes) = (Stage::new(), ProcessTracker::start_with(best));
            let script = "exec 3<&0; iptables - <&3 & echo $!; wait";
            let (parent, pid) = stage.run(&["kube-proxy", "-c", script]);
            let writer_process = eventually(|| {
                known(processes.writer(pid, Some(b"iptables"))).filter(|writer_process| {
                    writer_process.tool.cmdline.is_some() && writer_process.program.exe.is_some()
                })
            });
            assert_eq!(writer_process.tool.cmdline.unwrap(), "iptables -");
            assert_eq!(writer_process.program.pid, parent.0.id());
            assert_eq!(processes.writer(pid, Some(b"nft")), Writer::Unknown(Some("nft".into())));
        });
    }
}

#[test]
fn an_orphan_that_kube_proxy_inherits_is_not_its_tool() {
    in_namespace(|| {
        let (stage, recording) = (Stage::new(), ProcessTracker::start());
        let script = "exec 3<&0; setsid sh -c 'iptables - <&3 &'; echo 0; read _";
        let (outer, _) = stage.run(&["unshare", "-pf", "--kill-child", "kube-proxy", "-c", script]);
        let child_of = |pid: u32| -> Option<u32> {
            let is_child = |other: &u32| {
                let status = std::fs::read_to_string(format!("/proc/{other}/status"));
                status.is_ok_and(|text| text.contains(&format!("\nPPid:\t{pid}\n")))
            };
            procfs::pids().into_iter().find(is_child)
        };
        let orphan = eventually(|| child_of(child_of(outer.0.id())?));
        let writer_process = eventually(|| known(recording.writer(orphan, Some(b"iptables"))));
        assert_eq!(writer_process.program.name, "sh");
        for late in [ProcessTracker::start(), ProcessTracker::start_with(Attribution::Proc)] {
            assert_eq!(known(late.writer(orphan, Some(b"iptables"))), None);
        }
    });
}

#[test]
fn an_overflowing_ring_is_noticed_and_recovered_from() {
    in_namespace(|| {
        let (stage, processes) = (Stage::new(), ProcessTracker::start());
        let (_proxy, _) = stage.run(&["kube-proxy", "-c", "echo 0; read _"]);
        let running =
            eventually(|| Some(processes.presence(&proxy())).filter(|p| *p != Presence::Gone));
        let since = Instant::now();
        let (held, mut one_cpu) = (processes.0.current(), rustix::thread::CpuSet::new());
        one_cpu.set(rustix::thread::sched_getcpu());
        rustix::thread::sched_setaffinity(None, &one_cpu).unwrap();
        (0..6000).for_each(|_| std::thread::spawn(|| ()).join().unwrap());
        drop(held);
        assert_eq!(processes.presence(&proxy()), running);
        assert_eq!(processes.writers_since(since, &|_| false), None);
        eventually(|| processes.writers_since(Instant::now(), &|_| false));
        assert_eq!(processes.presence(&proxy()), running);
    });
}

#[test]
fn only_a_resident_of_this_namespace_is_present() {
    in_namespace(|| {
        let stage = Stage::new();
        let wait = "echo 0; read _";
        let _elsewhere = stage.run(&["unshare", "-n", "kube-proxy", "-c", wait]);
        let _cleanup = stage.run(&["kube-proxy", "-c", wait, "--cleanup"]);
        let processes = ProcessTracker::start();
        assert_eq!(processes.presence(&proxy()), Presence::Gone);

        let before = Instant::now();
        let (mut resident, _) = stage.run(&["kube-proxy", "-c", wait]);
        let running =
            eventually(|| Some(processes.presence(&proxy())).filter(|p| *p != Presence::Gone));
        assert!(matches!(running, Presence::Running { since } if since >= before));
        assert_ne!(ProcessTracker::start().presence(&proxy()), Presence::Gone);

        // Killed but not yet waited for: a zombie.
        resident.0.kill().unwrap();
        eventually(|| (processes.presence(&proxy()) == Presence::Gone).then_some(()));
        assert_eq!(ProcessTracker::start().presence(&proxy()), Presence::Gone);
    });
}

#[test]
fn k3s_is_kube_proxy_only_while_it_listens_as_one() {
    in_namespace(|| {
        let (stage, processes) = (Stage::new(), ProcessTracker::start());
        let owners = crate::config::Settings::default().all_owners();
        let runs = |name: &str| {
            processes.presence(owners.iter().find(|o| o.name == name).unwrap()) != Presence::Gone
        };
        // With `--log`, k3s starts itself anew through /proc/self/exe.
        let k3s = stage.0.path().join("k3s").display().to_string();
        crate::kernel::testbed::sh(&format!("cp /usr/bin/perl {k3s}"));
        let script = "use IO::Socket::INET; $| = 1; print qq(0\\n); <STDIN>;
            $metrics = IO::Socket::INET->new(Listen => 1, LocalPort => 10249); <STDIN>";
        let (mut node, _) =
            stage.run(&[&k3s, "-e", "exec '/proc/self/exe', '-e', $ARGV[0]", script]);
        eventually(|| runs("kubelet").then_some(()));
        assert!(!runs(KUBE_PROXY));
        let _ebpf_proxy = TcpListener::bind("0.0.0.0:10256").unwrap();
        assert!(!runs(KUBE_PROXY));

        writeln!(node.0.stdin.as_mut().unwrap()).unwrap();
        eventually(|| runs(KUBE_PROXY).then_some(()));
        drop(node);
        assert!(!runs(KUBE_PROXY) && !runs("kubelet"));
    });
}

#[test]
fn in_isolation_a_listening_socket_is_the_sign_of_life() {
    in_namespace(|| {
        let first = TcpListener::bind("0.0.0.0:10256").unwrap();
        let started = Instant::now();
        let processes = ProcessTracker::start_with(Attribution::Evidence);
        assert_eq!(processes.attribution(), Attribution::Evidence);
        assert_eq!(processes.writer(std::process::id(), None), Writer::Unknown(None));
        assert!(
            matches!(processes.presence(&proxy()), Presence::Running { since } if since < started)
        );
        assert_eq!(processes.presence(&Owner::default()), Presence::Gone);

        drop(first);
        // Another test's fork holds the socket until its exec.
        let second = eventually(|| TcpListener::bind("[::]:10256").ok());
        assert!(
            matches!(processes.presence(&proxy()), Presence::Running { since } if since > started)
        );
        drop(second);
        eventually(|| (processes.presence(&proxy()) == Presence::Gone).then_some(()));
    });
}

#[test]
fn the_connector_gives_way_to_proc_inside_a_network_namespace() {
    in_namespace(|| {
        assert_eq!(
            ProcessTracker::start_with(Attribution::Connector).attribution(),
            Attribution::Proc
        );
    });
}

#[test]
fn random_bytes_do_not_panic() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let mut byte = || [0, 0, 0, 2, 3, 4, 7, 16, 24, 48, rng.u8(..)][rng.usize(..11)];
        fuzz(&std::iter::repeat_with(&mut byte).take(96).collect::<Vec<_>>());
    }
}

#[test]
fn a_zombie_is_not_listed_as_running() {
    use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
    let mut child = std::process::Command::new("true").spawn().unwrap();
    let leave_unreaped = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
    waitid(WaitId::Pid(Pid::from_child(&child)), leave_unreaped).unwrap();
    let listed = super::procfs::list(&[child.id(), std::process::id()]);
    child.wait().unwrap();
    let pids: Vec<_> = listed.iter().map(|(image, _)| image.who.pid).collect();
    assert_eq!(pids, [std::process::id()]);
}
