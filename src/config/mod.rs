//! The config file, the flags and the built-in owners.

pub mod builtin;
mod settings;

pub use settings::Settings;
