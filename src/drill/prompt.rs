//! A process that runs one command at a time and otherwise waits for input, as a shell at its
//! prompt does. The daemon holds a repair back while the program behind the damage keeps working,
//! so a drill that ran the command itself, and then went on measuring, would delay its own repair.

use std::process::Command;

use anyhow::Context;

use super::call::Call;
use super::peer::{self, Peer};
use super::tools;

/// The caller's end. The process ends when this is dropped, or its caller dies.
pub struct Prompt(Peer);

impl Prompt {
    /// `nfmend` is a command for nfmend's own executable, without arguments.
    pub fn start(mut nfmend: Command) -> anyhow::Result<Self> {
        let lost = "the process that runs the drill's commands has died";
        nfmend.args(["drill", "--prompt"]).env("PATH", tools::search_path());
        let peer = Peer::start(&mut nfmend, lost);
        Ok(Self(peer.context("cannot start the process that runs the drill's commands")?))
    }

    /// The writer that the kernel's events lead to.
    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    pub fn run(&mut self, call: &Call) -> anyhow::Result<()> {
        self.0.ask(call)
    }
}

/// The process's own end.
pub fn serve() -> anyhow::Result<()> {
    peer::serve(|call: Call| call.run())
}
