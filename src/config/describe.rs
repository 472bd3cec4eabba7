//! The settings in force, written as a config file without secrets.

use std::time::Duration;

use toml::{Table, Value};

use super::Config;
use crate::model::key::Kind;
use crate::model::owner::{Claim, Owner, Pattern};
use crate::model::redact;
use crate::model::status::StandbyMode;

pub fn describe(Config { settings, api }: &Config) -> String {
    let time = |time: Duration| Value::from(humantime::format_duration(time).to_string());
    let text = |text: Option<String>| Value::from(text.unwrap_or_default());
    let resync_command = Vec::from_iter(settings.resync_command.iter().map(String::as_str));
    let mut lines = assign([
        ("state_dir", settings.state_dir.display().to_string().into()),
        ("listen", settings.listen.to_string().into()),
        ("audit", settings.audit.into()),
        ("standby", standby(settings.standby)),
        ("kubeconfig", text(api.kubeconfig.as_ref().map(|path| path.display().to_string()))),
        ("api_server", text(api.server.as_ref().map(|url| redact::url(&url.to_string())))),
        ("node_name", text(api.node_name.clone())),
        ("poll_interval", time(settings.poll_interval)),
        ("reread_interval", time(settings.reread_interval)),
        ("fast_poll_interval", time(settings.fast_poll_interval)),
        ("stand_down_after", time(settings.stand_down_after)),
        ("proxy_lag", time(settings.proxy_lag)),
        ("resync_command", redact::command("", &resync_command).into()),
        ("resync_interval", time(settings.resync_interval)),
        ("restart_kube_proxy", settings.restart_kube_proxy.into()),
        ("trace_from", Vec::from_iter(settings.trace_from.iter().map(|it| it.label())).into()),
        ("must_work", settings.must_work.clone().into()),
        ("sysctls", settings.sysctls.clone().into()),
        ("detect", settings.detect.into()),
    ]);
    for declared in &settings.owners {
        lines.push("\n[[owner]]".into());
        lines.extend(owner(declared));
    }
    lines.join("\n")
}

fn standby(mode: StandbyMode) -> Value {
    match mode {
        StandbyMode::Never => false.into(),
        StandbyMode::Auto | StandbyMode::OnDemand => mode.label().into(),
        StandbyMode::KeptUp => true.into(),
    }
}

fn assign<const N: usize>(keys: [(&str, Value); N]) -> Vec<String> {
    keys.iter().map(|(key, value)| format!("{key} = {value}")).collect()
}

/// The keys of one `[[owner]]`.
pub fn owner(owner: &Owner) -> Vec<String> {
    let claims = |kind| {
        let mut values: Vec<_> =
            owner.claims.iter().filter(|claim| claim.kind == kind).map(claim).collect();
        // A table with one of iptables' names takes two claims.
        values.dedup();
        Value::Array(values)
    };
    let mut lines = assign([
        ("name", owner.name.clone().into()),
        ("writers", owner.writers.clone().into()),
        ("resident", owner.profile.resident.into()),
        ("chains", claims(Some(Kind::Chain))),
        ("rules", owner.plain_rules.clone().into()),
        ("tables", claims(None)),
        ("ipsets", claims(Some(Kind::Set))),
        ("routes", claims(Some(Kind::Route))),
        ("ip_rules", claims(Some(Kind::IpRule))),
    ]);
    lines.extend(owner.mode.into_iter().flat_map(|mode| assign([("mode", mode.label().into())])));
    lines
}

fn claim(claim: &Claim) -> Value {
    match (&claim.table, claim.family, &claim.name) {
        (Some(table), Some(family), _) => format!("{family} {table}").into(),
        (Some(table), None, _) => table.clone().into(),
        (None, _, Pattern::Hashed { prefix, .. }) => format!("{prefix}*").into(),
        (None, _, Pattern::NotBuiltIn) => "*".into(),
        (None, _, Pattern::Route { to, table }) => {
            let to = to.map(|prefix| ("to".to_owned(), prefix.to_string().into()));
            let table = table.map(|number| ("table".to_owned(), number.into()));
            Value::Table(to.into_iter().chain(table).collect())
        }
        (None, _, Pattern::Glob(name)) => match name.parse::<i64>() {
            Ok(number) if claim.kind == Some(Kind::IpRule) => {
                Value::Table(Table::from_iter([("priority".into(), number.into())]))
            }
            _ => name.clone().into(),
        },
    }
}
