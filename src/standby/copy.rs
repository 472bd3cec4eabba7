//! One frontend's behaviour, split into a shape that many frontends share and its own endpoints.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::expr;
use crate::model::key::Key;
use crate::model::service::Frontend;
use crate::rules::dialect::Hook;
use crate::rules::dispatch;
use crate::rules::dispatch::DispatchRules;
use crate::rules::iptables::show_condition;
use crate::rules::ir::Condition;
use crate::rules::trace::{End, Path, Trace, trace};
use crate::rules::view::View;

/// The hooks at which the standby looks frontends up: two to translate, then three to refuse.
pub const HOOK_POINTS: [HookPoint; 5] = [
    HookPoint { hook: Hook::Prerouting, nat: true },
    HookPoint { hook: Hook::Output, nat: true },
    HookPoint { hook: Hook::Input, nat: false },
    HookPoint { hook: Hook::Forward, nat: false },
    HookPoint { hook: Hook::Output, nat: false },
];
const MAX_CASES: usize = 1024;

/// A netfilter hook, and whether the chain there translates or filters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HookPoint {
    pub hook: Hook,
    pub nat: bool,
}

impl HookPoint {
    /// The dispatch rules that this hook point stands in for.
    pub fn dispatch_rules<'a>(
        self,
        all: &'a DispatchRules,
        frontend: &Frontend,
    ) -> Vec<&'a dispatch::DispatchRule> {
        let mut rules = all.at(frontend, self.hook, self.nat);
        rules.retain(|rule| !rule.is_host_port());
        // Rules for all frontends matter only on the way to one of its own.
        if rules.iter().all(|rule| rule.is_common) {
            rules.clear();
        }
        rules
    }
}

/// What the standby does with one class of client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// To one of `count` slots from `first` on.
    Translate {
        first: u32,
        count: u32,
        mark: u32,
        sticky: bool,
    },
    Drop,
    Reject,
    Pass,
}

/// The first case whose conditions all hold decides.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub node_port: bool,
    pub cases: Vec<(Vec<Condition>, Action)>,
}

/// What the standby holds for one frontend.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FrontendRules {
    pub shapes: [Option<Shape>; HOOK_POINTS.len()],
    pub slots: Vec<SocketAddr>,
    /// With session affinity, what each endpoint's clients are remembered by.
    pub affinity: BTreeMap<SocketAddr, Affinity>,
}

/// One of kube-proxy's lists of clients. All frontends of a Service port share it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Affinity {
    /// kube-proxy's chain for the endpoint.
    pub chain: Option<Key>,
    pub seconds: u32,
}

impl FrontendRules {
    /// What is done with each class of client, at every hook point.
    pub fn actions(&self) -> impl Iterator<Item = &Action> {
        self.shapes.iter().flatten().flat_map(|shape| &shape.cases).map(|(_, action)| action)
    }
}

/// Why the standby cannot treat a frontend as kube-proxy's rules do.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CopyError {
    #[error("it is translated outside a NAT chain")]
    OutsideNat,
    #[error("it depends on `{}`", show_condition(.0, ""))]
    UnsupportedCondition(Condition),
    #[error("it tells too many kinds of client apart")]
    TooManyCases,
    #[error("its connections are not shared evenly")]
    UnevenShares,
    #[error("its rules hold {0}")]
    UnclearRule(String),
    #[error("its rules hold a rule that clears a mark")]
    ClearsMark,
}

/// Copies a frontend, or says why it cannot. Either way `read` gains what the answer depends on.
pub fn copy(
    view: &View<'_>,
    dispatch: &DispatchRules,
    frontend: &Frontend,
    read: &mut Vec<Key>,
) -> Result<FrontendRules, CopyError> {
    let mut copy = FrontendRules::default();
    let mut previous = Vec::new();
    for (index, point) in HOOK_POINTS.into_iter().enumerate() {
        let met = point.dispatch_rules(dispatch, frontend);
        if met.is_empty() {
        } else if index == 1 && dispatch::same(&met, &previous) {
            copy.shapes[1] = copy.shapes[0].clone();
        } else {
            let mut trace = trace(view, frontend, &met);
            read.append(&mut trace.read);
            copy.shapes[index] = shape(&trace, frontend, point, &mut copy.slots)?;
            for path in &trace.paths {
                if let (End::Endpoint(endpoint), Some(seconds)) = (&path.end, trace.affinity) {
                    let chain = path.chains.last().cloned();
                    copy.affinity.insert(*endpoint, Affinity { chain, seconds });
                }
            }
        }
        previous = met;
    }
    Ok(copy)
}

fn shape(
    trace: &Trace,
    frontend: &Frontend,
    point: HookPoint,
    slots: &mut Vec<SocketAddr>,
) -> Result<Option<Shape>, CopyError> {
    let mut cases = Vec::new();
    for paths in trace.classes() {
        let action = action(paths, trace.affinity.is_some(), slots)?;
        if matches!(action, Action::Translate { .. }) && !point.nat {
            return Err(CopyError::OutsideNat);
        }
        // The clients that fail a test are those left by the cases before.
        let passed = paths[0].client.iter().filter(|condition| !condition.negated);
        let passed: Vec<_> = passed.cloned().collect();
        if let Some(odd) = passed.iter().find(|condition| !expr::can_test(condition)) {
            return Err(CopyError::UnsupportedCondition(odd.clone()));
        }
        let alternatives = expr::alternatives(&passed, MAX_CASES - cases.len());
        let alternatives = alternatives.ok_or(CopyError::TooManyCases)?;
        cases.extend(alternatives.into_iter().map(|when| (when, action)));
    }
    while cases.last().is_some_and(|(_, action)| *action == Action::Pass) {
        cases.pop();
    }
    Ok((!cases.is_empty()).then_some(Shape { node_port: frontend.address.is_none(), cases }))
}

fn action(paths: &[Path], sticky: bool, slots: &mut Vec<SocketAddr>) -> Result<Action, CopyError> {
    let (first, even) = (&paths[0], 1.0 / paths.len() as f64);
    let mut endpoints = Vec::new();
    for path in paths {
        if let End::Unclear(what) = &path.end {
            return Err(CopyError::UnclearRule(what.to_string()));
        }
        if path.cleared != 0 {
            return Err(CopyError::ClearsMark);
        }
        if path.mark != first.mark || (path.share / even - 1.0).abs() > 1e-3 {
            return Err(CopyError::UnevenShares);
        }
        if let End::Endpoint(endpoint) = path.end {
            endpoints.push(endpoint);
        }
    }
    match (&first.end, paths.len()) {
        (End::Dropped, 1) => return Ok(Action::Drop),
        (End::Rejected, 1) => return Ok(Action::Reject),
        (End::Exempt | End::Untranslated, 1) => return Ok(Action::Pass),
        (_, count) if count != endpoints.len() => return Err(CopyError::UnevenShares),
        _ => {}
    }
    // kube-proxy's order differs between syncs, which must not count as a change.
    endpoints.sort_unstable();
    let start =
        slots.windows(endpoints.len()).position(|run| run == endpoints).unwrap_or_else(|| {
            slots.extend(&endpoints);
            slots.len() - endpoints.len()
        });
    Ok(Action::Translate {
        first: start as u32,
        count: endpoints.len() as u32,
        mark: first.mark,
        sticky,
    })
}
