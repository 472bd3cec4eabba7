//! The manual's table of what is broken, degraded, intended or unknown, and how the baseline grows.

use std::time::{Duration, Instant};

use super::kernel::frontend;
use crate::guard::node::baseline::Baseline;
use crate::guard::node::impact::{Impact, Judgement};
use crate::guard::node::outages::SavedOutage;
use crate::guard::node::proxy_view::ProxyDamage;
use crate::guard::node::verdict::Round;
use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::obstacle::{Obstacle, Obstacles};
use crate::model::traffic::BlockerKind::{self, ProxyFault, Route, Rule, Setting};
use crate::model::traffic::Extent::{self, General, Specific};
use crate::model::traffic::{Blocker, Origin, Passage, Traced};
use crate::model::update::Writer;

const OPEN: Passage = Passage::Open;
const ALL_OPEN: [Passage; 4] = [OPEN; 4];
const MINUTE: u64 = 60;

fn chain() -> Key {
    Scope::new(Backend::Nftables, Family::Ipv4, "fw").key(Kind::Chain, "c")
}

fn blocked(kind: BlockerKind, extent: Extent) -> Passage {
    let text = "the rule stops them".into();
    Passage::blocked_by(Blocker { kind, extent, text, keys: vec![chain()], rule: None })
}

/// The firewall's rule blocks the second Service.
fn one_blocked() -> [Passage; 4] {
    [OPEN, blocked(Rule, Specific), OPEN, OPEN]
}

/// A node with three cluster IPs as seen from pods, of which the first must work, and a node port
/// as seen from outside. Its firewall has one rule, or none.
struct Node {
    impact: Impact,
    firewall: Option<Obstacle>,
    damage: ProxyDamage,
    stored: Option<Baseline>,
    saved: Vec<SavedOutage>,
    now: Instant,
}

impl Node {
    /// nfmend has never run here.
    fn new(context: Option<u64>) -> Self {
        let mut node = Self {
            impact: Impact::new(None, Vec::new()),
            firewall: None,
            damage: ProxyDamage::default(),
            stored: None,
            saved: Vec::new(),
            now: Instant::now(),
        };
        node.load_firewall(context);
        node
    }

    /// nfmend first started while nothing was blocked.
    fn started(context: Option<u64>) -> Self {
        let mut node = Self::new(context);
        node.judge(&ALL_OPEN);
        node
    }

    fn load_firewall(&mut self, context: Option<u64>) {
        self.firewall = context.map(|context| Obstacle::new("the rule", context));
    }

    fn reboot(&mut self) {
        self.impact = Impact::new(self.stored.clone(), Vec::new());
    }

    fn judge(&mut self, passages: &[Passage]) -> Judgement {
        let mut traces = Vec::new();
        for (passage, service) in passages.iter().zip(0..) {
            let is_cluster_ip = service < 3;
            let origin = if is_cluster_ip { Origin::Pod } else { Origin::Outside("eth0".into()) };
            traces.push(Traced {
                pod: None,
                frontend: frontend(service),
                service: Some(format!("test/{service}").into()),
                is_cluster_ip,
                path: None,
                passages: vec![(origin, passage.clone())],
            });
        }
        let mut obstacles = Obstacles::default();
        obstacles.objects.extend(self.firewall.clone().map(|rule| ((chain(), None), rule)));
        let round = Round {
            traces: traces.iter().collect(),
            untraceable: &[],
            obstacles: &obstacles,
            damage: self.damage,
            expects_rules: true,
            must_work: &["test/0".into()],
            wanted: None,
        };
        let judgement = self.impact.judge(&round, |_| Writer::Unknown(None), self.now);
        if let Some((baseline, _)) = &judgement.baseline {
            self.stored = Some(baseline.clone());
        }
        self.saved.clone_from(&judgement.saved);
        judgement
    }

    /// Judges a state as it begins, and again when it has lasted.
    fn stay(&mut self, passages: &[Passage], seconds: u64) -> Judgement {
        self.judge(passages);
        self.now += Duration::from_secs(seconds);
        self.judge(passages)
    }

    fn broken(&mut self, passages: &[Passage]) -> usize {
        self.stay(passages, 1).status.broken
    }
}

#[test]
fn a_block_is_an_outage_unless_it_is_in_the_baseline_and_can_be_meant() {
    // The traces, and how many are broken if the cause is in the baseline, and if it is not.
    let rows = [
        ([OPEN, OPEN, Passage::Unknown, Passage::Refused], 0, 0),
        ([OPEN, blocked(ProxyFault, Specific), OPEN, OPEN], 1, 1),
        ([blocked(Rule, Specific), OPEN, OPEN, OPEN], 1, 1),
        ([OPEN, blocked(Rule, General), blocked(Rule, General), OPEN], 2, 2),
        ([OPEN, blocked(Rule, Specific), blocked(Rule, Specific), OPEN], 0, 2),
        ([OPEN, blocked(Route, General), OPEN, OPEN], 0, 1),
        ([OPEN, blocked(Setting, General), OPEN, OPEN], 1, 1),
        ([OPEN, OPEN, OPEN, blocked(Rule, General)], 0, 1),
        ([OPEN, OPEN, OPEN, blocked(Route, General)], 1, 1),
        ([(); 4].map(|()| blocked(Rule, Specific)), 3, 4),
    ];
    for (passages, if_known, if_new) in rows {
        assert_eq!(Node::new(Some(1)).broken(&passages), if_known, "first start: {passages:?}");
        assert_eq!(Node::started(Some(1)).broken(&passages), if_known, "quiet: {passages:?}");

        let mut node = Node::started(None);
        node.load_firewall(Some(1));
        assert_eq!(node.broken(&passages), if_new, "new: {passages:?}");
        node.impact.accept_blocks();
        let is_accepted = node.judge(&passages).reports.iter().any(|it| it.is_accepted);
        assert_eq!(is_accepted, if_known == 0 && if_new > 0, "{passages:?}");
        node.reboot();
        assert_eq!(node.broken(&passages), if_known, "accepted: {passages:?}");
    }
}

#[test]
fn no_flush_reboot_or_lack_of_endpoints_changes_a_verdict() {
    let mut random = fastrand::Rng::with_seed(1);
    for run in 0..400 {
        let is_meant = run % 2 == 0;
        let mut node = if is_meant { Node::new(Some(1)) } else { Node::started(None) };
        for _ in 0..8 {
            node.load_firewall(Some(1));
            node.damage = ProxyDamage::default();
            assert_eq!(node.broken(&one_blocked()), usize::from(!is_meant), "run {run}");
            let seconds = random.u64(..30 * MINUTE);
            match random.u8(..6) {
                0 => node.reboot(),
                1 => drop(node.stay(&[], seconds)),
                2 => drop(node.stay(&[OPEN], seconds)),
                3 => {
                    node.damage.has_drift = true;
                    node.stay(&[(); 4].map(|()| blocked(ProxyFault, General)), seconds);
                }
                // The whole firewall is flushed, or only the jump to the rule.
                choice => {
                    node.load_firewall((choice == 4).then_some(2));
                    node.stay(&ALL_OPEN, seconds);
                }
            }
        }
    }
}

#[test]
fn a_new_rule_is_meant_once_it_has_blocked_nothing_for_a_minute() {
    for (seconds, broken) in [(MINUTE - 1, 1), (MINUTE, 0)] {
        let mut node = Node::started(None);
        node.load_firewall(Some(1));
        assert_eq!(node.judge(&ALL_OPEN).again_at, Some(node.now + Duration::from_secs(MINUTE)));
        node.stay(&ALL_OPEN, seconds);
        assert_eq!(node.broken(&one_blocked()), broken);
    }
}

#[test]
fn an_old_rule_that_an_edit_exposes_is_an_outage_but_its_old_blocks_stay_meant() {
    let more_blocked = [OPEN, blocked(Rule, Specific), blocked(Rule, Specific), OPEN];
    let mut node = Node::new(Some(1));
    node.judge(&one_blocked());
    node.load_firewall(Some(2));
    assert_eq!(node.broken(&more_blocked), 1);
    node.stay(&one_blocked(), 30 * MINUTE);
    node.reboot();
    assert_eq!(node.broken(&more_blocked), 1, "its Service only had no endpoints");

    node.load_firewall(Some(1));
    node.judge(&one_blocked());
    node.load_firewall(Some(3));
    assert_eq!(node.broken(&one_blocked()), 0, "an edit that blocks nothing new");
    assert_eq!(node.broken(&more_blocked), 0, "a new Service behind the same firewall");

    node.load_firewall(Some(4));
    node.stay(&ALL_OPEN, 60 * MINUTE);
    node.load_firewall(Some(3));
    assert_eq!(node.broken(&more_blocked), 2, "they had been let through for an hour");
}

#[test]
fn a_rule_that_is_printed_in_other_words_is_still_meant() {
    let mut node = Node::new(Some(1));
    node.judge(&one_blocked());
    node.firewall.as_mut().unwrap().text = "the same rule".into();
    assert_eq!(node.broken(&one_blocked()), 0);
}

#[test]
fn the_baseline_stays_bounded_and_keeps_what_is_there() {
    let mut node = Node::new(Some(1));
    node.judge(&one_blocked());
    let mut obstacles = Obstacles::default();
    let traced = Traced {
        pod: None,
        frontend: frontend(0),
        service: None,
        is_cluster_ip: true,
        path: None,
        passages: vec![(Origin::Pod, OPEN)],
    };
    for batch in 0..5 {
        for rule in 0..3000 {
            let obstacle = Obstacle::new(&format!("rule {rule} of batch {batch}"), 0);
            obstacles.objects.insert((chain(), Some(rule)), obstacle);
        }
        let round = Round {
            traces: vec![&traced],
            untraceable: &[],
            obstacles: &obstacles,
            damage: ProxyDamage::default(),
            expects_rules: true,
            must_work: &[],
            wanted: None,
        };
        node.impact.judge(&round, |_| Writer::Unknown(None), node.now);
        node.now += Duration::from_secs(MINUTE);
        let judgement = node.impact.judge(&round, |_| Writer::Unknown(None), node.now);
        let stored = serde_json::to_value(judgement.baseline.unwrap().0).unwrap();
        assert!((3000..=8192).contains(&stored["obstacles"].as_object().unwrap().len()));
    }
    assert_eq!(node.broken(&one_blocked()), 0);
}

#[test]
fn a_service_that_has_lost_some_endpoints_is_degraded() {
    let partial = Passage::Degraded(blocked(Rule, Specific).cuts().to_vec());
    let passages = [OPEN, partial, OPEN, OPEN];
    let status = Node::started(None).judge(&passages).status;
    assert_eq!((status.broken, status.degraded, status.causes.len()), (0, 1, 1));
    let status = Node::started(Some(1)).judge(&passages).status;
    assert_eq!((status.degraded, status.intended), (0, 1));
}

#[test]
fn an_outage_is_reported_once_it_has_lasted_and_again_when_it_ends() {
    let mut node = Node::started(None);
    let mut ends = |passages: &[Passage]| -> Vec<_> {
        node.now += Duration::from_secs(1);
        node.judge(passages).reports.iter().map(|it| it.ended.is_some()).collect()
    };
    assert!(ends(&one_blocked()).is_empty());
    assert!(ends(&ALL_OPEN).is_empty(), "it was too short");
    assert!(ends(&one_blocked()).is_empty());
    assert_eq!(ends(&one_blocked()), [false]);
    assert!(ends(&one_blocked()).is_empty());
    assert_eq!(ends(&ALL_OPEN), [true]);
}

#[test]
fn an_outage_does_not_end_because_nothing_is_left_to_trace() {
    let mut node = Node::started(None);
    assert_eq!(node.stay(&[blocked(ProxyFault, General), OPEN], 1).reports.len(), 1);
    assert_eq!(node.judge(&[]).reports.len(), 0);
    assert_eq!(node.judge(&ALL_OPEN).reports[0].ended, Some(node.now));
}

#[test]
fn an_outage_does_not_end_while_the_standby_hides_its_block() {
    let mut node = Node::started(None);
    assert_eq!(node.stay(&one_blocked(), 1).reports.len(), 1);
    node.damage = ProxyDamage { has_drift: true, is_carried: true, ..ProxyDamage::default() };
    assert_eq!(node.judge(&[(); 4].map(|()| blocked(ProxyFault, General))).reports.len(), 0);
}

#[test]
fn an_outage_in_the_saved_state_stays_open_at_the_first_start() {
    let mut node = Node::started(None);
    node.load_firewall(Some(1));
    node.stay(&one_blocked(), 1);
    let saved = node.saved.clone();
    for first_traces in [&one_blocked()[..], &[OPEN]] {
        node.impact = Impact::new(None, saved.clone());
        assert_eq!(node.judge(&[]).saved, saved);
        node.stay(first_traces, 5 * MINUTE);
        node.reboot();
        assert_eq!(node.broken(&one_blocked()), 1);
    }
}
