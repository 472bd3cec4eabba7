//! Every decision. No I/O and no clock.
