//! A protected copy of the Service NAT rules.
