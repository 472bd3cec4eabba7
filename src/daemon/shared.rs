//! What the control socket, config reloads and reports all work with.

use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use super::records::Records;
use crate::channel::{Commander, Heartbeat};
use crate::cluster::ApiWatcher;
use crate::config::{Config, Settings};
use crate::model::lock;
use crate::model::status::Status;
use crate::report::metrics::Metrics;

pub struct Shared {
    pub commander: Commander,
    pub metrics: Arc<Metrics>,
    pub api_watcher: Option<ApiWatcher>,
    pub records: Records,
    /// `None` until the guard loop has first read the kernel.
    pub status: watch::Receiver<Option<Status>>,
    pub heartbeat: Arc<Heartbeat>,
    pub config: Mutex<Config>,
    /// Why the config file is not wholly in force.
    pub config_problem: Mutex<Option<String>>,
    /// Why the state directory cannot be written.
    pub disk_problem: Mutex<Option<String>>,
}

impl Shared {
    /// The settings in force.
    pub fn settings(&self) -> Settings {
        lock(&self.config).settings.clone()
    }
}
