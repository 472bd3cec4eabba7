//! The text of `/proc/PID`, and how far its word on a parent can be trusted.

use super::image::{Details, Image, ProcessInfo};
use super::names::{is_go_between, is_oneshot, is_shell};
use crate::model::key::printable;

const MAX_TEXT_BYTES: usize = 512;
const CAP_NET_ADMIN: u32 = 12;
const MAX_DEPTH: usize = 16;

/// The fields of `/proc/PID/status` that nfmend uses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    pub pid: u32,
    pub name: String,
    /// The letter that `ps` shows.
    pub state: u8,
    /// How often the thread has gone to sleep.
    pub sleeps: u64,
    pub parent: u32,
    /// Its number in its own PID namespace.
    pub own_pid: u32,
    /// It has CAP_NET_ADMIN.
    pub is_net_admin: bool,
    group: u32,
    session: u32,
}

impl Status {
    /// Reads `/proc/TID/status`. For a thread, `pid` is its process and `name` its own.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let field = |label: &[u8]| text.split(|&b| b == b'\n').find_map(|l| l.strip_prefix(label));
        let number = |label| str::from_utf8(field(label)?).ok()?.split('\t').next()?.parse().ok();
        let sleeps = field(b"voluntary_ctxt_switches:\t").and_then(|n| str::from_utf8(n).ok());
        let own_pid = field(b"NStgid:\t").and_then(|n| str::from_utf8(n).ok()?.rsplit('\t').next());
        let rights =
            field(b"CapEff:\t").and_then(|n| u64::from_str_radix(str::from_utf8(n).ok()?, 16).ok());
        Some(Self {
            own_pid: own_pid.and_then(|text| text.parse().ok()).unwrap_or(0),
            is_net_admin: rights.is_some_and(|rights| rights & 1 << CAP_NET_ADMIN != 0),
            pid: number(b"Tgid:\t")?,
            name: printable(field(b"Name:\t")?),
            state: *field(b"State:\t")?.first()?,
            sleeps: sleeps.and_then(|text| text.parse().ok()).unwrap_or(0),
            parent: number(b"PPid:\t")?,
            group: number(b"NSpgid:\t")?,
            session: number(b"NSsid:\t")?,
        })
    }

    /// Whether it is a kernel thread.
    pub fn is_kernels(&self) -> bool {
        const KTHREADD: u32 = 2;
        self.session == 0 && (self.pid == KTHREADD || self.parent == KTHREADD)
    }

    /// An orphan is handed to a reaper, which in a pod is kube-proxy itself. Whatever was started
    /// from outside that pod is in another session, and a shell's job in another group.
    fn surely_started_by(&self, parent: &Self) -> bool {
        self.session == parent.session && (self.group == parent.group || is_shell(&parent.name))
    }
}

/// Builds a process's image from its ancestors as they are now.
pub fn trace(
    pid: u32,
    status_of: &dyn Fn(u32) -> Option<Status>,
    who: &dyn Fn(&Status) -> ProcessInfo,
) -> Option<Image> {
    let mut line = vec![status_of(pid)?];
    while let Some(child) = line.last()
        && line.len() < MAX_DEPTH
        && let Some(parent) = status_of(child.parent)
    {
        let parent_matters = is_go_between(&child.name) || is_shell(&child.name);
        if parent_matters && !child.surely_started_by(&parent) {
            break;
        }
        let past_the_program = !is_go_between(&child.name);
        line.push(parent);
        if past_the_program {
            break;
        }
    }
    line.iter().rev().fold(None, |parent, status| Some(Image::found(who(status), parent.as_ref())))
}

/// A number in `/proc/PID/stat`, counted from the field after the name.
fn stat_field(stat: &[u8], index: usize) -> Option<u64> {
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(index)?.parse().ok()
}

/// The start of a process in clock ticks since boot.
pub fn start_ticks(stat: &[u8]) -> Option<u64> {
    const STARTTIME: usize = 19;
    stat_field(stat, STARTTIME)
}

pub fn has_terminal(stat: &[u8]) -> bool {
    const TTY_NR: usize = 4;
    stat_field(stat, TTY_NR).is_some_and(|terminal| terminal != 0)
}

/// Whether a process is a zombie, or on its way to be one.
pub fn is_exiting(stat: &[u8]) -> bool {
    const FLAGS: usize = 6;
    stat_field(stat, FLAGS).is_some_and(|flags| flags & libc::PF_EXITING as u64 != 0)
}

/// Bounds and decodes a process's `exe` link and `cmdline` file.
pub fn details(exe: Option<&[u8]>, cmdline: &[u8], network: Option<u64>) -> Details {
    let bounded = |bytes: &[u8]| printable(&bytes[..bytes.len().min(MAX_TEXT_BYTES)]);
    let arguments: Vec<_> = cmdline.split(|&byte| byte == 0).collect();
    let start = &cmdline[..cmdline.len().min(MAX_TEXT_BYTES)];
    let mut words: Vec<_> = start.split(|&byte| byte == 0).map(printable).collect();
    words.truncate(words.iter().rposition(|word| !word.is_empty()).map_or(0, |last| last + 1));
    words.shrink_to_fit();
    Details {
        arguments: words,
        // A program that was upgraded while it runs is still that program.
        exe: exe.map(|path| bounded(path.strip_suffix(b" (deleted)").unwrap_or(path))),
        cmdline: (!cmdline.is_empty()).then(|| bounded(arguments.join(&b' ').trim_ascii_end())),
        network,
        is_oneshot: is_oneshot(&arguments),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_orphan_is_not_taken_for_its_reapers_child() {
        let program = |group, session| {
            let status_of = |pid| match pid {
                7 => Some(Status {
                    pid,
                    name: "kube-proxy".into(),
                    parent: 0,
                    group: 7,
                    session: 7,
                    ..Status::default()
                }),
                9 => Some(Status {
                    pid,
                    name: "nft".into(),
                    parent: 7,
                    group,
                    session,
                    ..Status::default()
                }),
                _ => None,
            };
            let image = trace(9, &status_of, &|status| ProcessInfo::new(status.pid, &status.name));
            image.unwrap().writer_process().map(|writer_process| writer_process.program.pid)
        };
        assert_eq!([program(7, 7), program(8, 7), program(8, 8)], [Some(7), None, None]);
    }

    #[test]
    fn a_name_cannot_shift_the_fields_of_stat() {
        let stat = b"5 (a) S 1 (b) S 1 5 5 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 4242 99";
        assert_eq!(start_ticks(stat), Some(4242));
    }

    #[test]
    fn a_command_line_is_printable_and_bounded() {
        let found = details(Some(b"/bin/a (deleted)"), b"a\0b\nc\0", None);
        assert_eq!(
            (found.exe.unwrap(), found.cmdline.unwrap()),
            ("/bin/a".into(), "a b\\nc".into())
        );
        assert_eq!(details(None, &[b'x'; 4000], None).cmdline.unwrap().len(), MAX_TEXT_BYTES);
    }
}
