//! End-to-end tests: legacy.
