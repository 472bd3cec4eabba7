//! nfmend restores a Kubernetes node's routing rules when something wipes or edits them.
//!
//! The command line is the interface. This library exists for the binary alone.

mod channel;
mod cli;
mod cluster;
mod cni;
mod config;
mod daemon;
mod doctor;
mod drill;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod guard;
mod kernel;
mod model;
mod owners;
mod report;
mod rules;
mod standby;
mod watch;
mod wire;

pub use cli::main;
#[cfg(fuzzing)]
pub use fuzz::TARGETS as FUZZ_TARGETS;
