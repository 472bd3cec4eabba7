//! The few fields of Services, EndpointSlices and Nodes that decide where traffic goes.

use std::net::{IpAddr, Ipv4Addr};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use crate::model::service::Protocol;

/// The API writes an empty list as `null` in places.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

/// `None` where the text is no address, as in a headless Service or a slice of DNS names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "String")]
pub struct Ip(pub Option<IpAddr>);

impl From<String> for Ip {
    fn from(text: String) -> Self {
        // Kubernetes reads 010.0.0.1 as decimal, where Rust refuses it.
        let padded = || {
            let octets: Option<Vec<u8>> = text.split('.').map(|part| part.parse().ok()).collect();
            Some(Ipv4Addr::from(<[u8; 4]>::try_from(octets?).ok()?).into())
        };
        Self(text.parse::<IpAddr>().ok().map(|ip| ip.to_canonical()).or_else(padded))
    }
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub resource_version: String,
    #[serde(rename = "continue")]
    pub next_page: String,
    pub labels: Labels,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
pub struct Labels {
    #[serde(rename = "kubernetes.io/service-name")]
    pub service: Option<String>,
    #[serde(rename = "topology.kubernetes.io/zone")]
    pub zone: Option<String>,
    #[serde(rename = "service.kubernetes.io/headless")]
    pub headless: Option<String>,
    #[serde(rename = "service.kubernetes.io/service-proxy-name")]
    pub proxy_name: Option<String>,
}

impl Labels {
    /// kube-proxy up to 1.34 ignores Services and slices with either label. Later ones ignore only
    /// Services for another proxy and headless slices, which nfmend does not list.
    pub fn may_be_ignored(&self) -> bool {
        self.headless.is_some() || self.proxy_name.is_some()
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Service {
    pub metadata: Metadata,
    /// Set from `Labels::may_be_ignored`.
    #[serde(skip)]
    pub may_be_ignored: bool,
    pub spec: ServiceSpec,
    pub status: ServiceStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    #[serde(rename = "clusterIP")]
    pub cluster_ip: Ip,
    #[serde(rename = "clusterIPs")]
    pub cluster_ips: Box<[Ip]>,
    #[serde(rename = "externalIPs")]
    pub external_ips: Box<[Ip]>,
    pub ports: Box<[Port]>,
    pub internal_traffic_policy: Policy,
    pub external_traffic_policy: Policy,
    pub health_check_node_port: i64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum Policy {
    Local,
    #[default]
    #[serde(other)]
    Cluster,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub name: Box<str>,
    protocol: Transport,
    /// Wider than a port, because the API does not check a slice's.
    pub port: i64,
    pub node_port: i64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum Transport {
    #[default]
    Tcp,
    Udp,
    Sctp,
    #[serde(other)]
    Other,
}

impl Port {
    pub fn protocol(&self) -> Option<Protocol> {
        match self.protocol {
            Transport::Tcp => Some(Protocol::Tcp),
            Transport::Udp => Some(Protocol::Udp),
            Transport::Sctp => Some(Protocol::Sctp),
            Transport::Other => None,
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceStatus {
    pub load_balancer: LoadBalancer,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct LoadBalancer {
    pub ingress: Box<[Ingress]>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Ingress {
    pub ip: Ip,
    pub ip_mode: Option<Box<str>>,
}

/// An EndpointSlice.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Slice {
    pub metadata: Metadata,
    /// Set from `Labels::may_be_ignored`.
    #[serde(skip)]
    pub may_be_ignored: bool,
    pub address_type: AddressType,
    #[serde(deserialize_with = "or_default")]
    pub ports: Box<[Port]>,
    #[serde(deserialize_with = "or_default")]
    pub endpoints: Box<[Endpoint]>,
}

/// kube-proxy skips a slice of DNS names, even of names that look like addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub enum AddressType {
    #[default]
    #[serde(rename = "IPv4", alias = "IPv6")]
    Ip,
    #[serde(other)]
    Other,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Endpoint {
    /// kube-proxy uses only the first.
    #[serde(rename = "addresses", deserialize_with = "first")]
    pub address: Ip,
    pub conditions: Conditions,
    pub node_name: Option<Box<str>>,
    pub hints: Option<Box<Hints>>,
}

fn first<'de, D: Deserializer<'de>>(from: D) -> Result<Ip, D::Error> {
    Ok(or_default::<D, Vec<Ip>>(from)?.first().copied().unwrap_or_default())
}

#[derive(Debug, Default, Deserialize)]
pub struct Conditions {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hints {
    pub for_zones: Box<[Named]>,
    pub for_nodes: Box<[Named]>,
}

#[derive(Debug, Deserialize)]
pub struct Named {
    pub name: Box<str>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Metadata,
    pub status: NodeStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub conditions: Vec<NodeCondition>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeCondition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
}

/// One page of a list.
#[derive(Deserialize)]
#[serde(bound = "T: DeserializeOwned")]
pub struct Page<T> {
    pub metadata: Metadata,
    #[serde(default = "Vec::new", deserialize_with = "or_default")]
    pub items: Vec<T>,
}

/// One line of a watch.
#[derive(Debug)]
pub enum Change<T> {
    Put(T),
    Removed(T),
    Bookmark(Metadata),
    Failed(ApiError),
}

/// The API server's account of a failed request.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ApiError {
    pub code: u16,
    pub message: String,
}

/// Decodes one line of a watch.
pub fn change<T: DeserializeOwned>(line: &[u8]) -> serde_json::Result<Change<T>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "UPPERCASE")]
    enum Kind {
        Added,
        Modified,
        Deleted,
        Bookmark,
        Error,
    }
    #[derive(Deserialize)]
    struct Head {
        r#type: Kind,
    }
    #[derive(Deserialize)]
    struct Body<T> {
        object: T,
    }
    // Two passes, since a tagged enum would hold all the unwanted fields in memory.
    fn object<T: DeserializeOwned>(line: &[u8]) -> serde_json::Result<T> {
        serde_json::from_slice::<Body<T>>(line).map(|body| body.object)
    }
    Ok(match serde_json::from_slice::<Head>(line)?.r#type {
        Kind::Added | Kind::Modified => Change::Put(object(line)?),
        Kind::Deleted => Change::Removed(object(line)?),
        Kind::Bookmark => Change::Bookmark(object::<Node>(line)?.metadata),
        Kind::Error => Change::Failed(object(line)?),
    })
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    use super::protobuf;

    let _ = protobuf::change::<Service>(data, protobuf::SERVICE);
    let _ = protobuf::page::<Slice>(data, protobuf::SLICE);
    if let (Ok(Change::Put(service)), Ok(Change::Put(slice))) = (change(data), change(data)) {
        let here = super::select::Here { name: "here", zone: Some("a") };
        for choice in super::select::frontends(&service, &[&slice], Some(here)).values() {
            assert!(choice.selected.is_subset(&choice.allowed));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_kubernetes_reads_them() {
        for text in ["10.0.0.1", "010.0.0.001", "::ffff:10.0.0.1"] {
            assert_eq!(Ip::from(text.to_owned()), Ip(Some([10, 0, 0, 1].into())), "{text}");
        }
        assert_eq!(Ip::from("None".to_owned()), Ip(None));
    }

    #[test]
    fn mangled_watch_lines_never_panic() {
        let line = br#"{"type":"ADDED","object":{"spec":{"clusterIPs":["10.0.0.1"],
            "externalTrafficPolicy":"Local","ports":[{"port":80,"nodePort":30000}]},
            "ports":[{"port":65535}],"endpoints":[{"addresses":["10.1.0.1"],"nodeName":"here",
            "conditions":{"ready":true},"hints":{"forZones":[{"name":"a"}]}}]}}"#;
        assert!(matches!(change::<Slice>(line), Ok(Change::Put(_))));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut bytes = line.to_vec();
            bytes[random.usize(..line.len())] = random.u8(b' '..b'~');
            fuzz(&bytes);
        }
    }
}
