//! Findings on kube-proxy: its mode, its back end and how it runs.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use super::{Finding, Topic};
use crate::config::Settings;
use crate::model::key::{Backend, Kind};
use crate::model::object::Ruleset;
use crate::model::update::Process;
use crate::owners::KUBE_PROXY;
use crate::owners::kube_proxy;

/// Which back ends hold what.
#[derive(Default)]
pub struct Usage {
    any: BTreeSet<Backend>,
    /// Where kube-proxy's Service rules are.
    proxy: BTreeSet<Backend>,
    userspace: bool,
}

impl Usage {
    pub fn of(rules: &Ruleset) -> Self {
        let mut usage = Self::default();
        for (key, object) in rules {
            let backend = key.scope.backend;
            let userspace = key.name == *kube_proxy::USERSPACE_CHAIN;
            let dispatches = key.name == *kube_proxy::SERVICES || key.scope.table == *KUBE_PROXY;
            if userspace || dispatches || key.kind == Kind::VirtualServer {
                usage.proxy.insert(backend);
            }
            if !object.items.is_empty() || usage.proxy.contains(&backend) {
                usage.any.insert(backend);
            }
            usage.userspace |= userspace;
        }
        usage
    }

    pub fn has_proxy(&self) -> bool {
        !self.proxy.is_empty()
    }

    /// Only the iptables mode checks for a canary chain.
    pub fn has_canary(&self) -> bool {
        self.has_proxy()
            && !self.proxy.contains(&Backend::Ipvs)
            && !self.proxy.contains(&Backend::Nftables)
    }

    fn mode(&self) -> Option<String> {
        let on = |backend| self.proxy.contains(&backend);
        Some(if on(Backend::Ipvs) {
            "IPVS mode".into()
        } else if on(Backend::Nftables) {
            "nftables mode".into()
        } else {
            let mode = if self.userspace { "userspace" } else { "iptables" };
            format!("{mode} mode on {}", self.proxy.first()?)
        })
    }
}

fn list(backends: &BTreeSet<Backend>) -> String {
    backends.iter().map(|backend| backend.label()).collect::<Vec<_>>().join(", ")
}

pub fn back_ends(usage: &Usage) -> Finding {
    let topic = Topic("back-ends");
    let iptables = [Backend::IptablesNft, Backend::IptablesLegacy];
    if usage.proxy.iter().filter(|&&backend| backend != Backend::Ipvs).count() > 1 {
        topic.warning(
            format!("kube-proxy has rules on {}; the stale ones still route", list(&usage.proxy)),
            "pause nfmend, delete those that kube-proxy no longer writes, then `nfmend accept`",
        )
    } else if iptables.iter().all(|backend| usage.any.contains(backend)) {
        topic.warning(
            "rules are split between iptables-legacy and iptables-nft; each tool shows only its own",
            "make the host and every container use one: `update-alternatives --config iptables`",
        )
    } else if usage.any.is_empty() {
        topic.ok("no rules yet")
    } else {
        topic.ok(format!("rules on {}", list(&usage.any)))
    }
}

pub fn kube_proxy(usage: &Usage, settings: &Settings) -> Finding {
    let topic = Topic(KUBE_PROXY);
    let running = find(&settings.proxy_writers());
    match (usage.mode(), running) {
        (Some(mode), Some(how)) => topic.ok(format!("{mode}, {how}")),
        (Some(mode), None) => topic.warning(
            format!("its rules are there ({mode}), but no such process can be seen"),
            "start it; if it runs under another name, declare that in the kube-proxy owner's `writers`",
        ),
        (None, Some(how)) => topic.warning(
            format!("it runs {how}, but has no rules"),
            "if they were wiped before nfmend first ran, restart kube-proxy",
        ),
        (None, None) if settings.owners.is_empty() => topic.warning(
            "not found, so there is little to guard until it starts",
            "on a host without Kubernetes, declare an [[owner]] in the config file",
        ),
        (None, None) => topic.ok("not found; the declared owners are guarded"),
    }
}

/// How the first of these programs that runs in this network namespace does so.
pub fn find(programs: &[String]) -> Option<String> {
    let network = |pid: &str| fs::metadata(format!("/proc/{pid}/net/dev")).ok().map(|f| f.ino());
    fs::read_dir("/proc").ok()?.flatten().find_map(|entry| {
        let (pid, folder) = (entry.file_name().to_str()?.parse().ok()?, entry.path());
        let name = fs::read_to_string(folder.join("comm")).ok()?.trim_end().to_owned();
        let exe = fs::read_link(folder.join("exe")).ok().map(|exe| exe.display().to_string());
        let process = Process { pid, name, exe, ..Process::default() };
        let found = programs.iter().any(|program| process.is(program))
            && network(&pid.to_string()) == network("self");
        let cgroups = || fs::read_to_string(folder.join("cgroup")).unwrap_or_default();
        found.then(|| format!("{} (pid {pid})", manner(&process.name, &cgroups())))
    })
}

fn manner(name: &str, cgroups: &str) -> String {
    let mut parts = cgroups.lines().flat_map(|line| line.rsplit('/'));
    if name.starts_with("k3s") || name == "kubelite" {
        format!("embedded in {name}")
    } else if cgroups.contains("kubepods") || cgroups.contains("cri-containerd") {
        "as a pod".into()
    } else if let Some(unit) = parts.find(|part| part.ends_with(".service")) {
        format!("in the unit {unit}")
    } else {
        "as a plain process".into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cgroup_tells_how_kube_proxy_runs() {
        for (name, cgroup, expected) in [
            ("kube-proxy", "0::/kubepods.slice/kubepods-pod1.slice/crio-2.scope", "as a pod"),
            ("kube-proxy", "0::/system.slice/kube-proxy.service", "in the unit kube-proxy.service"),
            ("k3s-server", "0::/system.slice/k3s.service", "embedded in k3s-server"),
            ("kube-proxy", "0::/", "as a plain process"),
        ] {
            assert_eq!(manner(name, cgroup), expected);
        }
    }
}
