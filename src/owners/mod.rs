//! The owners that need no configuration.

pub mod cni;
pub mod kube_proxy;
pub mod kubelet;
pub mod neighbours;

pub mod processes;

pub use self::kube_proxy::{CANARY, KUBE_PROXY, is_kube_proxys};
use crate::model::owner::{Claim, Owner};

/// Every owner, in order of precedence. A declared owner with a built-in one's name adds its
/// writers and claims to it.
pub fn all(sysctls: &[String], declared: &[Owner]) -> Vec<Owner> {
    let mut owners = vec![kube_proxy::owner(sysctls), kubelet::owner(), cni::owner()];
    for declared in declared {
        match owners.iter_mut().find(|owner| owner.name == declared.name) {
            Some(owner) => {
                owner.writers.extend_from_slice(&declared.writers);
                owner.claims.extend_from_slice(&declared.claims);
                if !owner.profile.exact_names.is_empty() {
                    owner.profile.exact_names.extend_from_slice(&declared.claims);
                }
            }
            None => owners.push(declared.clone()),
        }
    }
    // kube-proxy writes KUBE-FIREWALL too, under whatever name it runs.
    if let [kube_proxy, kubelet, ..] = &mut owners[..] {
        kubelet.writers.extend_from_slice(&kube_proxy.writers);
    }
    owners
}

fn chains(names: &str) -> Vec<Claim> {
    names.split_whitespace().map(Claim::chains).collect()
}
