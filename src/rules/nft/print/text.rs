//! Names, strings, flags and durations. Outside text that could pass for other text is refused.

use crate::model::key::printable;
use crate::rules::ir::Verdict;
use crate::rules::nft::show::show_verdict;
use crate::wire::nftables::uapi::NFTNL_UDATA_RULE_COMMENT;

/// Text that `printable` leaves as it is, and that cannot end its quotes.
fn plain(bytes: &[u8]) -> Option<String> {
    let text = printable(bytes);
    (text.as_bytes() == bytes && !text.contains('"')).then_some(text)
}

pub fn quoted(bytes: &[u8]) -> Option<String> {
    Some(format!("\"{}\"", plain(bytes)?))
}

/// The name of a chain or a set, which has no quotes.
pub fn name(bytes: &[u8]) -> Option<String> {
    plain(bytes).filter(|name| !name.is_empty() && !name.contains(' '))
}

pub fn verdict(verdict: &Verdict) -> Option<String> {
    if let Verdict::Jump(chain) | Verdict::Goto(chain) = verdict {
        name(chain.as_bytes())?;
    }
    Some(show_verdict(verdict))
}

/// The user data of a rule or an element, if it is a comment and nothing else.
pub fn comment(userdata: &[u8]) -> Option<String> {
    match userdata {
        [NFTNL_UDATA_RULE_COMMENT, length, text @ .., 0]
            if usize::from(*length) == text.len() + 1 =>
        {
            Some(format!("comment {}", quoted(text)?))
        }
        _ => None,
    }
}

/// The names of the bits, if all have one.
pub fn flags(bits: u32, names: &[(u32, &'static str)]) -> Option<Vec<&'static str>> {
    let known = names.iter().fold(0, |known, (bit, _)| known | bit);
    let set = names.iter().filter(|(bit, _)| bits & bit != 0);
    (bits & !known == 0).then(|| set.map(|(_, name)| *name).collect())
}

pub fn duration(mut millis: u64) -> String {
    let mut text = String::new();
    for (unit, length) in
        [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)]
    {
        if millis >= length {
            text += &format!("{}{unit}", millis / length);
            millis %= length;
        }
    }
    text
}

/// An amount in the largest unit that divides it.
pub fn bytes(count: u64) -> String {
    let units = [("mbytes", 1 << 20), ("kbytes", 1 << 10)];
    let unit = units.into_iter().find(|(_, size)| count != 0 && count.is_multiple_of(*size));
    let (name, size) = unit.unwrap_or(("bytes", 1));
    format!("{} {name}", count / size)
}
