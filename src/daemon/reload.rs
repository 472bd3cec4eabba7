//! Puts a changed config file in force.

use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::Signal;

use super::shared::Shared;
use crate::channel::Command;
use crate::config::Options;
use crate::config::reload::FileWatch;
use crate::model::lock;

/// Reloads at each change of the file and at each SIGHUP, until the daemon ends.
pub async fn follow(
    shared: Arc<Shared>,
    options: Options,
    mut file: FileWatch,
    mut hangup: Signal,
) {
    loop {
        tokio::select! {
            () = file.changed() => {}
            _ = hangup.recv() => {}
        }
        let outcome = reload(&shared, &options).await;
        let result = if outcome.is_ok() { "ok" } else { "error" };
        shared.metrics.config_reloads.with_label_values(&[result]).inc();
        shared.metrics.config_valid.set(outcome.is_ok().into());
        let problem = match outcome {
            Ok(fixed) if fixed.is_empty() => None,
            Ok(fixed) => Some(format!("restart nfmend to apply the new {}", fixed.join(", "))),
            Err(error) => Some(format!("the old config stays in force: {error:#}")),
        };
        if let Some(problem) = &problem {
            tracing::warn!(path = ?options.path(), %problem, "the config file is not wholly in force");
        }
        *lock(&shared.config_problem) = problem;
    }
}

/// Gives the keys that changed but need a restart.
async fn reload(shared: &Shared, options: &Options) -> anyhow::Result<Vec<&'static str>> {
    let (mut config, running) = (options.load()?, lock(&shared.config).clone());
    let (fixed, path) = (config.keep_fixed_keys(&running), options.path());
    if config != running {
        // What a failed `generate >config.toml` leaves must not end an audit or drop owners.
        anyhow::ensure!(
            !path.metadata().is_ok_and(|about| about.len() == 0),
            "{} is empty; to go back to the defaults, leave a comment in it",
            path.display()
        );
        let settings = Arc::new(config.settings.clone());
        while !shared.commander.send(Command::Reconfigure(settings.clone())) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        *lock(&shared.config) = config;
    }
    tracing::info!(?path, "reloaded the config");
    Ok(fixed)
}
