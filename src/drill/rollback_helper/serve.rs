//! The rollback helper's end of the conversation.

use std::net::SocketAddr;
use std::os::unix::net::UnixListener;
use std::process::Command;

use anyhow::{Context, anyhow, ensure};
use serde_json::{Value, to_value};

use super::{Agenda, Request, inject};
use crate::drill::fault::{Effect, Fault, Target, default_probe};
use crate::drill::node::{self, Node};
use crate::drill::prompt::Prompt;
use crate::drill::scenario::{Scenario, Unfit};
use crate::drill::{peer, preflight, tools};
use crate::kernel::drill_lock;
use crate::model::key::Kind;

pub fn serve() -> anyhow::Result<()> {
    let mut opened = open();
    peer::serve(|request| match &mut opened {
        Ok((node, prompt, _lock)) => answer(node, prompt, request),
        Err(error) => Err(anyhow!("{error:#}")),
    })
}

/// A second drill would take the first one's damage for the state to return to.
fn open() -> anyhow::Result<(Node, Prompt, UnixListener)> {
    let node = Node::open()?;
    let lock = drill_lock::take();
    let lock = lock.context("another drill is running on this node; wait for it to end")?;
    Ok((node, Prompt::start(Command::new(tools::nfmend()?))?, lock))
}

fn answer(node: &mut Node, prompt: &mut Prompt, request: Request) -> anyhow::Result<Value> {
    let (rules, routes) = node.survey()?;
    let mut prepare = |scenario, probe: SocketAddr| {
        prepare(node, &Target { rules: &rules, routes: &routes, probe }, scenario)
    };
    match request {
        Request::Plan { scenarios, probe } => {
            let probe = probe.or_else(|| default_probe(&routes)).context(
                "found no TCP Service with endpoints in this node's rules; is kube-proxy running? \
                 Name an address with --probe",
            )?;
            let planned =
                |scenario| (scenario, prepare(scenario, probe).map(|fault| fault.call.show()));
            Ok(to_value(Agenda { probe, scenarios: scenarios.into_iter().map(planned).collect() })?)
        }
        // The node may have changed since the plan, so every check is made again.
        Request::Inject { scenario, probe, patience } => {
            let fault =
                prepare(scenario, probe).map_err(|why| anyhow!("cannot run {scenario}: {why}"))?;
            Ok(to_value(inject::inject(node, prompt, &fault, patience)?)?)
        }
    }
}

fn prepare(node: &mut Node, target: &Target<'_>, scenario: Scenario) -> Result<Fault, Unfit> {
    let fault = target.fault_for(scenario)?;
    check_available(&fault).map_err(|error| Unfit::Unavailable(error.to_string()))?;
    let guarded_servers = target.rules.keys().filter(|key| key.kind == Kind::VirtualServer);
    let objection = match fault.effect {
        Effect::NoForwarding => {
            (!node::is_forwarding()).then(|| "forwarding is already off".into())
        }
        Effect::NoVirtualServers => (node::virtual_servers() > guarded_servers.count())
            .then(|| "some virtual servers are not kube-proxy's, and could not be put back".into()),
        _ => node
            .view(fault.backend)
            .and_then(|view| preflight::objection(&fault, &view.live, view.store.decoder())),
    };
    match objection {
        Some(why) => Err(Unfit::Refused(why)),
        None => Ok(fault),
    }
}

/// Fails if this host or container lacks what the fault's command needs.
fn check_available(fault: &Fault) -> anyhow::Result<()> {
    tools::locate(fault.call.program())?;
    if fault.call.is_script() {
        tools::locate("sh")?;
    }
    ensure!(
        fault.effect != Effect::NoForwarding || node::can_set_forwarding(),
        "/proc/sys is read-only here; run it on the host, or set the chart's `privileged`"
    );
    Ok(())
}
