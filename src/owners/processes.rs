//! How the built-in owners show among the node's processes and sockets.
