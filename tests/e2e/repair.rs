//! End-to-end tests: repair.
