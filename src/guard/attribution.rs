//! Decides whose a write is when several programs may have made it.

use std::collections::BTreeSet;

use crate::model::key::{Backend, Key};
use crate::model::owner::{Owner, covered};
use crate::model::update::{Candidates, Process, Writer, WriterProcess};

/// How many programs are named when a write may be any of several's.
const MAX_NAMES: usize = 3;
/// How many of them a repair waits for.
const MAX_CANDIDATES: usize = 16;

/// Known only if one program is behind every run. The last one stands for them all.
pub fn sole_writer(mut runs: Vec<WriterProcess>) -> Writer {
    let Some(last) = runs.pop() else { return Writer::Unknown(None) };
    let same = |run: &WriterProcess| {
        let (one, other) = (&run.program, &last.program);
        one.name == other.name && (one.pid == other.pid || one.exe == other.exe)
    };
    if runs.iter().all(same) {
        Writer::Known(last.into())
    } else {
        Writer::Unknown(Some(last.tool.name))
    }
}

/// The writer of an object that is the business of `holders`. Several candidates need not leave that
/// open: if none is a holder the write is foreign, and owners keep to their own objects.
pub fn writer_for(runs: &[WriterProcess], holders: &[&Owner], owners: &[Owner]) -> Writer {
    let open = sole_writer(runs.to_vec());
    let Writer::Unknown(Some(_)) = &open else { return open };
    if !runs.iter().any(|run| holders.iter().any(|holder| holder.wrote(run))) {
        return one_of_several(runs);
    }
    let only_owners = runs.iter().all(|run| owners.iter().any(|owner| owner.wrote(run)));
    let by_holders = runs.iter().rfind(|run| holders.iter().all(|holder| holder.wrote(run)));
    match by_holders {
        Some(run) if only_owners => Writer::Known(run.clone().into()),
        _ => open,
    }
}

/// The programs behind `runs` that are no owners, if there are any.
pub fn suspects(mut runs: Vec<WriterProcess>, owners: &[Owner]) -> Option<Writer> {
    runs.retain(|run| !owners.iter().any(|owner| owner.wrote(run)));
    (!runs.is_empty()).then(|| one_of_several(&runs))
}

/// A foreign writer that is one of the programs behind `runs`.
fn one_of_several(runs: &[WriterProcess]) -> Writer {
    let names: BTreeSet<_> = runs.iter().map(|run| run.program.name.as_str()).collect();
    let more = (names.len() > MAX_NAMES).then_some("another");
    let names: Vec<_> = names.into_iter().take(MAX_NAMES).chain(more).collect();
    let mut programs = BTreeSet::new();
    let last_runs = runs.iter().rev().filter(|run| programs.insert(run.program.pid));
    let runs = last_runs.take(MAX_CANDIDATES).cloned().collect();
    Writer::OneOf(Box::new(Candidates { name: names.join(" or "), runs }))
}

/// The writer who can stand for several commits: the first, if every owner would take them all
/// the same way.
pub fn common_writer(mut writers: Vec<Writer>, owners: &[Owner]) -> Option<Writer> {
    let first = roles(writers.first()?, owners);
    if !writers[1..].iter().all(|other| first.is_some() && roles(other, owners) == first) {
        return None;
    }
    let named = writers.iter().position(|writer| *writer != Writer::Nfmend);
    Some(writers.swap_remove(named.unwrap_or(0)))
}

/// For each owner, whether the write is its own. `None` for an unknown writer.
fn roles(writer: &Writer, owners: &[Owner]) -> Option<Vec<bool>> {
    match writer {
        Writer::Known(process) => Some(owners.iter().map(|owner| owner.wrote(process)).collect()),
        Writer::Nfmend | Writer::OneOf(_) => Some(vec![false; owners.len()]),
        Writer::Unknown(_) => None,
    }
}

/// Whether two writes came from one program, from a script and its sub-script, or from two
/// children of one program, as with Python's `os.system`.
fn are_related(one: &WriterProcess, other: &WriterProcess) -> bool {
    const INIT: u32 = 1;
    let parent = |process: &WriterProcess| process.parent.as_ref().map(|parent| parent.pid);
    one.program.pid == other.program.pid
        || parent(one) == Some(other.program.pid)
        || parent(other) == Some(one.program.pid)
        || parent(one).is_some_and(|pid| pid != INIT) && parent(one) == parent(other)
}

/// Whether two writes may be steps of one operation.
pub fn is_same_operation(one: &Writer, other: &Writer) -> bool {
    matches!((one, other), (Writer::Unknown(_), Writer::Unknown(_)))
        || one.runs().iter().any(|one| other.runs().iter().any(|other| are_related(one, other)))
}

/// The owner that claims `key`.
pub fn holder<'a>(owners: &'a [Owner], key: &Key) -> Option<&'a Owner> {
    owners.iter().find(|owner| covered(&owner.claims, key))
}

/// The owners that claim anything in `backend`.
pub fn claimants(owners: &[Owner], backend: Backend) -> Vec<Owner> {
    let claims =
        |owner: &&Owner| owner.claims.iter().any(|claim| claim.backends.contains(&backend));
    owners.iter().filter(claims).cloned().collect()
}

/// Whether the process is one of an owner's writers.
pub fn writes_for(owners: &[Owner], process: &Process) -> bool {
    owners.iter().flat_map(|owner| &owner.writers).any(|writer| process.is(writer))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn process(cmdline: &str) -> Process {
        let name = cmdline.split(' ').next().unwrap().chars().take(15).collect();
        Process { name, cmdline: Some(cmdline.into()), ..Process::default() }
    }

    #[test]
    fn two_programs_in_one_window_name_nobody() {
        let run = |program| WriterProcess {
            tool: process("iptables"),
            program: process(program),
            ..WriterProcess::default()
        };
        assert_eq!(sole_writer(vec![run("bash"), run("bash")]), Writer::Known(run("bash").into()));
        assert_eq!(
            sole_writer(vec![run("kube-proxy"), run("bash")]),
            Writer::Unknown(Some("iptables".into()))
        );
        assert_eq!(sole_writer(Vec::new()), Writer::Unknown(None));
    }

    #[test]
    fn only_a_holder_together_with_a_foreign_writer_leaves_the_writer_open() {
        let owners = [&["kube-proxy"][..], &["bridge", "portmap"]].map(|writers| Owner {
            writers: writers.iter().map(|&writer| writer.into()).collect(),
            ..Owner::default()
        });
        for (programs, holders, writer) in [
            ("cron firewall", &[0][..], "cron or firewall"),
            ("portmap firewall", &[0], "firewall or portmap"),
            ("bridge portmap", &[1], "portmap"),
            ("kube-proxy portmap", &[0], "kube-proxy"),
            ("kube-proxy portmap", &[0, 1], "unknown"),
            ("kube-proxy firewall", &[0], "unknown"),
            ("", &[0], "unknown"),
        ] {
            let run = |name| WriterProcess {
                tool: process("iptables"),
                program: process(name),
                ..WriterProcess::default()
            };
            let runs: Vec<_> = programs.split_whitespace().map(run).collect();
            let holders: Vec<_> = holders.iter().map(|&index| &owners[index]).collect();
            assert_eq!(writer_for(&runs, &holders, &owners).name(), writer, "{programs}");
        }
    }
}
