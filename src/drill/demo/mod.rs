//! One flush without nfmend and one with it, on a node that exists only inside this process.

mod node;
mod sandbox;

use std::io::Write;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::ensure;

use self::node::{NODE_PORT, Node};
use self::sandbox::Sandbox;
use super::call::Call;
use super::probe::Probe;
use super::prompt::Prompt;
use super::timeline::{LEGEND, Traffic, show_seconds};
use super::tools;
use crate::model::incident::{Incident, Outcome};
use crate::model::key::{Backend, Family, Scope};
use crate::report::journal;

const RATE: u32 = 1000;

/// The picture: its cells, how long each is, and how many come before the flush.
const CELLS: u32 = 70;
const STEP: Duration = Duration::from_millis(50);
const LEAD: u32 = 10;
const PATIENCE: Duration = Duration::from_secs(20);

/// False if nfmend did not bring the traffic back.
pub fn run(out: &mut impl Write) -> anyhow::Result<bool> {
    for tool in ["ip", "iptables-nft", "iptables-nft-restore"] {
        tools::locate(tool)?;
    }
    let program = tools::nfmend()?;
    let mut node = Node::build(Sandbox::enter()?)?;
    node.sync()?;
    let mut prompt = node.prompt(&program)?;
    let probe = node.probe(RATE)?;
    writeln!(
        out,
        "A throwaway node, in namespaces of its own: this machine's rules are not touched.\n\
         A stand-in for kube-proxy routes a NodePort Service to 3 pods, and a client opens\n\
         {RATE} connections a second to {NODE_PORT}.\n"
    )?;
    writeln!(out, "Each mark is {} ms:   {LEGEND}", STEP.as_millis())?;

    writeln!(out, "\nWithout nfmend")?;
    let (traffic, _) = flush(&mut prompt, &probe, out)?;
    let (failed, all) = (traffic.failed(), traffic.attempts.len());
    let outage = show_seconds(traffic.outage().as_secs_f64());
    writeln!(
        out,
        "  {failed} of {all} connections failed. Still down after {outage}, and it stays down"
    )?;
    writeln!(out, "  until kube-proxy's next full sync, which may be an hour away.")?;

    node.sync()?;
    let _daemon = node.start_daemon(&program)?;
    writeln!(out, "\nWith nfmend")?;
    let (traffic, flushed) = flush(&mut prompt, &probe, out)?;
    let mut repair = await_repair(flushed + PATIENCE);
    if repair.is_some() && !probe.await_health(PATIENCE) {
        repair = None;
    }
    let (failed, all) = (traffic.failed(), traffic.attempts.len());
    let Some((incident, recovery)) = repair else {
        writeln!(
            out,
            "  {failed} of {all} connections failed, and nfmend did not repair the node."
        )?;
        return Ok(false);
    };
    writeln!(
        out,
        "  nfmend saw the flush after {} and put {} chains back.",
        show_seconds(incident.detection_seconds),
        incident.object_count,
    )?;
    if incident.standby {
        writeln!(out, "  Its standby carried the traffic meanwhile.")?;
    }
    writeln!(out, "\nConnections lost: {failed} of {all}")?;
    writeln!(out, "Recovery time: {}, until the rules were back", show_seconds(recovery))?;
    Ok(true)
}

/// Flushes under traffic, and draws what the client saw.
fn flush(
    prompt: &mut Prompt,
    probe: &Probe,
    out: &mut impl Write,
) -> anyhow::Result<(Traffic, Instant)> {
    ensure!(probe.await_health(PATIENCE), "the demo's client cannot reach its pods");
    writeln!(out, "  {:1$}v iptables -t nat -F", "", LEAD as usize)?;
    sleep(STEP * LEAD);
    let flushed = Instant::now();
    let scope = Scope::new(Backend::IptablesNft, Family::Ipv4, "nat");
    prompt.run(&Call::Iptables { scope, arguments: "-F".into() })?;
    let (start, end) = (flushed - STEP * LEAD, flushed + STEP * (CELLS - LEAD));
    let traffic = probe.take(start, end);
    writeln!(out, "  {}", traffic.strip(start, STEP, CELLS))?;
    Ok((traffic, flushed))
}

fn await_repair(deadline: Instant) -> Option<(Incident, f64)> {
    loop {
        let mut incidents = journal::read(&node::state_dir()).unwrap_or_default().into_iter();
        let repair = incidents.find(|incident| incident.outcome == Outcome::Repaired);
        if repair.is_some() || Instant::now() > deadline {
            return repair.and_then(|one| one.recovery_seconds.map(|seconds| (one, seconds)));
        }
        sleep(STEP);
    }
}
