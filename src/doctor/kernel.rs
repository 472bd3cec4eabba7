//! Findings on the kernel, and on what this process may do in it.

use std::fs;

use rustix::fs::{Access, access};
use rustix::net::netlink::NETFILTER;
use rustix::thread::{CapabilitySet, capabilities};

use super::{Finding, Topic};
use crate::kernel::netlink::socket::Socket;
use crate::kernel::process::ProcessTracker;
use crate::kernel::{ipvs, nftables, xtables};
use crate::model::object::Ruleset;
use crate::model::status::Attribution;

/// `IPCTNL_MSG_CT_GET_STATS` of the conntrack subsystem.
const CONNTRACK_STATISTICS: u16 = 1 << 8 | 5;
const OWNER_TABLES_SINCE: (u32, u32) = (5, 12);

pub fn privileges() -> Finding {
    let topic = Topic("privileges");
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    // Joining a group tests the capability over this network namespace, not just its bit.
    let refused = |error: std::io::Error| error.raw_os_error() == Some(libc::EPERM);
    if Socket::open(Some(NETFILTER), 1 << 31).err().is_some_and(refused) {
        return topic.problem(
            "no CAP_NET_ADMIN, so the rules cannot be read and most checks are left out",
            "use sudo, or grant that capability",
        );
    }
    for (capability, name, loss) in [
        (CapabilitySet::NET_RAW, "CAP_NET_RAW", "legacy iptables cannot be guarded"),
        (CapabilitySet::SYS_PTRACE, "CAP_SYS_PTRACE", "writers' paths may be hidden"),
    ] {
        if !held.contains(capability) {
            return topic.warning(format!("no {name}, so {loss}"), format!("grant {name}"));
        }
    }
    topic.ok("CAP_NET_ADMIN, CAP_NET_RAW and CAP_SYS_PTRACE")
}

/// Everything that could be read, and what came of reading it.
pub fn rules() -> (Ruleset, Vec<Finding>) {
    let topic = Topic("nf_tables");
    let (mut rules, finding) = match nftables::read() {
        Ok(rules) => (rules, topic.ok(format!("readable, on Linux {}", release()))),
        Err(error) => (
            Ruleset::default(),
            topic.problem(format!("unreadable: {error}"), "`modprobe nf_tables`"),
        ),
    };
    let mut findings = vec![finding];
    for (name, read, mend) in [
        ("legacy", xtables::read(), "grant CAP_NET_RAW, and run as root"),
        ("ipvs", ipvs::read(), "check that the module ip_vs matches the running kernel"),
    ] {
        match read {
            Ok(more) => rules.extend(more),
            Err(error) => findings.push(Topic(name).warning(format!("unreadable: {error}"), mend)),
        }
    }
    (rules, findings)
}

pub fn conntrack() -> Finding {
    let topic = Topic("conntrack");
    let asked = Socket::open(Some(NETFILTER), 0).and_then(|mut socket| {
        socket.request(CONNTRACK_STATISTICS, 0, |header| header.extend([0; 4]), |_| ())
    });
    match asked {
        Ok(()) => topic.ok("stuck flows can be released"),
        Err(error) => topic.warning(
            format!("flows that got stuck before a repair cannot be released: {error}"),
            "`modprobe nf_conntrack_netlink`",
        ),
    }
}

fn release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// Whether the kernel's release is one that has the tables that the standby needs.
pub fn has_owner_tables() -> bool {
    let release = release();
    let mut numbers = release.split(['.', '-']).map(|part| part.parse().unwrap_or(0));
    numbers.next().zip(numbers.next()) >= Some(OWNER_TABLES_SINCE)
}

pub fn attribution() -> Finding {
    let topic = Topic("attribution");
    match ProcessTracker::start().attribution() {
        way @ (Attribution::Perf | Attribution::Connector) => {
            topic.ok(format!("writers can be identified ({way})"))
        }
        Attribution::Proc => topic.warning(
            "only /proc identifies writers, and a quick one is gone before it is read",
            "grant CAP_PERFMON and allow perf_event_open, or run in the host's network namespace",
        ),
        Attribution::Evidence => topic.warning(
            "writers cannot be identified from inside a PID namespace, so the evidence decides",
            "set hostPID: true; on kind or k3d, where that is not enough, give nfmend API access",
        ),
    }
}

/// Forwarding and br_netfilter matter only where there are Services.
pub fn sysctls(has_proxy: bool) -> [Finding; 2] {
    let is_on = |path: &str| fs::read_to_string(path).ok().map(|value| value.trim() != "0");
    let (forward, topic) = ("/proc/sys/net/ipv4/ip_forward", Topic("forwarding"));
    let ipv6 = is_on("/proc/sys/net/ipv6/conf/all/forwarding") == Some(true);
    let forwarding = if is_on(forward) != Some(true) && !ipv6 && has_proxy {
        topic.warning("off, so pods are cut off", "`sysctl -w net.ipv4.ip_forward=1`")
    } else if access(forward, Access::WRITE_OK).is_err() {
        topic.warning(
            "/proc/sys/net is read-only here, so a changed sysctl can only be reported",
            "run nfmend as root on the host, or set the chart's `privileged`",
        )
    } else {
        let word = |on| if on { "on" } else { "off" };
        topic.ok(format!("IPv4 {}, IPv6 {}", word(is_on(forward) == Some(true)), word(ipv6)))
    };

    let (topic, effect) = (Topic("br_netfilter"), "Services fail between pods that share a bridge");
    let bridge = match is_on("/proc/sys/net/bridge/bridge-nf-call-iptables") {
        Some(true) => topic.ok("loaded and on"),
        _ if !has_proxy => topic.ok("not in use, and not needed without kube-proxy"),
        Some(false) => topic.warning(
            format!("loaded but off: {effect}"),
            "if your CNI uses a bridge, `sysctl -w net.bridge.bridge-nf-call-iptables=1`",
        ),
        None => topic.warning(
            format!("not loaded: {effect}"),
            "if your CNI uses a bridge, `modprobe br_netfilter` and list it in /etc/modules-load.d",
        ),
    };
    [forwarding, bridge]
}
