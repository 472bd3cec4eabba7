//! Sends a repair to nf_tables, unless a commit that conflicts with it comes first.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::NftStore;
use crate::kernel::nftables::conflict::{Premises, Scan};
use crate::model::key::Kind;
use crate::model::object::Ruleset;
use crate::model::update::{ApplyError, Edit};
use crate::wire::nftables::batch::Batch;

/// How often one batch is sent while unrelated commits get ahead of it.
const MAX_SENDS: usize = 32;
/// How long to wait for a steady writer's next commit, so as to send right behind it.
const MAX_WAIT_FOR_GAP: Duration = Duration::from_millis(50);

impl NftStore {
    /// Commits `plan`, or the part of it that the kernel must have first.
    pub(super) fn commit_plan(&mut self, plan: &[Edit], live: &Ruleset) -> Result<(), ApplyError> {
        let generation = match self.generation {
            // A changeset holds the first events of a commit, which a scan would not see.
            Some(generation) if !self.lost && !self.changeset.is_related => generation,
            _ => return Err(ApplyError::Conflict),
        };
        let mut batch = self
            .preliminary(plan, live, generation)
            .unwrap_or_else(|| self.encode(plan, live, generation));
        let errors = self
            .send(&mut batch, generation, plan, live)
            .map_err(|error| ApplyError::Whole(format!("the repair could not be sent: {error}")))?
            .ok_or(ApplyError::Conflict)?;
        let Some(&(_, errno)) = errors.first() else { return Ok(()) };
        if errors.iter().any(|&(sequence, _)| batch.volatile_set(sequence).is_none()) {
            return Err(refusal(plan, &errors, errno));
        }
        // An empty set is better than none, which would cost every chain that uses it.
        for &(sequence, errno) in &errors {
            if let Some(key) = batch.volatile_set(sequence)
                && self.volatile.sets.remove(key).is_some()
            {
                let error = io::Error::from_raw_os_error(errno);
                tracing::warn!(set = %key, %error, "a set comes back empty: the kernel refused its elements");
            }
        }
        self.commit_plan(plan, live)
    }

    fn encode(&self, plan: &[Edit], live: &Ruleset, generation: u32) -> Batch {
        Batch::with_volatile(
            plan,
            live,
            &|key, item| self.decoder.refs(key, item),
            &|key, want| self.volatile.requests(key, want),
            generation,
        )
    }

    /// Sends a batch made at `generation`, again and again while only unrelated commits get ahead
    /// of it. Returns the kernel's errors, or `None` if the plan is out of date.
    fn send(
        &mut self,
        batch: &mut Batch,
        generation: u32,
        plan: &[Edit],
        live: &Ruleset,
    ) -> io::Result<Option<Vec<(u32, i32)>>> {
        let mut scan = Scan::new(generation);
        for sends in 0..MAX_SENDS {
            let (owners, decoder, renames) = (&self.owners[..], self.decoder, &self.renames);
            let premises = Premises { plan, batch, live, owners, decoder, renames };
            let refused_at = scan.generation;
            if scan.finds_conflict(&mut self.events, &mut self.filter, &premises)
                || sends > 0 && scan.generation == refused_at
            {
                break;
            }
            // The kernel copies the batch before it looks at the generation, and for a large one
            // that takes most of the time between two commits.
            if sends > 1 && self.events.wait(MAX_WAIT_FOR_GAP) {
                self.session.settle()?;
                if scan.finds_conflict(&mut self.events, &mut self.filter, &premises) {
                    break;
                }
            }
            batch.set_generation(scan.generation);
            self.handed_over = Some(Instant::now());
            let errors = self.session.send(batch)?;
            if !errors.is_empty() {
                // The commit that came first may not have sent its events yet.
                self.session.settle()?;
            }
            if errors.first().is_none_or(|&(_, errno)| errno != libc::ERESTART) {
                return Ok(Some(errors));
            }
        }
        Ok(None)
    }

    /// What must be committed by itself, before the rest can be planned.
    fn preliminary(&self, plan: &[Edit], live: &Ruleset, generation: u32) -> Option<Batch> {
        let renamed = self.renames.to_undo(plan, live);
        if !renamed.is_empty() {
            return Some(Batch::renaming(&renamed, generation));
        }
        // The kernel does not wake a dormant table and change its hooks in one transaction.
        let is_table = |edit: &&Edit| edit.key.kind == Kind::Table;
        let updates = |edit: &Edit| edit.live.is_some() && edit.want.is_some();
        let tables: Vec<_> = plan.iter().take_while(is_table).cloned().collect();
        (tables.len() < plan.len() && tables.iter().any(updates)).then(|| {
            let keep = |edit: Edit| Edit {
                want: edit.want.or_else(|| edit.live.as_ref().map(Arc::clone)),
                ..edit
            };
            let tables: Vec<_> = tables.into_iter().map(keep).collect();
            self.encode(&tables, live, generation)
        })
    }
}

/// Names the objects for which the kernel refused a batch.
fn refusal(plan: &[Edit], errors: &[(u32, i32)], errno: i32) -> ApplyError {
    let reason = format!("the kernel refused it: {}", io::Error::from_raw_os_error(errno));
    let blamed =
        errors.iter().filter_map(|(sequence, _)| plan.get((*sequence as usize).checked_sub(1)?));
    let mut keys: Vec<_> = blamed.map(|edit| edit.key.clone()).collect();
    keys.dedup();
    match errno {
        _ if !keys.is_empty() => ApplyError::Objects { keys, reason },
        // The final check for loops names no message, so the plan is halved until it passes.
        libc::ELOOP | libc::EMLINK | libc::EOPNOTSUPP | libc::EINVAL => {
            let keys = plan[plan.len() / 2..].iter().map(|edit| edit.key.clone()).collect();
            ApplyError::Objects { keys, reason }
        }
        _ => ApplyError::Whole(reason),
    }
}
