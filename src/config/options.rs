//! The daemon's flags and environment, and how they override the file.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use clap::builder::BoolishValueParser;
use tracing::level_filters::LevelFilter;

use super::error::BadValue;
use super::{Settings, file};
use crate::model::status::StandbyMode;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub settings: Settings,
    pub api: ApiAccess,
}

/// How to reach the Kubernetes API.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ApiAccess {
    pub kubeconfig: Option<PathBuf>,
    pub server: Option<http::Uri>,
    pub node_name: Option<String>,
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    /// The config file [default: /etc/nfmend/config.toml, if it exists]
    #[arg(long, env = "NFMEND_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Serve /metrics, /healthz and /readyz here [default: 127.0.0.1:10293]
    #[arg(long, env = "NFMEND_LISTEN", value_name = "ADDR", value_parser = file::listen)]
    pub listen: Option<SocketAddr>,
    /// Check the rules against the Kubernetes API; in a pod, the default is its service account
    #[arg(long, env = "NFMEND_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// Reach the API here, instead of where the kubeconfig or the pod's environment says
    #[arg(long, env = "NFMEND_API_SERVER", value_name = "URL", value_parser = file::api_server)]
    #[arg(hide_env_values = true)]
    pub api_server: Option<http::Uri>,
    /// This node's name in the API [default: the host name]
    #[arg(long, env = "NODE_NAME", value_name = "NAME", value_parser = file::node_name)]
    pub node_name: Option<String>,
    /// Report drift, but repair nothing
    #[arg(long, env = "NFMEND_AUDIT", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(hide_possible_values = true)]
    pub audit: Option<bool>,
    /// When a copy of the Service rules is up to carry traffic: auto (always in the iptables modes,
    /// else on demand), on-demand (from the damage until the repair), true (always, and safe from
    /// `nft flush ruleset`; the flag alone means this) or false [default: auto]
    #[arg(long, env = "NFMEND_STANDBY", value_name = "MODE", value_parser = file::standby)]
    #[arg(num_args = 0..=1, default_missing_value = "true")]
    pub standby: Option<StandbyMode>,
    /// The least severe lines to log: error, warn, info or debug, which gives the reason for every
    /// decision [default: as RUST_LOG says, or info]
    #[arg(long, env = "NFMEND_LOG_LEVEL", value_name = "LEVEL", value_parser = log_level)]
    pub log_level: Option<LevelFilter>,
    /// Filled from the flag that all commands share.
    #[arg(from_global)]
    pub state_dir: Option<PathBuf>,
}

fn log_level(text: &str) -> Result<LevelFilter, BadValue> {
    let problem = "is not a log level; write error, warn, info or debug";
    text.trim().parse().map_err(|_| BadValue::new(text, problem))
}

impl Options {
    /// For a command that has none of these flags, but reads the config file.
    pub fn without_flags() -> Self {
        Self { config: std::env::var_os("NFMEND_CONFIG").map(PathBuf::from), ..Self::default() }
    }

    /// The config file, which may not exist.
    pub fn path(&self) -> &Path {
        self.config.as_deref().unwrap_or(Path::new(file::DEFAULT_PATH))
    }

    /// Only the default file may be missing.
    pub fn load(&self) -> anyhow::Result<Config> {
        let path = self.path();
        let bytes = match file::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound && self.config.is_none() => {
                Vec::new()
            }
            read => read.with_context(|| format!("cannot read the config {}", path.display()))?,
        };
        let config = file::parse(&bytes, path.parent().unwrap_or(path))
            .map_err(|error| anyhow!("{}, {error}", path.display()))?;
        Ok(self.over(config))
    }

    /// Lays the flags and the environment over the file's config.
    pub fn over(&self, Config { mut settings, api }: Config) -> Config {
        let flags = self.clone();
        settings.state_dir = flags.state_dir.unwrap_or(settings.state_dir);
        settings.listen = flags.listen.unwrap_or(settings.listen);
        settings.audit = flags.audit.unwrap_or(settings.audit);
        settings.standby = flags.standby.unwrap_or(settings.standby);
        let api = ApiAccess {
            kubeconfig: flags.kubeconfig.or(api.kubeconfig),
            server: flags.api_server.or(api.server),
            node_name: flags.node_name.or(api.node_name),
        };
        Config { settings, api }
    }
}

impl Config {
    /// Puts back the keys that only a restart can change, and names those that differed.
    pub fn keep_fixed_keys(&mut self, running: &Self) -> Vec<&'static str> {
        let keys = [
            ("state_dir", self.settings.state_dir != running.settings.state_dir),
            ("listen", self.settings.listen != running.settings.listen),
            ("kubeconfig", self.api.kubeconfig != running.api.kubeconfig),
            ("api_server", self.api.server != running.api.server),
            ("node_name", self.api.node_name != running.api.node_name),
        ];
        self.settings.state_dir.clone_from(&running.settings.state_dir);
        self.settings.listen = running.settings.listen;
        self.api.clone_from(&running.api);
        keys.into_iter().filter_map(|(key, differs)| differs.then_some(key)).collect()
    }
}
