//! Whether two iptables-nft rules do the same, though different versions of iptables wrote them.
//!
//! | option | encodings |
//! | --- | --- |
//! | `-p`, IPv4 | `meta l4proto` in 1.8.7 and 1.8.9; the header's own byte in 1.8.11 |
//! | `-m tcp`, `-m udp`, `-m mark` | an xtables match in 1.8.7; loads and comparisons later |
//! | `-s`, `-d` | a masked address, or only the bytes of its prefix; before or after `-i` |
//! | `-m comment` | an xtables match, or the rule's user data |

use std::collections::BTreeSet;

use super::ir::Verdict;
use super::nft::expr::{self, Expr, Value};
use super::nft::wire;
use super::xt;
use crate::model::key::{Backend, Family, Key, Kind};
use crate::model::object::Item;
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::uapi::*;

const XT_TCP_INV_FLAGS: u8 = 4;
const NFT_CMP_GT: u32 = libc::NFT_CMP_GT.cast_unsigned();

/// Whether the two are the same bytes, or iptables-nft rules that are read in full and agree in
/// every test, action and comment.
pub fn is_same(key: &Key, one: &Item, other: &Item) -> bool {
    if one.hash == other.hash {
        return true;
    }
    if key.scope.backend != Backend::IptablesNft || key.kind != Kind::Chain {
        return false;
    }
    let meaning = read(key.scope.family, &one.body);
    meaning.is_some() && meaning == read(key.scope.family, &other.body)
}

/// A rule without its counter and its choice of encoding.
#[derive(Default, PartialEq)]
struct Meaning<'a> {
    /// Each test, with the number of `opaque` expressions before it. Tests may swap places with
    /// each other, but not with a match that has an effect, such as `-m recent --set`.
    tests: BTreeSet<(usize, Test)>,
    opaque: Vec<Opaque<'a>>,
    comments: Vec<&'a [u8]>,
}

#[derive(PartialEq)]
enum Opaque<'a> {
    Verdict(Verdict),
    /// An expression that uses no register, so that its name and bytes say all that it does.
    Plain(&'a [u8], &'a [u8]),
    /// An xtables match's name, revision and options.
    Match(&'a [u8], u32, &'a [u8]),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Field {
    Meta(u32),
    Payload { base: u32, offset: usize },
}

const fn transport(offset: usize) -> Field {
    Field::Payload { base: NFT_PAYLOAD_TRANSPORT_HEADER, offset }
}

const IPV4_PROTOCOL: Field = Field::Payload { base: NFT_PAYLOAD_NETWORK_HEADER, offset: 9 };

/// `low <= field & mask <= high`, byte by byte.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Test {
    field: Field,
    mask: Vec<u8>,
    low: Vec<u8>,
    high: Vec<u8>,
    is_negated: bool,
}

impl Test {
    fn range(field: Field, low: &[u8], high: &[u8], is_negated: bool) -> Self {
        Self { field, mask: vec![0xff; low.len()], low: low.into(), high: high.into(), is_negated }
    }

    fn masked(field: Field, mask: &[u8], value: &[u8], is_negated: bool) -> Self {
        Self { mask: mask.into(), ..Self::range(field, value, value, is_negated) }
    }
}

/// `None` for a rule with anything that iptables does not write.
fn read(family: Family, body: &[u8]) -> Option<Meaning<'_>> {
    let (mut meaning, raw) = (Meaning::default(), Vec::from_iter(wire::expressions(body)));
    for (expr, _) in expr::statements(body, &raw) {
        match expr {
            Expr::Compare(value, operator @ ..=NFT_CMP_NEQ, bytes) => {
                meaning.add_test(family, read_test(&value, bytes, bytes, operator == NFT_CMP_NEQ)?);
            }
            Expr::Compare(value, operator @ (NFT_CMP_LTE | NFT_CMP_GT), last) => {
                let zero = vec![0; last.len()];
                meaning.add_test(family, read_test(&value, &zero, last, operator == NFT_CMP_GT)?);
            }
            Expr::Range { value, first, last, negated } => {
                meaning.add_test(family, read_test(&value, first, last, negated)?);
            }
            Expr::Verdict(verdict) => meaning.opaque.push(Opaque::Verdict(verdict)),
            Expr::Plain(b"counter", _) => {}
            Expr::Plain(b"match", attrs) => meaning.add_match(family, &attrs)?,
            Expr::Plain(name @ (b"target" | b"limit" | b"log"), attrs) => {
                meaning.opaque.push(Opaque::Plain(name, attrs.0));
            }
            _ => return None,
        }
    }
    if let Some(userdata) = Attrs(body).get(NFTA_RULE_USERDATA) {
        let [NFTNL_UDATA_RULE_COMMENT, length, text @ ..] = userdata.data else { return None };
        if text.len() != usize::from(*length) {
            return None;
        }
        meaning.comments.push(text.strip_suffix(&[0])?);
    }
    Some(meaning)
}

fn read_test(value: &Value<'_>, low: &[u8], high: &[u8], is_negated: bool) -> Option<Test> {
    let (value, bitwise) = value.split();
    let (field, length) = match *value {
        Value::Payload(it) => (Field::Payload { base: it.base, offset: it.offset }, it.length),
        // Other keys, such as the random one, need not give the same value twice.
        Value::Meta(
            key @ (NFT_META_MARK | NFT_META_IIFNAME | NFT_META_OIFNAME | NFT_META_L4PROTO),
        ) => (Field::Meta(key), low.len()),
        _ => return None,
    };
    let mut test = Test::range(field, low, high, is_negated);
    if let Some(bitwise) = bitwise {
        test.mask = bitwise.is_mask().then_some(bitwise.mask)?.into();
    }
    [&test.mask, &test.low, &test.high].iter().all(|bytes| bytes.len() == length).then_some(test)
}

impl<'a> Meaning<'a> {
    fn add_test(&mut self, family: Family, mut test: Test) {
        let is_equality = test.low == test.high;
        // Both ports in one comparison. Negated, that is not the same as two comparisons.
        if test.field == transport(0) && test.mask == [0xff; 4] && is_equality && !test.is_negated {
            for (offset, port) in [0, 2].into_iter().zip(test.low.chunks(2)) {
                self.add_test(family, Test::range(transport(offset), port, port, false));
            }
            return;
        }
        // IPv6 has no such twin: its header names the next header, which may be an extension.
        if family == Family::Ipv4 && test.field == IPV4_PROTOCOL && test.mask == [0xff] {
            test.field = Field::Meta(NFT_META_L4PROTO);
        }
        while is_equality && test.mask.last() == Some(&0) && test.low.last() == Some(&0) {
            for bytes in [&mut test.mask, &mut test.low, &mut test.high] {
                bytes.pop();
            }
        }
        self.tests.insert((self.opaque.len(), test));
    }

    /// The layouts are `struct xt_mark_mtinfo1`, `struct xt_udp` and `struct xt_tcp`.
    fn add_match(&mut self, family: Family, attrs: &Attrs<'a>) -> Option<()> {
        let info = attrs.get(NFTA_MATCH_INFO)?;
        let (head, tail) = info.data.split_at_checked(8).unwrap_or_default();
        match (attrs.text(NFTA_MATCH_NAME)?, attrs.be32(NFTA_MATCH_REV)?, tail) {
            (b"comment", 0, _) => self.comments.push(info.text()),
            (b"mark", 1, &[invert @ (0 | 1), ..]) => {
                let (value, mask) = head.split_at(4);
                let mark = Field::Meta(NFT_META_MARK);
                self.add_test(family, Test::masked(mark, mask, value, invert == 1));
            }
            (b"udp", 0, &[inverted, ..]) => self.add_ports(family, head, inverted),
            // The zero is for no `--tcp-option`.
            (b"tcp", 0, &[0, mask, flags, inverted, ..]) => {
                let is_negated = inverted & XT_TCP_INV_FLAGS != 0;
                if mask != 0 || flags != 0 || is_negated {
                    let test = Test::masked(transport(13), &[mask], &[flags], is_negated);
                    self.add_test(family, test);
                }
                self.add_ports(family, head, inverted);
            }
            (name, revision, _) => {
                let used = xt::used_length(family, name, revision, info.data);
                self.opaque.push(Opaque::Match(name, revision, &info.data[..used]));
            }
        }
        Some(())
    }

    /// `ranges` has the source's and then the destination's, in the machine's byte order.
    fn add_ports(&mut self, family: Family, ranges: &[u8], inverted: u8) {
        for (side, &[a, b, c, d]) in (0..2).zip(ranges.as_chunks().0) {
            let [low, high] = [[a, b], [c, d]].map(|port| u16::from_ne_bytes(port).to_be_bytes());
            let is_negated = inverted >> side & 1 != 0;
            if is_negated || (low, high) != ([0; 2], [0xff; 2]) {
                self.add_test(family, Test::range(transport(2 * side), &low, &high, is_negated));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::nftables;
    use crate::kernel::testbed::{in_namespace, sh};
    use crate::model::key::Scope;
    use crate::rules::fixtures::feed;
    use crate::wire::netlink::attr::Put;

    /// No two of these mean the same. Most differ from their neighbour in one detail.
    const RULES: &str = "-p tcp
        ! -p tcp
        -p udp
        -p udp --dport 80
        -p tcp --dport 80
        -p tcp ! --dport 80
        -p tcp --sport 80
        -p tcp --sport 80 --dport 81
        -p tcp --sport 81 --dport 80
        -p tcp ! --sport 81 --dport 80
        -p tcp --dport 80:81
        -p tcp --dport :80
        -p tcp ! --dport :80
        -p tcp --dport 80:
        -p tcp --dport 80 --syn
        -p tcp --dport 80 ! --syn
        -p tcp --dport 80 --tcp-option 2
        -p tcp --dport 80 -m recent --set
        -p tcp -m recent --set -m tcp --dport 80
        -p sctp --dport 80
        -p tcp -m multiport --dports 80,81
        -p tcp -m multiport --dports 80,82
        -m mark --mark 0x4000
        -m mark --mark 0x4000/0x4000
        -m mark ! --mark 0x4000/0x4000
        -m mark --mark 0/0x4000
        -p tcp -s NET/8 -i eth0
        -p tcp -s NET/9 -i eth0
        -p tcp -s NET/16 -i eth0
        -p tcp -d NET/8 -i eth0
        -p tcp ! -s NET/8 -i eth0
        -p tcp -s NET/8 -i eth0+
        -p tcp -s NET/8 -o eth0
        -p tcp -m comment --comment one
        -p tcp -m comment --comment two
        -p tcp -m comment --comment one -m tcp --dport 80 -j RETURN
        -p tcp -m statistic --mode random --probability 0.3333333333
        -p tcp -m statistic --mode random --probability 0.5
        -p tcp -m recent --name a --rcheck --seconds 10800 --reap
        -p tcp -m conntrack --ctstate NEW
        -p tcp -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT
        -p tcp -m addrtype --dst-type LOCAL
        -p tcp -j ACCEPT
        -p tcp -j OTHER
        -p tcp -g OTHER
        -p tcp -j LOG --log-prefix one
        -p tcp -j LOG --log-prefix two
        -p tcp -j MARK --or-mark 0x4000
        -p tcp -j MARK --xor-mark 0x4000
        -p tcp -j MASQUERADE
        -p tcp -j MASQUERADE --random-fully
        -p tcp -j DNAT --to-destination POD:80
        -p tcp -j DNAT --to-destination POD:81";

    fn key(family: Family) -> Key {
        Scope::new(Backend::IptablesNft, family, "nat").key(Kind::Chain, "X")
    }

    fn chain(family: Family) -> Vec<Item> {
        nftables::read().unwrap()[&key(family)].items.clone()
    }

    /// [`RULES`] as this `xtables-nft-multi` writes them.
    fn written_by(program: &str, family: Family) -> Vec<Item> {
        let (tool, net, pod) = match family {
            Family::Ipv4 => ("iptables", "10.0.0.0", "10.0.0.1"),
            _ => ("ip6tables", "fd00::", "[fd00::1]"),
        };
        let rules: String = RULES.lines().map(|rule| format!("-A X {}\n", rule.trim())).collect();
        let rules = rules.replace("NET", net).replace("POD", pod);
        feed(
            &format!("{program} {tool}-restore"),
            &format!("*nat\n:X -\n:OTHER -\n{rules}COMMIT\n"),
        );
        chain(family)
    }

    #[track_caller]
    fn assert_only_twins_agree(family: Family, ours: &[Item], theirs: &[Item]) {
        assert_eq!([ours.len(), theirs.len()], [RULES.lines().count(); 2]);
        for (one, one_text) in ours.iter().zip(RULES.lines()) {
            assert!(read(family, &one.body).is_some(), "not read in full: {one_text}");
            for (other, other_text) in theirs.iter().zip(RULES.lines()) {
                let found = is_same(&key(family), one, other);
                assert_eq!(found, one_text == other_text, "{family:?}\n{one_text}\n{other_text}");
            }
        }
    }

    #[test]
    fn no_two_different_rules_are_the_same() {
        in_namespace(|| {
            for family in [Family::Ipv4, Family::Ipv6] {
                let rules = written_by("xtables-nft-multi", family);
                assert_only_twins_agree(family, &rules, &rules);
            }
        });
    }

    #[test]
    #[ignore = "needs the xtables-nft-multi of another release in NFMEND_OTHER_IPTABLES"]
    fn another_release_writes_rules_with_the_same_meaning() {
        let other = std::env::var("NFMEND_OTHER_IPTABLES").expect("NFMEND_OTHER_IPTABLES");
        in_namespace(|| {
            let mut encodings_differ = false;
            for family in [Family::Ipv4, Family::Ipv6] {
                let ours = written_by("xtables-nft-multi", family);
                let theirs = written_by(&other, family);
                assert_only_twins_agree(family, &ours, &theirs);
                encodings_differ |= ours.iter().zip(&theirs).any(|(a, b)| a.hash != b.hash);
            }
            assert!(encodings_differ, "{other} writes the same bytes, so this shows nothing");
        });
    }

    #[test]
    fn native_encodings_agree_only_where_they_do_the_same() {
        in_namespace(|| {
            let v4 = [
                ("-p tcp --dport 80", "ip protocol tcp th dport 80", true),
                ("! -p udp -j RETURN", "ip protocol != udp counter return", true),
                ("-i lo+ -s 10.0.0.0/8", "ip saddr & 255.0.0.0 == 10.0.0.0 iifname lo*", true),
                ("-m comment --comment a -j RETURN", "return comment a", true),
                ("-m comment --comment a -j RETURN", "return comment b", false),
                ("-m comment --comment a -j RETURN", "return", false),
                ("-p tcp --dport 80", "th dport 80", false),
                ("-p tcp", "ip protocol tcp meta mark set 1", false),
                ("-p tcp", "ip protocol tcp ct state new", false),
                ("-p tcp ! --sport 1", "ip protocol tcp @th,0,32 != 0x10000", false),
            ];
            let v6 = [("-p tcp", "meta l4proto tcp", true), ("-p tcp", "ip6 nexthdr tcp", false)];
            for (family, ip, cases) in [(Family::Ipv4, "ip", &v4[..]), (Family::Ipv6, "ip6", &v6)] {
                for (options, native, expected) in cases {
                    sh(&format!(
                        "nft flush ruleset; {ip}tables-nft -t nat -N X
                         {ip}tables-nft -t nat -A X {options}; nft 'add rule {ip} nat X {native}'"
                    ));
                    let rules = chain(family);
                    assert_ne!(rules[0].hash, rules[1].hash, "{native}");
                    assert_eq!(is_same(&key(family), &rules[0], &rules[1]), *expected, "{native}");
                }
            }
        });
    }

    /// `start` followed by an xtables match, as iptables 1.8.7 writes it.
    fn with_match(start: &Item, name: &str, revision: u32, info: &[u8]) -> Item {
        let mut body = Vec::new();
        body.put_with(NFTA_RULE_EXPRESSIONS, |out| {
            out.extend(Attrs(&start.body).inside(NFTA_RULE_EXPRESSIONS).0);
            out.put_with(NFTA_LIST_ELEM, |out| {
                out.put_text(NFTA_EXPR_NAME, b"match");
                out.put_with(NFTA_EXPR_DATA, |out| {
                    out.put_text(NFTA_MATCH_NAME, name.as_bytes());
                    out.put_be32(NFTA_MATCH_REV, revision);
                    out.put(NFTA_MATCH_INFO, info);
                });
            });
        });
        Item::rule(0, &body)
    }

    fn ports(ranges: [u16; 4], rest: &[u8]) -> Vec<u8> {
        [ranges.map(u16::to_ne_bytes).as_flattened(), rest].concat()
    }

    #[test]
    fn an_xtables_match_agrees_with_its_native_twin_alone() {
        let rules = in_namespace(|| written_by("xtables-nft-multi", Family::Ipv4));
        let (tcp, udp, bare) = (&rules[0], &rules[2], &Item::rule(0, &[]));
        let mark = [&0x4000u32.to_ne_bytes()[..], &0x4000u32.to_ne_bytes(), &[1]].concat();
        let to_80 = [0, u16::MAX, 80, 80];
        for (twin, old) in [
            ("-p udp --dport 80", with_match(udp, "udp", 0, &ports(to_80, &[0]))),
            ("-p tcp ! --dport 80", with_match(tcp, "tcp", 0, &ports(to_80, &[0, 0, 0, 2]))),
            ("-p tcp --dport 80 --syn", with_match(tcp, "tcp", 0, &ports(to_80, &[0, 23, 2, 0]))),
            (
                "-p tcp --sport 80 --dport 81",
                with_match(tcp, "tcp", 0, &ports([80, 80, 81, 81], &[0; 4])),
            ),
            ("-m mark ! --mark 0x4000/0x4000", with_match(bare, "mark", 1, &mark)),
        ] {
            for (rule, text) in rules.iter().zip(RULES.lines()) {
                assert_eq!(is_same(&key(Family::Ipv4), &old, rule), text.trim() == twin, "{text}");
            }
        }
    }
}
