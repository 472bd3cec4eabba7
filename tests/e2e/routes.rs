//! End-to-end tests: routes.
