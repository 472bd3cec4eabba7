//! Names the pod at an address, from the results that the container runtime keeps of the CNI.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::Path;

use ipnet::IpNet;
use serde::Deserialize;

use crate::model::key::printable;

const RESULTS: &str = "/var/lib/cni/results";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Cached {
    cni_args: Vec<(String, String)>,
    result: Attached,
}

#[derive(Deserialize)]
struct Attached {
    ips: Vec<Assigned>,
}

#[derive(Deserialize)]
struct Assigned {
    address: IpNet,
}

/// The `namespace/name` of the last pod that was given an address.
pub fn name(address: IpAddr) -> Option<String> {
    pod_at(Path::new(RESULTS), address)
}

fn pod_at(results: &Path, address: IpAddr) -> Option<String> {
    let files = fs::read_dir(results).ok()?.flatten();
    let pods = files.filter_map(|file| {
        let cached: Cached = serde_json::from_slice(&fs::read(file.path()).ok()?).ok()?;
        cached.result.ips.iter().find(|it| it.address.addr() == address)?;
        Some((file.metadata().ok()?.modified().ok()?, BTreeMap::from_iter(cached.cni_args)))
    });
    let (_, args) = pods.max()?;
    let name = format!("{}/{}", args.get("K8S_POD_NAMESPACE")?, args.get("K8S_POD_NAME")?);
    Some(printable(name.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_found_by_its_address_among_other_files() {
        let results = tempfile::tempdir().unwrap();
        let cached = r#"{"kind":"cniCacheV1","containerId":"4f","ifName":"eth0",
            "cniArgs":[["K8S_POD_NAMESPACE","edge"],["K8S_POD_NAME","ingress-0"]],
            "result":{"cniVersion":"1.0.0","ips":[{"address":"10.244.0.7/24","interface":2}]}}"#;
        fs::write(results.path().join("net-4f-eth0"), cached).unwrap();
        fs::write(results.path().join("cut-short"), &cached[..40]).unwrap();
        let found =
            ["10.244.0.7", "10.244.0.8"].map(|it| pod_at(results.path(), it.parse().unwrap()));
        assert_eq!(found, [Some("edge/ingress-0".into()), None]);
    }
}
