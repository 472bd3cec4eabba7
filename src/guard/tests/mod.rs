//! The guard against a fake kernel and a fake kube-proxy.

mod api;
mod digest;
mod impact;
mod kernel;
mod model;
mod promises;
mod proxy;
mod reasons;
mod scenes;
mod watcher;
mod world;
