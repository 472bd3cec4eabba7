//! End-to-end tests: sysctls.
