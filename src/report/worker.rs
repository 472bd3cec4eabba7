//! A thread for output that may block, so that nothing else has to wait for it.

use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant};
use std::{io, thread};

const QUEUE: usize = 1024;

enum Job<T> {
    Write(T),
    Answer(SyncSender<()>),
}

pub struct Worker<T>(SyncSender<Job<T>>);

impl<T: Send + 'static> Worker<T> {
    pub fn spawn(name: &str, mut write: impl FnMut(T) + Send + 'static) -> io::Result<Self> {
        let (queue, jobs) = sync_channel(QUEUE);
        thread::Builder::new().name(name.to_owned()).spawn(move || {
            for job in jobs {
                match job {
                    Job::Write(item) => write(item),
                    Job::Answer(done) => drop(done.send(())),
                }
            }
        })?;
        Ok(Self(queue))
    }

    /// False if the queue is full.
    #[must_use]
    pub fn offer(&self, item: T) -> bool {
        self.0.try_send(Job::Write(item)).is_ok()
    }

    /// Gives what is queued a last chance to be written.
    pub fn drain(&self) {
        let deadline = Instant::now() + Duration::from_secs(2);
        let (done, answer) = sync_channel(1);
        while self.0.try_send(Job::Answer(done.clone())).is_err() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(10));
        }
        let _ = answer.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}
