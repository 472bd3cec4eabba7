//! Metrics, HTTP, logs, the incident journal and systemd.

pub mod clients;
mod gauges;
pub mod health;
pub mod http;
pub mod journal;
pub mod log;
mod log_filter;
pub mod metrics;
pub mod summary;
pub mod systemd;
mod writers;
