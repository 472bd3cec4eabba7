//! End-to-end tests: attribution.
