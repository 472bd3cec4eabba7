//! Sysctls that are kept on. Each is an object while it is on, with its value as its attributes.
//!
//! One that is turned off while nothing needs it keeps its object, until something does.

mod need;

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use self::need::service_families;
use super::netlink::socket::Socket;
use super::polled::{Polled, Subsystem, with_members};
use super::route::topology;
use super::store::Store;
use crate::config::Settings;
use crate::model::HashMap;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Family, Key, Kind, Scope, printable};
use crate::model::object::{Item, Object, Ruleset};
use crate::model::owner::Owner;
use crate::model::redact;
use crate::model::update::Edit;

/// `RTNLGRP_IPV4_NETCONF` and `RTNLGRP_IPV6_NETCONF`, which announce a change of forwarding.
pub const NETCONF_GROUPS: u32 = 1 << 23 | 1 << 24;
/// How often to ask again whether a sysctl that is off is needed. That reads every route.
const NEED_INTERVAL: Duration = Duration::from_secs(3);

pub fn open() -> io::Result<Box<dyn Store>> {
    open_under("/proc/sys".into())
}

fn open_under(root: PathBuf) -> io::Result<Box<dyn Store>> {
    let events = Socket::open(None, NETCONF_GROUPS)?;
    Ok(Polled::boxed(Sysctls {
        root,
        events,
        names: Vec::new(),
        services: Vec::new(),
        needless: HashMap::default(),
        warnings: Vec::new(),
    }))
}

struct Sysctls {
    root: PathBuf,
    events: Socket,
    names: Vec<String>,
    services: Vec<Family>,
    /// The sysctls that are off, with the time at which nothing needed them.
    needless: HashMap<String, Instant>,
    warnings: Vec<String>,
}

/// As for sysctl(8), a slash in a name stands for a dot in an interface's name.
fn path(root: &Path, name: &str) -> io::Result<PathBuf> {
    name.split('.').map(|part| part.replace('/', ".")).try_fold(root.to_owned(), |path, part| {
        let leaves = matches!(part.as_str(), "" | "." | "..");
        if leaves { Err(io::ErrorKind::NotFound.into()) } else { Ok(path.join(part)) }
    })
}

fn absence(name: &str) -> String {
    if name.starts_with("net.bridge.") {
        format!(
            "{name} does not exist, because br_netfilter is not loaded; if pods sit on a bridge, \
             run modprobe br_netfilter, and otherwise take it off the list of sysctls"
        )
    } else {
        format!("sysctl {} does not exist in this kernel", printable(name.as_bytes()))
    }
}

impl Sysctls {
    /// When it was last true that nothing needs this sysctl, if it still counts as true.
    fn needless_at(&self, name: &str) -> Option<Instant> {
        let recent = self.needless.get(name).filter(|at| at.elapsed() < NEED_INTERVAL);
        recent.copied().or_else(|| {
            let node = topology::read().ok()?;
            (!need::is_needed(name, &self.services, &node)).then(Instant::now)
        })
    }
}

impl Subsystem for Sysctls {
    const BACKEND: &'static [Backend; 1] = &[Backend::Sysctl];
    const IDLE_SHARE: u32 = 100;

    fn decoder(&self) -> &'static dyn RuleDecoder {
        &SysctlDecoder
    }

    fn configure(&mut self, settings: &Settings, _owners: &[Owner]) {
        self.names.clone_from(&settings.sysctls);
    }

    fn set_service_families(&mut self, families: &[Family]) {
        self.services = families.to_vec();
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        Some(self.events.as_fd())
    }

    fn has_changes(&mut self) -> io::Result<bool> {
        let mut has_changes = false;
        super::polled::drain(&mut self.events, |_| has_changes = true)
            .map(|lost| has_changes || lost)
    }

    fn read(&mut self, live: &Ruleset) -> io::Result<Ruleset> {
        let scope = Scope::new(Backend::Sysctl, Family::Inet, "");
        let (mut settings, mut needless) = (Ruleset::default(), HashMap::default());
        self.warnings.clear();
        for name in &self.names {
            let key = scope.key(Kind::Setting, name.as_str());
            match path(&self.root, name).and_then(std::fs::read) {
                Ok(value) if value.trim_ascii() == b"0" => {}
                Ok(value) => {
                    settings.insert(key, with_members(0, value.trim_ascii(), Vec::new()));
                    continue;
                }
                Err(error) => match error.kind() {
                    io::ErrorKind::NotFound
                    | io::ErrorKind::IsADirectory
                    | io::ErrorKind::NotADirectory => self.warnings.push(absence(name)),
                    kind => {
                        return Err(io::Error::new(kind, format!("cannot read {name}: {error}")));
                    }
                },
            }
            if let Some(on) = live.get(&key)
                && let Some(at) = self.needless_at(name)
            {
                needless.insert(name.clone(), at);
                settings.insert(key, on.clone());
            }
        }
        self.needless = needless;
        Ok(settings)
    }

    fn write(&mut self, edit: &Edit) -> io::Result<()> {
        let name = edit.key.name.to_string();
        let Some(want) = &edit.want else {
            return Err(io::Error::other(format!("nfmend never turns {name} off")));
        };
        let file = path(&self.root, &name)
            .and_then(|path| std::fs::File::options().write(true).open(path));
        file.and_then(|mut file| file.write_all(&want.attrs)).map_err(|error| {
            io::Error::other(match error.kind() {
                io::ErrorKind::NotFound => absence(&name),
                _ => {
                    format!("cannot set {name}: {error}; nfmend needs /proc/sys/net to be writable")
                }
            })
        })
    }

    fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }
}

struct SysctlDecoder;

impl RuleDecoder for SysctlDecoder {
    fn show_object(&self, key: &Key, object: &Object) -> String {
        // Some values are keys, such as that of `tcp_fastopen_key`.
        let number = str::from_utf8(&object.attrs).ok().filter(|it| it.parse::<i32>().is_ok());
        format!("{} = {}", key.name, number.unwrap_or(redact::HIDDEN))
    }

    fn show_item(&self, _key: &Key, _object: &Object, _item: &Item) -> String {
        String::new()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::polled::rig::Rig;
    use crate::kernel::store::ReadMode;
    use crate::kernel::testbed::{in_namespace, sh};
    use crate::model::update::ApplyError;

    const BRIDGED_POD: &str = "ip link add cni0 up type bridge; ip addr add 10.244.0.1/24 dev cni0
        ip link add pod0 master cni0 up type veth";

    #[test]
    fn a_sysctl_is_missed_only_once_something_needs_it() {
        in_namespace(|| {
            let names = Settings::default().sysctls;
            let root = tempfile::tempdir().unwrap();
            let files: Vec<_> = names.iter().map(|it| path(root.path(), it).unwrap()).collect();
            for file in &files {
                std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            }
            let mut rig = Rig::new(open_under(root.path().into()).unwrap(), Vec::new());
            rig.store.set_service_families(&[Family::Ipv4]);
            let machines = "ip link add br0 up type bridge; ip link add vm0 master br0 up type veth
                ip link add eth0 up type veth; ip addr add 2001:db8::2/64 dev eth0 nodad
                ip route add default via 2001:db8::1";
            for (node, missed) in [
                (machines, "ip_forward"),
                (BRIDGED_POD, "ip_forward call-iptables"),
                ("ip route add fd00:244::9 dev pod0", "ip_forward all.forwarding call-iptables"),
            ] {
                sh(node);
                for value in ["1", "0"] {
                    files.iter().for_each(|file| std::fs::write(file, value).unwrap());
                    rig.look(ReadMode::Full);
                }
                let kept = rig.lines().join("\n");
                for name in &names {
                    let is_missed = missed.split(' ').any(|end| name.ends_with(end));
                    assert_eq!(!kept.contains(name), is_missed, "{name} after {node}");
                }
            }
            sh("ip addr add fd00:245::1/64 dev cni0 nodad");
            rig.wait(ReadMode::Full);
            assert_eq!(rig.lines(), [""; 0]);
        });
    }

    #[test]
    fn only_a_plain_number_is_shown() {
        let key = Scope::new(Backend::Sysctl, Family::Inet, "").key(Kind::Setting, "net.x");
        let shown = [&b"2"[..], b"0a1b2c3d-00000000"]
            .map(|value| SysctlDecoder.show_object(&key, &with_members(0, value, Vec::new())));
        assert_eq!(shown, ["net.x = 2", "net.x = ***"]);
    }

    #[test]
    fn forwarding_is_seen_by_its_event_and_put_back() {
        in_namespace(|| {
            sh(
                "echo 1 >/proc/sys/net/ipv4/ip_forward; echo 0 >/proc/sys/net/ipv6/conf/all/forwarding",
            );
            let mut rig = Rig::new(open().unwrap(), Vec::new());
            let (want, lines) = (rig.live.clone(), rig.lines().join("\n"));
            assert!(lines.contains("net.ipv4.ip_forward = 1") && !lines.contains("ipv6.conf"));
            sh("echo 0 >/proc/sys/net/ipv4/ip_forward");
            assert_eq!(rig.wait(ReadMode::Events)[0].changes[0].1, None);
            rig.restore(&want);
            assert_eq!(sh("cat /proc/sys/net/ipv4/ip_forward"), "1\n");
        });
    }

    #[test]
    fn a_missing_module_is_told_from_off_and_never_written() {
        in_namespace(|| {
            let root = tempfile::tempdir().unwrap();
            let setting = root.path().join("net/bridge/bridge-nf-call-iptables");
            std::fs::create_dir_all(setting.parent().unwrap()).unwrap();
            std::fs::write(&setting, "1\n").unwrap();
            sh(BRIDGED_POD);
            let mut rig = Rig::new(open_under(root.path().into()).unwrap(), Vec::new());
            let want = rig.live.clone();
            let warns =
                |rig: &Rig| rig.store.warnings().iter().any(|w| w.contains("call-iptables"));

            std::fs::write(&setting, "0\n").unwrap();
            rig.look(ReadMode::Full);
            assert!(rig.live.is_empty() && !warns(&rig));

            std::fs::remove_file(&setting).unwrap();
            rig.look(ReadMode::Full);
            let Err(ApplyError::Objects { reason, .. }) = rig.apply(&want) else {
                panic!("written")
            };
            assert!(
                reason.contains("br_netfilter is not loaded") && warns(&rig) && !setting.exists()
            );
        });
    }

    #[test]
    fn a_name_cannot_leave_proc_sys() {
        let path = |name| path(Path::new("/proc/sys"), name).ok();
        assert_eq!(path("net.ipv4.conf.eth0/5.x"), Some("/proc/sys/net/ipv4/conf/eth0.5/x".into()));
        assert_eq!(path("//.//.etc.passwd"), None);
    }
}
