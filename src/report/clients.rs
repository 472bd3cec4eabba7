//! Bounds the number of a server's connections.

use std::collections::VecDeque;

use tokio::task::JoinHandle;

/// The tasks that serve connections. The oldest makes room for a new one, so that hung clients
/// cannot lock a probe or an operator out.
pub struct Clients {
    tasks: VecDeque<JoinHandle<()>>,
    limit: usize,
}

impl Clients {
    pub fn new(limit: usize) -> Self {
        Self { tasks: VecDeque::new(), limit }
    }

    /// Starts `conversation`, and gives it a turn before the next client is accepted.
    pub async fn admit(&mut self, conversation: impl Future<Output = ()> + Send + 'static) {
        self.tasks.retain(|task| !task.is_finished());
        if self.tasks.len() >= self.limit
            && let Some(oldest) = self.tasks.pop_front()
        {
            oldest.abort();
        }
        self.tasks.push_back(tokio::spawn(conversation));
        tokio::task::yield_now().await;
    }
}
