//! End-to-end tests against the real kernel, the stock tools and a real kube-proxy.
//! They need root; `scripts/test` installs the rest.

#[path = "../support/mod.rs"]
mod support;

mod accept;
mod api;
mod api_repairs;
mod attribution;
mod brakes;
mod busy;
mod cli;
mod cni;
mod control;
mod demo;
mod deploy;
mod detected;
mod doctor;
mod drill;
mod evidence;
mod explain;
mod firewalls;
mod flows;
mod foreign;
mod forensics;
mod harness;
mod heal;
mod holdoff;
mod http;
mod ipvs;
mod legacy;
mod lifecycle;
mod monitoring;
mod names;
mod node;
mod on_demand;
mod operations;
mod owners;
mod pinned;
mod races;
mod restarts;
mod routes;
mod runbooks;
mod scenario;
mod services;
mod soak;
mod standby;
mod sysctls;
mod teardown;
mod tracer;
mod twins;
mod unguarded;
mod upgrade;
mod wrap;
