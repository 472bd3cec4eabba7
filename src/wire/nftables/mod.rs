//! nf_tables objects, events and batches.

pub mod batch;
pub mod codec;
pub mod commit;
pub mod expr;
mod request;
pub mod uapi;
pub mod volatile;
