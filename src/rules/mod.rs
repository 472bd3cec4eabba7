//! What rules mean: reading them, printing them and following them to the pods. No I/O.

pub mod dialect;
pub mod doors;
pub mod iptables;
pub mod ir;
pub mod nft;
mod routes;
pub mod sets;
pub mod view;
mod without;
pub mod xt;

pub use nft::NftLens;
pub use routes::{is_host_port, routes};
pub use without::without;
