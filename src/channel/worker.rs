//! Threads that do slow or blocking work for a caller that never waits for it.

use std::io;
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const MAX_DRAIN_TIME: Duration = Duration::from_secs(2);
const DRAIN_RETRY: Duration = Duration::from_millis(10);

enum Message<Job> {
    Job(Job),
    /// Answered once every earlier job is done.
    Drain(SyncSender<()>),
}

/// A thread behind a bounded queue.
pub struct Queue<Job> {
    messages: SyncSender<Message<Job>>,
    thread: JoinHandle<()>,
}

impl<Job: Send + 'static> Queue<Job> {
    pub fn start(
        name: &str,
        backlog: usize,
        mut work: impl FnMut(Job) + Send + 'static,
    ) -> io::Result<Self> {
        let (messages, queue) = sync_channel(backlog);
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            for message in queue {
                match message {
                    Message::Job(job) => work(job),
                    Message::Drain(done) => drop(done.send(())),
                }
            }
        })?;
        Ok(Self { messages, thread })
    }

    /// Hands the job back if the queue is full.
    pub fn offer(&self, job: Job) -> Result<(), Job> {
        use std::sync::mpsc::TrySendError::{Disconnected, Full};
        match self.messages.try_send(Message::Job(job)) {
            Err(Full(Message::Job(job)) | Disconnected(Message::Job(job))) => Err(job),
            _ => Ok(()),
        }
    }

    /// Waits for the queued jobs, but not for ever: the thread may be stuck in a write.
    pub fn drain(&self) {
        let deadline = Instant::now() + MAX_DRAIN_TIME;
        let (done, answer) = sync_channel(1);
        while self.messages.try_send(Message::Drain(done.clone())).is_err()
            && Instant::now() < deadline
        {
            thread::sleep(DRAIN_RETRY);
        }
        let _ = answer.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}

/// A [`Queue`] whose jobs have results.
pub struct Worker<Job, Done> {
    queue: Option<Queue<Job>>,
    /// One result for each job, and the loop collects them on every turn, so this is bounded too.
    done: Receiver<Done>,
}

impl<Job: Send + 'static, Done: Send + 'static> Worker<Job, Done> {
    /// `wake` wakes the caller's loop after each job.
    pub fn start(
        name: &str,
        backlog: usize,
        mut work: impl FnMut(Job) -> Done + Send + 'static,
        wake: impl Fn() + Send + 'static,
    ) -> io::Result<Self> {
        let (results, done) = channel();
        let queue = Queue::start(name, backlog, move |job| {
            if results.send(work(job)).is_ok() {
                wake();
            }
        })?;
        Ok(Self { queue: Some(queue), done })
    }

    /// Hands the job back if the queue is full.
    pub fn offer(&self, job: Job) -> Result<(), Job> {
        let Some(queue) = &self.queue else { return Err(job) };
        queue.offer(job)
    }

    /// The results that are ready. It never waits.
    pub fn collect(&self) -> impl Iterator<Item = Done> {
        self.done.try_iter()
    }

    /// Waits for the jobs that are queued. Their results can still be collected.
    pub fn finish(&mut self) {
        let Some(Queue { messages, thread }) = self.queue.take() else { return };
        drop(messages);
        // The panic hook has already logged whatever ended the thread early.
        let _ = thread.join();
    }
}
