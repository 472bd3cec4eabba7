//! The file `owners`: a format version and the records, in postcard. It holds across a reboot,
//! after which pods may write before nfmend runs.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use crate::owners::observed::Records;

const VERSION: u32 = 1;
const MAX_BYTES: u64 = 32 << 20;

fn decode(bytes: &[u8]) -> Option<Records> {
    let (version, records): (u32, _) = postcard::from_bytes(bytes).ok()?;
    (version == VERSION).then_some(records)
}

/// A missing file has no records.
pub fn read(path: &Path) -> io::Result<Records> {
    let mut bytes = Vec::new();
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Records::new()),
        file => file?.take(MAX_BYTES).read_to_end(&mut bytes)?,
    };
    decode(&bytes).ok_or_else(|| io::Error::other("it is corrupt, or from a newer nfmend"))
}

pub fn write(path: &Path, records: &Records) -> io::Result<()> {
    let temporary = path.with_extension("new");
    fs::write(&temporary, postcard::to_stdvec(&(VERSION, records)).map_err(io::Error::other)?)?;
    fs::rename(temporary, path)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A running pod with one chain and one rule in a built-in chain.
    const VERSION_1: &[u8] = include_bytes!("../../../tests/fixtures/owners-v1");

    #[test]
    fn a_version_1_file_opens_whole_and_a_torn_one_not_at_all() {
        let records = decode(VERSION_1).unwrap();
        assert_eq!(postcard::to_stdvec(&(VERSION, &records)).unwrap(), VERSION_1);
        let record = &records["pod-acme"];
        assert_eq!(record.pod.as_ref().unwrap().identity, "default/acme/agent");
        assert_eq!(record.objects.first().unwrap().to_string(), "chain ip nat ACME-MASQ");
        assert_eq!(Vec::from_iter(record.rules.values()), ["-t filter -A FORWARD -j ACCEPT"]);
        assert!((0..VERSION_1.len()).all(|length| decode(&VERSION_1[..length]).is_none()));
    }
}
