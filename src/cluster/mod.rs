//! What the Kubernetes API wants on this node, and Events.
