//! Makes kube-proxy write everything again, by the operator's command or by a restart.

use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::process::{ChildStderr, Command};
use tokio::time::timeout;

use crate::kernel::process::supervised;

pub const TIME_LIMIT: Duration = Duration::from_secs(60);
const QUOTED_BYTES: usize = 400;

/// Blocks for about a second. Says what it has done.
pub fn restart(writers: &[String]) -> anyhow::Result<String> {
    let proxy = supervised::find(writers)?;
    anyhow::ensure!(!proxy.is_starting(), "it is still busy with its first sync");
    proxy.end()?;
    Ok(format!("ended its process {}, to be started again by {}", proxy.pid, proxy.supervisor))
}

/// No shell is involved. The error says what went wrong.
pub async fn run(command: &[String], limit: Duration) -> Result<(), String> {
    let (program, arguments) = command.split_first().ok_or("none is configured")?;
    let mut child = Command::new(program)
        .args(arguments)
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn()
        .map_err(|error| format!("cannot start {program:?}: {error}"))?;
    let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
    let stderr = child.stderr.take();
    let mut said = Vec::new();
    // It may leave a new kube-proxy behind with the pipe, so its exit ends the wait, not the pipe's.
    let ended = tokio::select! {
        biased;
        never = keep_start(stderr, &mut said) => match never {},
        ended = timeout(limit, child.wait()) => ended,
    };
    match ended {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(Ok(status)) => Err(format!("{status}: {}", String::from_utf8_lossy(&said).trim())),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => {
            group.map(|group| kill_process_group(group, Signal::KILL));
            Err(format!("still running after {limit:?}, so it was killed"))
        }
    }
}

async fn keep_start(stderr: Option<ChildStderr>, said: &mut Vec<u8>) -> std::convert::Infallible {
    if let Some(mut stderr) = stderr {
        let mut chunk = [0; 4096];
        while let Ok(length @ 1..) = stderr.read(&mut chunk).await {
            said.extend(chunk[..length].iter().take(QUOTED_BYTES - said.len()));
        }
    }
    std::future::pending().await
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn outcome(words: &[&str], limit: Duration) -> Result<(), String> {
        run(&words.iter().map(|&word| word.to_owned()).collect::<Vec<_>>(), limit).await
    }

    #[tokio::test]
    async fn arguments_stay_text_and_failures_are_explained() {
        assert_eq!(outcome(&["test", "$HOME; a", "=", "$HOME; a"], TIME_LIMIT).await, Ok(()));
        let failed =
            outcome(&["sh", "-c", "echo no unit >&2; sleep 0.2; exit 3"], TIME_LIMIT).await;
        assert_eq!(failed.unwrap_err(), "exit status: 3: no unit");
        assert!(outcome(&["/no/such"], TIME_LIMIT).await.unwrap_err().contains("cannot start"));
        let slow = outcome(&["sleep", "600"], Duration::from_millis(50)).await;
        assert!(slow.unwrap_err().contains("killed"));
    }
}
