//! The format of the saved state: a magic line, a version, postcard data and a checksum.

use std::io::{self, BufWriter, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::guard::node::outages::SavedOutage;
use crate::guard::{Saved, SavedRules};
use crate::model::volatile::VolatileSets;

const MAGIC: &[u8] = b"nfmend state\n";
/// Any change to the types below, or to those inside `Saved`, needs a new version and a migration.
const VERSION: u32 = 2;

/// Rules die with the boot and the network namespace, and so does what is known of them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub boot: String,
    pub namespace_inode: u64,
    /// Unlike the inode it is never reused. 0 before Linux 5.14.
    pub namespace_cookie: u64,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SavedState {
    pub stores: Vec<SavedStore>,
    pub outages: Vec<SavedOutage>,
}

/// One store's part of the file.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedStore {
    pub name: String,
    pub generation: Option<u32>,
    pub guard: Saved,
    pub volatile_sets: VolatileSets,
}

/// A store's name, generation and guard in version 1.
type StoreVersion1 = (String, Option<u32>, SavedRules);

/// Why a state file cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unusable {
    #[error("it is not an nfmend state file")]
    NotOurs,
    #[error("it is truncated or corrupt")]
    Corrupt,
    #[error("it has format version {0}, from a newer nfmend; this one reads version {VERSION}")]
    Newer(u32),
    #[error("it is from an earlier boot")]
    OtherBoot,
    #[error("it is from another network namespace")]
    OtherNamespace,
}

struct Summing<W>(W, Xxh3Default);

impl<W: Write> Write for Summing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_all(bytes)?;
        self.1.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Returns the file's checksum.
pub fn write(to: impl Write, identity: &Identity, content: &impl Serialize) -> io::Result<u64> {
    let mut out = BufWriter::with_capacity(64 << 10, Summing(to, Xxh3Default::new()));
    out.write_all(MAGIC)?;
    out.write_all(&VERSION.to_le_bytes())?;
    let encoded = postcard::to_io(&(identity, content), &mut out).map(drop);
    // postcard hides why a write failed; trying again brings that out.
    out.flush()?;
    encoded.map_err(io::Error::other)?;
    let Summing(to, sum) = out.get_mut();
    to.write_all(&sum.digest().to_le_bytes())?;
    Ok(sum.digest())
}

/// The checksum that a file ends with.
pub fn checksum(file: &[u8]) -> u64 {
    file.last_chunk().map_or(0, |sum| u64::from_le_bytes(*sum))
}

/// Decodes a file of any released version, if it is from this boot and namespace.
pub fn read(bytes: &[u8], here: &Identity) -> Result<SavedState, Unusable> {
    match unpack(bytes)? {
        (1, data) => if_from(here, read_version_1(data)),
        (_, data) => if_from(here, postcard::from_bytes(data)),
    }
}

/// The outages in a file from any boot: a firewall comes back after a reboot.
pub fn outages(bytes: &[u8]) -> Option<Vec<SavedOutage>> {
    let (identity, _) = postcard::take_from_bytes(unpack(bytes).ok()?.1).ok()?;
    Some(read(bytes, &identity).ok()?.outages)
}

/// Decodes a file that only the present version writes.
pub fn read_current<T: DeserializeOwned>(bytes: &[u8], here: &Identity) -> Result<T, Unusable> {
    match unpack(bytes)? {
        (VERSION, data) => if_from(here, postcard::from_bytes(data)),
        _ => Err(Unusable::Corrupt),
    }
}

/// The version and the data of an intact file.
fn unpack(bytes: &[u8]) -> Result<(u32, &[u8]), Unusable> {
    let unrecognised = if MAGIC.starts_with(bytes) { Unusable::Corrupt } else { Unusable::NotOurs };
    let (version, rest) = bytes
        .strip_prefix(MAGIC)
        .ok_or(unrecognised)?
        .split_first_chunk()
        .ok_or(Unusable::Corrupt)?;
    let version = u32::from_le_bytes(*version);
    match version {
        1..=VERSION => {}
        0 => return Err(Unusable::Corrupt),
        newer => return Err(Unusable::Newer(newer)),
    }
    let (data, sum) = rest.split_last_chunk().ok_or(Unusable::Corrupt)?;
    if xxh3_64(&bytes[..bytes.len() - sum.len()]) != u64::from_le_bytes(*sum) {
        return Err(Unusable::Corrupt);
    }
    Ok((version, data))
}

fn if_from<T>(here: &Identity, decoded: postcard::Result<(Identity, T)>) -> Result<T, Unusable> {
    let (identity, state) = decoded.map_err(|_| Unusable::Corrupt)?;
    if identity.boot != here.boot {
        Err(Unusable::OtherBoot)
    } else if identity != *here {
        Err(Unusable::OtherNamespace)
    } else {
        Ok(state)
    }
}

fn read_version_1(data: &[u8]) -> postcard::Result<(Identity, SavedState)> {
    let (identity, stores): (_, Vec<StoreVersion1>) = postcard::from_bytes(data)?;
    let migrate = |(name, generation, guard)| SavedStore {
        name,
        generation,
        guard: Saved::from(guard),
        volatile_sets: VolatileSets::new(),
    };
    let stores = stores.into_iter().map(migrate).collect();
    Ok((identity, SavedState { stores, outages: Vec::new() }))
}

/// Reads `data` as a file, and as the content of one whose checksum is right.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let here = Identity { boot: String::new(), namespace_inode: 0, namespace_cookie: 0 };
    let mut file = [MAGIC, &VERSION.to_le_bytes(), data].concat();
    file.extend(xxh3_64(&file).to_le_bytes());
    let _ = (read(data, &here), read(&file, &here));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::watch::state_changes::Changes;

    /// Written by the first release, on a node with one pinned chain that had been flushed.
    const VERSION_1: &[u8] = include_bytes!("../../tests/fixtures/state-v1");
    /// Written beside kube-proxy in iptables mode, while a rule kept outsiders off node ports.
    const VERSION_2: &[u8] = include_bytes!("../../tests/fixtures/state-v2");
    /// Deletes KUBE-MARK-MASQ from that state, and leaves one rule in KUBE-POSTROUTING.
    const CHANGES_2: &[u8] = include_bytes!("../../tests/fixtures/state-v2.changes");

    fn identity_of(file: &[u8]) -> Identity {
        postcard::take_from_bytes(&file[MAGIC.len() + 4..]).unwrap().0
    }

    /// Live objects are stored in no fixed order. Each must be there byte for byte.
    fn without_live_objects(data: &[u8], stores: &[StoreVersion1]) -> Vec<u8> {
        let mut rest = data.to_vec();
        for (_, _, rules) in stores {
            for entry in Saved::from(rules.clone()).live_mut().iter() {
                let bytes = postcard::to_stdvec(&entry).unwrap();
                let at = rest.windows(bytes.len()).position(|it| it == bytes).expect("the object");
                rest.drain(at..at + bytes.len());
            }
        }
        rest
    }

    #[test]
    fn a_version_1_file_opens_whole() {
        let identity = identity_of(VERSION_1);
        let state = read(VERSION_1, &identity).unwrap();
        let mut again = Vec::new();
        write(&mut again, &identity, &state).unwrap();
        assert_eq!(read(&again, &identity).unwrap(), state);
        let data = &VERSION_1[MAGIC.len() + 4..VERSION_1.len() - 8];
        let old: (Identity, Vec<StoreVersion1>) = postcard::from_bytes(data).unwrap();
        let again = postcard::to_stdvec(&old).unwrap();
        assert_eq!(without_live_objects(&again, &old.1), without_live_objects(data, &old.1));
        let text = format!("{:?}", state.stores.iter().find(|store| store.name == "nf_tables"));
        let chain = "backend: IptablesNft, family: Ipv4, table: filter }, kind: Chain, name: MINE";
        assert!(
            text.contains(&format!("SavedDrift {{ key: Key {{ scope: Scope {{ {chain}")),
            "{text}"
        );
    }

    #[test]
    fn a_version_2_file_opens_whole() {
        let identity = identity_of(VERSION_2);
        let state = read(VERSION_2, &identity).unwrap();
        let mut again = Vec::new();
        write(&mut again, &identity, &state).unwrap();
        assert_eq!(again.len(), VERSION_2.len());
        assert_eq!(read(&again, &identity).unwrap(), state);
        assert!(format!("{:?}", state.stores).contains("name: KUBE-SERVICES"));
        assert!(format!("{:?}", state.outages).contains("--dport 30000:32767 -j DROP"));
        assert_eq!(outages(VERSION_2), Some(state.outages));
    }

    #[test]
    fn a_version_2_file_of_changes_opens_whole() {
        let identity = identity_of(VERSION_2);
        let mut state = read(VERSION_2, &identity).unwrap();
        let changes: Changes = read_current(CHANGES_2, &identity).unwrap();
        changes.apply(&mut state, checksum(VERSION_2));
        let store = state.stores.iter_mut().find(|store| store.name == "nf_tables").unwrap();
        assert_eq!(store.generation, Some(1000));
        let live = store.guard.live_mut();
        let rules_in = |name: &str| {
            live.iter().find(|(key, _)| key.name == *name).map(|(_, chain)| chain.items.len())
        };
        assert_eq!((rules_in("KUBE-MARK-MASQ"), rules_in("KUBE-POSTROUTING")), (None, Some(1)));
        assert!(rules_in("KUBE-NODEPORTS").is_some());
    }

    #[test]
    fn each_kind_of_bad_file_is_told_apart() {
        let here = identity_of(VERSION_1);
        let why = |file: &[u8], identity: &Identity| read(file, identity).unwrap_err();
        for length in 0..VERSION_1.len() {
            assert_eq!(why(&VERSION_1[..length], &here), Unusable::Corrupt, "{length} bytes");
        }
        assert_eq!(why(b"something else", &here), Unusable::NotOurs);
        assert_eq!(why(&[MAGIC, &[3, 0, 0, 0]].concat(), &here), Unusable::Newer(3));
        let rebooted = Identity { boot: "later".into(), ..here.clone() };
        assert_eq!(why(VERSION_1, &rebooted), Unusable::OtherBoot);
        let elsewhere = Identity { namespace_cookie: here.namespace_cookie + 1, ..here };
        assert_eq!(why(VERSION_1, &elsewhere), Unusable::OtherNamespace);
    }
}
