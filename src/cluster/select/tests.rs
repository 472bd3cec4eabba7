use serde_json::{Value, from_value, json};

use super::*;

const HERE: Option<Here> = Some(Here { name: "here", zone: Some("a") });

/// Pod `10.1.0.N`, described by words such as `draining here zone=a`.
fn pod(number: u8, words: &str) -> Value {
    let mut pod = json!({ "addresses": [format!("10.1.0.{number}")], "nodeName": "elsewhere" });
    for word in words.split_whitespace() {
        match word.split_once('=').unwrap_or((word, "")) {
            ("here", _) => pod["nodeName"] = json!("here"),
            ("unready", _) => pod["conditions"] = json!({ "ready": false, "serving": false }),
            ("draining", _) => pod["conditions"] = json!({ "ready": false, "terminating": true }),
            ("zone", name) => pod["hints"]["forZones"] = json!([{ "name": name }]),
            ("node", name) => pod["hints"]["forNodes"] = json!([{ "name": name }]),
            _ => panic!("{word}"),
        }
    }
    pod
}

/// Each frontend, with the last bytes of its selected and allowed endpoints.
fn outcome(service: Value, slices: Value, here: Option<Here>) -> Vec<String> {
    let slices: Vec<Slice> = from_value(slices).unwrap();
    let short = |set: &BTreeSet<SocketAddr>| -> String {
        set.iter().filter_map(|address| address.ip().to_string().pop()).collect()
    };
    frontends(&from_value(service).unwrap(), &slices.iter().collect::<Vec<_>>(), here)
        .iter()
        .map(|(frontend, to)| format!("{frontend} {}/{}", short(&to.selected), short(&to.allowed)))
        .collect()
}

/// What the cluster IP and the node port get, as `selected/allowed`.
fn choices(internal: &str, external: &str, pods: &[&str], here: Option<Here>) -> [String; 2] {
    let service = json!({ "spec": {
        "clusterIP": "10.0.0.1", "ports": [{ "port": 80, "nodePort": 30000 }],
        "internalTrafficPolicy": internal, "externalTrafficPolicy": external,
    }});
    let pods: Vec<_> = pods.iter().zip(1..).map(|(words, number)| pod(number, words)).collect();
    let lines = outcome(service, json!([{ "ports": [{ "port": 8080 }], "endpoints": pods }]), here);
    [1, 0].map(|index| lines[index].rsplit(' ').next().unwrap().to_owned())
}

#[test]
fn what_some_kube_proxies_ignore_is_allowed_but_not_selected_and_names_are_neither() {
    let service = json!({ "spec": { "clusterIP": "10.0.0.1", "ports": [{ "port": 80 }] } });
    let slices = [(1, "IPv4"), (2, "IPv4"), (3, "FQDN")].map(|(number, kind)| {
        json!({ "addressType": kind, "ports": [{ "port": 80 }], "endpoints": [pod(number, "")] })
    });
    let mut service: Service = from_value(service).unwrap();
    let [usual, mut odd, names] = slices.map(|slice| from_value::<Slice>(slice).unwrap());
    odd.may_be_ignored = true;
    for (may_be_ignored, selected) in [(false, 1), (true, 0)] {
        service.may_be_ignored = may_be_ignored;
        let (_, choice) = frontends(&service, &[&usual, &odd, &names], HERE).pop_first().unwrap();
        assert_eq!((choice.selected.len(), choice.allowed.len()), (selected, 2));
    }
}

#[test]
fn readiness_and_hints_narrow_the_choice_but_hints_never_what_is_allowed() {
    for (pods, expected) in [
        (&[][..], "/"),
        (&["", "unready", "draining"], "1/1"),
        (&["unready", "draining"], "/2"),
        (&["unready"], "/"),
        (&["zone=a", "zone=b"], "1/12"),
        (&["zone=a", "zone=b", ""], "123/123"),
        (&["zone=a", "zone=b", "unready"], "1/12"),
        (&["zone=b", "zone=c"], "12/12"),
        (&["draining zone=a", "zone=b"], "2/2"),
        (&["draining zone=a", "draining zone=b"], "/12"),
        (&["zone=a node=here", "zone=a node=other"], "1/12"),
        (&["zone=a node=x", "zone=b node=y"], "1/12"),
    ] {
        assert_eq!(choices("Cluster", "Cluster", pods, HERE), [expected; 2], "{pods:?}");
    }
}

#[test]
fn each_traffic_policy_governs_its_own_frontends() {
    for (internal, external, pods, expected) in [
        ("Local", "Cluster", &["here", ""][..], ["1/1", "12/12"]),
        ("Local", "Cluster", &[""], ["/1", "1/1"]),
        ("Cluster", "Local", &[""], ["1/1", "1/1"]),
        ("Cluster", "Local", &["here", ""], ["12/12", "1/12"]),
        ("Cluster", "Local", &["here draining", ""], ["2/2", "/12"]),
        ("Local", "Local", &["here zone=b", "zone=a", "zone=c"], ["1/1", "1/123"]),
    ] {
        assert_eq!(choices(internal, external, pods, HERE), expected, "{pods:?}");
    }
}

#[test]
fn an_unknown_node_rules_out_nothing_that_might_be_local() {
    let pods = ["", "draining", "unready"];
    assert_eq!(choices("Local", "Local", &pods, None), ["/12", "/12"]);
}

#[test]
fn frontends_go_by_family_and_skip_proxying_balancers() {
    let service = json!({
        "spec": {
            "clusterIP": "10.0.0.1", "clusterIPs": ["10.0.0.1", "fd00::1"],
            "externalIPs": ["198.51.100.1"],
            "ports": [{ "name": "dns", "protocol": "UDP", "port": 53, "nodePort": 30053 }],
        },
        "status": { "loadBalancer": { "ingress": [
            { "ip": "2001:db8::1", "ipMode": "VIP" },
            { "ip": "203.0.113.2", "ipMode": "Proxy" },
            { "hostname": "lb.example" },
        ]}},
    });
    let port = |name, protocol| json!([{ "name": name, "protocol": protocol, "port": 5353 }]);
    let slices = json!([
        { "ports": port("dns", "UDP"), "endpoints": [pod(1, "")] },
        { "ports": port("dns", "UDP"), "endpoints": [{ "addresses": ["fd01::2", "fd01::9"] }] },
        { "ports": port("dns", "UDP"), "endpoints": [{ "addresses": ["db.example"] }] },
        { "ports": port("dns", "TCP"), "endpoints": [pod(3, "")] },
        { "ports": port("other", "UDP"), "endpoints": [pod(4, "")] },
        { "ports": null, "endpoints": null },
    ]);
    let expected = [
        ":30053/udp (ip) 1/1",
        "10.0.0.1:53/udp 1/1",
        "198.51.100.1:53/udp 1/1",
        ":30053/udp (ip6) 2/2",
        "[2001:db8::1]:53/udp 2/2",
        "[fd00::1]:53/udp 2/2",
    ];
    assert_eq!(outcome(service, slices, HERE), expected);
}

#[test]
fn a_service_without_a_cluster_ip_has_no_frontends() {
    for address in ["None", ""] {
        let spec = json!({ "clusterIP": address, "externalIPs": ["198.51.100.1"], "ports": [{ "port": 80 }] });
        assert_eq!(outcome(json!({ "spec": spec }), json!([]), HERE), [""; 0]);
    }
}

#[test]
fn an_endpoint_that_two_slices_disagree_on_is_allowed_but_not_required() {
    let service = json!({ "spec": { "clusterIP": "10.0.0.1", "ports": [{ "port": 80 }] } });
    let slice = |pods| json!({ "ports": [{ "port": 80 }], "endpoints": pods });
    let slices = json!([slice([pod(1, ""), pod(2, "")]), slice([pod(1, "unready"), pod(2, "")])]);
    assert_eq!(outcome(service, slices, HERE), ["10.0.0.1:80/tcp 2/12"]);
}
