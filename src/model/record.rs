//! One line of the journal: an incident, or a command that changed what nfmend does.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::incident::Incident;
use super::key::labelled;
use super::who::Who;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Record {
    Incident(Box<Incident>),
    Command(Box<CommandRecord>),
}

labelled! {
    CommandKind {
        Pause = "pause",
        Resume = "resume",
        Accept = "accept",
        UndoAccept = "undo-accept",
        AcceptBlocks = "accept-blocks",
        Repair = "repair",
    }
}

/// A command that the daemon has carried out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommandRecord {
    /// In RFC 3339.
    pub time: String,
    pub command: CommandKind,
    /// The length of a pause.
    pub seconds: Option<f64>,
    /// The one owner whose drift was accepted.
    pub owner: Option<String>,
    /// How many objects were accepted or repaired, or are expected as before.
    pub object_count: Option<usize>,
    /// The user that the command ran as.
    pub uid: u32,
    /// `None` where the command ran outside the daemon's PID namespace.
    pub pid: Option<u32>,
    pub who: Option<Who>,
}

/// What `nfmend repair` has done, or would do.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RepairSummary {
    pub repaired: usize,
    /// How many drifted objects are left, by reason.
    pub left: BTreeMap<String, usize>,
}

impl Record {
    pub fn time(&self) -> &str {
        match self {
            Self::Incident(incident) => &incident.time,
            Self::Command(command) => &command.time,
        }
    }

    pub fn who_mut(&mut self) -> Option<&mut Who> {
        match self {
            Self::Incident(incident) => incident.who.as_mut(),
            Self::Command(command) => command.who.as_mut(),
        }
    }

    pub fn into_incident(self) -> Option<Incident> {
        match self {
            Self::Incident(incident) => Some(*incident),
            Self::Command(_) => None,
        }
    }
}
