//! Makes kube-proxy write everything again, by the operator's command or by a restart.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;
use tokio::time::timeout;

use crate::kernel::process::supervised;
use crate::model::redact;

pub const TIME_LIMIT: Duration = Duration::from_secs(60);

/// Blocks for about a second. Says what it has done.
pub fn restart(writers: &[String]) -> anyhow::Result<String> {
    let proxy = supervised::find(writers)?;
    anyhow::ensure!(!proxy.is_starting(), "it is still busy with its first sync");
    proxy.end()?;
    Ok(format!("ended its process {}, to be started again by {}", proxy.pid, proxy.supervisor))
}

/// Why `resync_command` did not succeed.
#[derive(Debug, thiserror::Error)]
pub enum CommandError {
    #[error("none is configured")]
    Empty,
    #[error("cannot run `{command}`: {error}")]
    CannotRun { command: String, error: io::Error },
    #[error("{0}; run it by hand to see its output")]
    Failed(ExitStatus),
    #[error("still running after {0:?}, so it was killed")]
    TimedOut(Duration),
}

/// No shell is involved. The command's output is discarded, since it may quote a token.
pub async fn run(command: &[String], limit: Duration) -> Result<(), CommandError> {
    let (program, arguments) = command.split_first().ok_or(CommandError::Empty)?;
    let mut child = Command::new(program)
        .args(arguments)
        .env_remove("NOTIFY_SOCKET")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()
        .map_err(|error| cannot_run(program, error))?;
    let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
    match timeout(limit, child.wait()).await {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(Ok(status)) => Err(CommandError::Failed(status)),
        Ok(Err(error)) => Err(cannot_run(program, error)),
        Err(_) => {
            group.map(|group| kill_process_group(group, Signal::KILL));
            Err(CommandError::TimedOut(limit))
        }
    }
}

/// `program` holds the arguments too if the whole command was written as one string.
fn cannot_run(program: &str, error: io::Error) -> CommandError {
    CommandError::CannotRun { command: redact::command("", &[program]).join(" "), error }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn failure(words: &[&str], limit: Duration) -> Option<String> {
        let command = Vec::from_iter(words.iter().map(|&word| word.to_owned()));
        run(&command, limit).await.err().map(|error| error.to_string())
    }

    #[tokio::test]
    async fn arguments_stay_text_and_failures_are_explained_without_secrets() {
        assert_eq!(failure(&["test", "$HOME; a", "=", "$HOME; a"], TIME_LIMIT).await, None);
        let failed = failure(&["sh", "-c", "echo S3 >&2; exit 3"], TIME_LIMIT).await;
        assert_eq!(failed.unwrap(), "exit status: 3; run it by hand to see its output");
        let missing = failure(&["/no/such --token S3"], TIME_LIMIT).await.unwrap();
        assert!(missing.starts_with("cannot run `/no/such --token ***`: No such"), "{missing}");
        let slow = failure(&["sleep", "600"], Duration::from_millis(50)).await;
        assert!(slow.unwrap().contains("killed"));
    }
}
