//! Requests that change what the daemon does. Each is either carried out and journalled, or neither,
//! however late the guard loop gets to it and whenever its caller gives up.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::unix::UCred;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{ANSWER_TIME, Answer, Change, caller, encode};
use crate::channel::{Command, Refusal, Ticket};
use crate::config::duration::{MAX_DURATION, brief};
use crate::daemon::pause;
use crate::daemon::shared::Shared;
use crate::model::record::{CommandKind, CommandRecord, Record};

/// Dropping the future withdraws the change, unless the guard loop has begun it.
pub async fn request(shared: Arc<Shared>, change: Change, peer: UCred) -> Answer {
    let (ticket, mut begun) = oneshot::channel();
    // A task of its own outlives the connection, so that a change which has begun is journalled.
    let done = tokio::spawn(carry_out(shared, change, peer, ticket));
    if let Ok(answer) = timeout(ANSWER_TIME, done).await {
        return answer.map_err(|_| Refusal::Stopping)?;
    }
    begun.close();
    Err(if begun.try_recv().is_ok() { Refusal::Unfinished } else { Refusal::NoAnswer })
}

async fn carry_out(shared: Arc<Shared>, change: Change, peer: UCred, ticket: Ticket) -> Answer {
    let mut record = caller::record(peer, change.kind()).await;
    let answer = match change {
        Change::Pause(length) => {
            return pause(&shared, Some(length.min(MAX_DURATION)), record, ticket).await;
        }
        Change::Resume => return pause(&shared, None, record, ticket).await,
        Change::Accept(owner) => {
            record.owner.clone_from(&owner);
            let objects = ask(&shared, |done| Command::Accept(owner, done), ticket).await??;
            tracing::info!(drifted = objects, "the live state is now expected");
            record.object_count = Some(objects);
            encode(objects)
        }
        Change::UndoAccept => {
            let objects = ask(&shared, Command::UndoAccept, ticket).await?;
            tracing::info!(objects, "the expected state is as before the last accept");
            record.object_count = Some(objects);
            encode(objects)
        }
        Change::AcceptBlocks => encode(ask(&shared, Command::AcceptBlocks, ticket).await?),
        Change::Repair => {
            let summary = ask(&shared, Command::Repair, ticket).await??;
            tracing::info!(objects = summary.repaired, "repaired by command");
            record.object_count = Some(summary.repaired);
            encode(summary)
        }
    };
    shared.records.add(Record::Command(Box::new(record)));
    answer
}

impl Change {
    fn kind(&self) -> CommandKind {
        match self {
            Self::Pause(_) => CommandKind::Pause,
            Self::Resume => CommandKind::Resume,
            Self::Accept(_) => CommandKind::Accept,
            Self::UndoAccept => CommandKind::UndoAccept,
            Self::AcceptBlocks => CommandKind::AcceptBlocks,
            Self::Repair => CommandKind::Repair,
        }
    }
}

/// Waits without a limit: the answer comes, or the loop skips the command.
async fn ask<T>(
    shared: &Shared,
    command: impl FnOnce(oneshot::Sender<T>) -> Command,
    ticket: Ticket,
) -> Result<T, Refusal> {
    let (tell, answer) = oneshot::channel();
    if !shared.commander.send_with(command(tell), ticket) {
        return Err(Refusal::TooBusy);
    }
    answer.await.map_err(|_| Refusal::Stopping)
}

/// Answers with a warning if the pause, or its end, could not be saved.
async fn pause(
    shared: &Shared,
    length: Option<Duration>,
    record: CommandRecord,
    ticket: Ticket,
) -> Answer {
    ask(shared, |done| Command::Pause(length, done), ticket).await?;
    let seconds = length.map(|length| length.as_secs_f64());
    shared.records.add(Record::Command(Box::new(CommandRecord { seconds, ..record })));
    match seconds {
        Some(seconds) => tracing::info!(length = brief(seconds), "paused by command"),
        None => tracing::info!("resumed by command"),
    }
    let state_dir = shared.settings().state_dir;
    let saved = spawn_blocking(move || pause::save(&state_dir, length)).await;
    let Err(error) = saved.unwrap_or_else(|error| Err(error.into())) else { return encode(()) };
    shared.metrics.save_failures.with_label_values(&["pause"]).inc();
    encode(format!("a restart of the daemon would forget this, as it cannot be saved: {error}"))
}
