//! Damage done on purpose: drills on a real node, and the demo on a throwaway one.

pub mod demo;
pub mod probe;
pub mod timeline;
mod tools;
