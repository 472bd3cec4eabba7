//! The TOML config file.

use std::fs;
use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use toml::{Spanned, Value};

use super::error::{BadValue, FileError};
use super::{ApiAccess, Config, Settings, declared, duration};
use crate::model::redact;
use crate::model::status::StandbyMode;
use crate::model::traffic::ClientKind;
use crate::owners::kube_proxy::service_named;

pub const DEFAULT_PATH: &str = "/etc/nfmend/config.toml";
const MAX_BYTES: u64 = 1 << 20;
const MAX_MUST_WORK: usize = 16;
/// A shorter interval would keep a core busy.
const MIN_DURATION: Duration = Duration::from_millis(1);

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct File {
    state_dir: Option<PathBuf>,
    listen: Option<Spanned<String>>,
    audit: bool,
    standby: Option<Spanned<Value>>,
    kubeconfig: Option<PathBuf>,
    api_server: Option<Spanned<String>>,
    node_name: Option<Spanned<String>>,
    poll_interval: Option<Spanned<Value>>,
    reread_interval: Option<Spanned<Value>>,
    fast_poll_interval: Option<Spanned<Value>>,
    stand_down_after: Option<Spanned<Value>>,
    proxy_lag: Option<Spanned<Value>>,
    resync_command: Vec<String>,
    resync_interval: Option<Spanned<Value>>,
    restart_kube_proxy: Option<bool>,
    detect: Option<bool>,
    trace_from: Option<Vec<ClientKind>>,
    must_work: Option<Vec<Spanned<String>>>,
    sysctls: Option<Vec<Spanned<String>>>,
    owner: Vec<Spanned<declared::Entry>>,
}

/// A mistake, and its byte offset in the file.
pub(super) struct Fault {
    offset: usize,
    message: String,
}

impl Fault {
    pub(super) fn at<T>(place: &Spanned<T>, message: impl ToString) -> Self {
        Self { offset: place.span().start, message: message.to_string() }
    }
}

/// Reads a small file, and does not hang on a pipe.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Without the flag, opening a pipe would wait for its writer.
    let file = fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let mut bytes = Vec::new();
    if file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other("it is larger than 1 MiB; is this the right file?"));
    }
    Ok(bytes)
}

/// Relative paths in the file are taken from `folder`.
pub fn parse(bytes: &[u8], folder: &Path) -> Result<Config, FileError> {
    let text = decode(bytes);
    interpret(&text, folder).map_err(|Fault { offset, message }| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        FileError::new(line, &message)
    })
}

/// Undoes what editors on other systems do to a text file.
fn decode(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n").replace('\u{a0}', " ")
}

fn interpret(text: &str, folder: &Path) -> Result<Config, Fault> {
    let file: File = toml::from_str(text).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        Fault { offset, message: advise(error.message(), line_at(text, offset)) }
    })?;
    let usual = Settings::default();
    let path = |path: Option<PathBuf>| {
        path.filter(|path| !path.as_os_str().is_empty()).map(|path| folder.join(path))
    };
    let sysctls = file.sysctls.map(|names| names.iter().map(sysctl).collect());
    let settings = Settings {
        state_dir: path(file.state_dir).unwrap_or(usual.state_dir),
        listen: optional(&file.listen, listen)?.unwrap_or(usual.listen),
        audit: file.audit,
        standby: optional(&as_text(&file.standby), standby)?.unwrap_or(usual.standby),
        poll_interval: time(&file.poll_interval, usual.poll_interval)?,
        reread_interval: time(&file.reread_interval, usual.reread_interval)?,
        fast_poll_interval: time(&file.fast_poll_interval, usual.fast_poll_interval)?,
        stand_down_after: time(&file.stand_down_after, usual.stand_down_after)?,
        proxy_lag: time(&file.proxy_lag, usual.proxy_lag)?,
        resync_command: file.resync_command,
        resync_interval: time(&file.resync_interval, usual.resync_interval)?,
        restart_kube_proxy: file.restart_kube_proxy.unwrap_or(usual.restart_kube_proxy),
        trace_from: file.trace_from.unwrap_or(usual.trace_from),
        must_work: file.must_work.as_deref().map_or(Ok(usual.must_work), must_work)?,
        sysctls: sysctls.transpose()?.unwrap_or(usual.sysctls),
        detect: file.detect.unwrap_or(usual.detect),
        owners: declared::owners(&file.owner)?,
    };
    let api = ApiAccess {
        kubeconfig: path(file.kubeconfig),
        server: optional(&file.api_server, api_server)?,
        node_name: optional(&file.node_name, node_name)?,
    };
    Ok(Config { settings, api })
}

fn line_at(text: &str, offset: usize) -> &str {
    let index = text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
    text.lines().nth(index).unwrap_or_default()
}

/// Turns the parser's complaint into one that names the mend. It does not quote the line, which may
/// be part of a command with a token.
fn advise(message: &str, line: &str) -> String {
    if let Some(rest) = message.strip_prefix("unknown field `") {
        let (key, known) = rest.rsplit_once("`, expected ").unwrap_or((rest, ""));
        let top_level = toml::from_str::<File>(&format!("{key:?} = 0"))
            .map_or_else(|error| !error.message().starts_with("unknown field"), |_| true);
        if top_level {
            return format!("`{key}` is not a key of an owner; move it above the first [[owner]]");
        }
        let lower = key.to_lowercase();
        let likeness = |known: &&str| (strsim::jaro_winkler(&lower, known) * 1e6) as u32;
        let nearest = known.split('`').skip(1).step_by(2).max_by_key(likeness).unwrap_or_default();
        return format!("unknown key `{key}`; the nearest valid key is `{nearest}`");
    }
    if line.trim_start().starts_with("```") {
        return "this is a Markdown code fence; remove it".into();
    }
    let mend = if line.trim_start().starts_with("[owner") {
        "; start each owner with [[owner]]"
    } else if message.ends_with("expected a sequence") {
        "; write a list, as in [\"one\", \"two\"]"
    } else if message.ends_with("expected a boolean") {
        "; write true or false, without quotes"
    } else if line.contains(['“', '”', '‘', '’']) {
        "; use straight quotes"
    } else if line.split_once(':').is_some_and(|(key, _)| !key.contains(['=', '"'])) {
        "; the file is TOML, so write key = value"
    } else if line.split_once('=').is_some_and(|(_, value)| standby(value).is_ok())
        && line.trim_start().starts_with("standby")
    {
        "; write \"auto\" or \"on-demand\" in quotes, or true or false"
    } else if line.split_once('=').is_some_and(|(_, value)| duration::parse(value).is_ok()) {
        "; put the duration in quotes"
    } else {
        ""
    };
    let key = line.split_once('=').map(|(key, _)| key.trim()).filter(|key| is_key(key));
    let place = key.map(|key| format!(" in `{key}`")).unwrap_or_default();
    format!("{}{place}{mend}", without_value(message))
}

fn is_key(word: &str) -> bool {
    !word.is_empty() && word.chars().all(|c| c.is_ascii_lowercase() || c == '_')
}

/// serde quotes a value of the wrong type, as in `invalid type: string "x", expected a sequence`.
fn without_value(message: &str) -> String {
    match message.strip_prefix("invalid type: ").and_then(|rest| rest.rsplit_once(", expected ")) {
        Some((_, expected)) => format!("expected {expected}"),
        None => message.to_owned(),
    }
}

/// An empty string, which templates leave behind, counts as not set.
fn optional<T>(
    text: &Option<Spanned<String>>,
    parse: fn(&str) -> Result<T, BadValue>,
) -> Result<Option<T>, Fault> {
    let text = text.as_ref().filter(|text| !text.get_ref().trim().is_empty());
    text.map(|text| parse(text.get_ref()).map_err(|error| Fault::at(text, error))).transpose()
}

/// A value of any type, as it would be given to a flag.
fn as_text(value: &Option<Spanned<Value>>) -> Option<Spanned<String>> {
    let (span, value) = value.as_ref().map(|value| (value.span(), value.get_ref()))?;
    Some(Spanned::new(span, value.as_str().map_or_else(|| value.to_string(), str::to_owned)))
}

fn time(value: &Option<Spanned<Value>>, usual: Duration) -> Result<Duration, Fault> {
    let parsed = optional(&as_text(value), |text| match duration::parse(text)? {
        time if time >= MIN_DURATION => Ok(time),
        _ => Err(BadValue::new(text, "is too short; the least is \"1ms\"")),
    });
    Ok(parsed?.unwrap_or(usual))
}

fn must_work(names: &[Spanned<String>]) -> Result<Vec<String>, Fault> {
    let mut services = Vec::new();
    for text in names {
        let name = text.get_ref().trim().to_lowercase();
        if service_named(Some(&name), None).as_ref() != Some(&name) {
            let advice = "is not a Service's NAMESPACE/NAME, like \"kube-system/kube-dns\"";
            return Err(Fault::at(text, BadValue::new(&name, advice)));
        }
        if services.len() == MAX_MUST_WORK {
            let advice = "is one too many: every node probes them, so list at most 16";
            return Err(Fault::at(text, BadValue::new(&name, advice)));
        }
        services.push(name);
    }
    Ok(services)
}

fn sysctl(text: &Spanned<String>) -> Result<String, Fault> {
    let mut name = text.get_ref().trim().trim_start_matches("/proc/sys/").to_owned();
    if name.starts_with("net/") {
        // In dotted form, a slash stands for a dot in an interface's name.
        name = name.split('/').map(|part| part.replace('.', "/")).collect::<Vec<_>>().join(".");
    }
    let plain = |word: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_@".contains(c))
    };
    if name.starts_with("net.") && name.split(['.', '/']).all(plain) {
        return Ok(name);
    }
    Err(Fault::at(
        text,
        BadValue::new(&name, "is not a network sysctl like \"net.ipv4.ip_forward\""),
    ))
}

/// Takes `auto`, `on-demand`, and the same words for yes and no as the other flags.
pub fn standby(text: &str) -> Result<StandbyMode, BadValue> {
    match &*text.trim().to_lowercase().replace(['_', ' '], "-") {
        "auto" => Ok(StandbyMode::Auto),
        "on-demand" | "ondemand" => Ok(StandbyMode::OnDemand),
        "true" | "t" | "yes" | "y" | "on" | "1" => Ok(StandbyMode::KeptUp),
        "false" | "f" | "no" | "n" | "off" | "0" => Ok(StandbyMode::Never),
        _ => Err(BadValue::new(
            text,
            "is not a standby mode; write \"auto\" (kept up in the iptables modes), \
             \"on-demand\" (up from the damage until the repair), true (kept up) or false (never up)",
        )),
    }
}

/// Parses an address to listen on; `:PORT` means every IPv4 address.
pub fn listen(text: &str) -> Result<SocketAddr, BadValue> {
    let address = match text.trim().rsplit_once(':') {
        Some(("", port)) => format!("0.0.0.0:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        // A pod's IP, pasted in by Kubernetes, comes without brackets.
        Some((host, port)) if host.parse::<std::net::Ipv6Addr>().is_ok() => {
            format!("[{host}]:{port}")
        }
        _ => text.trim().to_owned(),
    };
    address.parse().map_err(|_| BadValue::new(text, "is not an address like \"127.0.0.1:10293\""))
}

/// Parses the API server's URL, which is HTTPS unless it says otherwise.
pub fn api_server(text: &str) -> Result<http::Uri, BadValue> {
    let url = text.trim();
    let url = if url.contains("://") { url.to_owned() } else { format!("https://{url}") };
    let usable = |url: &http::Uri| matches!(url.scheme_str(), Some("https" | "http"));
    let parsed = url.parse().ok().filter(usable);
    parsed.ok_or_else(|| {
        BadValue::new(&redact::url(&url), "is not a URL like \"https://10.0.0.10:6443\"")
    })
}

/// Lower-cased, as kubelet does with a host name.
pub fn node_name(text: &str) -> Result<String, BadValue> {
    let name = text.trim().to_lowercase();
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    if plain && (1..=253).contains(&name.len()) {
        return Ok(name);
    }
    Err(BadValue::new(text, "cannot name a Node; use the name that `kubectl get nodes` shows"))
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    if let Err(error) = parse(data, Path::new("/")) {
        let message = error.to_string();
        assert!(message.starts_with("line ") && !message.contains('\n'), "{message}");
    }
}

#[cfg(test)]
mod tests;
