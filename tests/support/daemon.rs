//! The nfmend binary under test.

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::SystemTime;

use serde_json::Value;

use super::cluster::Cluster;
use super::http::Metrics;
use super::netns::Netns;
use super::node::NODE_NAME;
use super::process::{Output, Process, read_lossy, rss_bytes};
use super::wait::{eventually, holds_for, within};

pub const HTTP_PORT: u16 = 10293;
/// The longest that nfmend takes to act on a change: a poll or a wait for its writer, then the
/// journal. With the API it may also undo an unknown writer's change after 3 s.
const MAX_REACTION_SECONDS: f64 = 1.5;
const MAX_REACTION_SECONDS_WITH_API: f64 = 4.5;
/// As in the systemd unit. At the usual priority, other tests' API servers keep nfmend waiting.
const NICE: i8 = -10;

pub fn binary() -> String {
    std::env::var("NFMEND_BIN").unwrap_or_else(|_| env!("CARGO_BIN_EXE_nfmend").into())
}

impl Netns {
    /// Runs one nfmend command to its end, with this node's state directory.
    #[track_caller]
    pub fn nfmend(&self, args: &[&str]) -> Output {
        self.try_run(&[&[binary().as_str()], args].concat())
    }

    pub fn state_dir(&self) -> PathBuf {
        self.dir().join("state")
    }
}

/// How to start `nfmend run`.
#[derive(Clone)]
pub struct Launch {
    netns: Netns,
    nice: i8,
    wrapper: Vec<String>,
    args: Vec<String>,
    env: Vec<(String, String)>,
}

impl Launch {
    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|&arg| arg.into()));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Words before the binary, such as `unshare --pid --fork`.
    pub fn wrapper(mut self, words: &[&str]) -> Self {
        self.wrapper.extend(words.iter().map(|&word| word.into()));
        self
    }

    /// With no more claim to the processor than the benchmark's other contenders.
    pub fn at_usual_priority(self) -> Self {
        Self { nice: 0, ..self }
    }

    /// As in a pod without `hostPID`: it can name no writer.
    pub fn in_pid_namespace(self) -> Self {
        self.wrapper(&["unshare", "--pid", "--fork", "--mount-proc"])
    }

    /// Writes `config.toml` in the node's directory, and uses it.
    pub fn config(self, toml: &str) -> Self {
        let path = self.netns.write("config.toml", toml);
        self.args(&["--config", &path.to_string_lossy()])
    }

    /// Uses the API, with only the rights of `system:node-proxier`.
    pub fn api(self, cluster: &Cluster) -> Self {
        let launch = self.env("NODE_NAME", NODE_NAME).env("NFMEND_NODE_NAME", NODE_NAME);
        launch.args(&["--kubeconfig", &cluster.kubeconfig()])
    }

    /// Does not wait for it to be ready.
    pub fn spawn(&self) -> Daemon {
        let nice = vec!["nice".into(), format!("--adjustment={}", self.nice)];
        let argv =
            [nice, self.wrapper.clone(), vec![binary(), "run".into()], self.args.clone()].concat();
        let mut command = self.netns.command(&argv);
        command.envs(self.env.iter().cloned());
        let mut process = self.netns.spawn_command("nfmend", command);
        process.lines_on_failure = 30;
        Daemon { process, netns: self.netns.clone(), argv, journal: Mutex::default() }
    }

    #[track_caller]
    pub fn start(&self) -> Daemon {
        let mut daemon = self.spawn();
        daemon.wait_ready();
        daemon
    }
}

/// Dereferences to its [`Process`], for the log and signals. Dropping it is a `kill -9`.
pub struct Daemon {
    process: Process,
    netns: Netns,
    argv: Vec<String>,
    journal: Mutex<Journal>,
}

/// The incidents as last printed, so that a wait for the next one starts no process meanwhile.
#[derive(Default)]
struct Journal {
    /// The file's length and the time of its last write, from before it was read.
    version: Option<(u64, SystemTime)>,
    incidents: Vec<Value>,
}

impl Daemon {
    /// With no flags or config, and ready.
    #[track_caller]
    pub fn start(netns: &Netns) -> Self {
        Self::on(netns).start()
    }

    pub fn on(netns: &Netns) -> Launch {
        Launch {
            netns: netns.clone(),
            nice: NICE,
            wrapper: Vec::new(),
            args: Vec::new(),
            env: Vec::new(),
        }
    }

    #[track_caller]
    pub fn wait_ready(&mut self) {
        within(120.0, "nfmend to be ready", || {
            assert_eq!(self.process.exited(), None, "nfmend ended");
            match self.netns.http(HTTP_PORT, "/readyz") {
                Ok((200, _)) => Ok(()),
                other => Err(format!("{other:?}")),
            }
        });
    }

    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        let (status, text) = self.netns.http(HTTP_PORT, "/metrics").expect("nfmend's metrics");
        assert_eq!(status, 200, "{text}");
        Metrics(text)
    }

    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.metrics().sum(name, labels)
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        let output = self.netns.nfmend(&["status", "--json"]);
        serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("status gave {output:?}"))
    }

    /// The entry of `status` for one owner and back end, or null.
    #[track_caller]
    pub fn owner(&self, owner: &str, backend: &str) -> Value {
        let status = self.status();
        let mut owners = status["owners"].as_array().expect("a list of owners").iter();
        let entry = owners.find(|entry| entry["owner"] == owner && entry["backend"] == backend);
        entry.cloned().unwrap_or_default()
    }

    /// The whole journal, oldest first; it includes earlier daemons on this node.
    #[track_caller]
    pub fn incidents(&self) -> Vec<Value> {
        let file = self.netns.state_dir().join("incidents.jsonl").metadata();
        let version = file.and_then(|file| Ok((file.len(), file.modified()?))).ok();
        let mut journal = self.journal.lock().expect("a lock");
        if version.is_none() || version != journal.version {
            let text = self.netns.nfmend(&["incidents", "--json"]).expect("nfmend incidents");
            let incidents = text.lines().map(|line| serde_json::from_str(line).expect(line));
            *journal = Journal { version, incidents: incidents.collect() };
        }
        journal.incidents.clone()
    }

    /// The first incident, after the first `skip`, that `wanted` picks.
    #[track_caller]
    pub fn wait_for_incident(&self, skip: usize, wanted: impl Fn(&Value) -> bool) -> Value {
        eventually("an incident", || {
            let later = self.incidents().into_iter().skip(skip).collect::<Vec<_>>();
            later
                .iter()
                .find(|&one| wanted(one))
                .cloned()
                .ok_or_else(|| Value::from(later).to_string())
        })
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        super::wait_until(&format!("{text:?} in nfmend's log"), || self.log().contains(text));
    }

    /// `kill -9`, also behind a wrapper. Returns once another daemon can start.
    #[track_caller]
    pub fn crash(self) {
        let (netns, tasks) = (self.netns.clone(), format!("/proc/{}/task", self.own_pid()));
        drop(self);
        // The last thread to end closes the lock and the port.
        super::wait_until("nfmend to end", || {
            let threads = std::fs::read_dir(&tasks).map_or(0, Iterator::count);
            threads <= 1 && netns.http(HTTP_PORT, "/healthz").is_err()
        });
    }

    /// The memory of nfmend itself, also behind a wrapper that forks.
    pub fn rss_bytes(&self) -> u64 {
        rss_bytes(self.own_pid())
    }

    fn own_pid(&self) -> u32 {
        let pid = self.pid();
        if !self.argv.iter().any(|word| word == "--fork") {
            return pid;
        }
        let children = read_lossy(format!("/proc/{pid}/task/{pid}/children").as_ref());
        children.trim().parse().expect("the wrapper's one child")
    }

    /// Shows that nfmend leaves `condition` true: from when it has read the kernel until any
    /// reaction to what it read is due.
    #[track_caller]
    pub fn never_breaks(&self, what: &str, condition: impl FnMut() -> bool) {
        let check = self.netns.nfmend(&["check"]);
        assert!(check.code < 2, "nfmend does not answer: {check:?}");
        let has_api = self.argv.iter().any(|word| word == "--kubeconfig");
        let seconds = if has_api { MAX_REACTION_SECONDS_WITH_API } else { MAX_REACTION_SECONDS };
        holds_for(seconds, what, condition);
    }

    /// Waits until `nfmend check` finds no difference.
    #[track_caller]
    pub fn wait_in_sync(&self) {
        eventually("nfmend check to pass", || {
            let check = self.netns.nfmend(&["check"]);
            if check.success() { Ok(()) } else { Err(check.stdout + &check.stderr) }
        });
    }
}

impl Deref for Daemon {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Daemon {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
