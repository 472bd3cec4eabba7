//! Dual-stack Services with their EndpointSlices. Follow a change with `Cluster::settle`.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::api::{Api, SERVICES, SLICES};
use super::node::{NODE_NAME, NODE_PORT, POD_PORT, Plan, V4, V6};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoint {
    /// One of the node's pods.
    Pod(usize),
    /// An address on another node, with nothing behind it.
    Remote(usize),
}

/// In the namespace `default`, with one port, 80, named `p`.
#[derive(Clone, Debug)]
pub struct Service {
    pub name: String,
    /// The host part of its cluster IPs, and of its external ones.
    pub host: usize,
    pub spec: Value,
    pub endpoints: Vec<Endpoint>,
    pub families: Vec<Plan>,
}

impl Service {
    /// A ClusterIP Service on `Plan::cluster_ip(host)`, backed by pod-0 and pod-1.
    pub fn new(name: &str, host: usize) -> Self {
        let port = json!({"name": "p", "port": 80, "targetPort": POD_PORT, "protocol": "TCP"});
        let (spec, families) = (json!({"type": "ClusterIP", "ports": [port]}), vec![V4, V6]);
        Self { name: name.into(), host, spec, endpoints: Vec::new(), families }.pods(&[0, 1])
    }

    /// Every cluster has this one: `Plan::web` and `NODE_PORT`, backed by all three pods.
    pub fn web() -> Self {
        Self::new("web", 80).node_port(NODE_PORT).pods(&[0, 1, 2])
    }

    /// `filler-INDEX`: IPv4 only, with that many remote endpoints of its own.
    pub fn filler(index: usize, endpoints: usize) -> Self {
        let service = Self::new(&format!("filler-{index}"), 1000 + index).ipv4_only();
        service.remote(index * endpoints..(index + 1) * endpoints)
    }

    pub fn pods(mut self, pods: &[usize]) -> Self {
        self.endpoints = pods.iter().copied().map(Endpoint::Pod).collect();
        self
    }

    pub fn remote(mut self, pods: impl IntoIterator<Item = usize>) -> Self {
        self.endpoints = pods.into_iter().map(Endpoint::Remote).collect();
        self
    }

    pub fn ipv4_only(mut self) -> Self {
        self.families = vec![V4];
        self
    }

    pub fn protocol(mut self, protocol: &str) -> Self {
        self.spec["ports"][0]["protocol"] = protocol.into();
        self
    }

    pub fn node_port(mut self, port: u16) -> Self {
        self.spec["ports"][0]["nodePort"] = port.into();
        self.with("type", "NodePort")
    }

    /// On `Plan::external_ip(host)`.
    pub fn load_balancer(self, node_port: u16) -> Self {
        self.node_port(node_port).with("type", "LoadBalancer")
    }

    /// Sets a field of the spec.
    pub fn with(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.spec[field] = value.into();
        self
    }

    /// Every shape that kube-proxy writes differently. Node ports are 30000 plus `host`.
    pub fn shapes() -> Vec<Self> {
        let local = |service: Self| service.with("externalTrafficPolicy", "Local");
        let ranges = |ranges: [&str; 2]| json!(ranges);
        vec![
            Self::new("cluster-ip", 10),
            Self::new("udp", 11).protocol("UDP").node_port(30011),
            Self::new("sctp", 12).protocol("SCTP").node_port(30012),
            Self::new("sticky", 13).with("sessionAffinity", "ClientIP"),
            Self::new("empty", 14).node_port(30014).pods(&[]),
            local(Self::new("local", 15).node_port(30015)),
            // The client is inside the first one's ranges and outside the second one's.
            Self::new("lb-allowed", 16)
                .load_balancer(30016)
                .with("loadBalancerSourceRanges", ranges(["192.0.2.0/28", "2001:db8::/64"])),
            Self::new("lb-refused", 17)
                .load_balancer(30017)
                .with("loadBalancerSourceRanges", ranges(["203.0.113.0/24", "2001:db8:9::/64"])),
            local(Self::new("lb-local-remote", 18).load_balancer(30018).remote([60_000]))
                .with("healthCheckNodePort", 30118),
            Self::new("external-ip", 19)
                .with("externalIPs", json!([V4.external_ip(19), V6.external_ip(19)])),
            Self::new("internal-local", 20).with("internalTrafficPolicy", "Local"),
            Self::new("single", 21).pods(&[2]).ipv4_only(),
        ]
    }

    fn addresses(&self, address: impl Fn(&Plan, usize) -> IpAddr) -> Vec<IpAddr> {
        self.families.iter().map(|plan| address(plan, self.host)).collect()
    }

    fn slice_name(&self, plan: &Plan) -> String {
        format!("{}-{}", self.name, plan.family.to_lowercase())
    }

    fn endpoints_in(&self, plan: &Plan) -> Value {
        let describe = |endpoint: &Endpoint| {
            let (address, node) = match *endpoint {
                Endpoint::Pod(index) => (plan.pod(index), NODE_NAME),
                Endpoint::Remote(index) => (plan.remote_pod(index), "node-2"),
            };
            json!({"addresses": [address], "nodeName": node, "conditions": {"ready": true}})
        };
        self.endpoints.iter().map(describe).collect()
    }
}

impl Api {
    #[track_caller]
    pub fn create(&self, service: &Service) {
        let Service { name, families, .. } = service;
        let mut spec = service.spec.clone();
        spec["clusterIPs"] = json!(service.addresses(Plan::cluster_ip));
        spec["clusterIP"] = spec["clusterIPs"][0].clone();
        spec["ipFamilyPolicy"] =
            if families.len() == 2 { "RequireDualStack" } else { "SingleStack" }.into();
        self.post(SERVICES, &json!({"metadata": {"name": name}, "spec": spec}));
        if spec["type"] == "LoadBalancer" {
            let addresses = service.addresses(Plan::external_ip);
            let ingress: Vec<_> = addresses.iter().map(|ip| json!({"ip": ip})).collect();
            let status = json!({"status": {"loadBalancer": {"ingress": ingress}}});
            self.patch(&format!("{SERVICES}/{name}/status"), &status);
        }
        for plan in families {
            let labels = json!({"kubernetes.io/service-name": name});
            let slice = json!({
                "metadata": {"name": service.slice_name(plan), "labels": labels},
                "addressType": plan.family,
                "ports": [{"name": "p", "port": POD_PORT, "protocol": spec["ports"][0]["protocol"]}],
                "endpoints": service.endpoints_in(plan),
            });
            self.post(SLICES, &slice);
        }
    }

    /// Gives an existing Service these endpoints: `api.scale(&Service::web().pods(&[0]))`.
    #[track_caller]
    pub fn scale(&self, service: &Service) {
        for plan in &service.families {
            let path = format!("{SLICES}/{}", service.slice_name(plan));
            self.patch(&path, &json!({"endpoints": service.endpoints_in(plan)}));
        }
    }

    #[track_caller]
    pub fn remove(&self, service: &Service) {
        self.delete(&format!("{SERVICES}/{}", service.name));
        for plan in &service.families {
            self.delete(&format!("{SLICES}/{}", service.slice_name(plan)));
        }
    }
}
