//! `nfmend explain`.

mod traffic;

use std::io::{self, BufWriter, ErrorKind, Write};
use std::net::{IpAddr, UdpSocket};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use kube::core::params::ListParams;

use crate::cluster::Connector;
use crate::cluster::objects::{Page, Service};
use crate::config::Options;
use crate::daemon::control::client;
use crate::kernel::xtables::{self, LegacyDecoder};
use crate::kernel::{ipset, ipvs, nftables};
use crate::model::key::Family;
use crate::model::object::Ruleset;
use crate::model::service::Frontend;
use crate::rules::NftDecoder;
use crate::rules::explain::{Ipsets, Node, Report, Target, explain};
use crate::rules::view::View;

const API_TIME: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// A Service (default/web), an address (10.96.0.10:53, 10.96.0.10:53/udp), a node port (:30000),
    /// or other traffic: egress, from-nodes, host-port or health-check
    target: Target,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Ask the Kubernetes API for a Service's addresses, which IPVS mode needs [default: the daemon's]
    #[arg(long, env = "NFMEND_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

pub fn run(args: Args, state_dir: &Path) -> anyhow::Result<ExitCode> {
    let mut report = Report::default();
    let mut read = |what: &str, result: io::Result<Ruleset>| match result {
        Ok(rules) => Ok(rules),
        Err(error) if what == "nf_tables" && error.kind() == ErrorKind::PermissionDenied => {
            Err(anyhow!("reading the rules needs CAP_NET_ADMIN; try sudo"))
        }
        // A kernel may lack any one of them.
        Err(error) => {
            report.notes.push(format!("cannot read {what}: {error}"));
            Ok(Ruleset::default())
        }
    };
    let nft = read("nf_tables", nftables::read())?;
    let legacy = read("iptables-legacy", xtables::read())?;
    let servers = read("IPVS", ipvs::read())?;
    let ipsets =
        if servers.is_empty() { Ipsets::new() } else { ipsets().context("cannot read ipsets")? };

    let target = &args.target;
    let asks_api = args.kubeconfig.is_some() || !servers.is_empty();
    let listed = match target.service() {
        Some(service) if asks_api => listed(service, args.kubeconfig.clone())?,
        _ => Vec::new(),
    };
    let views = vec![View::new(&NftDecoder, &nft), View::new(&LegacyDecoder, &legacy)];
    let node = Node { views, ipvs: &servers, ipsets: &ipsets, is_local: &is_local };
    let mut report = Report { notes: report.notes, ..explain(&node, target, &listed) };
    let all = nft.iter().chain(&legacy).chain(&servers).map(|(key, it)| (key.clone(), it.clone()));
    let has_paths = traffic::add(&mut report, target, all.collect(), state_dir);
    name_pods(&mut report);
    add_daemons_view(&mut report, target, state_dir);
    if report.frontends.is_empty() && !has_paths && !report.is_broken() {
        if let Target::Path(_) = target {
            bail!("this node has no {target} traffic to trace");
        }
        let unread: String = report.notes.iter().map(|note| format!(" ({note})")).collect();
        bail!(
            "no rule on this node is for {target}{unread}; check the spelling, that the Service is \
             not headless, and that kube-proxy has written its rules"
        );
    }
    if report.is_broken() && nft.keys().any(|key| nftables::is_standby(&key.scope)) {
        report
            .notes
            .push("the standby is in place, and takes what these rules leave untranslated".into());
    }

    let mut out = BufWriter::new(io::stdout().lock());
    let printed = if args.json {
        writeln!(out, "{}", serde_json::to_string(&report)?)
    } else {
        write!(out, "{report}")
    };
    super::verdict(!report.is_broken(), printed.and_then(|()| out.flush()))
}

/// Adds a note to each hostPort whose pod is known.
fn name_pods(report: &mut Report) {
    for explained in report.frontends.iter_mut().filter(|it| it.is_host_port) {
        let mut endpoints =
            explained.clients.iter().flat_map(|it| &it.paths).filter_map(|it| it.endpoint);
        let pod = endpoints.next().and_then(|it| super::pods::name(it.ip()));
        explained.notes.extend(pod.map(|pod| format!("the pod is {pod}")));
    }
}

fn is_local(address: IpAddr) -> bool {
    UdpSocket::bind((address, 0)).is_ok()
}

fn ipsets() -> io::Result<Ipsets> {
    let mut all = Ipsets::new();
    for (key, set) in ipset::read()? {
        let listeners = set.items.iter().filter_map(ipset::listener).collect();
        if let Some(index) = set.handle.checked_sub(1).and_then(|it| it.try_into().ok()) {
            all.insert(index, (key.name.to_string(), listeners));
        }
    }
    Ok(all)
}

/// A Service's frontends by the API.
fn listed(service: &str, kubeconfig: Option<PathBuf>) -> anyhow::Result<Vec<Frontend>> {
    let server = std::env::var("NFMEND_API_SERVER").ok().and_then(|url| url.parse().ok());
    let access = Options { kubeconfig, api_server: server, ..Options::without_flags() }.load()?.api;
    let Some(connector) = Connector::new(&access)? else {
        bail!("IPVS holds no Service names; give an address or a node port, or add --kubeconfig");
    };
    // A list, since kube-proxy's role may not get a single Service.
    let (namespace, name) = service.split_once('/').unwrap_or_default();
    let services = kube::core::Request::new(format!("/api/v1/namespaces/{namespace}/services"));
    let request = services.list(&ListParams::default().fields(&format!("metadata.name={name}")))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let page = runtime.block_on(connector.list::<Page<Service>>(request, API_TIME));
    runtime.shutdown_background();
    let page = page.with_context(|| format!("cannot ask the Kubernetes API for {service}"))?;
    Ok(page.items.iter().flat_map(frontends).collect())
}

fn frontends(Service { spec, status, .. }: &Service) -> Vec<Frontend> {
    let families: Vec<_> = spec.cluster_ips.iter().filter_map(|ip| ip.0.map(Family::of)).collect();
    let balancers =
        status.load_balancer.ingress.iter().filter(|it| it.ip_mode.as_deref() != Some("Proxy"));
    let addresses =
        spec.cluster_ips.iter().chain(&spec.external_ips).chain(balancers.map(|it| &it.ip));
    let addresses =
        addresses.filter_map(|ip| ip.0).map(|address| (Family::of(address), Some(address)));
    let places = addresses.filter(|(family, _)| families.contains(family));
    let places = places.chain(families.iter().map(|&family| (family, None)));
    let on_each_port = |(family, address): (_, Option<IpAddr>)| {
        spec.ports.iter().filter_map(move |it| {
            let port = if address.is_some() { it.port } else { it.node_port };
            let port = u16::try_from(port).ok().filter(|&port| port != 0)?;
            Some(Frontend { family, protocol: it.protocol()?, address, port })
        })
    };
    places.flat_map(on_each_port).collect()
}

/// A daemon, if there is one, knows of damage that the rules alone do not show: a changed DNAT,
/// or a Service of which nothing is left.
fn add_daemons_view(report: &mut Report, target: &Target, state_dir: &Path) {
    let Ok(check) = client::check(state_dir) else { return };
    let shown = report.frontends.iter().filter_map(|it| it.service.as_deref());
    let shown: Vec<_> = shown.chain(target.service()).collect();
    let affected = check.services.iter().filter(|service| shown.contains(&service.as_str()));
    let said = |service| {
        format!("the rules on the way to {service} differ from expected; see `nfmend check`")
    };
    report.breaks.extend(affected.map(said).collect::<Vec<_>>());
    if report.frontends.is_empty() && !check.differences.is_empty() {
        report.notes.push("the daemon sees drift; see `nfmend check`".into());
    }
}
