//! Decides whose a write is when several programs may have made it.
