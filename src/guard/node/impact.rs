//! Turns each round of traces into a verdict, incidents and news for the baseline.

use std::time::Instant;

use super::baseline::{Baseline, Effect, Learner, News};
use super::outages::{Outage, Outages, SavedOutage};
use super::probes::MAX_TARGETS;
use super::verdict::{Block, Round, Verdict};
use crate::model::key::Key;
use crate::model::obstacle::Obstacle;
use crate::model::probe::ProbeTarget;
use crate::model::traffic::{Blocker, ServicesStatus};
use crate::model::update::Writer;

/// What a round of traces amounts to.
#[derive(Default)]
pub struct Judgement {
    pub status: ServicesStatus,
    /// Outages that have begun or ended.
    pub reports: Vec<Outage>,
    /// kube-proxy's objects that are as expected, and yet break Services.
    pub faults: Vec<Key>,
    /// Why only kube-proxy can mend an outage.
    pub resync_reason: Option<String>,
    /// When another round is due, even if nothing changes.
    pub again_at: Option<Instant>,
    pub saved: Vec<SavedOutage>,
    pub probe_targets: Vec<ProbeTarget>,
    /// The baseline, if this round has changed it.
    pub baseline: Option<(Baseline, News)>,
}

/// The baseline and the open outages.
pub struct Impact {
    learner: Learner,
    outages: Outages,
    /// Until there is a baseline: the last daemon's outages, which must not get into it.
    first_start: Option<Vec<SavedOutage>>,
    accepts_blocks: bool,
}

impl Impact {
    /// With no `baseline` this is the first start, and all that is there is meant but `outages`.
    pub fn new(baseline: Option<Baseline>, outages: Vec<SavedOutage>) -> Self {
        Self {
            first_start: baseline.is_none().then_some(outages),
            learner: Learner::resume(baseline.unwrap_or_default()),
            outages: Outages::default(),
            accepts_blocks: false,
        }
    }

    /// Has the next round take the blocks that it finds as meant.
    pub fn accept_blocks(&mut self) {
        self.accepts_blocks = true;
    }

    /// Takes one round of traces. `blame` names whoever is behind a new blocker.
    pub fn judge(
        &mut self,
        round: &Round<'_>,
        blame: impl Fn(&Blocker) -> Writer,
        now: Instant,
    ) -> Judgement {
        self.learner.recognise(round.obstacles.iter());
        let Verdict { mut status, outages: blocks, intended, effects } =
            round.judge(|obstacle, block| self.is_meant(obstacle, block));
        self.outages.update(round, &blocks, blame, now);
        status.causes = self.outages.causes();
        let mut judgement =
            Judgement { status, probe_targets: probe_targets(round), ..Judgement::default() };
        judgement.reports = self.outages.close(round, &intended, now);

        // With nothing to trace, nothing is known of what an obstacle blocks.
        if !round.traces.is_empty() {
            let effects: Vec<_> = effects.into_values().collect();
            judgement.again_at = self.learn(round, &blocks, &effects, now);
            judgement.baseline = self.learner.finish(&effects);
        }
        self.accepts_blocks = false;

        judgement.reports.extend(self.outages.open(round.damage.has_drift, now));
        if !round.damage.has_drift {
            judgement.faults = self.outages.faults();
            judgement.resync_reason = self.outages.resync_reason(now);
        }
        if self.outages.is_pending(now) {
            judgement.again_at = Some(now);
        }
        judgement.saved = self.first_start.clone().unwrap_or_else(|| self.outages.save());
        judgement
    }

    fn is_meant(&self, obstacle: &Obstacle, block: &Block<'_>) -> bool {
        match &self.first_start {
            _ if self.accepts_blocks => true,
            Some(outages) => !outages.iter().any(|it| it.is_caused_by(&block.blocker.text)),
            None => self.learner.means(obstacle, block.connection()),
        }
    }

    /// Brings the baseline up to date. Returns when the next quiet time ends.
    fn learn(
        &mut self,
        round: &Round<'_>,
        blocks: &[Block<'_>],
        effects: &[Effect],
        now: Instant,
    ) -> Option<Instant> {
        let first_start = self.first_start.take();
        for effect in effects {
            let Effect { obstacle, meant, is_outage } = effect;
            self.learner.note_meant(effect);
            let is_accepted = self.accepts_blocks && !meant.is_empty();
            // The Service of an open outage may have no endpoints just now.
            let was_outage = first_start.iter().flatten().any(|it| it.is_caused_by(&obstacle.text));
            if was_outage && !is_accepted {
                self.learner.note_outage(obstacle);
            } else if !is_outage && (is_accepted || first_start.is_some()) {
                self.learner.accept(obstacle);
            }
        }
        for Block { traced, blocker, .. } in blocks {
            if !blocker.is_proxys() && self.outages.has_lasted(blocker, now) {
                self.learner.note_outage(&round.obstacles.of(blocker, traced.frontend.family));
            }
        }
        // An outage or drift may hide what else would block.
        if !self.outages.is_empty() || round.damage.has_drift {
            return None;
        }
        self.learner.note_quiet(effects, now)
    }
}

/// The cluster IPs of the Services in `must_work`, as far as they have endpoints.
fn probe_targets(round: &Round<'_>) -> Vec<ProbeTarget> {
    let traces = round.traces.iter().filter(|it| it.is_cluster_ip && round.must_work(it));
    let targets = traces.filter_map(|it| ProbeTarget::new(round.service_of(it)?, &it.frontend));
    targets.take(MAX_TARGETS).collect()
}
