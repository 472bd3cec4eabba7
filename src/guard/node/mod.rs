//! Decisions about the whole node, which no one store's guard can make. Each part owns its fields.

pub mod impact;
pub mod proxy_view;
pub mod service_health;
pub mod trace_pace;
