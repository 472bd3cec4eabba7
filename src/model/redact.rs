//! Keeps secrets out of every output. Names are shown, and values are not, since any of them may be
//! a password.
//!
//! Of a command line that leaves the program, its script, the names of its options, and a firewall
//! tool's rule.

use super::owner::is_shell;

pub const HIDDEN: &str = "***";
/// The kernel keeps this much of a process's name.
const MAX_NAME_BYTES: usize = 15;
const MAX_OPTION_BYTES: usize = 48;

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Whether the kernel would give `name` to a process that runs a file called `file`.
pub fn is_named(name: &str, file: &str) -> bool {
    !name.is_empty() && (file == name || name.len() == MAX_NAME_BYTES && file.starts_with(name))
}

fn among(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known == word)
}

/// Exact, because a program such as `iptables-exporter` may well take a token.
fn is_firewall_tool(program: &str) -> bool {
    const TOOLS: &str =
        "iptables ip6tables ebtables arptables xtables nft ipset ip ipvsadm sysctl conntrack";
    let mut parts = file_name(program).split('-');
    parts.next().is_some_and(|first| among(TOOLS, first))
        && parts.all(|part| among("legacy nft multi save restore", part))
}

/// Whether `program` runs scripts, which can give it any title.
pub fn is_interpreter(program: &str) -> bool {
    let unversioned = file_name(program).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
    among("python platform-python perl ruby node lua php tclsh", unversioned)
}

/// A login shell's name starts with a dash.
fn runs_shell(program: &str) -> bool {
    is_shell(file_name(program).trim_start_matches('-'))
}

/// The letters of `-eu`.
fn short_options(word: &str) -> Option<&str> {
    word.strip_prefix('-').filter(|rest| rest.bytes().all(|it| it.is_ascii_alphabetic()))
}

/// Whether `word` makes `program` take its code from an argument or from its input.
fn takes_code(program: &str, word: &str) -> bool {
    let letters = short_options(word).unwrap_or_default();
    if runs_shell(program) {
        return letters.contains(['c', 's']) || word.starts_with("--command");
    }
    let is_attached = ["-c", "-e", "-E", "--eval", "--print"].iter().any(|it| word.starts_with(it));
    is_interpreter(program)
        && (word == "-" || is_attached || letters.contains(['c', 'e', 'E', 'm', 'p', 'r']))
}

/// Which argument is the script that the process called `name` interprets.
pub fn script_index(name: &str, arguments: &[&str]) -> Option<usize> {
    let program = *arguments.first()?;
    let may_be_path = |word: &str| !word.contains("://") && !word.contains('=');
    // After `#!`, the kernel names the process after the script, which follows at most one option.
    if !is_named(name, file_name(program)) {
        let is_script = |word: &&str| may_be_path(word) && is_named(name, file_name(word));
        if let Some(at) = arguments.iter().skip(1).take(2).position(is_script) {
            return Some(at + 1);
        }
    }
    if !runs_shell(program) && !is_interpreter(program) {
        return None;
    }
    let mut previous = program;
    for (at, &word) in arguments.iter().enumerate().skip(1) {
        if takes_code(program, word) {
            return None;
        }
        let letters = short_options(previous).filter(|_| at > 1 && runs_shell(program));
        // As in `bash -o pipefail`.
        let is_setting = letters.is_some_and(|it| it.ends_with(['o', 'O']));
        if !word.starts_with(['-', '+']) && !is_setting {
            // After any other option, the word may be that option's value.
            let is_sure = at == 1 || letters.is_some() || word.starts_with(['/', '.']);
            return (is_sure && may_be_path(word)).then_some(at);
        }
        previous = word;
    }
    None
}

/// The arguments of the process called `name`, with every value hidden.
pub fn command(name: &str, arguments: &[&str]) -> Vec<String> {
    let Some((&first, rest)) = arguments.split_first() else { return Vec::new() };
    // A program that sets its title leaves its whole command line in the first argument.
    let arguments: Vec<_> = first.split(' ').chain(rest.iter().copied()).collect();
    let (program, script) = (arguments[0], script_index(name, &arguments));
    let mut shown = vec![if program.contains('=') { value(program) } else { url(program) }];
    let mut has_options = true;
    for (at, &word) in arguments.iter().enumerate().skip(1) {
        let is_own = script.is_none_or(|script| at < script);
        let is_subcommand = at == 1 && file_name(program) == "nfmend" && !word.starts_with('-');
        let (text, is_last) = if is_firewall_tool(program) {
            (url(word), precedes_secrets(program, word))
        } else if Some(at) == script || is_subcommand {
            (url(word), false)
        } else if !has_options {
            (HIDDEN.into(), false)
        } else if is_own && runs_shell(program) && short_options(word).is_some() {
            (word.into(), takes_code(program, word))
        } else {
            (value(word), word == "-c" || is_own && takes_code(program, word))
        };
        shown.push(text);
        has_options &= word != "--";
        if is_last && at + 1 < arguments.len() {
            shown.push(HIDDEN.into());
            break;
        }
    }
    shown
}

/// `ip` also runs other programs, and sets keys.
fn precedes_secrets(program: &str, word: &str) -> bool {
    file_name(program) == "ip" && among("e ex exe exec x xf xfr xfrm macsec key", word)
}

/// Keeps an option's or a variable's name, and nothing of any other word.
fn value(word: &str) -> String {
    let (name, assigned) = word.split_once('=').map_or((word, None), |(a, b)| (a, Some(b)));
    let is_spelt_with = |is_allowed: fn(u8) -> bool| {
        (1..=MAX_OPTION_BYTES).contains(&name.len()) && name.bytes().all(is_allowed)
    };
    if word.starts_with("--") {
        let is_option = is_spelt_with(|it| it.is_ascii_alphanumeric() || b"-_.".contains(&it));
        return match assigned {
            _ if !is_option => HIDDEN.into(),
            Some(_) => format!("{name}={HIDDEN}"),
            None => name.into(),
        };
    }
    match word.as_bytes() {
        [b'-'] | [b'-', b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9'] => word.into(),
        [b'-', letter, ..] if letter.is_ascii_alphabetic() => {
            format!("-{}{HIDDEN}", char::from(*letter))
        }
        // A key in base32 ends with `=`, and would pass for a name.
        _ if assigned.is_some_and(|it| !it.trim_matches('=').is_empty())
            && is_spelt_with(|it| it.is_ascii_uppercase() || it.is_ascii_digit() || it == b'_') =>
        {
            format!("{name}={HIDDEN}")
        }
        _ => HIDDEN.into(),
    }
}

/// Hides a URL's user, password and query.
pub fn url(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else { return word.into() };
    let rest =
        rest.rsplit_once('@').map_or_else(|| rest.into(), |(_, host)| format!("{HIDDEN}@{host}"));
    match rest.split_once('?') {
        Some((path, _)) => format!("{scheme}://{path}?{HIDDEN}"),
        None => format!("{scheme}://{rest}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `|` parts the arguments.
    const TABLE: &[(&str, &str, &str)] = &[
        (
            "agent",
            "agent|--token=S3|--user|S3|-pS3|-v|S3",
            "agent --token=*** --user *** -p*** -v ***",
        ),
        ("env", "env|KEY=S3|S3====|https://u:S3@h/", "env KEY=*** *** ***"),
        ("agent", "agent|--note|a --S3|--|--S3", "agent --note *** -- ***"),
        ("agent", "agent --token S3", "agent --token ***"),
        ("sh", "sh|-ec|mysql --S3|S3", "sh -ec ***"),
        ("su", "su|-c|--S3", "su -c ***"),
        ("sh", "sh|-s|S3", "sh -s ***"),
        ("bash", "bash|-eo|pipefail|/opt/job|-pS3|S3", "bash -eo *** /opt/job -p*** ***"),
        ("job", "/usr/bin/awk|-f|/opt/job|S3", "/usr/bin/awk -f /opt/job ***"),
        ("python3", "python3|-u|/opt/job.py|S3", "python3 -u /opt/job.py ***"),
        ("python3", "python3|-cS3|S3", "python3 -c*** ***"),
        ("perl", "perl|-le|/S3/", "perl -l*** ***"),
        ("node", "node|--token|S3|app.js", "node --token *** ***"),
        ("iptables", "/sbin/iptables|-t|nat|-F", "/sbin/iptables -t nat -F"),
        ("nft", "nft|comment https://u:S3@h/?S3", "nft comment https://***@h/?***"),
        ("ip", "ip|route|del|10.0.0.0/8", "ip route del 10.0.0.0/8"),
        ("ip", "ip|netns|exec|a|mysql|S3", "ip netns exec ***"),
        ("iptables-export", "iptables-exporter|S3", "iptables-exporter ***"),
        ("nfmend", "nfmend|wrap|--|job|S3", "nfmend wrap -- *** ***"),
    ];

    #[test]
    fn values_go_and_names_stay_however_often_it_is_done() {
        for (name, line, expected) in TABLE {
            let arguments: Vec<_> = line.split('|').collect();
            assert_eq!(command(name, &arguments).join(" "), *expected);
            let again: Vec<_> = expected.split(' ').collect();
            assert_eq!(command(name, &again).join(" "), *expected);
        }
    }

    #[test]
    fn odd_words_do_not_panic() {
        let words = ["", "-", "--", "=", "-é", "--é=", "://", "@", "sh", "ip", "-o", "é", " "];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let line: Vec<_> = (0..random.usize(..5)).flat_map(|_| random.choice(words)).collect();
            assert_eq!(command("é", &line).is_empty(), line.is_empty());
        }
    }
}
