//! Metrics, HTTP, logs, the incident journal and systemd.

pub mod clients;
pub mod downtime;
mod gauges;
pub mod health;
pub mod http;
pub mod journal;
pub mod log;
mod log_filter;
pub mod metrics;
mod series;
pub mod summary;
pub mod systemd;
mod writers;
