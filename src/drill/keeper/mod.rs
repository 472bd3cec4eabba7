//! The detached process that does a drill's damage and answers for it.
//!
//! It takes one request a line, and answers only once the node is whole again. The end of its
//! input, as when the drill is killed, only makes it put things back sooner.

mod serve;
mod strike;

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::serve::serve;
use super::scenario::Scenario;

#[derive(Serialize, Deserialize)]
enum Request {
    Plan { scenarios: Vec<Scenario>, probe: Option<SocketAddr> },
    Strike { scenario: Scenario, probe: SocketAddr, patience: Duration },
}

#[derive(Serialize, Deserialize)]
pub struct Agenda {
    pub probe: SocketAddr,
    /// Each scenario's command, or why it cannot be run here.
    pub scenarios: Vec<(Scenario, Result<String, String>)>,
}

#[derive(Serialize, Deserialize)]
pub struct Struck {
    /// From the start of the command until the guarded objects were seen to be back, unless the
    /// keeper had to restore them itself.
    pub healed_within: Option<Duration>,
    /// The objects that the keeper wrote.
    pub put_back: usize,
}

/// The drill's end of the conversation.
pub struct Keeper {
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Keeper {
    pub fn start() -> anyhow::Result<Self> {
        let program = std::env::current_exe().context("cannot find nfmend's own executable")?;
        let mut command = Command::new(program);
        command.args(["drill", "--keeper"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let detach = || {
            for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
                // SAFETY: ignoring a signal installs no code.
                unsafe { libc::signal(signal, libc::SIG_IGN) };
            }
            Ok(rustix::process::setsid().map(drop)?)
        };
        // SAFETY: the closure makes only system calls, and allocates nothing.
        let child = unsafe { command.pre_exec(detach) }.spawn();
        let mut child = child.context("cannot start the drill's keeper")?;
        let answers = BufReader::new(child.stdout.take().context("the keeper has no output")?);
        Ok(Self { child, answers })
    }

    pub fn plan(
        &mut self,
        scenarios: Vec<Scenario>,
        probe: Option<SocketAddr>,
    ) -> anyhow::Result<Agenda> {
        self.ask(&Request::Plan { scenarios, probe })
    }

    /// Does the damage, and waits up to `patience` for someone else to mend it.
    pub fn strike(
        &mut self,
        scenario: Scenario,
        probe: SocketAddr,
        patience: Duration,
    ) -> anyhow::Result<Struck> {
        self.ask(&Request::Strike { scenario, probe, patience })
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> anyhow::Result<T> {
        const LOST: &str = "the drill's keeper has died; see what is missing with `nfmend check`";
        let mut line = String::new();
        let input = self.child.stdin.as_mut().context(LOST)?;
        writeln!(input, "{}", serde_json::to_string(request)?).context(LOST)?;
        self.answers.read_line(&mut line).context(LOST)?;
        let answer: Result<T, String> = serde_json::from_str(&line).ok().context(LOST)?;
        answer.map_err(|error| anyhow!(error))
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.child.wait();
    }
}
