//! The rollback helper's view of the kernel: every store that a scenario can damage.

use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use rustix::fs::{Access, access};

use crate::kernel::nftables::NftStore;
use crate::kernel::process::ProcessTracker;
use crate::kernel::store::{ReadMode, Store};
use crate::kernel::{ipvs, xtables};
use crate::model::key::Backend;
use crate::model::object::{Ruleset, put};
use crate::model::service::ServicePaths;
use crate::model::update::Update;
use crate::rules::NftDecoder;

/// One store, and its objects as last read.
pub struct View {
    pub store: Box<dyn Store>,
    pub live: Ruleset,
}

impl View {
    /// Catches up with the kernel, and says whether anything changed.
    pub fn look(
        &mut self,
        mut look: ReadMode,
        mut each: impl FnMut(&Update),
    ) -> anyhow::Result<bool> {
        let (name, mut changed) = (self.store.name(), false);
        let failed = || format!("cannot read {name}; a drill needs root");
        while let Some(update) = self.store.next(&self.live, look).with_context(failed)? {
            each(&update);
            changed |= !update.changes.is_empty();
            for (key, version) in update.changes {
                put(&mut self.live, &key, version);
            }
            look = ReadMode::Events;
        }
        Ok(changed)
    }
}

/// The stores of nf_tables, legacy iptables and IPVS.
pub struct Node(Vec<View>);

impl Node {
    pub fn open() -> anyhow::Result<Self> {
        let (processes, failed) =
            (ProcessTracker::start(), "cannot open the kernel's rules; a drill needs root");
        let for_nftables = processes.clone();
        let nft =
            NftStore::open(&NftDecoder, Box::new(move |tid, name| for_nftables.writer(tid, name)));
        let stores = [
            Box::new(nft.context(failed)?) as Box<dyn Store>,
            xtables::open(processes.clone()).context(failed)?,
            ipvs::open(processes).context(failed)?,
        ];
        Ok(Self(stores.map(|store| View { store, live: Ruleset::default() }).into()))
    }

    /// Everything as it is now, and where it leads.
    pub fn survey(&mut self) -> anyhow::Result<(Ruleset, ServicePaths)> {
        let (mut rules, mut routes) = (Ruleset::default(), ServicePaths::new());
        for view in &mut self.0 {
            view.look(ReadMode::Full, |_| ())?;
            rules.extend(view.live.clone());
            let found = view.store.decoder().paths(&view.live);
            routes.extend(found.into_iter().filter(|(_, route)| !route.endpoints.is_empty()));
        }
        Ok((rules, routes))
    }

    pub fn view(&mut self, backend: Backend) -> Option<&mut View> {
        self.0.iter_mut().find(|view| view.store.backends().contains(&backend))
    }
}

/// Counts other people's too, which the store does not hold.
pub fn virtual_servers() -> usize {
    let table = fs::read_to_string("/proc/net/ip_vs").unwrap_or_default();
    let is_server =
        |line: &&str| ["TCP", "UDP", "SCTP", "FWM"].iter().any(|word| line.starts_with(word));
    table.lines().filter(is_server).count()
}

const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";

pub fn is_forwarding() -> bool {
    fs::read_to_string(FORWARDING).is_ok_and(|value| value.trim() != "0")
}

/// A container runtime mounts `/proc/sys` read-only, unless the container is privileged.
pub fn can_set_forwarding() -> bool {
    access(FORWARDING, Access::WRITE_OK).is_ok()
}

/// `ip_forward` and then the settings that the kernel overwrites whenever it changes.
pub struct Forwarding(Vec<(PathBuf, String)>);

impl Forwarding {
    pub fn read() -> Self {
        let conf = PathBuf::from("/proc/sys/net/ipv4/conf");
        let links = fs::read_dir(&conf).into_iter().flatten().flatten();
        let files = [FORWARDING.into(), conf.join("all/accept_redirects")].into_iter();
        let files = files.chain(links.map(|link| link.path().join("forwarding")));
        Self(
            files
                .filter_map(|file| fs::read_to_string(&file).ok().map(|value| (file, value)))
                .collect(),
        )
    }

    /// Says how many settings it wrote. A link that has gone has none.
    pub fn restore(&self) -> anyhow::Result<usize> {
        let mut written = 0;
        for (file, value) in &self.0 {
            if fs::read_to_string(file).is_ok_and(|now| now != *value) {
                fs::write(file, value)
                    .with_context(|| format!("cannot write {}", file.display()))?;
                written += 1;
            }
        }
        Ok(written)
    }
}
