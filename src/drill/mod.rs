//! Damage done on purpose: drills on a real node, and the demo on a throwaway one.
//!
//! A drill is three processes. The one that the user started probes and reports. Its rollback
//! helper, which outlives it, has the third do the damage, and afterwards puts back whatever nobody
//! else has.

mod call;
pub mod demo;
mod fault;
mod nft_calls;
mod node;
mod peer;
mod preflight;
mod probe;
pub mod prompt;
pub mod report;
pub mod rollback_helper;
pub mod rounds;
pub mod scenario;
mod script;
mod timeline;
mod tools;
mod undo;
