//! End-to-end tests: flows.
