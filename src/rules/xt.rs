//! The match and target blobs of xtables, which legacy iptables and iptables-nft share.

use std::net::SocketAddr;
use std::ops::Range;

use super::ir::{self, Action, CERTAIN, Rule, Side, Step, Test};
use crate::model::key::{Family, printable};

const SIDES: [Side; 2] = [Side::Source, Side::Destination];
/// Where `struct xt_statistic_info` keeps its probability.
const PROBABILITY: Range<usize> = 4..8;
/// With its alias, which `-j NOTRACK` sets.
const XT_CT_NOTRACK: u16 = 3;

/// A C struct in the machine's byte order.
#[derive(Clone, Copy)]
struct Blob<'a>(&'a [u8]);

impl Blob<'_> {
    fn u8(self, at: usize) -> Option<u8> {
        self.0.get(at).copied()
    }

    fn u16(self, at: usize) -> Option<u16> {
        Some(u16::from_ne_bytes(*self.0.get(at..)?.first_chunk()?))
    }

    fn u32(self, at: usize) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.0.get(at..)?.first_chunk()?))
    }

    fn text(self, at: usize) -> Option<String> {
        self.0.get(at..)?.split(|&byte| byte == 0).next().map(printable)
    }
}

/// Appends the steps of one match. `data` is what follows its header.
pub fn read_match(family: Family, name: &[u8], revision: u8, data: &[u8], steps: &mut Vec<Step>) {
    if name == b"comment" {
        return steps.extend(Blob(data).text(0).map(Step::Comment));
    }
    let start = steps.len();
    steps.push(Step::Module(printable(name)));
    if options(family, name, revision, Blob(data), steps).is_none() {
        steps.truncate(start + 1);
        steps.push(Step::test(Test::Unknown(format!("{} options", printable(name))), false));
    }
}

fn options(
    family: Family,
    name: &[u8],
    revision: u8,
    blob: Blob<'_>,
    steps: &mut Vec<Step>,
) -> Option<()> {
    let step = match (name, revision) {
        (b"tcp", 0) if blob.u16(8)? == 0 => return ports(blob, [0, 4], blob.u8(11)?, steps),
        (b"tcp", 0) if blob.u8(8)? == 0 => tcp_with_flags(blob)?,
        (b"udp", 0) => return ports(blob, [0, 4], blob.u8(8)?, steps),
        (b"sctp", 0) if blob.u32(284)? & !3 == 0 => {
            let given = blob.u32(284)?;
            for (bit, side, at) in [(1, Side::Source, 4), (2, Side::Destination, 0)] {
                if given & bit != 0 {
                    let range = vec![(blob.u16(at)?, blob.u16(at + 2)?)];
                    steps.push(Step::test(Test::Port(side, range), blob.u32(288)? & bit != 0));
                }
            }
            return Some(());
        }
        (b"addrtype", 1) if blob.u32(4)? & !3 == 0 => {
            for (index, side) in SIDES.into_iter().enumerate() {
                let (types, negated) = (blob.u16(index * 2)?, blob.u32(4)? >> index & 1 != 0);
                if types != 0 {
                    steps.push(Step::test(Test::AddressType(side, types), negated));
                }
            }
            return Some(());
        }
        (b"multiport", 1) => multiport(blob)?,
        (b"mark", 1) => {
            Step::test(Test::Mark { value: blob.u32(0)?, mask: blob.u32(4)? }, blob.u8(8)? != 0)
        }
        (b"connmark", 1) => {
            Step::test(Test::CtMark { value: blob.u32(0)?, mask: blob.u32(4)? }, blob.u8(8)? != 0)
        }
        (b"conntrack", 2 | 3) => conntrack(blob, steps)?,
        (b"statistic", 0) if blob.u16(0)? == 0 => {
            Step::test(Test::Chance(blob.u32(PROBABILITY.start)?), blob.u16(2)? & 1 != 0)
        }
        (b"recent", 1) => recent(family, blob)?,
        (b"nfacct", _) => Step::Remark(format!("--nfacct-name  {}", blob.text(0)?)),
        (b"physdev", 0) if blob.u8(65)? == 8 => {
            Step::test(Test::Other("--physdev-is-in".into()), blob.u8(64)? != 0)
        }
        (b"set", 1..) => {
            let flags = blob.u8(3)?;
            let side = |dimension| if flags >> dimension & 1 != 0 { "src" } else { "dst" };
            let sides: Vec<_> = (1..=blob.u8(2)?.min(6)).map(side).collect();
            Step::test(Test::Ipset { index: blob.u16(0)?, sides: sides.join(",") }, flags & 1 != 0)
        }
        _ => return None,
    };
    steps.push(step);
    Some(())
}

fn ports(blob: Blob<'_>, offsets: [usize; 2], inverted: u8, steps: &mut Vec<Step>) -> Option<()> {
    for (index, side) in SIDES.into_iter().enumerate() {
        let range = (blob.u16(offsets[index])?, blob.u16(offsets[index] + 2)?);
        let negated = inverted >> index & 1 != 0;
        if range != (0, u16::MAX) || negated {
            steps.push(Step::test(Test::Port(side, vec![range]), negated));
        }
    }
    Some(())
}

fn tcp_with_flags(blob: Blob<'_>) -> Option<Step> {
    const XT_TCP_INV_FLAGS: u8 = 4;
    let (flags, inverted) =
        (Test::TcpFlags { mask: blob.u8(9)?, value: blob.u8(10)? }, blob.u8(11)?);
    let mut all = Rule { steps: vec![Step::test(flags, inverted & XT_TCP_INV_FLAGS != 0)] };
    ports(blob, [0, 4], inverted, &mut all.steps)?;
    Some(Step::test(Test::All("tcp options".into(), all.conditions().cloned().collect()), false))
}

fn multiport(blob: Blob<'_>) -> Option<Step> {
    let side = *SIDES.get(usize::from(blob.u8(0)?))?;
    let (mut ranges, mut index) = (Vec::new(), 0);
    while index < usize::from(blob.u8(1)?.min(15)) {
        let last = index + usize::from(blob.u8(32 + index)? != 0);
        ranges.push((blob.u16(2 + index * 2)?, blob.u16(2 + last * 2)?));
        index = last + 1;
    }
    Some(Step::test(Test::Port(side, ranges), blob.u8(47)? != 0))
}

fn conntrack(blob: Blob<'_>, steps: &mut [Step]) -> Option<Step> {
    const STATE: u16 = 1;
    const STATE_ALIAS: u16 = 1 << 13;
    let given = blob.u16(146)?;
    if given & !STATE_ALIAS != STATE {
        return None;
    }
    if given & STATE_ALIAS != 0 {
        *steps.last_mut()? = Step::Module("state".into());
    }
    Some(Step::test(Test::State(blob.u16(150)?), blob.u16(148)? & STATE != 0))
}

/// How much of a match's `data` the kernel heeds. In IPv4, `recent` uses only four bytes of its
/// mask, and iptables fills the rest differently once `--mask` is spelled out, as a save does.
pub fn used_length(family: Family, name: &[u8], revision: u32, data: &[u8]) -> usize {
    match (family, name, revision) {
        (Family::Ipv4, b"recent", 1) => data.len().min(recent_mask(family).end),
        _ => data.len(),
    }
}

fn recent_mask(family: Family) -> Range<usize> {
    212..if family == Family::Ipv6 { 228 } else { 216 }
}

fn recent(family: Family, blob: Blob<'_>) -> Option<Step> {
    const CHECK: u8 = 1;
    const SET: u8 = 2;
    const REAP: u8 = 32;
    let (seconds, mode, negated) = (blob.u32(0)?, blob.u8(8)?, blob.u8(9)? != 0);
    if blob.u32(4)? != 0 || blob.u8(210)? != 0 {
        return None;
    }
    let mask = ir::address(blob.0.get(recent_mask(family))?)?;
    let list = format!("--name {} --mask {mask} --rsource", blob.text(10)?);
    match mode & !REAP {
        SET if !negated => Some(Step::Remark(format!("--set {list}"))),
        CHECK => {
            let within = if seconds == 0 { String::new() } else { format!(" --seconds {seconds}") };
            let reap = if mode & REAP == 0 { "" } else { " --reap" };
            let options = format!("--rcheck{within}{reap} {list}");
            Some(Step::test(Test::Recent { seconds, options }, negated))
        }
        _ => None,
    }
}

/// The step of a target other than a verdict. `data` is what follows its header.
pub fn read_target(family: Family, name: &[u8], revision: u8, data: &[u8]) -> Step {
    if matches!(name, b"LOG" | b"NFLOG" | b"TRACE" | b"TCPMSS" | b"CHECKSUM") {
        return Step::Remark(format!("-j {} [options]", printable(name)));
    }
    let known = target(family, name, revision, Blob(data));
    Step::Do(known.unwrap_or_else(|| Action::Unknown(printable(name))))
}

fn target(family: Family, name: &[u8], revision: u8, blob: Blob<'_>) -> Option<Action> {
    match (name, revision) {
        (b"MARK", 2) => Some(Action::Mark { keep: !blob.u32(4)?, flip: blob.u32(0)? }),
        (b"CONNMARK", 1) => ct_mark(blob, blob.u8(12)?),
        // The zero is for no shift.
        (b"CONNMARK", 2) if blob.u8(13)? == 0 => ct_mark(blob, blob.u8(14)?),
        (b"NOTRACK", _) => Some(Action::Notrack),
        (b"CT", _) if blob.u16(0)? & XT_CT_NOTRACK != 0 => Some(Action::Notrack),
        (b"REJECT", 0) => {
            let answers = if family == Family::Ipv6 {
                "icmp6-no-route icmp6-adm-prohibited 2 icmp6-addr-unreachable \
                 icmp6-port-unreachable 5 tcp-reset icmp6-policy-fail icmp6-reject-route"
            } else {
                "icmp-net-unreachable icmp-host-unreachable icmp-proto-unreachable \
                 icmp-port-unreachable 4 icmp-net-prohibited icmp-host-prohibited tcp-reset \
                 icmp-admin-prohibited"
            };
            Some(Action::Reject(answers.split(' ').nth(blob.u32(0)? as usize)?.into()))
        }
        (b"DNAT" | b"SNAT" | b"MASQUERADE" | b"REDIRECT" | b"NETMAP", _) => {
            let vague = || Action::OtherNat(format!("{} [options]", printable(name)));
            Some(nat(family, name, revision, blob).unwrap_or_else(vague))
        }
        _ => None,
    }
}

fn ct_mark(blob: Blob<'_>, mode: u8) -> Option<Action> {
    const SET: u8 = 0;
    const SAVE: u8 = 1;
    let (value, ct_mask, packet_mask) = (blob.u32(0)?, blob.u32(4)?, blob.u32(8)?);
    Some(match mode {
        SET => Action::CtMark { restores: false, keep: !ct_mask, take: 0, flip: value },
        SAVE => Action::CtMark { restores: false, keep: !ct_mask, take: packet_mask, flip: 0 },
        _ => Action::CtMark { restores: true, keep: !packet_mask, take: ct_mask, flip: 0 },
    })
}

fn nat(family: Family, name: &[u8], revision: u8, blob: Blob<'_>) -> Option<Action> {
    const HAS_ADDRESS: u32 = 1;
    const HAS_PORT: u32 = 2;
    // The first IPv4 layout starts with a count, and has no room for longer addresses.
    let (start, room) = if family != Family::Ipv6 && revision == 0 { (4, 4) } else { (0, 16) };
    let length = if family == Family::Ipv6 { 16 } else { 4 };
    let flags = blob.u32(start)?;
    let address = |nth: usize| ir::address(blob.0.get(start + 4 + nth * room..)?.get(..length)?);
    let port = |nth: usize| blob.u16(start + 4 + 2 * room + 2 * nth).map(u16::from_be);
    if address(0)? != address(1)? || port(0)? != port(1)? {
        return None;
    }
    let address = if flags & HAS_ADDRESS != 0 { address(0) } else { None };
    let port = if flags & HAS_PORT != 0 { port(0) } else { None };
    let flags = flags & !(HAS_ADDRESS | HAS_PORT);
    let other =
        |text| Some(Action::OtherNat(format!("{text}{}", super::iptables::nat_flags(flags))));
    match (name, address, port) {
        (b"DNAT", Some(address), _) => Some(Action::Dnat { address, port, flags }),
        (b"MASQUERADE", _, None) => Some(Action::Masquerade { flags }),
        (b"REDIRECT", _, Some(port)) => other(format!("REDIRECT --to-ports {port}")),
        (b"SNAT", Some(address), None) => other(format!("SNAT --to-source {address}")),
        (b"SNAT", Some(address), Some(port)) => {
            other(format!("SNAT --to-source {}", SocketAddr::new(address, port)))
        }
        _ => None,
    }
}

/// The chance that kube-proxy gives the first of `count` endpoints, rounded as it rounds.
pub fn one_in(count: usize) -> u32 {
    let printed = (1e10 / count.max(1) as f64).round() / 1e10;
    (printed * f64::from(CERTAIN)).round() as u32
}

/// Sets the probability in a `statistic` match's data.
pub fn set_chance(data: &mut [u8], chance: u32) {
    // iptables also leaves a copy in the counter of the `nth` mode, which shares the space.
    for place in [PROBABILITY, 12..16] {
        if let Some(field) = data.get_mut(place) {
            field.copy_from_slice(&chance.to_ne_bytes());
        }
    }
}
