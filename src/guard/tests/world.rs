//! A node in which every step is taken by hand: the kernel, kube-proxy, the API and a script.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::kernel::{Kernel, endpoint, frontend};
use super::proxy::{Mode, Services, Sync, Write};
use crate::model::key::{Key, Kind};
use crate::model::object::Version;
use crate::model::owner::Presence;
use crate::model::service::{DesiredState, Wanted};
use crate::model::update::{Process, Writer, WriterProcess};

/// One transaction that nfmend has yet to read.
#[derive(Clone)]
pub struct Commit {
    pub changes: Vec<(Key, Version)>,
    pub writer: Writer,
    pub at: Instant,
}

/// A firewall script between its `-F` and its `-X`.
#[derive(Clone)]
pub struct Script {
    table: String,
    /// When it flushed the table, if that took any rules.
    pub flushed: Option<Instant>,
}

#[derive(Clone)]
pub struct World {
    pub mode: Mode,
    pub kernel: Kernel,
    /// What the kernel would hold if only kube-proxy had ever written.
    pub meant: Kernel,
    /// What the API wants, and since when.
    pub services: Services,
    pub changed_at: Instant,
    pub proxy: Presence,
    pub sync: Option<(Arc<Sync>, Vec<Write>)>,
    pub synced: Option<Services>,
    pub is_full_sync_due: bool,
    pub script: Option<Script>,
    pub names_writers: bool,
    pub now: Instant,
    pub commits: VecDeque<Commit>,
}

/// Each name is a process of its own.
pub fn program(name: &str) -> Writer {
    let pid = name.bytes().map(u32::from).sum();
    let program = Process { pid, name: name.into(), ..Process::default() };
    Writer::Known(Box::new(WriterProcess { program, ..WriterProcess::default() }))
}

impl World {
    pub fn new(mode: Mode, services: Services) -> Self {
        let (kernel, now) = (Kernel::new(mode != Mode::Legacy), Instant::now());
        let mut world = Self {
            mode,
            meant: kernel.clone(),
            kernel,
            services,
            changed_at: now,
            proxy: Presence::Running { since: now },
            sync: None,
            synced: None,
            is_full_sync_due: false,
            script: None,
            names_writers: true,
            now,
            commits: VecDeque::new(),
        };
        world.sync_now();
        world
    }

    /// Returns whether it changed anything, or the object for which the kernel refused it.
    pub fn commit(
        &mut self,
        writer: Writer,
        write: impl FnOnce(&mut Kernel) -> Result<(), Key>,
    ) -> Result<bool, Key> {
        let changes = self.kernel.commit(write)?;
        self.now += Duration::from_millis(1);
        let is_visible = !changes.is_empty();
        // On legacy iptables, a write that changes nothing still shows as a tool that ran.
        if is_visible || self.mode == Mode::Legacy {
            self.commits.push_back(Commit { changes, writer, at: self.now });
        }
        Ok(is_visible)
    }

    /// A lone command. The kernel may refuse it, as it may refuse anyone's.
    pub fn tamper(&mut self, write: impl FnOnce(&mut Kernel)) {
        self.write_as("admin", write);
    }

    pub fn write_as(&mut self, name: &str, write: impl FnOnce(&mut Kernel)) -> bool {
        let commit = self.commit(program(name), |kernel| {
            write(kernel);
            Ok(())
        });
        commit.unwrap_or(false)
    }

    pub fn begin_script(&mut self, table: &str) {
        let has_flushed = self.write_as("firewall", |kernel| kernel.flush(table));
        self.script =
            Some(Script { table: table.into(), flushed: has_flushed.then_some(self.now) });
    }

    /// Deletes the empty chains, and returns whether all of the table's were.
    pub fn end_script(&mut self) -> bool {
        let Some(Script { table, .. }) = self.script.take() else { return true };
        let is_deleted = |key: &Key| key.scope.table == *table && key.kind == Kind::Chain;
        self.write_as("firewall", |kernel| {
            kernel
                .rules
                .retain(|key, it| !is_deleted(key) || it.is_base_chain || !it.items.is_empty())
        });
        self.kernel.rules.iter().all(|(key, chain)| !is_deleted(key) || chain.is_base_chain)
    }

    pub fn stop_proxy(&mut self) {
        (self.proxy, self.sync, self.synced) = (Presence::Gone, None, None);
    }

    pub fn start_proxy(&mut self) {
        if self.proxy == Presence::Gone {
            self.now += Duration::from_millis(1);
            self.proxy = Presence::Running { since: self.now };
        }
    }

    /// kube-proxy's next commit.
    pub fn proxy_step(&mut self) {
        if self.proxy == Presence::Gone {
            return;
        }
        let (sync, mut writes) = self.sync.take().unwrap_or_else(|| {
            let is_full = std::mem::take(&mut self.is_full_sync_due);
            let earlier = self.synced.take().filter(|_| !is_full);
            let sync = Sync { services: self.services.clone(), earlier };
            let writes = sync.writes(self.mode);
            (Arc::new(sync), writes)
        });
        let write = writes.pop().unwrap();
        if self.commit(program("kube-proxy"), |kernel| sync.write(&write, kernel)).is_err() {
            return;
        }
        match write {
            Write::Jump(index) if !Sync::lacks_jump(&self.meant, index) => {}
            _ => sync.write(&write, &mut self.meant).unwrap(),
        }
        if let Write::Ensure(index) = write
            && Sync::lacks_jump(&self.kernel, index)
        {
            writes.push(Write::Jump(index));
        }
        if writes.is_empty() {
            self.synced = Some(sync.services.clone());
        } else {
            self.sync = Some((sync, writes));
        }
    }

    pub fn is_proxy_behind(&self) -> bool {
        self.sync.is_some() || self.is_full_sync_due || self.synced.as_ref() != Some(&self.services)
    }

    /// Lets kube-proxy catch up with the API, if it can.
    pub fn sync_now(&mut self) {
        for _ in 0..30 {
            if self.is_proxy_behind() {
                self.proxy_step();
            }
        }
    }

    pub fn desired(&self) -> DesiredState {
        let mut frontends = std::collections::BTreeMap::new();
        for (&service, pods) in &self.services {
            let selected: BTreeSet<_> = pods.iter().map(|&pod| endpoint(pod)).collect();
            let (allowed, changed_at) = (selected.clone(), self.changed_at);
            let (name, may_refuse) = (service.to_string(), pods.is_empty());
            let wanted = Wanted {
                service: name,
                allowed,
                selected,
                may_refuse,
                health_check_port: None,
                changed_at,
            };
            frontends.insert(frontend(service), Arc::new(wanted));
        }
        DesiredState { as_of: self.now, frontends: Arc::new(frontends) }
    }
}
