//! The driver of stores that are read whole.
