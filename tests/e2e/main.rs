//! End-to-end tests against the real kernel, the stock tools and a real kube-proxy.
//! They need root; `scripts/test` installs the rest.

#[path = "../support/mod.rs"]
mod support;

mod api;
mod attribution;
mod cli;
mod cni;
mod demo;
mod deploy;
mod doctor;
mod drill;
mod explain;
mod firewalls;
mod flows;
mod harness;
mod http;
mod ipvs;
mod legacy;
mod monitoring;
mod repair;
mod routes;
mod standby;
mod sysctls;
