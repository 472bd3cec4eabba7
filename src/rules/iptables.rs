//! Rules in the syntax of `iptables-save`.

use std::net::SocketAddr;

use super::ir::{self, Action, CERTAIN, Condition, Rule, Side, Step, Test, Verdict};
use super::placeholder;
use crate::model::key::Name;
use crate::model::object::Item;

/// The `rule` that was decoded from `item`, with a hash if its text leaves something out.
pub fn show_item(chain: &Name, rule: &Rule, item: &Item) -> String {
    let text = show_rule(chain, rule);
    if rule.steps.is_empty() || rule.steps.iter().any(has_placeholder) {
        format!("{text} {}", placeholder::hash(item))
    } else {
        text
    }
}

fn has_placeholder(step: &Step) -> bool {
    match step {
        Step::If(condition) => matches!(
            condition.test,
            Test::Link(..)
                | Test::Family(_)
                | Test::Member(_)
                | Test::CtMark { .. }
                | Test::TcpFlags { .. }
                | Test::All(..)
                | Test::Unknown(_)
        ),
        // An IPv6 address in brackets is followed by its port.
        Step::Remark(text) | Step::Do(Action::OtherNat(text)) => text.ends_with(']'),
        Step::Do(action) => matches!(
            action,
            Action::Unknown(_)
                | Action::CtMark { .. }
                | Action::VerdictMap(_)
                | Action::DnatMap(_)
                | Action::Remember
        ),
        Step::Module(_) | Step::Comment(_) => false,
    }
}

/// `-A CHAIN …`
pub fn show_rule(chain: &Name, rule: &Rule) -> String {
    let mut words = vec![format!("-A {chain}")];
    let mut head: Vec<_> = rule.conditions().filter_map(|c| Some((rank(&c.test)?, c))).collect();
    head.sort_by_key(|(rank, _)| *rank);
    words.extend(head.iter().map(|(_, condition)| show_condition(condition, "")));

    let protocol = rule.conditions().find_map(|condition| match condition.test {
        Test::Protocol(number) => Some(ir::protocol_name(number)),
        _ => None,
    });
    let protocol = protocol.as_deref().unwrap_or("[transport]");
    let mut module = "";
    for step in &rule.steps {
        match step {
            Step::Module(name) => {
                module = name;
                words.push(format!("-m {name}"));
            }
            Step::Comment(text) => {
                module = "comment";
                words.push(format!("-m comment --comment {}", quoted(text)));
            }
            Step::If(condition) if rank(&condition.test).is_none() => {
                // Native expressions stand for a match without naming it.
                let needed = match &condition.test {
                    Test::Port(_, ranges) if ranges.len() > 1 => "multiport",
                    Test::Port(..) if module != "multiport" => protocol,
                    Test::Mark { .. } => "mark",
                    _ => module,
                };
                if needed != module {
                    module = needed;
                    words.push(format!("-m {module}"));
                }
                words.push(show_condition(condition, module));
            }
            Step::Remark(text) if text != "counter" => words.push(text.clone()),
            Step::Do(action) => words.extend(show_action(action)),
            Step::If(_) | Step::Remark(_) => {}
        }
    }
    words.join(" ")
}

/// Where a test goes among those that need no module, which are printed first.
fn rank(test: &Test) -> Option<u8> {
    match test {
        Test::Address(side, _) => Some(*side as u8),
        Test::Interface { side, .. } => Some(2 + *side as u8),
        Test::Protocol(_) => Some(4),
        _ => None,
    }
}

pub fn show_condition(condition: &Condition, module: &str) -> String {
    let by = |side: &Side, source, destination| match side {
        Side::Source => source,
        Side::Destination => destination,
    };
    let not = if condition.negated { "! " } else { "" };
    let text = match &condition.test {
        Test::Address(side, nets) => {
            let nets: Vec<_> = nets.iter().map(ToString::to_string).collect();
            format!("{} {}", by(side, "-s", "-d"), nets.join(","))
        }
        Test::Protocol(number) => format!("-p {}", ir::protocol_name(*number)),
        Test::Interface { side, name, prefix } => {
            format!("{} {name}{}", by(side, "-i", "-o"), if *prefix { "+" } else { "" })
        }
        Test::Port(side, ranges) => {
            let range = |&(low, high): &(u16, u16)| {
                if low == high { low.to_string() } else { format!("{low}:{high}") }
            };
            let ranges: Vec<_> = ranges.iter().map(range).collect();
            let plural = if module == "multiport" { "s" } else { "" };
            format!("{}{plural} {}", by(side, "--sport", "--dport"), ranges.join(","))
        }
        Test::Mark { value, mask: u32::MAX } => format!("--mark {value:#x}"),
        Test::Mark { value, mask } => format!("--mark {value:#x}/{mask:#x}"),
        Test::AddressType(side, types) => {
            format!("{} {}", by(side, "--src-type", "--dst-type"), ir::address_types(*types))
        }
        Test::State(states) => {
            let option = if module == "state" { "--state" } else { "--ctstate" };
            format!("{option} {}", ir::bit_names(*states, &ir::STATES))
        }
        Test::Chance(chance) => {
            let probability = f64::from(*chance) / f64::from(CERTAIN);
            return format!("--mode random {not}--probability {probability:.11}");
        }
        Test::Recent { options: text, .. } | Test::Other(text) => text.clone(),
        Test::Ipset { index, sides } => format!("--match-set [ipset {index}] {sides}"),
        Test::Link(..) | Test::Family(_) => "[meta]".into(),
        Test::Member(_) => "[lookup]".into(),
        Test::CtMark { .. } => return "[connmark options]".into(),
        Test::TcpFlags { .. } => return "[payload cmp]".into(),
        Test::Unknown(name) | Test::All(name, _) => format!("[{name}]"),
    };
    format!("{not}{text}")
}

fn show_action(action: &Action) -> Option<String> {
    let target = match action {
        Action::Verdict(Verdict::Continue) => return None,
        Action::Verdict(Verdict::Goto(chain)) => return Some(format!("-g {chain}")),
        Action::Verdict(Verdict::Jump(chain)) => chain.to_string(),
        Action::Verdict(Verdict::Accept) => "ACCEPT".into(),
        Action::Verdict(Verdict::Drop) => "DROP".into(),
        Action::Verdict(Verdict::Return) => "RETURN".into(),
        Action::Mark { keep, flip } => format!("MARK --set-xmark {flip:#x}/{:#x}", !keep),
        Action::Dnat { address, port, flags } => {
            let to = port.map(|port| SocketAddr::new(*address, port).to_string());
            let to = to.unwrap_or_else(|| address.to_string());
            format!("DNAT --to-destination {to}{}", nat_flags(*flags))
        }
        Action::Masquerade { flags } => format!("MASQUERADE{}", nat_flags(*flags)),
        Action::Reject(answer) if answer.is_empty() => "REJECT".into(),
        Action::Reject(answer) => format!("REJECT --reject-with {answer}"),
        Action::CtMark { .. } => "CONNMARK [options]".into(),
        Action::Notrack => "NOTRACK".into(),
        Action::OtherNat(text) => text.clone(),
        Action::Unknown(name) => format!("{name} [options]"),
        Action::VerdictMap(_) | Action::DnatMap(_) => return Some("[map]".into()),
        Action::Remember => return Some("[dynset]".into()),
    };
    Some(format!("-j {target}"))
}

pub(super) fn nat_flags(flags: u32) -> String {
    let names = [
        (ir::NAT_RANDOM, " --random"),
        (ir::NAT_RANDOM_FULLY, " --random-fully"),
        (ir::NAT_PERSISTENT, " --persistent"),
    ];
    names.iter().filter(|(bit, _)| flags & bit != 0).map(|(_, name)| *name).collect()
}

fn quoted(text: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '_' | '-');
    if !text.is_empty() && text.chars().all(plain) {
        return text.into();
    }
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\'', "\\'"))
}
