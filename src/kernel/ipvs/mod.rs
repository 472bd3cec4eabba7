//! kube-proxy's virtual servers in IPVS mode, with their real servers as members.
//!
//! The kernel sends no events and kube-proxy writes in process, so most changes have no known
//! writer. `ipvsadm` is named only for what its command line aims at.

mod client;
mod reader;
#[cfg(test)]
mod tests;

use std::io;
use std::time::{Duration, Instant};

pub use crate::rules::ipvs::IpvsDecoder;
#[cfg(any(test, fuzzing))]
pub use crate::rules::ipvs::fuzz;

use self::client::Command;
use self::reader::Reader;
use super::netlink::socket::Socket;
use super::polled::attribution;
use super::polled::attribution::Tool;
use super::polled::{Changes, Polled, Subsystem, counterpart, only_in};
use super::process::ProcessTracker;
use super::route::link_index;
use super::store::Store;
use crate::config::Settings;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Key};
use crate::model::object::{Ruleset, Version};
use crate::model::owner::Owner;
use crate::model::update::{Edit, Writer, WriterProcess};
use crate::owners::processes::IPVS_LINK;
use crate::wire::ipvs::Listener;

/// kube-proxy's cleanup clears the table and then deletes its link. This is the time between.
const CLEANUP_GAP: Duration = Duration::from_millis(50);

pub fn open(processes: ProcessTracker) -> io::Result<Box<dyn Store>> {
    let (reader, links) = (Reader::open()?, Socket::open(None, 0)?);
    Ok(Polled::boxed(Ipvs {
        processes,
        reader,
        links,
        owners: Vec::new(),
        count: 0,
        writable: None,
    }))
}

/// kube-proxy's virtual servers.
pub fn read() -> io::Result<Ruleset> {
    Reader::open()?.read(&Ruleset::default())
}

struct Ipvs {
    processes: ProcessTracker,
    reader: Reader,
    links: Socket,
    owners: Vec<Owner>,
    count: u32,
    /// Whether kube-proxy's link exists, asked once for each repair.
    writable: Option<bool>,
}

/// Whether a run of `ipvsadm` names this server.
fn names(run: &WriterProcess, listener: Option<Listener>) -> bool {
    let address = listener.map(|listener| listener.address);
    attribution::arguments(&run.tool).is_some_and(|mut words| {
        words.any(|word| word.parse().ok().is_some_and(|named| Some(named) == address))
    })
}

/// Whether every server went at once.
fn is_cleared(changes: &Changes, live: &Ruleset) -> bool {
    !live.is_empty()
        && changes.iter().filter(|(_, version)| version.is_none()).count() == live.len()
}

impl Ipvs {
    fn has_link(&mut self) -> bool {
        !matches!(link_index(&mut self.links, IPVS_LINK), Ok(None))
    }

    /// Who removed every server at once.
    fn cleared_by(&mut self, runs: Vec<WriterProcess>, since: Instant) -> Writer {
        if self.has_link() {
            attribution::sole_writer(runs)
        } else {
            attribution::cleanup(&self.processes, &self.owners, since)
        }
    }

    fn restore(&mut self, edit: &Edit) -> io::Result<()> {
        let ipvs = &mut self.reader.ipvs;
        let service = match (&edit.live, &edit.want) {
            (None, None) => return Ok(()),
            (Some(live), None) => return ipvs.send(Command::DeleteService, &live.attrs, None),
            (live, Some(want)) => {
                match live {
                    None => ipvs.send(Command::AddService, &want.attrs, None)?,
                    Some(live) if live.attrs == want.attrs => {}
                    Some(_) => ipvs.send(Command::EditService, &want.attrs, None)?,
                }
                &want.attrs
            }
        };
        for real in only_in(&edit.want, &edit.live) {
            let exists = counterpart(&edit.live, real).is_some();
            ipvs.send(
                if exists { Command::EditReal } else { Command::AddReal },
                service,
                Some(real),
            )?;
        }
        let mut extra =
            only_in(&edit.live, &edit.want).filter(|real| counterpart(&edit.want, real).is_none());
        extra.try_for_each(|real| ipvs.send(Command::DeleteReal, service, Some(real)))
    }
}

impl Subsystem for Ipvs {
    const BACKEND: &'static [Backend; 1] = &[Backend::Ipvs];
    const IDLE_SHARE: u32 = 50;

    fn decoder(&self) -> &'static dyn RuleDecoder {
        &IpvsDecoder
    }

    fn configure(&mut self, _settings: &Settings, owners: &[Owner]) {
        self.owners = attribution::claimants(owners, Backend::Ipvs);
    }

    fn has_changes(&mut self) -> io::Result<bool> {
        Ok(self.reader.ipvs.count()? < self.count)
    }

    fn read(&mut self, live: &Ruleset) -> io::Result<Ruleset> {
        (self.count, self.writable) = (self.reader.ipvs.count()?, None);
        self.reader.read(live)
    }

    fn patience(&mut self, changes: &Changes, live: &Ruleset, since: Instant) -> Duration {
        let may_be_cleanup = is_cleared(changes, live)
            && self.has_link()
            && attribution::writers(&self.processes, Tool::Ipvsadm, since)
                .is_none_or(|runs| runs.is_empty());
        if may_be_cleanup { CLEANUP_GAP } else { Duration::ZERO }
    }

    fn blame(&mut self, changes: &Changes, live: &Ruleset, since: Instant) -> Vec<Writer> {
        if changes.is_empty() {
            return Vec::new();
        }
        let runs = attribution::writers(&self.processes, Tool::Ipvsadm, since).unwrap_or_default();
        let cleared = is_cleared(changes, live).then(|| self.cleared_by(runs.clone(), since));
        let writer = |(key, new): &(Key, Version)| match (&cleared, new) {
            (Some(writer), None) => writer.clone(),
            _ => {
                let listener = live.get(key).and_then(|server| Listener::of(&server.attrs));
                attribution::sole_writer(
                    runs.iter().filter(|run| names(run, listener)).cloned().collect(),
                )
            }
        };
        changes.iter().map(writer).collect()
    }

    fn write(&mut self, edit: &Edit) -> io::Result<()> {
        let writable = self.writable.unwrap_or_else(|| self.has_link());
        self.writable = Some(writable);
        if !writable {
            return Err(io::Error::other(format!(
                "{IPVS_LINK} is gone, as after kube-proxy's own cleanup"
            )));
        }
        self.restore(edit)
            .map_err(|error| io::Error::other(format!("cannot restore {}: {error}", edit.key)))
    }
}
