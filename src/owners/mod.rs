//! The owners that need no configuration.

pub mod cni;
mod detected;
pub mod kube_proxy;
pub mod kubelet;
pub mod neighbours;
pub mod observed;
pub mod processes;

pub use self::detected::pod_range_chains;
pub use self::kube_proxy::{CANARY, KUBE_PROXY, is_kube_proxys};
use crate::model::owner::{Claim, Owner};

/// Every owner, in order of precedence: built in, declared, detected. A declared owner with a
/// built-in one's name adds to it. One with a detected owner's name takes its place, unless it
/// claims nothing and so only adds writers or sets the mode.
pub fn all(sysctls: &[String], declared: &[Owner], detects: bool) -> Vec<Owner> {
    let mut owners = vec![kube_proxy::owner(sysctls), kubelet::owner(), cni::owner()];
    let mut detected: Vec<_> = detected::all().filter(|_| detects).collect();
    for declared in declared {
        let has_claims = !declared.claims.is_empty() || !declared.plain_rules.is_empty();
        detected.retain(|owner| owner.name != declared.name || !has_claims);
        match owners.iter_mut().chain(&mut detected).find(|owner| owner.name == declared.name) {
            Some(owner) => {
                owner.writers.extend_from_slice(&declared.writers);
                owner.claims.extend_from_slice(&declared.claims);
                owner.plain_rules.extend_from_slice(&declared.plain_rules);
                owner.mode = declared.mode.or(owner.mode);
                if !owner.profile.exact_names.is_empty() {
                    owner.profile.exact_names.extend_from_slice(&declared.claims);
                }
            }
            None if has_claims => owners.push(declared.clone()),
            None => {}
        }
    }
    owners.extend(detected);
    // kube-proxy writes KUBE-FIREWALL too, under whatever name it runs.
    if let [kube_proxy, kubelet, ..] = &mut owners[..] {
        kubelet.writers.extend_from_slice(&kube_proxy.writers);
    }
    owners
}

fn chains(names: &str) -> Vec<Claim> {
    names.split_whitespace().map(Claim::chains).collect()
}
