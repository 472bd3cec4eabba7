//! End-to-end tests: standby.
