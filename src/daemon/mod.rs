//! The process around the guard loop: start-up, signals, the control socket.

pub mod control;
pub mod lock;
mod panic;
mod pause;
mod records;
mod reload;
mod reports;
mod resync;
mod run;
mod shared;

pub use run::run;
