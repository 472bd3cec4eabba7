//! Damage done on purpose: drills on a real node, and the demo on a throwaway one.
//!
//! A drill is three processes. The one that the user started probes and reports. Its keeper, which
//! outlives it, has the third do the damage, and afterwards puts back whatever nobody else has.

mod blow;
pub mod demo;
mod hazard;
pub mod keeper;
mod node;
mod peer;
mod probe;
pub mod prompt;
pub mod report;
pub mod rounds;
pub mod scenario;
mod timeline;
mod tools;
mod undo;
