//! A write whose writer is known. The owner's is followed, and anyone else's is drift.

use super::wipe::is_wipe;
use super::{Case, Role};
use crate::guard::change::Change;
use crate::guard::ruling::Ruling;
use crate::guard::view::View;
use crate::model::owner::{Mode, is_shell};
use crate::model::reason::Reason;
use crate::model::update::{Process, Writer};

pub fn judge<'a>(view: &View<'_>, case: &Case<'a>) -> Ruling<'a> {
    if case.role == Role::Owner {
        return Ruling::follow(Reason::OwnerWrote, case.id, &case.own);
    }
    Ruling::stand(Reason::ForeignWrite, &damage(view, case))
}

fn damage<'a>(view: &View<'_>, case: &Case<'a>) -> Vec<&'a Change> {
    case.own.iter().copied().filter(|change| view.rules.differs(&change.key)).collect()
}

/// The program behind a foreign write that begins a new incident and is no wipe. One that keeps
/// making those may be the owner's helper.
pub fn editor<'a>(view: &View<'_>, case: &Case<'a>) -> Option<&'a Process> {
    let writer = &case.update.writer;
    let Writer::Known(process) = writer else { return None };
    let program = &process.program;
    // A prompt, init and a drill run commands for others.
    let is_go_between = is_shell(&program.name) || program.pid <= 1 || program.name == "nfmend";
    if is_go_between
        || case.owner.mode() != Mode::Strict
        || view.schedule.suspension.is_some()
        || view.schedule.writers.incident_of(writer).is_some()
    {
        return None;
    }
    let damage = damage(view, case);
    let is_flush = damage.len() > 1 && damage.iter().all(|change| change.is_loss());
    (!damage.is_empty() && !is_flush && !is_wipe(case.all, view.rules.live())).then_some(program)
}
