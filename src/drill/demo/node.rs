//! The throwaway node: a client, three pods, and a stand-in that writes kube-proxy's rules.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};

use super::sandbox::{Background, Network, SCRATCH, Sandbox};
use crate::daemon::control::client;
use crate::drill::probe::Probe;
use crate::drill::prompt::Prompt;
use crate::drill::tools;
use crate::model::key::printable;
use crate::model::status::State;

pub const NODE_PORT: SocketAddr =
    SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 1), 30000));
const RULES: &str = include_str!("web.rules");
const START_TIME: Duration = Duration::from_secs(60);

pub struct Node {
    sandbox: Sandbox,
    client: Network,
    proxy: Background,
}

fn scratch(name: &str) -> PathBuf {
    Path::new(SCRATCH).join(name)
}

pub fn state_dir() -> PathBuf {
    scratch("nfmend")
}

impl Node {
    pub fn build(sandbox: Sandbox) -> anyhow::Result<Self> {
        tools::run(&["ip", "link", "set", "lo", "up"], "")?;
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").context("cannot turn forwarding on")?;
        let client = attach(&sandbox, "client", "192.0.2")?;
        for pod in 1..=3 {
            attach(&sandbox, &format!("pod{pod}"), &format!("10.244.{pod}"))?.inside(serve)?;
        }

        // A process takes its name from the link that it was started by.
        let (link, rules) = (scratch("kube-proxy"), scratch("web.rules"));
        std::os::unix::fs::symlink(tools::locate("sh")?, &link)
            .and_then(|()| fs::write(rules, RULES))
            .context("cannot write the demo's files")?;
        let mut command = sandbox.command(&link);
        command.args(["-c", "while read -r _; do iptables-nft-restore web.rules; echo $?; done"]);
        let proxy = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let proxy = Background(proxy.context("cannot start the stand-in for kube-proxy")?);
        Ok(Self { sandbox, client, proxy })
    }

    /// Has the stand-in write all its rules.
    pub fn sync(&mut self) -> anyhow::Result<()> {
        let (proxy, mut status) = (&mut self.proxy.0, String::new());
        if let Some((stdin, stdout)) = proxy.stdin.as_mut().zip(proxy.stdout.as_mut()) {
            // If either fails, the status stays empty.
            let _ = writeln!(stdin).and_then(|()| BufReader::new(stdout).read_line(&mut status));
        }
        ensure!(
            status.trim() == "0",
            "the demo's rules did not load; it needs a kernel with nf_tables, nft_compat and NAT"
        );
        Ok(())
    }

    pub fn probe(&self, rate: u32) -> anyhow::Result<Probe> {
        self.client.inside(|| Probe::start(NODE_PORT, rate).context("cannot start the client"))
    }

    /// Where the damage is typed.
    pub fn prompt(&self, program: &Path) -> anyhow::Result<Prompt> {
        Prompt::start(self.sandbox.command(program))
    }

    /// Starts `nfmend run`, and waits until it guards the rules.
    pub fn start_daemon(&self, program: &Path) -> anyhow::Result<Background> {
        // An empty file stands in for the host's.
        let (config, log) = (scratch("config.toml"), scratch("nfmend.log"));
        let output = fs::write(&config, "").and_then(|()| File::create(&log));
        let mut command = self.sandbox.command(program);
        command.arg("run").arg("--config").arg(config).arg("--state-dir").arg(state_dir());
        command.stderr(output.context("cannot write the demo's files")?);
        let daemon = command.stdin(Stdio::null()).stdout(Stdio::null()).spawn();
        let mut daemon = Background(daemon.context("cannot start nfmend")?);

        let is_guarding = || {
            let mut owners =
                client::status(&state_dir()).into_iter().flat_map(|all| all.guard.owners);
            owners.any(|owner| owner.state == State::Guarding && owner.in_sync)
        };
        let deadline = Instant::now() + START_TIME;
        while !is_guarding() {
            if Instant::now() > deadline || !matches!(daemon.0.try_wait(), Ok(None)) {
                let log = fs::read_to_string(&log).unwrap_or_default();
                let last = log.lines().last().unwrap_or("it logged nothing");
                bail!("nfmend did not start guarding: {}", printable(last.as_bytes()));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(daemon)
    }
}

/// A new namespace on a link of its own, as `.2` of a network in which the node is `.1`.
fn attach(sandbox: &Sandbox, name: &str, network: &str) -> anyhow::Result<Network> {
    let (peer, batch) = (sandbox.new_network()?, ["ip", "-batch", "-"]);
    let near = format!(
        "link add {name} type veth peer name eth0 netns {}\n\
         addr add {network}.1/24 dev {name}\nlink set {name} up\n",
        peer.path()
    );
    let far = format!(
        "addr add {network}.2/24 dev eth0\nlink set eth0 up\nroute add default via {network}.1\n"
    );
    tools::run(&batch, &near)?;
    peer.inside(|| tools::run(&batch, &far))?;
    Ok(peer)
}

/// Accepts connections for as long as the process lives, which keeps the namespace alive too.
fn serve() -> anyhow::Result<()> {
    let listener =
        TcpListener::bind((Ipv4Addr::UNSPECIFIED, 8080)).context("a pod cannot listen")?;
    rustix::net::listen(&listener, 4096).context("a pod cannot listen")?;
    let accept = move || listener.incoming().for_each(drop);
    std::thread::Builder::new().spawn(accept).map(drop).context("cannot start a pod")
}
