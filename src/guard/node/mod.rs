//! Decisions about the whole node, which no one store's guard can make. Each part owns its fields.

pub mod baseline;
pub mod comparison;
pub mod impact;
pub mod mismatches;
pub mod outages;
pub mod path_cache;
pub mod probes;
pub mod proxy_view;
pub mod resync;
pub mod service_health;
pub mod trace_pace;
pub mod verdict;
