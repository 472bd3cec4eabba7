//! Where virtual servers lead, and how `ipvsadm --save` prints them.

pub mod ipset;

use std::net::SocketAddr;
use std::sync::Arc;

use crate::model::decoder::RuleDecoder;
use crate::model::key::{Key, Kind, printable};
use crate::model::object::{Item, Object, Ruleset, Version};
use crate::model::service::{Frontend, Protocol, ServicePath, ServicePaths};
use crate::wire::ipvs;
use crate::wire::ipvs::Listener;
use crate::wire::netlink::attr::Attrs;

/// Decodes virtual servers and their real servers.
pub struct IpvsDecoder;

/// The Service address or node port that a virtual server stands for.
pub fn frontend(server: &Object) -> Option<Frontend> {
    let listener = Listener::of(&server.attrs)?;
    let Listener { protocol, address } = listener;
    let own = if ipvs::is_node_port(&server.attrs) { None } else { Some(address.ip()) };
    Some(Frontend { family: listener.family(), protocol, address: own, port: address.port() })
}

/// A real server's address and weight, unless it is being drained.
pub fn serving(real: &Item) -> Option<(SocketAddr, u32)> {
    ipvs::endpoint(&real.body).zip(Some(ipvs::weight(&real.body)).filter(|&weight| weight > 0))
}

pub fn scheduler(server: &Object) -> String {
    printable(Attrs(&server.attrs).text(ipvs::IPVS_SVC_ATTR_SCHED_NAME).unwrap_or_default())
}

/// For how many seconds a client keeps its real server, if at all.
pub fn persistence(server: &Object) -> Option<u32> {
    let is_persistent = ipvs::flags(&server.attrs) & ipvs::IP_VS_SVC_F_PERSISTENT != 0;
    is_persistent.then(|| ipvs::word(&server.attrs, ipvs::IPVS_SVC_ATTR_TIMEOUT).unwrap_or(0))
}

fn servers(rules: &Ruleset) -> impl Iterator<Item = (&Key, &Object, Frontend)> {
    let servers = rules.iter().filter(|(key, _)| key.kind == Kind::VirtualServer);
    servers.filter_map(|(key, server)| Some((key, &**server, frontend(server)?)))
}

fn selector(server: &Object) -> String {
    Listener::of(&server.attrs).map_or("[malformed]".into(), |Listener { protocol, address }| {
        match protocol {
            Protocol::Tcp => format!("-t {address}"),
            Protocol::Udp => format!("-u {address}"),
            Protocol::Sctp => format!("--sctp-service {address}"),
        }
    })
}

impl RuleDecoder for IpvsDecoder {
    fn paths(&self, rules: &Ruleset) -> ServicePaths {
        let mut routes = ServicePaths::new();
        for (key, server, frontend) in servers(rules) {
            let route: &mut ServicePath = routes.entry(frontend).or_default();
            route.endpoints.extend(server.items.iter().filter_map(serving).map(|(to, _)| to));
            route.via.push(key.clone());
        }
        routes
    }

    fn without(
        &self,
        rules: &Ruleset,
        stale: &dyn Fn(&Frontend, &SocketAddr) -> bool,
    ) -> Vec<(Key, Version)> {
        let prune = |(key, server, frontend): (&Key, &Object, Frontend)| {
            let stays = |real: &&Item| serving(real).is_none_or(|(to, _)| !stale(&frontend, &to));
            let items: Vec<_> = server.items.iter().filter(stays).cloned().collect();
            (items.len() < server.items.len())
                .then(|| (key.clone(), Some(Arc::new(server.with_items(items)))))
        };
        servers(rules).filter_map(prune).collect()
    }

    fn show_object(&self, _key: &Key, server: &Object) -> String {
        let mut line = format!("-A {} -s {}", selector(server), scheduler(server));
        if let Some(seconds) = persistence(server) {
            line += &format!(" -p {seconds}");
        }
        let flags = ipvs::flags(&server.attrs);
        for (bit, option) in [(4, " -o"), (8, " -b flag-1"), (16, " -b flag-2"), (32, " -b flag-3")]
        {
            line += if flags & bit != 0 { option } else { "" };
        }
        line
    }

    fn show_item(&self, _key: &Key, server: &Object, real: &Item) -> String {
        let to = ipvs::endpoint(&real.body).map_or("[malformed]".into(), |to| to.to_string());
        let method = match ipvs::word(&real.body, ipvs::IPVS_DEST_ATTR_FWD_METHOD) {
            Some(0) => "-m",
            Some(2) => "-i",
            _ => "-g",
        };
        format!("-a {} -r {to} {method} -w {}", selector(server), ipvs::weight(&real.body))
    }
}

#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let listener = Listener { protocol: Protocol::Tcp, address: ([0; 4], 0).into() };
    let (key, real) = (listener.key(), ipvs::real_server(data).unwrap_or(Item::rule(0, data)));
    let attrs = ipvs::service(&Listener::of(data).unwrap_or(listener), data, false).into();
    let server = Object { attrs, items: vec![real.clone()], ..Object::default() };
    let _ = (IpvsDecoder.show_object(&key, &server), IpvsDecoder.show_item(&key, &server, &real));
    IpvsDecoder.paths(&Ruleset::from_iter([(key, Arc::new(server))]));
}
