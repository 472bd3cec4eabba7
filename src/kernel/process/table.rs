//! The processes that live or lately lived, kept from the kernel's records.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::image::{Image, ProcessInfo};
use super::record::Event;
use crate::model::HashMap;
use crate::model::update::{Process, WriterProcess};

/// How long, and how many of, the dead are remembered. The guard may be seconds behind.
const REMEMBERED_FOR: Duration = Duration::from_secs(30);
const MAX_DEAD: usize = 4096;
/// Beyond this many processes or threads, new ones are left to `/proc`.
const MAX_TASKS: usize = 1 << 16;
/// runc's name once it is in the container's cgroup. The tool that it then becomes may be too quick
/// to be asked where it runs.
const RUNC_IN_CONTAINER: &str = "runc:[2:INIT]";

/// One process, living or lately ended.
#[derive(Clone, Debug)]
pub struct Entry {
    pub image: Image,
    /// When it, or the process that it is a copy of, began to run its program.
    pub started: Instant,
    pub ended: Option<Instant>,
    /// `None` if it is older than the records.
    pub birth: Option<Birth>,
    /// Until then, a question about this id may be about its last holder.
    ambiguous_until: Option<Instant>,
    /// The inode of its network namespace, where a record gave it.
    pub network: Option<u64>,
    /// Its network namespace, as `/proc` identified it before an exec.
    pub earlier_network: Option<u64>,
}

/// One run of a tool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    pub writer_process: WriterProcess,
    pub started: Instant,
    pub ended: Option<Instant>,
}

/// The fork that made a process.
#[derive(Clone, Copy, Debug)]
pub struct Birth {
    pub at: Instant,
    pub parent: u32,
    pub thread: u32,
}

impl Entry {
    fn new(image: Image, started: Instant) -> Self {
        let (ended, birth, ambiguous_until, network, earlier_network) = Default::default();
        Self { image, started, ended, birth, ambiguous_until, network, earlier_network }
    }

    /// Its network namespace, as `/proc` has identified it since its last exec.
    pub fn read_network(&self) -> Option<u64> {
        self.image.who.details.get()?.network
    }
}

struct Thread {
    pid: u32,
    ended: Option<Instant>,
    reused: bool,
}

/// Every known process and thread, by id.
#[derive(Default)]
pub struct Table {
    processes: HashMap<u32, Entry>,
    threads: HashMap<u32, Thread>,
    dead: VecDeque<(u32, Instant)>,
    /// Every process that lived after this moment is here. `None` until `/proc` has been listed.
    complete_since: Option<Instant>,
    /// Counts the losses of records.
    pub epoch: u64,
}

impl Table {
    /// Whether `/proc` has been listed since records were last lost.
    pub fn is_complete(&self) -> bool {
        self.complete_since.is_some()
    }

    pub fn get(&self, pid: u32) -> Option<&Entry> {
        self.processes.get(&pid)
    }

    pub fn living(&self) -> impl Iterator<Item = &Entry> {
        self.processes.values().filter(|entry| entry.ended.is_none())
    }

    /// The processes that began their program or ended after `since`, as far as they are known.
    pub fn started_or_ended_since(&self, since: Instant) -> impl Iterator<Item = &Entry> {
        self.processes.values().filter(move |entry| entry.ended.unwrap_or(entry.started) >= since)
    }

    /// The children, living or dead, that `parent` forked after `since`.
    pub fn children_since(&self, parent: u32, since: Instant) -> impl Iterator<Item = &Entry> {
        let is_young = move |birth: Birth| birth.parent == parent && birth.at >= since;
        self.processes.values().filter(move |entry| entry.birth.is_some_and(is_young))
    }

    /// Returns the process, if it has begun to run a new program or has entered a container.
    pub fn apply(&mut self, event: Event, at: Instant) -> Option<ProcessInfo> {
        match event {
            Event::Fork { pid, parent, thread } => {
                let birth = Some(Birth { at, parent, thread });
                let ambiguous_until = self.vacate(pid, at).then(|| at + REMEMBERED_FOR);
                // The record of its own namespace comes a moment later, before it can run.
                let entry = match self.processes.get(&parent) {
                    Some(parent) => Entry { image: parent.image.fork(pid), ..*parent },
                    None => Entry::new(Image::default().fork(pid), at),
                };
                self.insert(Entry { ambiguous_until, birth, ended: None, ..entry }, at);
            }
            Event::Thread { tid, pid } => {
                let reused = self.vacate(tid, at);
                if self.threads.len() < MAX_TASKS {
                    self.threads.insert(tid, Thread { pid, ended: None, reused });
                }
            }
            // An exec by a second thread, or of a set-uid file, follows a record of an exit.
            Event::Exec { pid, name } => {
                let before = self.processes.remove(&pid).unwrap_or_else(|| unnamed(pid, at));
                let image = before.image.exec(&name);
                let who = image.who.clone();
                let (started, earlier_network) =
                    (at, before.read_network().or(before.earlier_network));
                self.insert(Entry { image, started, ended: None, earlier_network, ..before }, at);
                return Some(who);
            }
            Event::Rename { pid, name } => {
                let who = &mut self.processes.get_mut(&pid)?.image.who;
                who.name = name.into();
                return (*who.name == *RUNC_IN_CONTAINER).then(|| who.clone());
            }
            Event::Network { pid, inode } => self.processes.get_mut(&pid)?.network = Some(inode),
            Event::Exit { tid } => self.bury(tid, at),
            // Any entry may have missed an exec, an exit or the reuse of its id.
            Event::Lost => *self = Self { epoch: self.epoch + 1, ..Self::default() },
        }
        None
    }

    /// Frees an id for a new task, and says whether it had a holder.
    fn vacate(&mut self, id: u32, at: Instant) -> bool {
        let process = self.processes.remove(&id);
        if let Some(entry) = &process {
            self.forgot(entry.ended.unwrap_or(at));
        }
        self.threads.remove(&id).is_some() || process.is_some()
    }

    fn insert(&mut self, entry: Entry, at: Instant) {
        if self.processes.len() < MAX_TASKS {
            self.processes.insert(entry.image.who.pid, entry);
        } else {
            self.forgot(at + REMEMBERED_FOR);
        }
    }

    fn forgot(&mut self, alive_until: Instant) {
        self.complete_since = self.complete_since.map(|since| since.max(alive_until));
    }

    fn bury(&mut self, id: u32, at: Instant) {
        if let Some(thread) = self.threads.get_mut(&id) {
            thread.ended = Some(at);
        } else if let Some(entry) = self.processes.get_mut(&id) {
            entry.ended = Some(at);
        } else if !self.is_complete() {
            // The listing under way may have seen it alive.
            self.insert(Entry { ended: Some(at), ..unnamed(id, at) }, at);
        }
        self.dead.push_back((id, at));
        self.expire(at);
    }

    /// Forgets the processes that ended long ago.
    pub fn expire(&mut self, now: Instant) {
        while let Some(&(id, ended)) = self.dead.front()
            && (self.dead.len() > MAX_DEAD || ended + REMEMBERED_FOR < now)
        {
            self.dead.pop_front();
            if self.threads.get(&id).is_some_and(|thread| thread.ended == Some(ended)) {
                self.threads.remove(&id);
            } else if self.processes.get(&id).is_some_and(|entry| entry.ended == Some(ended)) {
                self.vacate(id, ended);
            }
        }
    }

    /// Adds a listing of `/proc` where the records say nothing, and returns what it added.
    pub fn fill(&mut self, listing: Vec<(Image, Instant)>, now: Instant) -> Vec<ProcessInfo> {
        let mut added = Vec::new();
        self.complete_since.get_or_insert(now);
        for (image, started) in listing {
            let known = self.processes.get(&image.who.pid);
            if known.is_none_or(|entry| entry.image.is_nameless() && entry.ended.is_none()) {
                added.push(image.who.clone());
                self.insert(Entry::new(image, started), now);
            }
        }
        added
    }

    /// Drops processes, where no records tell of exits and execs.
    pub fn retain(&mut self, keep: impl Fn(&Entry) -> bool) {
        self.processes.retain(|_, entry| keep(entry));
    }

    /// Who is behind a thread that had `name` when it wrote.
    pub fn writer(&self, tid: u32, name: Option<&str>, now: Instant) -> Lookup {
        let thread = self.threads.get(&tid);
        let Some(entry) = self.processes.get(&thread.map_or(tid, |thread| thread.pid)) else {
            return Lookup::Unseen;
        };
        if thread.is_some_and(|thread| thread.reused)
            || entry.ambiguous_until.is_some_and(|until| now < until)
        {
            return Lookup::Ambiguous;
        }
        let mut image = entry.image.clone();
        // Threads have names of their own.
        match name {
            _ if thread.is_some() => {}
            Some(name) if image.is_nameless() => image.who.name = name.into(),
            Some(name) if *image.who.name != *name => return Lookup::Ambiguous,
            _ => {}
        }
        image
            .writer_process()
            .map_or(Lookup::Unseen, |writer_process| Lookup::Found(Box::new(writer_process)))
    }

    pub fn runs_since(
        &self,
        since: Instant,
        is_elsewhere: &dyn Fn(&Entry) -> bool,
        is_tool: &dyn Fn(&Process) -> bool,
    ) -> Option<Vec<Run>> {
        self.complete_since.filter(|complete| *complete <= since)?;
        let mut runs = Vec::new();
        for entry @ &Entry { ref image, started, ended, .. } in self.processes.values() {
            if ended.is_some_and(|ended| ended < since) || is_elsewhere(entry) {
                continue;
            }
            if image.is_nameless() || is_tool(&image.who.process()) {
                runs.push(Run { writer_process: image.writer_process()?, started, ended });
            }
        }
        runs.sort_by_key(|run| (run.started, run.writer_process.tool.pid));
        Some(runs)
    }
}

fn unnamed(pid: u32, at: Instant) -> Entry {
    Entry::new(Image::found(ProcessInfo::new(pid, ""), None), at)
}

/// What the records say of the writer behind a thread id.
#[derive(Debug, PartialEq, Eq)]
pub enum Lookup {
    Found(Box<WriterProcess>),
    /// The records do not say; `/proc` may.
    Unseen,
    /// The id may have changed hands since the write.
    Ambiguous,
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROXY: u32 = 10;

    struct Node(Table, Instant);

    impl Node {
        fn new() -> Self {
            let (mut table, now) = (Table::default(), Instant::now());
            let found = |pid, name| (Image::found(ProcessInfo::new(pid, name), None), now);
            table.fill(vec![found(PROXY, "kube-proxy"), found(2, "cron")], now);
            Self(table, now)
        }

        fn apply(&mut self, event: Event) {
            self.0.apply(event, self.1);
        }

        fn spawn(&mut self, parent: u32, pid: u32, names: &[&str]) {
            self.apply(Event::Fork { pid, parent, thread: parent });
            names.iter().for_each(|&name| self.apply(Event::Exec { pid, name: name.into() }));
        }

        fn program(&self, tid: u32, name: &str) -> Option<String> {
            match self.0.writer(tid, Some(name), self.1) {
                Lookup::Found(writer_process) => Some(writer_process.program.name),
                _ => None,
            }
        }
    }

    #[test]
    fn wrappers_and_scripts_are_looked_through_but_a_shell_is_not() {
        for (names, program) in [
            (&["nsenter", "env", "nft"][..], "kube-proxy"),
            (&["iptables", "bash", "nft"], "kube-proxy"),
            (&["sh", "nft"], "sh"),
            (&["ip", "sh", "nft"], "sh"),
        ] {
            let mut node = Node::new();
            node.spawn(PROXY, 20, names);
            node.apply(Event::Exit { tid: 20 });
            assert_eq!(node.program(20, "nft").as_deref(), Some(program), "{names:?}");
        }
    }

    #[test]
    fn a_parent_that_becomes_kube_proxy_later_is_not_blamed() {
        let mut node = Node::new();
        node.spawn(2, 20, &["sh"]);
        node.spawn(20, 21, &["nft"]);
        node.apply(Event::Exec { pid: 20, name: "kube-proxy".into() });
        assert_eq!(node.program(21, "nft").as_deref(), Some("sh"));
    }

    #[test]
    fn a_fork_is_in_its_parents_namespace_until_its_own_record() {
        let mut node = Node::new();
        node.apply(Event::Network { pid: PROXY, inode: 7 });
        node.spawn(PROXY, 20, &[]);
        assert_eq!(node.0.get(20).unwrap().network, Some(7));
        node.apply(Event::Network { pid: 20, inode: 8 });
        assert_eq!(node.0.get(20).unwrap().network, Some(8));
    }

    #[test]
    fn a_reused_id_another_name_or_lost_records_leave_the_writer_unknown() {
        let mut node = Node::new();
        node.spawn(2, 20, &["nft"]);
        assert_eq!(node.program(20, "iptables"), None);
        node.apply(Event::Exit { tid: 20 });
        node.spawn(PROXY, 20, &["nft"]);
        assert_eq!(node.program(20, "nft"), None);

        node.apply(Event::Lost);
        node.spawn(PROXY, 21, &["nft"]);
        assert_eq!(node.program(21, "nft"), None);
        assert_eq!(node.0.runs_since(node.1, &|_| false, &|_| false), None);
    }

    #[test]
    fn the_dead_are_bounded_and_forgetting_them_is_admitted() {
        let mut node = Node::new();
        let start = node.1;
        node.1 += Duration::from_secs(1);
        for pid in 100..100 + 2 * MAX_DEAD as u32 {
            node.spawn(2, pid, &["nft"]);
            node.apply(Event::Exit { tid: pid });
        }
        assert_eq!(node.0.processes.len(), MAX_DEAD + 2);
        assert_eq!(node.0.runs_since(start, &|_| false, &|_| false), None);
        node.0.expire(node.1 + 2 * REMEMBERED_FOR);
        assert_eq!(node.0.processes.len(), 2);
    }
}
