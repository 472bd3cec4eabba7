//! A thread that does slow work for the guard loop, which never waits for it.

use std::io;
use std::sync::mpsc::{Receiver, SyncSender, TrySendError, channel, sync_channel};
use std::thread::{self, JoinHandle};

pub struct Worker<Job, Done> {
    jobs: Option<SyncSender<Job>>,
    /// One result for each job, and the loop collects them on every turn, so this is bounded too.
    done: Receiver<Done>,
    thread: Option<JoinHandle<()>>,
}

impl<Job: Send + 'static, Done: Send + 'static> Worker<Job, Done> {
    /// `ring` wakes the loop after each job.
    pub fn start(
        name: &str,
        backlog: usize,
        mut work: impl FnMut(Job) -> Done + Send + 'static,
        ring: impl Fn() + Send + 'static,
    ) -> io::Result<Self> {
        let (jobs, queue) = sync_channel(backlog);
        let (results, done) = channel();
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            for job in queue {
                if results.send(work(job)).is_ok() {
                    ring();
                }
            }
        })?;
        Ok(Self { jobs: Some(jobs), done, thread: Some(thread) })
    }

    /// Hands the job back if the queue is full.
    pub fn offer(&self, job: Job) -> Result<(), Job> {
        let Some(jobs) = &self.jobs else { return Err(job) };
        jobs.try_send(job)
            .map_err(|(TrySendError::Full(job) | TrySendError::Disconnected(job))| job)
    }

    pub fn collect(&self) -> impl Iterator<Item = Done> {
        self.done.try_iter()
    }

    /// Waits for the jobs that are queued. Their results can still be collected.
    pub fn finish(&mut self) {
        self.jobs = None;
        // The panic hook has already logged whatever ended the thread early.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
