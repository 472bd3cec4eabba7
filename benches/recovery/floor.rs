//! nfmend's rivals: the script and the floor. Both know in advance what will break, and act on
//! the first sign of it.

use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify;

use crate::legacy::Replacement;
use crate::netlink::{self, Batch};
use crate::options::{Contender, Damage};
use crate::support::{Cluster, Mode, Netns};

enum Remedy {
    Batch(Batch),
    Replacement(Replacement),
    Command(Netns, &'static [&'static str]),
}

pub struct Rival {
    events: OwnedFd,
    remedy: Remedy,
}

impl Rival {
    /// kube-proxy alone gets the floor too, to clear up once its time has run out.
    pub fn prepare(cluster: &Cluster, contender: Contender, damage: Damage) -> Option<Self> {
        let netns: &Netns = cluster;
        let remedy = match (contender, cluster.mode(), damage) {
            (Contender::Replay | Contender::Nfmend | Contender::Standby, ..) => return None,
            (Contender::Script, Mode::Nftables, _) => {
                netns.sh("{ echo flush ruleset; nft list ruleset; } >saved");
                Remedy::Command(netns.clone(), &["nft", "-f", "saved"])
            }
            (Contender::Script, ..) => {
                netns.sh("iptables-save -t nat >saved");
                Remedy::Command(netns.clone(), &["iptables-restore", "--wait=10", "saved"])
            }
            (_, Mode::IptablesLegacy, _) => Remedy::Replacement(Replacement::new(netns)),
            (_, Mode::Nftables, Damage::Rule) => {
                Remedy::Batch(Batch::of_rules(netns, "kube-proxy", Some("nat-prerouting")))
            }
            (_, Mode::Nftables, _) => Remedy::Batch(Batch::of_ruleset(netns)),
            (.., Damage::Rule) => Remedy::Batch(Batch::of_rules(netns, "nat", Some("PREROUTING"))),
            _ => Remedy::Batch(Batch::of_rules(netns, "nat", None)),
        };
        let events = if cluster.mode() == Mode::IptablesLegacy {
            let watcher = inotify::init(inotify::CreateFlags::CLOEXEC).expect("inotify");
            let closed = inotify::WatchFlags::CLOSE_NOWRITE | inotify::WatchFlags::CLOSE_WRITE;
            inotify::add_watch(&watcher, netns.dir().join("xtables.lock"), closed)
                .expect("the lock");
            watcher
        } else {
            netlink::socket(netns, true)
        };
        Some(Self { events, remedy })
    }

    fn has_event(&self, seconds: i64) -> bool {
        let limit = Timespec { tv_sec: seconds, tv_nsec: 0 };
        poll(&mut [PollFd::new(&self.events, PollFlags::IN)], Some(&limit)) != Ok(0)
    }

    pub fn forget_events(&self) {
        while self.has_event(0) {
            // An overflow is reported as an error, and is as good as any other event.
            let _ = rustix::io::read(&self.events, &mut [0; 8192]);
        }
    }

    pub fn repair_on_event(&mut self) {
        assert!(self.has_event(300), "the damage caused no event");
        self.repair();
    }

    pub fn repair(&mut self) {
        match &mut self.remedy {
            Remedy::Batch(batch) => batch.send(),
            Remedy::Replacement(table) => table.send(),
            Remedy::Command(netns, argv) => {
                let mut tool = netns.spawn(argv[0], argv);
                assert_eq!(tool.wait_within(1800.0), 0, "{}", tool.log());
            }
        }
    }
}
