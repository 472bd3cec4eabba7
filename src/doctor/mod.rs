//! What would stop nfmend from working on this node. It only reads.

mod kernel;
mod proxy;
mod services;
mod setup;
mod standby;

use serde::Serialize;

use crate::config::Options;
use crate::model::key::labelled;
use crate::report::journal;

labelled! {
    Level {
        Ok = "ok",
        /// nfmend works, but does less than it could.
        Warning = "warning",
        /// nfmend cannot start or cannot do what it is set up to do, or Services are broken.
        Problem = "problem",
    }
}

/// The result of one check, with the mend if it is not fine.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub level: Level,
    pub topic: &'static str,
    pub detail: String,
    pub mend: Option<String>,
}

/// Makes the findings on one subject; any that is not fine has to come with its mend.
#[derive(Clone, Copy)]
struct Topic(&'static str);

impl Topic {
    fn ok(self, detail: impl Into<String>) -> Finding {
        Finding { level: Level::Ok, topic: self.0, detail: detail.into(), mend: None }
    }

    fn warning(self, detail: impl Into<String>, mend: impl Into<String>) -> Finding {
        Finding { level: Level::Warning, mend: Some(mend.into()), ..self.ok(detail) }
    }

    fn problem(self, detail: impl Into<String>, mend: impl Into<String>) -> Finding {
        Finding { level: Level::Problem, ..self.warning(detail, mend) }
    }
}

/// Runs every check that this process has the privileges for.
pub fn examine(options: &Options) -> Vec<Finding> {
    let (config, on_config) = setup::config(options);
    let settings = &config.settings;
    let privileges = kernel::privileges();
    let can_read = privileges.level != Level::Problem;
    let mut findings = vec![privileges, on_config, setup::state_dir(settings)];
    // The daemon may have been started with flags that this command was not given.
    let (daemon, on_daemon) = setup::daemon(settings);
    findings.extend(on_daemon);
    if can_read {
        let (rules, on_reading) = kernel::rules();
        let usage = proxy::Usage::of(&rules);
        findings.extend(on_reading);
        let mode = daemon.as_ref().map(|daemon| daemon.standby_mode);
        let table = standby::ServiceTable::largest(&rules);
        let incidents = journal::read(&settings.state_dir).unwrap_or_default();
        let on_standby = standby::finding(
            mode.unwrap_or(settings.standby),
            table,
            kernel::has_owner_tables(),
            &incidents,
        );
        findings.extend([kernel::conntrack(), on_standby, kernel::attribution()]);
        findings.extend([proxy::back_ends(&usage), proxy::kube_proxy(&usage, settings)]);
        findings.extend(kernel::sysctls(usage.has_proxy()));
        findings.extend(services::unguarded(&rules, settings));
        let is_running = proxy::find(&settings.proxy_writers()).is_some();
        if usage.has_proxy() || is_running {
            let daemons = daemon.as_ref().and_then(|daemon| daemon.guard.services.clone());
            findings.extend(services::services(daemons, rules, settings, is_running));
            findings.extend(daemon.iter().flat_map(|it| services::probes(&it.guard.probes)));
            findings.push(services::resync(&usage, settings));
        }
    }
    findings.extend(setup::api(&config.api, daemon.and_then(|daemon| daemon.api)));
    findings
}
