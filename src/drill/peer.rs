//! A child process that answers each line of JSON with one, and ends when its input does.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Peer {
    child: Child,
    answers: BufReader<ChildStdout>,
    /// The error to give if it dies.
    lost: &'static str,
}

impl Peer {
    pub fn start(command: &mut Command, lost: &'static str) -> io::Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?);
        Ok(Self { child, answers, lost })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn ask<T: DeserializeOwned>(&mut self, request: &impl Serialize) -> anyhow::Result<T> {
        let mut line = String::new();
        let input = self.child.stdin.as_mut().context(self.lost)?;
        writeln!(input, "{}", serde_json::to_string(request)?).context(self.lost)?;
        self.answers.read_line(&mut line).context(self.lost)?;
        let answer: Result<T, String> = serde_json::from_str(&line).ok().context(self.lost)?;
        answer.map_err(|error| anyhow!(error))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.child.wait();
    }
}
