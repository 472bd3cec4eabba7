//! Puts a changed config file in force.

use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::Signal;
use tokio::sync::watch;

use crate::channel::{Command, Commander};
use crate::config::reload::FileWatch;
use crate::config::{Config, Options, Settings};
use crate::report::metrics::Metrics;

pub struct Reloader {
    pub options: Options,
    pub running: Config,
    pub commander: Commander,
    pub metrics: Arc<Metrics>,
    pub settings: watch::Sender<Arc<Settings>>,
    /// Why the file is not wholly in force, for `status`.
    pub problem: watch::Sender<Option<String>>,
}

impl Reloader {
    pub async fn run(mut self, mut file: FileWatch, mut hangup: Signal) {
        loop {
            tokio::select! {
                () = file.changed() => {}
                _ = hangup.recv() => {}
            }
            let outcome = self.reload().await;
            let result = if outcome.is_ok() { "ok" } else { "error" };
            self.metrics.config_reloads.with_label_values(&[result]).inc();
            self.metrics.config_valid.set(outcome.is_ok().into());
            let problem = match outcome {
                Ok(fixed) if fixed.is_empty() => None,
                Ok(fixed) => Some(format!("restart nfmend to apply the new {}", fixed.join(", "))),
                Err(error) => Some(format!("the old config stays in force: {error:#}")),
            };
            if let Some(problem) = &problem {
                tracing::warn!("{problem}");
            }
            self.problem.send_replace(problem);
        }
    }

    /// Gives the keys that changed but need a restart.
    async fn reload(&mut self) -> anyhow::Result<Vec<&'static str>> {
        let mut config = self.options.load()?;
        let fixed = config.keep_fixed_keys(&self.running);
        if config != self.running {
            // What a failed `generate >config.toml` leaves must not end an audit or drop owners.
            let path = self.options.path();
            anyhow::ensure!(
                !path.metadata().is_ok_and(|about| about.len() == 0),
                "{} is empty; to go back to the defaults, leave a comment in it",
                path.display()
            );
            let settings = Arc::new(config.settings.clone());
            while !self.commander.send(Command::Reconfigure(settings.clone())) {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            self.settings.send_replace(settings);
            self.running = config;
        }
        tracing::info!(path = ?self.options.path(), "reloaded the config");
        Ok(fixed)
    }
}
