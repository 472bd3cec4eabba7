//! End-to-end tests: ipvs.
