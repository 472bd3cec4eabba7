//! End-to-end tests: drill.
