//! What would stop nfmend from working on this node.
