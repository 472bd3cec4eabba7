//! What rules mean: decoding, rendering and following them. No I/O.
