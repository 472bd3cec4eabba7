//! End-to-end tests: firewalls.
