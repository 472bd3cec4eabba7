//! What rules mean: reading them, printing them and following them to the pods. No I/O.

pub mod dialect;
pub mod iptables;
pub mod ir;
pub mod xt;
