//! Requests that change what the daemon does. Each is either carried out and journalled, or neither,
//! however late the guard loop gets to it and whenever its caller gives up.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::unix::UCred;
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::server::Server;
use super::{ANSWER_TIME, Answer, Change, caller, encode};
use crate::channel::{Command, Refusal, Ticket};
use crate::config::duration::{MAX_DURATION, brief};
use crate::daemon::pause;
use crate::model::record::{CommandKind, CommandRecord, Record};

/// Dropping the future withdraws the change, unless the guard loop has begun it.
pub async fn request(server: Arc<Server>, change: Change, peer: UCred) -> Answer {
    let (ticket, mut begun) = oneshot::channel();
    // A task of its own outlives the connection, so that a change which has begun is journalled.
    let done = tokio::spawn(async move { Job { server, peer }.carry_out(change, ticket).await });
    if let Ok(answer) = timeout(ANSWER_TIME, done).await {
        return answer.map_err(|_| Refusal::Stopping)?;
    }
    begun.close();
    Err(if begun.try_recv().is_ok() { Refusal::Unfinished } else { Refusal::NoAnswer })
}

struct Job {
    server: Arc<Server>,
    peer: UCred,
}

impl Job {
    async fn carry_out(&self, change: Change, ticket: Ticket) -> Answer {
        match change {
            Change::Pause(length) => self.pause(Some(length.min(MAX_DURATION)), ticket).await,
            Change::Resume => self.pause(None, ticket).await,
            Change::Accept(owner) => self.accept(owner, ticket).await,
            Change::UndoAccept => self.undo_accept(ticket).await,
            Change::AcceptBlocks => self.accept_blocks(ticket).await,
            Change::Repair => self.repair(ticket).await,
        }
    }

    /// Waits without a limit: the answer comes, or the loop skips the command.
    async fn ask<T>(
        &self,
        command: impl FnOnce(oneshot::Sender<T>) -> Command,
        ticket: Ticket,
    ) -> Result<T, Refusal> {
        let (tell, answer) = oneshot::channel();
        if !self.server.commander.send_with(command(tell), ticket) {
            return Err(Refusal::TooBusy);
        }
        answer.await.map_err(|_| Refusal::Stopping)
    }

    fn journal(&self, record: CommandRecord) {
        self.server.records.add(Record::Command(Box::new(record)));
    }

    async fn accept(&self, owner: Option<String>, ticket: Ticket) -> Answer {
        let record = caller::record(self.peer, CommandKind::Accept).await;
        let objects = self.ask(|done| Command::Accept(owner.clone(), done), ticket).await??;
        self.journal(CommandRecord { owner, object_count: Some(objects), ..record });
        tracing::info!(drifted = objects, "the live state is now expected");
        encode(objects)
    }

    async fn undo_accept(&self, ticket: Ticket) -> Answer {
        let record = caller::record(self.peer, CommandKind::UndoAccept).await;
        let objects = self.ask(Command::UndoAccept, ticket).await?;
        self.journal(CommandRecord { object_count: Some(objects), ..record });
        tracing::info!(objects, "the expected state is as before the last accept");
        encode(objects)
    }

    async fn accept_blocks(&self, ticket: Ticket) -> Answer {
        let record = caller::record(self.peer, CommandKind::AcceptBlocks).await;
        self.ask(Command::AcceptBlocks, ticket).await?;
        self.journal(record);
        encode(())
    }

    async fn repair(&self, ticket: Ticket) -> Answer {
        let record = caller::record(self.peer, CommandKind::Repair).await;
        let summary = self.ask(Command::Repair, ticket).await??;
        self.journal(CommandRecord { object_count: Some(summary.repaired), ..record });
        tracing::info!(objects = summary.repaired, "repaired by command");
        encode(summary)
    }

    /// Answers with a warning if the pause, or its end, could not be saved.
    async fn pause(&self, length: Option<Duration>, ticket: Ticket) -> Answer {
        let kind = if length.is_some() { CommandKind::Pause } else { CommandKind::Resume };
        let record = caller::record(self.peer, kind).await;
        self.ask(|done| Command::Pause(length, done), ticket).await?;
        let seconds = length.map(|length| length.as_secs_f64());
        self.journal(CommandRecord { seconds, ..record });
        match seconds {
            Some(seconds) => tracing::info!(length = brief(seconds), "paused by command"),
            None => tracing::info!("resumed by command"),
        }
        let state_dir = self.server.state_dir.clone();
        let saved = spawn_blocking(move || pause::save(&state_dir, length)).await;
        let Err(error) = saved.unwrap_or_else(|error| Err(error.into())) else { return encode(()) };
        self.server.metrics.save_failures.with_label_values(&["pause"]).inc();
        encode(format!("a restart of the daemon would forget this, as it cannot be saved: {error}"))
    }
}
