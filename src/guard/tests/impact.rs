//! The manual's table of what is broken, intended or unknown.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::kernel::frontend;
use crate::guard::node::impact::{Impact, Judgement};
use crate::guard::node::proxy_view::ProxyDamage;
use crate::model::traffic::{Blocker, BlockerKind, Extent, Origin, Passage, Traced};
use crate::model::update::Writer;

const OPEN: Passage = Passage::Open;

fn blocked(kind: BlockerKind, extent: Extent) -> Passage {
    let text = format!("{kind:?}");
    Passage::Blocked(Arc::new(Blocker { kind, extent, text, keys: Vec::new(), rule: None }))
}

/// Judges two cluster IPs as seen from pods, and a node port as seen from outside.
fn judge(impact: &mut Impact, passages: [Passage; 3], now: Instant) -> Judgement {
    let trace = |(passage, service): (Passage, u8)| {
        let is_cluster_ip = service < 2;
        let origin = if is_cluster_ip { Origin::Pod } else { Origin::Outside("eth0".into()) };
        Traced {
            frontend: frontend(service),
            service: None,
            is_cluster_ip,
            passages: vec![(origin, passage)],
        }
    };
    let traces: Vec<_> = passages.into_iter().zip(0..).map(trace).collect();
    impact.judge(traces.iter(), &[], ProxyDamage::default(), |_| Writer::Unknown(None), now)
}

#[test]
fn a_block_is_an_outage_if_nobody_means_it_or_it_cuts_off_what_worked() {
    use BlockerKind::{ProxyFault, Rule, Setting};
    use Extent::{General, Specific};
    // The traces, and how many are broken: when found at the start, and after all was open.
    let rows = [
        ([OPEN, Passage::Unknown, Passage::Refused], 0, 0),
        ([blocked(ProxyFault, Specific), OPEN, OPEN], 1, 1),
        ([blocked(Rule, General), blocked(Rule, General), OPEN], 2, 2),
        ([blocked(Rule, Specific), blocked(Rule, Specific), OPEN], 2, 2),
        ([blocked(Rule, Specific), OPEN, OPEN], 0, 1),
        ([OPEN, OPEN, blocked(Rule, General)], 0, 1),
        ([OPEN, OPEN, blocked(Setting, General)], 1, 1),
    ];
    let now = Instant::now();
    for (passages, at_start, after_a_change) in rows {
        let mut impact = Impact::default();
        assert_eq!(
            judge(&mut impact, passages.clone(), now).status.broken,
            at_start,
            "{passages:?}"
        );
        judge(&mut impact, [OPEN; 3], now);
        assert_eq!(
            judge(&mut impact, passages.clone(), now).status.broken,
            after_a_change,
            "{passages:?}"
        );
    }
}

#[test]
fn an_outage_is_reported_once_it_has_lasted_and_again_when_it_ends() {
    let (mut impact, start) = (Impact::default(), Instant::now());
    let at = |seconds| start + Duration::from_secs(seconds);
    let dark = || [blocked(BlockerKind::Rule, Extent::General), OPEN, OPEN];
    let mut ends = |passages, seconds| -> Vec<_> {
        judge(&mut impact, passages, at(seconds)).reports.iter().map(|it| it.ended).collect()
    };
    assert_eq!(ends(dark(), 0), []);
    assert_eq!(ends([OPEN; 3], 1), [], "it was too short");
    assert_eq!(ends(dark(), 2), []);
    assert_eq!(ends(dark(), 3), [None]);
    assert_eq!(ends(dark(), 4), []);
    assert_eq!(ends([OPEN; 3], 5), [Some(at(5))]);
}

#[test]
fn an_outage_does_not_end_because_nothing_is_left_to_trace() {
    let (mut impact, now) = (Impact::default(), Instant::now());
    let dark = [blocked(BlockerKind::ProxyFault, Extent::General), OPEN, OPEN];
    assert_eq!(report_a_block(&mut impact, &dark, now).reports.len(), 1);
    let damage = ProxyDamage::default();
    let untraced = impact.judge([].iter(), &[], damage, |_| Writer::Unknown(None), now);
    assert_eq!(untraced.reports.len(), 0);
    assert_eq!(judge(&mut impact, [OPEN; 3], now).reports[0].ended, Some(now));
}

#[test]
fn an_outage_does_not_end_while_the_standby_hides_its_block() {
    let (mut impact, now) = (Impact::default(), Instant::now());
    report_a_block(&mut impact, &[blocked(BlockerKind::Rule, Extent::General), OPEN, OPEN], now);
    let passages = vec![(Origin::Pod, blocked(BlockerKind::Unlisted, Extent::General))];
    let flushed = [Traced { frontend: frontend(0), service: None, is_cluster_ip: true, passages }];
    let damage = ProxyDamage { has_drift: true, is_carried: true, ..ProxyDamage::default() };
    let carried = impact.judge(flushed.iter(), &[], damage, |_| Writer::Unknown(None), now);
    assert_eq!(carried.reports.len(), 0);
}

/// Judges a block of one Service after all was open, until it is reported.
fn report_a_block(impact: &mut Impact, passages: &[Passage; 3], start: Instant) -> Judgement {
    judge(impact, [OPEN; 3], start);
    judge(impact, passages.clone(), start);
    judge(impact, passages.clone(), start + Duration::from_secs(1))
}

#[test]
fn an_outage_outlasts_a_restart_but_not_its_block() {
    let (dark, now) = ([blocked(BlockerKind::Rule, Extent::Specific), OPEN, OPEN], Instant::now());
    let saved = report_a_block(&mut Impact::default(), &dark, now).saved;

    let mut impact = Impact::resume(saved.clone());
    let damage = ProxyDamage::default();
    let untraced = impact.judge([].iter(), &[], damage, |_| Writer::Unknown(None), now);
    assert_eq!(untraced.saved, saved);
    let first = judge(&mut impact, dark.clone(), now);
    assert_eq!((first.status.broken, &first.saved), (1, &saved));
    assert_eq!(judge(&mut impact, dark, now).status.broken, 1);

    assert_eq!(judge(&mut Impact::resume(saved), [OPEN; 3], now).saved, []);
}

#[test]
fn only_a_block_that_someone_may_mean_can_be_accepted() {
    use BlockerKind::{ProxyFault, Rule};
    use Extent::{General, Specific};
    for (passages, stays_broken) in [
        ([blocked(Rule, Specific), OPEN, OPEN], 0),
        ([OPEN, OPEN, blocked(Rule, General)], 0),
        ([blocked(Rule, General), blocked(Rule, General), OPEN], 2),
        ([blocked(ProxyFault, Specific), OPEN, OPEN], 1),
    ] {
        let (mut impact, now) = (Impact::default(), Instant::now());
        report_a_block(&mut impact, &passages, now);
        impact.accept_blocks();
        let accepted = judge(&mut impact, passages.clone(), now);
        assert_eq!(accepted.reports.iter().any(|it| it.is_accepted), stays_broken == 0);
        assert_eq!(judge(&mut impact, passages.clone(), now).status.broken, stays_broken);
        assert!(report_a_block(&mut impact, &passages, now).status.broken > 0, "made again");
    }
}
