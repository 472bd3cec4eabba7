//! A pause on disk, so that a restart in the middle of maintenance does not undo the work.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

const FILE: &str = "pause";
const VERSION: u32 = 1;
/// Every record is padded to this, so that the next one fits in its place on a full disk.
const RECORD_BYTES: usize = 127;

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    boot: String,
    /// Since the boot, so that setting the clock changes nothing.
    until_millis: u64,
}

fn boot() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// Records a pause of this length from now, or none.
pub fn save(state_dir: &Path, length: Option<Duration>) -> io::Result<()> {
    let until_millis = length.map_or(0, |length| (uptime() + length).as_millis() as u64);
    let record = serde_json::to_string(&Saved { version: VERSION, boot: boot()?, until_millis })?;
    // One small write in place is whole or absent for any reader in this boot.
    let mut file =
        fs::File::options().write(true).create(true).truncate(false).open(state_dir.join(FILE))?;
    io::Write::write_all(&mut file, format!("{record:RECORD_BYTES$}\n").as_bytes())?;
    file.set_len(RECORD_BYTES as u64 + 1)
}

/// What is left of a pause that began in this boot.
pub fn left(state_dir: &Path) -> io::Result<Option<Duration>> {
    let bytes = match crate::config::file::read(&state_dir.join(FILE)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Ok(bytes) if bytes.is_empty() => return Ok(None),
        read => read?,
    };
    let saved: Saved = serde_json::from_slice(&bytes)?;
    if saved.version != VERSION {
        return Err(io::Error::other("a newer nfmend wrote it"));
    }
    let left = Duration::from_millis(saved.until_millis).checked_sub(uptime());
    Ok(if saved.boot == boot()? { left } else { None })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_1_pause_stays_in_force() {
        let released = include_str!("../../tests/fixtures/pause-v1");
        let saved: serde_json::Value = serde_json::from_str(released).unwrap();
        let folder = tempfile::tempdir().unwrap();
        // The fixture is from another boot, and a pause does not outlast its own.
        let until = (uptime() + Duration::from_secs(3600)).as_millis().to_string();
        let this_boot = released
            .replace(&saved["until_millis"].to_string(), &until)
            .replace(saved["boot"].as_str().unwrap(), &boot().unwrap());
        fs::write(folder.path().join(FILE), this_boot).unwrap();
        let left = left(folder.path()).unwrap().unwrap();
        assert!((1800..=3600).contains(&left.as_secs()), "{left:?}");
    }

    #[test]
    fn a_pause_lasts_until_it_is_ended_or_the_machine_boots() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, hour) = (folder.path(), Duration::from_secs(3600));
        assert_eq!(left(folder).unwrap(), None);
        save(folder, Some(hour)).unwrap();
        assert!(left(folder).unwrap().is_some_and(|left| left > hour / 2 && left <= hour));

        let text = fs::read_to_string(folder.join(FILE)).unwrap();
        save(folder, None).unwrap();
        assert_eq!(left(folder).unwrap(), None);
        fs::write(folder.join(FILE), text.replace(&boot().unwrap(), "another")).unwrap();
        assert_eq!(left(folder).unwrap(), None);
    }
}
