//! The names by which the commands find their way in kube-proxy's rules.
