//! The latest commits to tables that are not followed. A firewall script that writes there is
//! still at work.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::wire::nftables::commit::Commit;

const MAX_WRITERS: usize = 8;
const MAX_AGE: Duration = Duration::from_secs(1);

/// One commit for each of the last few writing threads.
#[derive(Default)]
pub struct Untracked(VecDeque<(Instant, Commit)>);

impl Untracked {
    pub fn note(&mut self, commit: Commit) {
        self.0.retain(|(_, earlier)| earlier.thread != commit.thread);
        if self.0.len() == MAX_WRITERS {
            self.0.pop_front();
        }
        self.0.push_back((Instant::now(), commit));
    }

    /// The recent commits since the last call, oldest first.
    pub fn take(&mut self) -> Vec<Commit> {
        self.0.drain(..).filter(|(at, _)| at.elapsed() < MAX_AGE).map(|(_, it)| it).collect()
    }
}
