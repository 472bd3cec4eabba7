//! Turns a scenario into a command for this node, and says what that will destroy. No I/O.

use std::net::SocketAddr;

use super::scenario::Scenario;
use crate::kernel::xtables::LegacyDecoder;
use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::object::{Item, Ruleset, items_of};
use crate::model::service::{Frontend, Protocol, ServicePath, ServicePaths};
use crate::owners::KUBE_PROXY;
use crate::rules::NftDecoder;
use crate::rules::dialect::Dialect;
use crate::rules::ir::{Action, Rule, Verdict};
use crate::rules::nft::wire::table;
use crate::wire::netlink::attr::Attrs;

/// The comment on the one rule that a drill ever adds.
pub const MARK: &str = "nfmend-drill";
/// `discard`, on which pods do not listen.
const CLOSED_PORT: u16 = 9;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// These tables' chains lose their rules.
    Flush(Vec<Scope>),
    /// These tables go, with all that is in them.
    Wipe(Vec<Scope>),
    /// The rule with this fingerprint is deleted, or replaced by a marked one.
    Rule(Key, u64),
    NoVirtualServers,
    NoForwarding,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub command: Vec<String>,
    pub input: String,
    pub backend: Backend,
    pub effect: Effect,
}

impl Effect {
    pub fn hits(&self, key: &Key) -> bool {
        match self {
            Self::Flush(tables) => key.kind == Kind::Chain && tables.contains(&key.scope),
            Self::Wipe(tables) => tables.contains(&key.scope),
            Self::Rule(chain, _) => chain == key,
            Self::NoVirtualServers => key.kind == Kind::VirtualServer,
            Self::NoForwarding => false,
        }
    }

    pub fn deletes_objects(&self) -> bool {
        matches!(self, Self::Wipe(_) | Self::NoVirtualServers)
    }
}

impl Fault {
    fn new(backend: Backend, words: &str, effect: Effect) -> Self {
        let command = words.split(' ').map(String::from).collect();
        Self { command, input: String::new(), backend, effect }
    }

    /// As one would type it.
    pub fn show(&self) -> String {
        let quoted =
            |word: &String| if word.contains(' ') { format!("'{word}'") } else { word.clone() };
        let command = self.command.iter().map(quoted).collect::<Vec<_>>().join(" ");
        match self.input.replace('\n', "\\n") {
            input if input.is_empty() => command,
            input => format!("printf '{input}' | {command}"),
        }
    }
}

pub fn read_rule(key: &Key, item: &Item) -> Rule {
    match key.scope.backend {
        Backend::IptablesLegacy => LegacyDecoder.rule(key, item),
        _ => NftDecoder.rule(key, item),
    }
}

/// A node's objects, over all back ends, and the address being probed.
pub struct Target<'a> {
    pub rules: &'a Ruleset,
    pub routes: &'a ServicePaths,
    pub probe: SocketAddr,
}

impl Target<'_> {
    /// The error says why the scenario does not fit this node.
    pub fn aim(&self, scenario: Scenario) -> Result<Fault, String> {
        match scenario {
            Scenario::FlushFilter => {
                let table = self.iptables("filter", &["KUBE-FORWARD", "KUBE-FIREWALL"]);
                Ok(flush(table.ok_or("iptables' filter table holds no Kubernetes rules")?))
            }
            Scenario::FlushNat => Ok(flush(self.services()?)),
            Scenario::WipeAll => Ok(self.wipe(self.services()?)),
            Scenario::FlushRuleset if self.services()?.backend == Backend::IptablesLegacy => {
                Err("kube-proxy's rules are in legacy iptables".into())
            }
            Scenario::FlushRuleset => {
                let backends = [Backend::IptablesNft, Backend::Nftables];
                let tables = self.tables(|it| backends.contains(&it.backend) && !self.is_owned(it));
                Ok(Fault::new(Backend::Nftables, "nft flush ruleset", Effect::Wipe(tables)))
            }
            Scenario::DeleteJump => self.delete_jump(&self.services()?),
            Scenario::ChangeDnat => self.change_dnat(),
            Scenario::ClearIpvs if self.rules.keys().any(|key| key.kind == Kind::VirtualServer) => {
                Ok(Fault::new(Backend::Ipvs, "ipvsadm -C", Effect::NoVirtualServers))
            }
            Scenario::ClearIpvs => Err("kube-proxy has no IPVS virtual servers here".into()),
            Scenario::ClearForwarding => {
                let command = "sysctl -w net.ipv4.ip_forward=0";
                Ok(Fault::new(Backend::Sysctl, command, Effect::NoForwarding))
            }
        }
    }

    fn family(&self) -> Family {
        if self.probe.is_ipv4() { Family::Ipv4 } else { Family::Ipv6 }
    }

    fn size(&self, scope: &Scope, chain: &str) -> usize {
        items_of(self.rules.get(&scope.key(Kind::Chain, chain))).len()
    }

    /// That table, on the back end in which those chains have the most rules.
    fn iptables(&self, table: &str, chains: &[&str]) -> Option<Scope> {
        let size =
            |scope: &Scope| chains.iter().map(|chain| self.size(scope, chain)).sum::<usize>();
        let scopes = [Backend::IptablesLegacy, Backend::IptablesNft]
            .map(|backend| Scope::new(backend, self.family(), table));
        scopes.into_iter().filter(|scope| size(scope) > 0).max_by_key(size)
    }

    /// The table in which kube-proxy dispatches to Services.
    fn services(&self) -> Result<Scope, String> {
        let native = Scope::new(Backend::Nftables, self.family(), KUBE_PROXY);
        let native = Some(native).filter(|scope| self.size(scope, "services") > 0);
        native.or_else(|| self.iptables("nat", &["KUBE-SERVICES"])).ok_or_else(|| {
            format!(
                "this node has no rules of kube-proxy's for the address family of {}",
                self.probe
            )
        })
    }

    fn tables(&self, wanted: impl Fn(&Scope) -> bool) -> Vec<Scope> {
        let scopes = self.rules.keys().map(|key| &key.scope).filter(|scope| wanted(scope));
        scopes.collect::<std::collections::BTreeSet<_>>().into_iter().cloned().collect()
    }

    /// A flush skips a table that belongs to a process, such as the standby or firewalld's.
    fn is_owned(&self, scope: &Scope) -> bool {
        let flags =
            self.rules.get(&scope.table_key()).and_then(|it| Attrs(&it.attrs).be32(table::FLAGS));
        flags.is_some_and(|flags| flags & table::OWNER != 0)
    }

    /// In one command, so that a repair cannot come between the flush and the deletion.
    fn wipe(&self, like: Scope) -> Fault {
        if like.backend == Backend::Nftables {
            let command = format!("nft delete table {} {KUBE_PROXY}", like.family);
            return Fault::new(like.backend, &command, Effect::Wipe(vec![like]));
        }
        let tables =
            self.tables(|scope| (scope.backend, scope.family) == (like.backend, like.family));
        let input = tables.iter().map(|scope| format!("*{}\nCOMMIT\n", scope.table)).collect();
        let command = format!("{}-restore -w 5", iptables(&like));
        Fault { input, ..Fault::new(like.backend, &command, Effect::Wipe(tables)) }
    }

    fn delete_jump(&self, table: &Scope) -> Result<Fault, String> {
        let native = table.backend == Backend::Nftables;
        let (from, to) =
            if native { ("nat-output", "services") } else { ("OUTPUT", "KUBE-SERVICES") };
        let key = table.key(Kind::Chain, from);
        let leads_there = |action: &Action| *action == Action::Verdict(Verdict::Jump(to.into()));
        let mut items = items_of(self.rules.get(&key)).iter();
        let jump = items.find(|item| read_rule(&key, item).actions().any(leads_there));
        let jump = jump.ok_or_else(|| format!("{key} has no jump to {to}"))?;
        let effect = Effect::Rule(key, jump.hash);
        if native {
            let command = format!(
                "nft delete rule {} {KUBE_PROXY} {from} handle {}",
                table.family, jump.handle
            );
            return Ok(Fault::new(table.backend, &command, effect));
        }
        // By content: in a shared chain, a position may be someone else's by now.
        let command =
            format!("{} -w 5 -t nat -D {from} -j {to} -m comment --comment", iptables(table));
        let mut blow = Fault::new(table.backend, &command, effect);
        blow.command.push("kubernetes service portals".into());
        Ok(blow)
    }

    fn route(&self) -> Option<&ServicePath> {
        let (family, protocol, port) = (self.family(), Protocol::Tcp, self.probe.port());
        let route = |address| self.routes.get(&Frontend { family, protocol, address, port });
        route(Some(self.probe.ip())).or_else(|| route(None))
    }

    fn change_dnat(&self) -> Result<Fault, String> {
        let unfit = || format!("no DNAT rule of kube-proxy's leads from {} to a pod", self.probe);
        let route = self.route().ok_or_else(unfit)?;
        let pod = route.endpoints.first().ok_or_else(unfit)?;
        // The name goes into a command.
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_./".contains(byte);
        let chains = route.via.iter().filter(|key| {
            let proxys =
                key.scope.table == *KUBE_PROXY || key.name.as_bytes().starts_with(b"KUBE-SEP-");
            key.kind == Kind::Chain && proxys && key.name.as_bytes().iter().all(is_plain)
        });
        let translates =
            |action: &Action| matches!(action, Action::Dnat { .. } | Action::DnatMap(_));
        let mut rules = chains.flat_map(|key| {
            items_of(self.rules.get(key)).iter().zip(1..).map(move |rule| (key, rule))
        });
        let (key, (item, position)) = rules
            .find(|(key, (item, _))| read_rule(key, item).actions().any(translates))
            .ok_or_else(unfit)?;
        let (Key { scope, name, .. }, to) = (key, SocketAddr::new(pod.ip(), CLOSED_PORT));
        let command = match scope.backend {
            Backend::Nftables => format!(
                "nft replace rule {} {KUBE_PROXY} {name} handle {} meta l4proto tcp dnat to {to} \
                 comment {MARK}",
                scope.family, item.handle
            ),
            _ => format!(
                "{} -w 5 -t nat -R {name} {position} -p tcp -m comment --comment {MARK} -j DNAT \
                 --to-destination {to}",
                iptables(scope)
            ),
        };
        Ok(Fault::new(scope.backend, &command, Effect::Rule(key.clone(), item.hash)))
    }
}

/// By its full name, since plain `iptables` may mean the other back end.
fn iptables(scope: &Scope) -> String {
    let tool = if scope.family == Family::Ipv6 { "ip6tables" } else { "iptables" };
    format!("{tool}-{}", if scope.backend == Backend::IptablesLegacy { "legacy" } else { "nft" })
}

fn flush(table: Scope) -> Fault {
    let command = match table.backend {
        Backend::Nftables => format!("nft flush table {} {KUBE_PROXY}", table.family),
        _ => format!("{} -w 5 -t {} -F", iptables(&table), table.table),
    };
    Fault::new(table.backend, &command, Effect::Flush(vec![table]))
}

/// A cluster IP to probe where the user names none: DNS if there is one, the API server last.
pub fn default_probe(routes: &ServicePaths) -> Option<SocketAddr> {
    let usable = routes
        .iter()
        .filter(|(to, route)| to.protocol == Protocol::Tcp && !route.endpoints.is_empty());
    let ranked = usable.filter_map(|(to, route)| {
        let is_api = route.service.as_deref() == Some("default/kubernetes");
        Some((to.port != 53, is_api, SocketAddr::new(to.address?, to.port)))
    });
    ranked.min().map(|(.., address)| address)
}
