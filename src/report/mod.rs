//! Metrics, HTTP, logs, the incident journal and systemd.
