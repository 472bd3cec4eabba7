//! The incident journal: one JSON object a line, in a current file and one older one.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use prometheus::IntCounter;
use serde::{Deserialize, Serialize};

use crate::channel::worker::Queue;
use crate::model::incident::Incident;
use crate::model::record::Record;

const CURRENT: &str = "incidents.jsonl";
const OLDER: &str = "incidents.1.jsonl";
const VERSION: u32 = 1;
const MAX_QUEUED: usize = 1024;
const MAX_FILE_BYTES: u64 = 2 << 20;

#[derive(Serialize, Deserialize)]
struct Line<T> {
    version: u32,
    #[serde(flatten)]
    record: T,
}

pub struct Journal {
    writer: Queue<Record>,
    failures: IntCounter,
}

impl Journal {
    pub fn start(state_dir: &Path, failures: IntCounter) -> io::Result<Self> {
        let (folder, counter, mut failing) = (state_dir.to_owned(), failures.clone(), false);
        let writer = Queue::start("journal", MAX_QUEUED, move |record| {
            let outcome = append(&folder, &record, MAX_FILE_BYTES);
            if let Err(error) = &outcome {
                counter.inc();
                if !failing {
                    tracing::warn!(
                        path = ?folder.join(CURRENT),
                        %error,
                        "cannot write the journal; repairs go on, and incidents are only logged"
                    );
                }
            }
            failing = outcome.is_err();
        })?;
        Ok(Self { writer, failures })
    }

    pub fn add(&self, record: Record) {
        if self.writer.offer(record).is_err() {
            self.failures.inc();
        }
    }

    pub fn drain(&self) {
        self.writer.drain();
    }
}

fn append(folder: &Path, record: &impl Serialize, limit: u64) -> io::Result<()> {
    let path = folder.join(CURRENT);
    let mut line = serde_json::to_vec(&Line { version: VERSION, record })?;
    line.push(b'\n');
    if path.metadata().is_ok_and(|about| about.len() + line.len() as u64 > limit) {
        fs::rename(&path, folder.join(OLDER))?;
    }
    // Rules, users and scripts are not for everyone to see.
    let mut file = File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
    if let Some(end) = file.metadata()?.len().checked_sub(1) {
        let mut last = [0];
        file.read_exact_at(&mut last, end)?;
        if last != *b"\n" {
            // A crash or a full disk tore the last line; keep it from spoiling this one.
            line.insert(0, b'\n');
        }
    }
    file.write_all(&line)
}

/// Every incident in the journal, oldest first.
pub fn read(state_dir: &Path) -> io::Result<Vec<Incident>> {
    Tail::new(state_dir).more()
}

/// Reads the journal as it grows and rotates.
pub struct Tail {
    folder: PathBuf,
    file: Option<File>,
    unfinished: Vec<u8>,
    /// Lines that were torn, or written in a newer format.
    pub skipped: usize,
}

impl Tail {
    pub fn new(state_dir: &Path) -> Self {
        Self { folder: state_dir.to_owned(), file: None, unfinished: Vec::new(), skipped: 0 }
    }

    /// The incidents since the last call; the first call gives all.
    pub fn more(&mut self) -> io::Result<Vec<Incident>> {
        Ok(self.more_records()?.into_iter().filter_map(Record::into_incident).collect())
    }

    /// As `more`, with operators' commands among them.
    pub fn more_records(&mut self) -> io::Result<Vec<Record>> {
        // Newest first: a rotation in between then shows one file twice instead of hiding one.
        let (current, older) = (self.open(CURRENT)?, self.open(OLDER)?);
        let mut records = Vec::new();
        self.read_on(&mut records)?;
        if inode(&current).is_some() && inode(&current) == inode(&self.file) {
            return Ok(records);
        }
        for next in [older, current] {
            if next.is_some() && inode(&next) != inode(&self.file) {
                self.skipped += usize::from(!std::mem::take(&mut self.unfinished).is_empty());
                self.file = next;
                self.read_on(&mut records)?;
            }
        }
        Ok(records)
    }

    fn open(&self, name: &str) -> io::Result<Option<File>> {
        match File::open(self.folder.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some),
        }
    }

    fn read_on(&mut self, records: &mut Vec<Record>) -> io::Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        file.take(4 * MAX_FILE_BYTES).read_to_end(&mut self.unfinished)?;
        let whole = self.unfinished.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        for line in self.unfinished[..whole].split(|&byte| byte == b'\n') {
            match decode(line) {
                Some(record) => records.push(record),
                None => self.skipped += usize::from(!line.is_empty()),
            }
        }
        self.unfinished.drain(..whole);
        Ok(())
    }
}

fn inode(file: &Option<File>) -> Option<u64> {
    Some(file.as_ref()?.metadata().ok()?.ino())
}

fn decode(line: &[u8]) -> Option<Record> {
    let Line { version, mut record } = serde_json::from_slice(line).ok()?;
    // Release 0.1.0 wrote command lines whole, and no `who`.
    if let Record::Incident(incident) = &mut record
        && incident.who.is_none()
    {
        incident.redact();
    }
    (version == VERSION).then_some(record)
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let text = match decode(data) {
        Some(Record::Incident(incident)) => super::summary::summary(&incident),
        Some(Record::Command(command)) => super::summary::describe_command(&command),
        None => return,
    };
    assert!(!text.contains('\n'));
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::report::summary::sample;

    fn numbered(number: usize) -> Incident {
        Incident { flows_released: number, ..sample() }
    }

    fn numbers(incidents: io::Result<Vec<Incident>>) -> Vec<usize> {
        incidents.unwrap().iter().map(|incident| incident.flows_released).collect()
    }

    #[test]
    fn it_stays_bounded_and_a_follower_misses_nothing() {
        let folder = tempfile::tempdir().unwrap();
        let (mut tail, mut followed) = (Tail::new(folder.path()), Vec::new());
        for number in 0..100 {
            append(folder.path(), &numbered(number), 4500).unwrap();
            if number % 7 == 1 {
                followed.extend(numbers(tail.more()));
            }
        }
        assert_eq!(followed, (0..100).collect::<Vec<_>>());
        let kept = numbers(read(folder.path()));
        assert!((5..15).contains(&kept.len()) && followed.ends_with(&kept), "{kept:?}");
    }

    #[test]
    fn a_torn_or_newer_line_costs_only_itself() {
        let folder = tempfile::tempdir().unwrap();
        let newer = serde_json::to_string(&Line { version: 2, record: sample() }).unwrap();
        fs::write(folder.path().join(CURRENT), format!("{newer}\n{{\"version\":1,\"ti")).unwrap();
        append(folder.path(), &numbered(1), MAX_FILE_BYTES).unwrap();
        let mut tail = Tail::new(folder.path());
        assert_eq!((numbers(tail.more()), tail.skipped), (vec![1], 2));
    }

    #[test]
    fn a_version_1_journal_stays_readable_and_keeps_every_field_but_secrets() {
        let lines = include_str!("../../tests/fixtures/journal-v1.jsonl");
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(CURRENT), lines).unwrap();
        let incidents = read(folder.path()).unwrap();
        assert_eq!(incidents.len(), lines.lines().count());
        for (line, incident) in lines.lines().zip(incidents) {
            let now = serde_json::to_value(Line { version: VERSION, record: incident }).unwrap();
            let mut then: Value = serde_json::from_str(line).unwrap();
            then["program"]["cmdline"] = "sh -c ***".into();
            assert_holds(&now, &then);
        }
    }

    /// Fields may have been added.
    fn assert_holds(now: &Value, then: &Value) {
        match then {
            Value::Object(fields) => {
                fields.iter().for_each(|(key, then)| assert_holds(&now[key], then));
            }
            _ => assert_eq!(now, then),
        }
    }

    #[test]
    fn mangled_lines_never_panic() {
        let line = serde_json::to_vec(&Line { version: VERSION, record: sample() }).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut bytes = line.clone();
            bytes[random.usize(..line.len())] = random.u8(..128);
            fuzz(&bytes);
        }
    }
}
