//! The detached process that does a drill's damage and answers for it.
//!
//! It takes one request a line, and answers only once the node is whole again. The end of its
//! input, as when the drill is killed, only makes it put things back sooner.

mod inject;
mod serve;

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use serde::{Deserialize, Serialize};

pub use self::serve::serve;
use super::peer::Peer;
use super::scenario::{Scenario, Unfit};
use super::tools;

const LOST: &str = "the drill's rollback helper has died; see what is missing with `nfmend check`";

#[derive(Serialize, Deserialize)]
enum Request {
    Plan { scenarios: Vec<Scenario>, probe: Option<SocketAddr> },
    Inject { scenario: Scenario, probe: SocketAddr, patience: Duration },
}

/// What a drill would do on this node.
#[derive(Serialize, Deserialize)]
pub struct Agenda {
    pub probe: SocketAddr,
    /// Each scenario's command, or why it cannot be run here.
    pub scenarios: Vec<(Scenario, Result<String, Unfit>)>,
}

/// How one round ended.
#[derive(Serialize, Deserialize)]
pub struct Recovery {
    /// From the start of the command until the guarded objects were seen to be back, unless the
    /// rollback helper had to restore them itself.
    pub healed_within: Option<Duration>,
    /// The objects that the rollback helper wrote.
    pub put_back: usize,
    /// Why the firewall script did not exit with 0.
    pub script_error: Option<String>,
}

/// The drill's end of the conversation.
pub struct RollbackHelper(Peer);

impl RollbackHelper {
    pub fn start() -> anyhow::Result<Self> {
        let mut command = Command::new(tools::nfmend()?);
        command.args(["drill", "--rollback-helper"]);
        let detach = || {
            for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
                // SAFETY: ignoring a signal installs no code.
                unsafe { libc::signal(signal, libc::SIG_IGN) };
            }
            Ok(rustix::process::setsid().map(drop)?)
        };
        // SAFETY: the closure makes only system calls, and allocates nothing.
        let peer = Peer::start(unsafe { command.pre_exec(detach) }, LOST);
        Ok(Self(peer.context("cannot start the drill's rollback helper")?))
    }

    pub fn plan(
        &mut self,
        scenarios: Vec<Scenario>,
        probe: Option<SocketAddr>,
    ) -> anyhow::Result<Agenda> {
        self.0.ask(&Request::Plan { scenarios, probe })
    }

    /// Does the damage, and waits up to `patience` for someone else to mend it.
    pub fn inject(
        &mut self,
        scenario: Scenario,
        probe: SocketAddr,
        patience: Duration,
    ) -> anyhow::Result<Recovery> {
        self.0.ask(&Request::Inject { scenario, probe, patience })
    }
}
