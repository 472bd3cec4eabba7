use super::*;
use crate::config::Settings;
use crate::model::key::{Backend, Family};
use crate::model::object::{Item, Object, changes};
use crate::model::update::Process;

const SYNC: &str = "1 kube-proxy iptables-restore --noflush";
const FLUSH: &str = "2 firewall iptables -t nat -F";
const EDIT: &str = "3 neighbour iptables -t nat -A MINE -j RETURN";
/// Its command line was not read in time.
const UNREAD: &str = "3 neighbour iptables";

/// PREROUTING, KUBE-SERVICES and MINE, with that many rules each.
fn table(sizes: [u8; 3]) -> Ruleset {
    let scope = Scope::new(Backend::IptablesLegacy, Family::Ipv4, "nat");
    let mut rules = Ruleset::default();
    for (name, size) in ["PREROUTING", "KUBE-SERVICES", "MINE"].into_iter().zip(sizes) {
        let items = (0..size).map(|n| Item::rule(0, &[n])).collect();
        let chain = Object { is_base_chain: name == "PREROUTING", items, ..Object::default() };
        rules.insert(scope.key(Kind::Chain, name), Arc::new(chain));
    }
    rules
}

fn run(words: &str) -> Run {
    let [pid, program, line] = words.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!() };
    let name = line.split(' ').next().unwrap().chars().take(15).collect();
    let cmdline = line.contains(' ').then(|| line.into());
    let tool = Process { pid: pid.parse().unwrap(), name, cmdline, ..Process::default() };
    let program = Process { pid: 100 + tool.pid, name: program.into(), ..Process::default() };
    Run {
        writer_process: WriterProcess { tool, program, ..WriterProcess::default() },
        started: Instant::now(),
        ended: None,
    }
}

/// The writers of a series of reads. A run lives until the last read that lists it.
fn writers(reads: &[([u8; 3], &[&str])]) -> Vec<String> {
    let (owners, now) = (Settings::default().all_owners(), Instant::now());
    let circumstances =
        Circumstances { source: Source::Event, since: now, span: Span::One, read_at: now };
    let (mut backlog, mut before, mut updates) = (Backlog::default(), table([1, 2, 1]), Vec::new());
    let mut live = before.clone();
    for (index, (sizes, runs)) in reads.iter().enumerate() {
        let (after, runs) = (table(*sizes), runs.iter().map(|words| run(words)).collect());
        backlog.push(changes(&before, &after), &before, runs, &owners, circumstances);
        before = after;
        updates.extend(backlog.take_settled(&owners, &|_| index + 1 < reads.len(), MAX_DELAY, now));
    }
    for (key, version) in updates.iter().flat_map(|update| &update.changes) {
        put(&mut live, key, version.clone());
    }
    assert_eq!(live, before, "the updates add up to the last read");
    for update in updates.iter().filter(|update| update.writer.name() == "unknown") {
        assert_eq!(update.span, Span::Many);
    }
    updates.iter().map(|update| update.writer.name().into()).collect()
}

#[test]
fn a_run_that_was_waiting_or_exiting_is_cleared() {
    let both = &[SYNC, FLUSH][..];
    assert_eq!(writers(&[([1, 3, 1], both), ([0, 0, 0], both)]), ["kube-proxy", "firewall"]);
    assert_eq!(writers(&[([0, 0, 0], both), ([0, 3, 0], both)]), ["firewall", "kube-proxy"]);
    let both = &[SYNC, UNREAD][..];
    assert_eq!(writers(&[([1, 3, 1], both), ([1, 3, 2], both)]), ["kube-proxy", "neighbour"]);
}

#[test]
fn a_neighbours_edit_of_its_own_chain_is_told_from_a_sync_in_the_same_read() {
    for (neighbour, left) in [(EDIT, 2), (UNREAD, 2), (UNREAD, 0)] {
        let mut names = writers(&[([1, 3, left], &[SYNC, neighbour])]);
        names.sort();
        assert_eq!(names, ["kube-proxy", "neighbour"], "{neighbour}");
    }
}

#[test]
fn a_sync_after_a_flush_is_told_from_it_but_one_that_it_may_hide_is_not() {
    assert_eq!(writers(&[([0, 2, 0], &[SYNC, FLUSH])]), ["firewall", "kube-proxy"]);
    assert_eq!(writers(&[([0, 2, 0], &[SYNC, UNREAD])]), ["neighbour", "kube-proxy"]);
    assert_eq!(writers(&[([0, 2, 1], &[SYNC, UNREAD])]), ["kube-proxy or neighbour"]);
    assert_eq!(writers(&[([0, 0, 0], &[SYNC, FLUSH])]), ["unknown"]);
    assert_eq!(writers(&[([0, 0, 0], &[SYNC, UNREAD])]), ["unknown"]);
    assert_eq!(writers(&[([1, 3, 1], &[SYNC, UNREAD])]), ["unknown"]);
}

#[test]
fn a_flush_waits_for_a_slow_sync_that_had_queued_behind_it_but_not_for_a_hung_one() {
    let (owners, read_at) = (Settings::default().all_owners(), Instant::now());
    let circumstances =
        Circumstances { source: Source::Event, since: read_at, span: Span::One, read_at };
    let (before, flushed) = (table([1, 2, 1]), table([0, 0, 0]));
    let mut backlog = Backlog::default();
    let runs = vec![run(SYNC), run(FLUSH)];
    backlog.push(changes(&before, &flushed), &before, runs, &owners, circumstances);
    let mut settled_after = |millis| {
        let now = read_at + Duration::from_millis(millis);
        backlog.take_settled(&owners, &|pid| pid == 1, Duration::ZERO, now).len()
    };
    assert_eq!([settled_after(900), settled_after(1100)], [0, 1]);
}
