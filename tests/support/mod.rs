//! Throwaway Kubernetes nodes for the end-to-end tests and the benchmark.
//!
//! Commands run only through a [`Netns`], and a `Netns` is always a new namespace, so nothing
//! here can touch the machine's own rules. Namespaces have no names and every child has a
//! reaper, so even `kill -9` of a test leaves nothing behind.
//!
//! | variable | meaning |
//! | --- | --- |
//! | `NFMEND_BIN` | the binary under test |
//! | `K8S_BIN` | a directory with etcd, kube-apiserver and kube-proxy; else `PATH` |
//! | `KUBE_PROXY` | another kube-proxy binary |
//! | `NFMEND_TEST_SLOWDOWN` | multiplies every deadline, for emulated machines |

#![allow(dead_code, unused_imports, reason = "the tests and the benchmark each use a part")]

pub mod api;
pub mod api_server;
pub mod cluster;
pub mod daemon;
pub mod damage;
pub mod http;
pub mod netns;
pub mod node;
pub mod peer;
pub mod probe;
pub mod process;
pub mod proxy;
pub mod relay;
pub mod rules;
pub mod service;
pub mod traffic;
pub mod twin;
pub mod wait;

pub use cluster::Cluster;
pub use daemon::Daemon;
pub use http::Metrics;
pub use netns::Netns;
pub use node::{Iptables, NODE_NAME, NODE_PORT, Node, POD_PORT, V4, V6};
pub use peer::{Peer, PodNetwork};
pub use probe::Probe;
pub use process::{Output, Process, Resident, Signal};
pub use proxy::Mode;
pub use rules::Rules;
pub use service::Service;
pub use traffic::Reply;
pub use twin::Twin;
pub use wait::{eventually, holds_for, patience, wait_for, wait_until};
