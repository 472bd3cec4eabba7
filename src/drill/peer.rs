//! A child process that answers each line of JSON with one, and ends when its input does.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::Context;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Why the child could not do what was asked, with all its causes.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{0}")]
struct Failure(String);

/// The parent's end.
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
        let answer: Result<T, Failure> = serde_json::from_str(&line).ok().context(self.lost)?;
        Ok(answer?)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.child.wait();
    }
}

/// The child's end: answers each request until its input ends.
pub fn serve<Request: DeserializeOwned, T: Serialize>(
    mut handle: impl FnMut(Request) -> anyhow::Result<T>,
) -> anyhow::Result<()> {
    for line in io::stdin().lines() {
        let request = serde_json::from_str(&line.context("cannot read a request")?)?;
        let answer = handle(request).map_err(|error| Failure(format!("{error:#}")));
        if writeln!(io::stdout(), "{}", serde_json::to_string(&answer)?).is_err() {
            // The drill has gone, so any bad news goes to its terminal.
            return Ok(answer.map(drop)?);
        }
    }
    Ok(())
}
