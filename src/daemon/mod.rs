//! The process around the guard loop: start-up, signals, the control socket.

pub mod link;
