//! Whose each part of a path is. No I/O.
//!
//! Most are known by their name. The rest belong to a detected owner because it wrote them, or
//! because its other parts lead there. Their keys end in that owner's name, which so lasts as long
//! as the saved state does.

use std::sync::Arc;

use crate::kernel::polled::attribution;
use crate::model::HashMap;
use crate::model::key::{Backend, Family, Key, Kind, Name, Scope};
use crate::model::owner::{Mode, OWNER_SUFFIX, Owner, covered};
use crate::model::update::WriterProcess;
use crate::wire::path::{self, Entry};
use crate::wire::route;

const MAX_AUTHORS: usize = 1 << 15;
/// Everyone has routes in the tables `default`, `main` and `local`.
const SHARED_TABLES: [u32; 3] = [253, 254, 255];

/// The owners' claims, and what has been learnt beside them.
#[derive(Default)]
pub struct Claims {
    pub owners: Vec<Owner>,
    /// Who added each entry, by its full key.
    authors: HashMap<Key, Arc<WriterProcess>>,
    /// The key of each entry that is an owner's by more than its name, by its full key.
    assigned: HashMap<Key, Key>,
    /// The owner whose ip rules look up each table.
    tables: HashMap<(Family, u32), String>,
    /// The owner whose FDB entries each tunnel has.
    tunnels: HashMap<Name, String>,
}

/// A key without its owner's name.
pub fn full_key(key: &Key) -> Key {
    before(key, OWNER_SUFFIX)
}

/// A key as events have it.
pub fn plain_key(key: &Key) -> Key {
    before(&full_key(key), " proto ")
}

fn before(key: &Key, word: &str) -> Key {
    match str::from_utf8(key.name.as_bytes()).ok().and_then(|name| name.split_once(word)) {
        Some((start, _)) => key.scope.key(key.kind, start),
        None => key.clone(),
    }
}

fn for_owner(key: &Key, owner: &str) -> Key {
    key.scope.key(key.kind, format!("{}{OWNER_SUFFIX}{owner}", key.name).as_str())
}

impl Claims {
    /// The key under which an entry is guarded, if it is.
    pub fn key_of(&self, entry: &Entry) -> Option<Key> {
        if self.owners.iter().any(|it| !it.is_detected && covered(&it.claims, &entry.key)) {
            return Some(entry.key.clone());
        }
        if let Some(key) = self.assigned.get(&entry.full_key) {
            return Some(key.clone());
        }
        if let Some(owner) = self.holder(&entry.full_key) {
            // Pod networks share the priorities of ip rules, and only one of them is on this node.
            let is_shared = entry.key.kind == Kind::IpRule;
            return Some(if is_shared {
                for_owner(&entry.key, &owner.name)
            } else {
                entry.full_key.clone()
            });
        }
        let by_table = entry.table.and_then(|it| self.tables.get(&(entry.key.scope.family, it)));
        let owner = by_table.or_else(|| self.tunnels.get(entry.link.as_ref()?)).or_else(|| {
            let author = self.authors.get(&entry.full_key)?;
            Some(&self.owners.iter().find(|it| it.is_detected && it.wrote(author))?.name)
        })?;
        Some(for_owner(&entry.full_key, owner))
    }

    pub fn holder(&self, key: &Key) -> Option<&Owner> {
        attribution::holder(&self.owners, key)
    }

    pub fn is_restore_only(&self, key: &Key) -> bool {
        self.holder(key).is_some_and(|owner| owner.mode() == Mode::RestoreOnly)
    }

    /// Whether everything on a link is an owner's, as on its tunnel.
    pub fn is_owners_link(&self, name: &Name) -> bool {
        let scope = Scope::new(Backend::Route, Family::Ipv4, "");
        self.tunnels.contains_key(name)
            || self.holder(&scope.key(Kind::Address, format!("any dev {name}").as_str())).is_some()
    }

    /// Notes who has added an entry, or that nobody of note has.
    pub fn set_author(&mut self, entry: &Entry, author: Option<Arc<WriterProcess>>) {
        // What goes with its link has no event, and is never taken out.
        if self.authors.len() >= MAX_AUTHORS {
            self.authors.clear();
        }
        match author {
            Some(author) => self.authors.insert(entry.full_key.clone(), author),
            None => self.authors.remove(&entry.full_key),
        };
    }

    /// Starts a read. What has one of these keys stays its owner's.
    pub fn keep<'a>(&mut self, keys: impl Iterator<Item = &'a Key>) {
        (self.assigned, self.tables, self.tunnels) = Default::default();
        for key in keys {
            let full = full_key(key);
            if full != *key && self.holder(key).is_some() {
                self.assigned.insert(full, key.clone());
            }
        }
    }

    /// Gives a detected owner what one of its entries leads to: an ip rule's table, a
    /// neighbour's FDB entry, and the addresses of that entry's tunnel.
    pub fn follow(&mut self, key: &Key, body: &[u8]) {
        let leads_on =
            key.kind == Kind::IpRule || key.kind == Kind::Neighbour && full_key(key) != *key;
        if !leads_on {
            return;
        }
        let Some(owner) = self.holder(key).filter(|it| it.is_detected) else { return };
        let owner = owner.name.clone();
        if key.scope.family == Family::Bridge {
            self.tunnels.extend(route::link_names(body).next().map(|link| (link, owner)));
        } else if key.kind == Kind::Neighbour {
            self.assigned
                .extend(path::tunnel_peer(body).map(|it| (it.clone(), for_owner(&it, &owner))));
        } else if let Some(table) = path::table(body).filter(|it| !SHARED_TABLES.contains(it)) {
            self.tables.insert((key.scope.family, table), owner);
        }
    }
}
