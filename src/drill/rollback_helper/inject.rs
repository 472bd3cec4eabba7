//! One round on the rollback helper's side: damage, wait, put back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Recovery;
use crate::cni::Pods;
use crate::config::Settings;
use crate::drill::fault::Fault;
use crate::drill::node::{self, Forwarding, Node, View};
use crate::drill::prompt::Prompt;
use crate::drill::undo::Undo;
use crate::kernel::conntrack;
use crate::kernel::store::ReadMode;
use crate::model::HashSet;
use crate::model::object::{Ruleset, put};
use crate::model::owner::Owner;
use crate::model::update::{ApplyError, Plan, Writer};

const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
const MAX_RESTORE_TIME: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_millis(20);

/// Does the damage, waits up to `patience` for a repair, and puts back what is still missing.
pub fn inject(
    node: &mut Node,
    prompt: &mut Prompt,
    fault: &Fault,
    patience: Duration,
) -> anyhow::Result<Recovery> {
    let Some(view) = node.view(fault.backend) else {
        let before = Forwarding::read();
        let recovery = damage_and_wait(prompt, fault, patience, node::is_forwarding);
        return Ok(Recovery { put_back: before.restore()?, ..recovery? });
    };
    let mut round = Round::new(view, fault, prompt.pid());
    let recovery = damage_and_wait(prompt, fault, patience, || round.is_healed());
    // Also after a command that failed, which may have done part of its work.
    let put_back = round.restore()?;
    Ok(Recovery { put_back, ..recovery? })
}

fn damage_and_wait(
    prompt: &mut Prompt,
    fault: &Fault,
    patience: Duration,
    mut is_healed: impl FnMut() -> bool,
) -> anyhow::Result<Recovery> {
    let began = Instant::now();
    let script_error = match prompt.run(&fault.call) {
        Ok(()) => None,
        // Whether a script gets to its end is part of the result.
        Err(error) if fault.call.is_script() => Some(format!("{error:#}")),
        Err(error) => return Err(error),
    };
    let (injected, input) = (Instant::now(), std::io::stdin());
    let healed_within = loop {
        if is_healed() {
            break Some(began.elapsed());
        }
        // The drill sends nothing during a round, so any event is its end.
        let drill_gone =
            poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&POLL_INTERVAL)) == Ok(1);
        if drill_gone || injected.elapsed() > patience {
            break None;
        }
    };
    Ok(Recovery { healed_within, put_back: 0, script_error })
}

struct Round<'a> {
    view: &'a mut View,
    fault: &'a Fault,
    /// The process that runs the fault's command.
    writer_pid: u32,
    owners: Vec<Owner>,
    pods: Pods,
    /// The state to return to.
    before: Ruleset,
    /// The fault, or a write that may have been it, has been seen.
    landed: bool,
    looked: bool,
}

impl<'a> Round<'a> {
    fn new(view: &'a mut View, fault: &'a Fault, writer_pid: u32) -> Self {
        let (before, mut pods) = (view.live.clone(), Pods::new(None));
        pods.departed(&before, &before, Instant::now());
        // A detected owner's rules are guarded only while it runs, so a round cannot wait for them.
        let mut owners = Settings::default().all_owners();
        owners.retain(|owner| !owner.is_detected);
        // A script's writes lead to its shell, whose PID is not known here. Taken for another
        // program's, they would become the state to return to.
        let landed = fault.call.is_script();
        Self { view, fault, writer_pid, owners, pods, before, landed, looked: false }
    }

    fn look(&mut self, look: ReadMode) -> anyhow::Result<bool> {
        let Self { view, before, landed, writer_pid, .. } = self;
        // What others wrote while the command was starting belongs to the state to return to.
        view.look(look, |update| {
            let by_another = matches!(&update.writer, Writer::Known(who) if ![*writer_pid, std::process::id()].contains(&who.program.pid));
            *landed |= !by_another && !update.changes.is_empty();
            if *landed {
                return;
            }
            for (key, version) in &update.changes {
                put(before, key, version.clone());
            }
        })
    }

    /// What is left to do, and whether any of it is nfmend's job.
    fn remaining(&mut self) -> (Plan, bool) {
        let live = &self.view.live;
        let departed = self.pods.departed(&self.before, live, Instant::now());
        // A pod that cannot be vouched for was still there a moment ago.
        let gone = |key: &_, item: &_| departed.has_gone(key, item);
        for (key, object) in &self.before.clone() {
            if object.items.iter().any(|item| gone(key, item)) {
                let kept = Vec::from_iter(object.items.iter().filter(|it| !gone(key, it)).cloned());
                let stays = !kept.is_empty() || !crate::cni::is_pods_chain(&key.name);
                put(&mut self.before, key, stays.then(|| Arc::new(object.with_items(kept))));
            }
        }
        let (effect, decoder) = (&self.fault.effect, self.view.store.decoder());
        let undo = Undo { effect, before: &self.before, live, owners: &self.owners, decoder };
        let plan = undo.plan();
        let guarded = plan.iter().any(|edit| undo.is_guarded(edit));
        (plan, guarded)
    }

    fn is_healed(&mut self) -> bool {
        let first = !std::mem::replace(&mut self.looked, true);
        let look = self.look(if first { ReadMode::Full } else { ReadMode::Poll });
        look.is_ok_and(|changed| (changed || first) && !self.remaining().1)
    }

    /// Says how many objects it wrote.
    fn restore(&mut self) -> anyhow::Result<usize> {
        let deadline = Instant::now() + MAX_RESTORE_TIME;
        let (mut written, mut refused) = (HashSet::default(), BTreeSet::new());
        let (mut trouble, mut was_guarded) = (String::from("others kept writing"), false);
        while Instant::now() < deadline {
            if let Err(error) = self.look(ReadMode::Full) {
                trouble = format!("{error:#}");
                std::thread::sleep(RETRY_AFTER);
                continue;
            }
            let (mut plan, guarded) = self.remaining();
            plan.retain(|edit| !refused.contains(&edit.key));
            was_guarded |= guarded;
            if plan.is_empty() {
                if was_guarded {
                    let routes = self.view.store.decoder().paths(&self.view.live);
                    // Stuck flows time out by themselves, only later.
                    let _ = conntrack::release_each(&routes.into_keys().collect());
                }
                let Some(first) = refused.first() else { return Ok(written.len()) };
                bail!("could not put back {first} and {} more: {trouble}", refused.len() - 1);
            }
            match self.view.store.apply(&plan, &self.view.live) {
                Ok(()) => written.extend(plan.into_iter().map(|edit| edit.key)),
                Err(ApplyError::Conflict) => {}
                Err(ApplyError::Objects { keys, reason }) => {
                    refused.extend(keys);
                    trouble = reason;
                }
                Err(ApplyError::Whole(reason) | ApplyError::Locked(reason)) => trouble = reason,
            }
            std::thread::sleep(RETRY_AFTER);
        }
        bail!(
            "could not undo `{}`: {trouble}; reload the firewall and restart kube-proxy",
            self.fault.call.show()
        )
    }
}
