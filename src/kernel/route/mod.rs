//! Routes, ip rules and addresses.
