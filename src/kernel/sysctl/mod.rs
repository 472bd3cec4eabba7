//! Sysctls that are kept on. Each is an object while it is on, with its value as its attributes.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use super::netlink::socket::Socket;
use super::polled::{Polled, Subsystem, with_members};
use super::store::Store;
use crate::config::Settings;
use crate::model::decoder::RuleDecoder;
use crate::model::key::{Backend, Family, Key, Kind, Scope, printable};
use crate::model::object::{Item, Object, Ruleset};
use crate::model::owner::Owner;
use crate::model::update::Edit;

/// `RTNLGRP_IPV4_NETCONF` and `RTNLGRP_IPV6_NETCONF`, which announce a change of forwarding.
pub const NETCONF_GROUPS: u32 = 1 << 23 | 1 << 24;

pub fn open() -> io::Result<Box<dyn Store>> {
    open_under("/proc/sys".into())
}

fn open_under(root: PathBuf) -> io::Result<Box<dyn Store>> {
    let events = Socket::open(None, NETCONF_GROUPS)?;
    Ok(Polled::boxed(Sysctls { root, events, names: Vec::new(), warnings: Vec::new() }))
}

struct Sysctls {
    root: PathBuf,
    events: Socket,
    names: Vec<String>,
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

impl Subsystem for Sysctls {
    const BACKEND: &'static [Backend; 1] = &[Backend::Sysctl];
    const IDLE_SHARE: u32 = 100;

    fn decoder(&self) -> &'static dyn RuleDecoder {
        &SysctlDecoder
    }

    fn configure(&mut self, settings: &Settings, _owners: &[Owner]) {
        self.names.clone_from(&settings.sysctls);
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        Some(self.events.as_fd())
    }

    fn has_changes(&mut self) -> io::Result<bool> {
        let mut has_changes = false;
        super::polled::drain(&mut self.events, |_| has_changes = true)
            .map(|lost| has_changes || lost)
    }

    fn read(&mut self, _live: &Ruleset) -> io::Result<Ruleset> {
        let scope = Scope::new(Backend::Sysctl, Family::Inet, "");
        let mut settings = Ruleset::default();
        self.warnings.clear();
        for name in &self.names {
            match path(&self.root, name).and_then(std::fs::read) {
                Ok(value) if value.trim_ascii() == b"0" => {}
                Ok(value) => {
                    let on = with_members(0, value.trim_ascii(), Vec::new());
                    settings.insert(scope.key(Kind::Setting, name.as_str()), on);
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
        }
        Ok(settings)
    }

    fn write(&mut self, edit: &Edit) -> Result<(), String> {
        let name = edit.key.name.to_string();
        let Some(want) = &edit.want else { return Err(format!("nfmend never turns {name} off")) };
        let file = path(&self.root, &name)
            .and_then(|path| std::fs::File::options().write(true).open(path));
        file.and_then(|mut file| file.write_all(&want.attrs)).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => absence(&name),
            _ => format!("cannot set {name}: {error}; nfmend needs /proc/sys/net to be writable"),
        })
    }

    fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }
}

struct SysctlDecoder;

impl RuleDecoder for SysctlDecoder {
    fn show_object(&self, key: &Key, object: &Object) -> String {
        format!("{} = {}", key.name, printable(&object.attrs))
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
