//! End-to-end tests: cni.
