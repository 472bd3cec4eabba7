//! Runs the manual's commands on a test node.
//!
//! The node has no systemd, package database or kubelet. So `systemctl`, `dpkg`, `kubectl` and
//! `kubeadm` are stand-ins on `PATH`, which ask [`Site::serve`] to do the same to the test's nfmend
//! and kube-proxy. `helm` is real, and [`Site::follow_chart`] then does kubelet's part. Paths under
//! `/etc` and `/var/lib` are moved into the node's directory, and any other path is refused.

use std::fs;
use std::ops::Deref;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use serde_json::Value;

use crate::scenario::stop_cleanly;
use crate::support::daemon::{Launch, binary};
use crate::support::process::locate;
use crate::support::wait::within;
use crate::support::*;

const CONFIG: &str = "etc/nfmend/config.toml";
pub const PROXY_CONFIG: &str = "var/lib/kube-proxy/config.conf";
/// Stands for a pod on another node, where a drain leaves it.
pub const POD_ELSEWHERE: usize = 2;

const STAND_IN: &str = r#"#!/bin/sh
echo "${0##*/} $*" >"$HOME/request.new"
mv "$HOME/request.new" "$HOME/request"
while [ -e "$HOME/request" ]; do sleep 0.02; done
"#;

/// The text from a heading to the next one.
#[track_caller]
pub fn section(page: &'static str, heading: &str) -> &'static str {
    let found = page.split_once(&format!("# {heading}\n"));
    let (_, rest) = found.unwrap_or_else(|| panic!("no section is called {heading:?}"));
    rest.split_once("\n##").map_or(rest, |(text, _)| text)
}

/// A section's shell blocks. The caller must take all of them, so that a new one cannot go unrun.
#[track_caller]
pub fn blocks<const N: usize>(page: &'static str, heading: &str) -> [&'static str; N] {
    let starts = section(page, heading).split("```sh\n").skip(1);
    let all: Vec<_> = starts.map(|rest| rest.split_once("```").expect("a block's end").0).collect();
    all.try_into().unwrap_or_else(|all| panic!("{heading:?} has not {N} blocks, but {all:#?}"))
}

/// Dereferences to its [`Cluster`].
pub struct Site {
    pub daemon: Option<Daemon>,
    pub cluster: Cluster,
    /// What the running daemon was started from, if the chart started it.
    pod_template: Value,
}

impl Site {
    /// With nfmend running on this config.
    pub fn start(mode: Mode, config: &str) -> Self {
        let mut site = Self::new(Cluster::start(mode));
        site.configure(config);
        site.start_daemon();
        site
    }

    /// Without nfmend.
    pub fn new(cluster: Cluster) -> Self {
        cluster.write("stand-in", STAND_IN);
        cluster.sh("mkdir -p etc/nfmend; touch nfmend_1.deb
            for tool in systemctl dpkg kubectl kubeadm helm; do install stand-in bin/$tool; done");
        symlink(binary(), cluster.dir().join("bin/nfmend")).expect("a link");
        let deploy = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");
        symlink(deploy, cluster.dir().join("deploy")).expect("a link");
        Self { daemon: None, cluster, pod_template: Value::Null }
    }

    pub fn daemon(&self) -> &Daemon {
        self.daemon.as_ref().expect("a running nfmend")
    }

    /// Replaces the config file, which a running daemon reloads by itself.
    pub fn configure(&self, toml: &str) {
        let new = self.write("config.new", format!("# For a test.\n{toml}\n"));
        fs::rename(new, self.config_path()).expect("replacing the config");
    }

    fn config_path(&self) -> PathBuf {
        self.dir().join(CONFIG)
    }

    pub fn launch(&self) -> Launch {
        Daemon::on(self).args(&["--config", CONFIG])
    }

    pub fn start_daemon(&mut self) {
        self.daemon = Some(self.launch().start());
    }

    pub fn stop_daemon(&mut self) {
        if let Some(daemon) = self.daemon.take() {
            stop_cleanly(daemon);
        }
    }

    pub fn restart_daemon(&mut self) {
        self.stop_daemon();
        self.start_daemon();
    }

    /// Points a script's paths at the node's directory.
    #[track_caller]
    pub fn relocate(&self, script: &str) -> String {
        let dir = self.dir().display().to_string();
        let script = script
            .replace("/var/lib/nfmend", &self.state_dir().display().to_string())
            .replace("/var/lib/", &format!("{dir}/var/lib/"))
            .replace("/etc/", &format!("{dir}/etc/"));
        for word in script.split(|it: char| it.is_whitespace() || "<>='\";|&(".contains(it)) {
            assert!(!word.starts_with('/') || word.starts_with(&dir), "{word} is this machine's");
        }
        script
    }

    /// Starts commands that run until they are dropped, and need no stand-in.
    #[track_caller]
    pub fn begin(&self, script: &str) -> Process {
        let mut command = self.command(&["sh", "-ec", &self.relocate(script)]);
        command.env("NFMEND_CONFIG", self.config_path());
        command.env("CHART", "./chart").env("NODE", NODE_NAME);
        self.spawn_command("the manual's commands", command)
    }

    /// Runs commands up to the first that fails. Both of their outputs are in `stdout`.
    #[track_caller]
    pub fn try_type(&mut self, script: &str) -> Output {
        let (mut shell, request) = (self.begin(script), self.dir().join("request"));
        let code = within(300.0, script, || {
            if let Ok(line) = fs::read_to_string(&request) {
                self.serve(&line.split_whitespace().collect::<Vec<_>>());
                fs::remove_file(&request).expect("answering a stand-in");
            }
            shell.exited().ok_or_else(|| shell.log())
        });
        Output { code, stdout: shell.log(), stderr: String::new() }
    }

    /// The output of commands that must all succeed.
    #[track_caller]
    pub fn type_in(&mut self, script: &str) -> String {
        self.try_type(script).expect(script)
    }

    /// Repeats a check until it exits with `code` and prints `text`. Returns what it printed.
    #[track_caller]
    pub fn wait_for_output(&mut self, check: &str, code: i32, text: &str) -> String {
        eventually(&format!("`{}` to exit with {code} and print {text:?}", check.trim()), || {
            let Output { code: found, stdout, .. } = self.try_type(check);
            if found == code && stdout.contains(text) { Ok(stdout) } else { Err(stdout) }
        })
    }

    fn serve(&mut self, words: &[&str]) {
        match words {
            ["systemctl", "start", "nfmend"] => self.start_daemon(),
            ["systemctl", "stop", "nfmend"] => self.stop_daemon(),
            ["systemctl", "restart", "nfmend"] => self.restart_daemon(),
            ["systemctl", "reload", "nfmend"] => {
                self.nfmend(&["run", "--check-config", "--config", CONFIG]).expect("the check");
                self.daemon().signal(Signal::HUP);
            }
            ["systemctl", "restart", "kube-proxy"] => {
                let config = fs::read_to_string(self.dir().join(PROXY_CONFIG));
                if config.is_ok_and(|text| text.lines().any(|line| line == "mode: nftables")) {
                    self.cluster.setup.mode = Mode::Nftables;
                }
                self.cluster.restart_proxy();
            }
            ["systemctl", "disable", "--now", "kube-proxy"] | ["kubeadm", "reset", "--force"] => {
                self.cluster.stop_proxy();
            }
            ["dpkg", "--force-confold", "-i", "nfmend_1.deb"] => self.restart_daemon(),
            ["dpkg", "--purge", "nfmend"] => {
                self.stop_daemon();
                self.sh("rm -r state etc/nfmend/config.toml");
            }
            ["kubectl", "drain", NODE_NAME, "--ignore-daemonsets"] => {
                self.scale_web(&[POD_ELSEWHERE]);
            }
            ["helm", arguments @ ..] => {
                let tool = [locate("helm"), "--kubeconfig".into(), self.api.kubeconfig("admin")];
                let argv = tool.into_iter().chain(arguments.iter().map(PathBuf::from));
                self.run(&argv.collect::<Vec<_>>());
                self.follow_chart();
            }
            _ => panic!("no stand-in does `{}`", words.join(" ")),
        }
    }

    /// Makes the config file and the daemon match the chart's DaemonSet.
    fn follow_chart(&mut self) {
        let sets = self.api.get("/apis/apps/v1/namespaces/kube-system/daemonsets");
        let template = sets["items"][0]["spec"]["template"].clone();
        if template != self.pod_template {
            self.stop_daemon();
        }
        if !template.is_null() {
            let config = template["metadata"]["annotations"]["config.toml"].as_str();
            self.configure(config.expect("the chart's config"));
            if self.daemon.is_none() {
                self.start_daemon();
            }
        }
        self.pod_template = template;
    }

    /// Whether `web` answers a client outside.
    pub fn answers(&self) -> bool {
        self.client.get(V4.node_port(NODE_PORT)).is_some()
    }

    /// Waits until `web` answers outside, in a pod and on the node, often enough in a row that a
    /// dead endpoint would show.
    #[track_caller]
    pub fn wait_for_traffic(&self) {
        wait_until("traffic from every kind of client", || {
            (0..15)
                .all(|_| self.answers() && self.app.get(V4.web()).and(self.get(V4.web())).is_some())
        });
    }
}

impl Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}
