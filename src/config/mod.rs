//! The config file, the flags and the built-in owners.

mod declared;
mod describe;
pub mod duration;
mod error;
pub mod file;
mod options;
pub mod reload;
mod settings;

pub use describe::{describe, owner as describe_owner};
pub use options::{ApiAccess, Config, Options};
pub use settings::Settings;
