//! Names the writer of each change that a read has found, and tells a sweep from a targeted delete.

use std::time::Instant;

use super::{Routes, sweeps};
use crate::kernel::polled::attribution::Tool;
use crate::kernel::polled::{Changes, only_in};
use crate::kernel::process::ProcessTracker;
use crate::kernel::route::authors::{self, Heard};
use crate::kernel::route::claims::plain_key;
use crate::kernel::route::losses::{Loss, Peer};
use crate::model::key::{Family, Key, Kind};
use crate::model::object::{Ruleset, Version};
use crate::model::owner::Owner;
use crate::model::update::{Process, Writer, WriterProcess};
use crate::model::{HashMap, HashSet};
use crate::wire::route;

/// Names the writers of one read's changes.
struct Suspects<'a> {
    processes: &'a ProcessTracker,
    owners: &'a [Owner],
    since: Instant,
    by_port: HashMap<u32, Writer>,
    /// The runs of `ip` and `bridge` that may have written.
    runs: Vec<WriterProcess>,
}

impl Suspects<'_> {
    fn behind(&mut self, port: u32) -> Writer {
        let Self { processes, owners, since, by_port, .. } = self;
        by_port
            .entry(port)
            .or_insert_with(|| authors::writer(processes, owners, port, *since))
            .clone()
    }

    /// Whoever took the address; else the owner, if its own run of `ip` may have deleted the link.
    /// Otherwise the kernel stands for whoever did.
    fn behind_fall(&mut self, port: u32, holder: Option<&Owner>) -> Writer {
        if port != 0
            && let known @ Writer::Known(_) = self.behind(port)
        {
            return known;
        }
        let by_owner = self.runs.iter().rfind(|run| {
            holder.is_some_and(|it| it.wrote(run))
                && run.tool.cmdline.as_ref().is_some_and(|it| it.contains(" link del"))
        });
        Writer::Known(Box::new(by_owner.cloned().unwrap_or_else(|| {
            let program = Process { name: "kernel".into(), ..Process::default() };
            WriterProcess { tool: program.clone(), program, ..WriterProcess::default() }
        })))
    }
}

impl Routes {
    /// The writer of each change, and the peers that were deleted one by one.
    pub(super) fn judge(
        &mut self,
        changes: &Changes,
        live: &Ruleset,
        heard: &Heard,
        since: Instant,
    ) -> (Vec<Writer>, HashSet<Peer>) {
        let (mut writers, mut deleted) = (Vec::new(), HashSet::default());
        let sweeper = self.sweeper.take();
        if changes.is_empty() {
            return (writers, deleted);
        }
        let (processes, owners) = (&self.processes.clone(), &self.claims.owners.clone());
        let is_tool = |process: &Process| Tool::Ip.may_write(process) || authors::is_flush(process);
        let runs = processes.writers_since(since, &is_tool).unwrap_or_default();
        // The kernel names nobody for a neighbour or an IPv6 address.
        let portless = sweeper.as_ref().map(|(writer, _)| WriterProcess::clone(writer));
        let portless =
            portless.or_else(|| runs.iter().rfind(|it| authors::is_flush(&it.tool)).cloned());
        let mut suspects = Suspects { processes, owners, since, by_port: HashMap::default(), runs };
        let mut program = None;
        for (key, new) in changes {
            let (old, port) = (live.get(key).cloned(), heard.port(&plain_key(key)));
            let fall = self.fall(key, &old, new, heard).filter(|_| port == Some(0));
            let mut writer = match (fall, port, &portless) {
                (Some(port), ..) => suspects.behind_fall(port, self.claims.holder(key)),
                (_, Some(0), Some(run)) if new.is_none() => Writer::Known(run.clone().into()),
                (_, Some(0) | None, _) => Writer::Unknown(None),
                (_, Some(port), _) => suspects.behind(port),
            };
            let by = match &writer {
                Writer::Known(by) if sweeps(by) && !authors::names(&by.tool, key) => Some(by),
                _ => None,
            };
            let is_sweep = (fall.is_some() || by.is_some()) && only_in(new, &old).next().is_none();
            program = program.or_else(|| by.map(|it| it.program.clone()));
            self.losses.remove(key);
            if is_sweep && self.claims.is_restore_only(key) && !self.note_loss(key, live) {
                writer = Writer::Unknown(None);
            } else if !is_sweep {
                deleted.extend(Peer::deleted(key, &old, new));
            }
            writers.push(writer);
        }
        if let Some(program) = program {
            self.losses.note_sweep(&program, sweeper.map_or_else(Instant::now, |(_, at)| at));
        }
        (writers, deleted)
    }

    /// If the kernel dropped an object's items with their link or its address: the port of the
    /// request that took the address, or 0.
    fn fall(&self, key: &Key, old: &Version, new: &Version, heard: &Heard) -> Option<u32> {
        let item = only_in(old, new).next().filter(|_| only_in(new, old).next().is_none())?;
        let name = route::link_names(&item.body).next()?;
        let index = self.reported_links.iter().find(|link| link.name == name)?.index;
        let port = heard.unaddressed.get(&index).copied();
        let is_link_gone = self.links.iter().all(|link| link.index != index);
        match key.kind {
            // A route to one address on a link that is gone was a pod's, and went with that pod.
            Kind::Route
                if route::is_on_link_host(key.scope.family, &item.body)
                    && self.links.iter().all(|link| link.name != name) =>
            {
                None
            }
            // A tunnel that is down keeps its permanent FDB entries.
            _ if key.scope.family == Family::Bridge && !is_link_gone => None,
            _ if heard.downed.contains(&index) => Some(0),
            Kind::Route => port.or(heard.links.then_some(0)),
            Kind::Neighbour if key.scope.family != Family::Bridge => port,
            _ => None,
        }
    }

    /// Notes what a sweep has taken from a restore-only owner. Says whether it should return.
    fn note_loss(&mut self, key: &Key, live: &Ruleset) -> bool {
        let Some(old) = live.get(key) else { return false };
        let loss = Loss::of(key, old, &self.reported_links);
        let returns = !loss.has_lost_its_link(&self.links, &self.claims);
        if returns {
            self.losses.insert(key, loss);
            self.swept.insert(key.clone());
        }
        returns
    }
}
