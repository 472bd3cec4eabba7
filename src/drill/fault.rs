//! Turns a scenario into a command for this node, and says what that will destroy. No I/O.

use std::net::SocketAddr;

use super::call::{Call, iptables_program};
use super::nft_calls;
use super::scenario::{Scenario, Unfit};
use super::script;
use crate::kernel::nftables::is_standby;
use crate::model::key::{Backend, Family, Key, Kind, Scope};
use crate::model::object::{Ruleset, items_of};
use crate::model::service::{Frontend, Protocol, ServicePath, ServicePaths};
use crate::owners::KUBE_PROXY;
use crate::owners::kube_proxy::{self as proxy, SERVICES_JUMP_COMMENT};
use crate::rules::dialect_of;
use crate::rules::ir::{Action, Verdict};
use crate::wire::netlink::attr::Attrs;
use crate::wire::nftables::uapi::{NFT_TABLE_F_OWNER, NFTA_TABLE_FLAGS};

/// The comment on the rule that `change-dnat` adds.
pub const MARK: &str = "nfmend-drill";
/// `discard`, on which pods do not listen.
const CLOSED_PORT: u16 = 9;

/// What a fault destroys.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// These tables' chains lose their rules.
    Flush(Vec<Scope>),
    /// These tables go, with all that is in them.
    Wipe(Vec<Scope>),
    /// These tables lose their rules and chains, and a firewall script loads its own.
    Reload(Vec<Scope>),
    /// The rule with this fingerprint is deleted, or replaced by a marked one.
    Rule(Key, u64),
    NoVirtualServers,
    NoForwarding,
}

/// A scenario's damage on this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub call: Call,
    pub backend: Backend,
    pub effect: Effect,
}

impl Effect {
    /// Whether the fault may change or delete this object.
    pub fn hits(&self, key: &Key) -> bool {
        match self {
            Self::Flush(tables) => key.kind == Kind::Chain && tables.contains(&key.scope),
            Self::Wipe(tables) => tables.contains(&key.scope),
            Self::Reload(tables) => tables.contains(&key.scope) && !script::has_loaded(key),
            Self::Rule(chain, _) => chain == key,
            Self::NoVirtualServers => key.kind == Kind::VirtualServer,
            Self::NoForwarding => false,
        }
    }

    /// Whether the fault itself makes this object.
    pub fn creates(&self, key: &Key) -> bool {
        matches!(self, Self::Reload(_)) && script::has_loaded(key)
    }

    pub fn deletes_objects(&self) -> bool {
        matches!(self, Self::Wipe(_) | Self::Reload(_) | Self::NoVirtualServers)
    }
}

impl Fault {
    fn new(backend: Backend, call: Call, effect: Effect) -> Self {
        Self { call, backend, effect }
    }
}

/// A node's objects, over all back ends, and the address being probed.
pub struct Target<'a> {
    pub rules: &'a Ruleset,
    pub routes: &'a ServicePaths,
    pub probe: SocketAddr,
}

impl Target<'_> {
    pub fn fault_for(&self, scenario: Scenario) -> Result<Fault, Unfit> {
        let unavailable = |why: &str| Err(Unfit::Unavailable(why.into()));
        let is_ipvs = self.rules.keys().any(|key| key.kind == Kind::VirtualServer);
        match scenario {
            Scenario::FlushFilter => match self.iptables("filter", &proxy::FILTER_CHAINS) {
                Some(table) => Ok(flush(table)),
                None => unavailable("iptables' filter table holds no Kubernetes rules"),
            },
            Scenario::FlushNat => Ok(flush(self.services()?)),
            Scenario::WipeAll => Ok(self.wipe(self.services()?)),
            Scenario::FlushRuleset if self.services()?.backend == Backend::IptablesLegacy => {
                unavailable("kube-proxy's rules are in legacy iptables")
            }
            Scenario::FlushRuleset => {
                let tables = self.flushable_tables();
                Ok(Fault::new(Backend::Nftables, nft_calls::flush_ruleset(), Effect::Wipe(tables)))
            }
            Scenario::DeleteJump => self.delete_jump(&self.services()?),
            Scenario::ChangeDnat if is_ipvs => unavailable("IPVS mode has no DNAT rules"),
            Scenario::ChangeDnat => self.change_dnat(),
            Scenario::ClearIpvs if is_ipvs => Ok(Fault::new(
                Backend::Ipvs,
                Call::other("ipvsadm -C", String::new()),
                Effect::NoVirtualServers,
            )),
            Scenario::ClearIpvs => unavailable("kube-proxy has no IPVS virtual servers here"),
            Scenario::ClearForwarding => {
                let call = Call::other("sysctl -w net.ipv4.ip_forward=0", String::new());
                Ok(Fault::new(Backend::Sysctl, call, Effect::NoForwarding))
            }
            Scenario::FirewallScript => self.firewall_script(&self.services()?),
        }
    }

    fn family(&self) -> Family {
        Family::of(self.probe.ip())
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
    fn services(&self) -> Result<Scope, Unfit> {
        let native = Scope::new(Backend::Nftables, self.family(), KUBE_PROXY);
        let native = Some(native).filter(|scope| self.size(scope, proxy::NFT_SERVICES) > 0);
        native.or_else(|| self.iptables("nat", &[proxy::SERVICES])).ok_or_else(|| {
            Unfit::Refused(format!(
                "this node has no rules of kube-proxy's for the address family of {}",
                self.probe
            ))
        })
    }

    fn tables(&self, wanted: impl Fn(&Scope) -> bool) -> Vec<Scope> {
        let scopes = self.rules.keys().map(|key| &key.scope).filter(|scope| wanted(scope));
        scopes.collect::<std::collections::BTreeSet<_>>().into_iter().cloned().collect()
    }

    /// The tables that `nft flush ruleset` deletes, less the standby, which only its daemon may
    /// put back.
    fn flushable_tables(&self) -> Vec<Scope> {
        let backends = [Backend::IptablesNft, Backend::Nftables];
        self.tables(|it| backends.contains(&it.backend) && !self.is_owned(it) && !is_standby(it))
    }

    /// A flush skips a table that belongs to a process, such as firewalld's.
    fn is_owned(&self, scope: &Scope) -> bool {
        let flags = self
            .rules
            .get(&scope.table_key())
            .and_then(|it| Attrs(&it.attrs).be32(NFTA_TABLE_FLAGS));
        flags.is_some_and(|flags| flags & NFT_TABLE_F_OWNER != 0)
    }

    /// In one command, so that a repair cannot come between the flush and the deletion.
    fn wipe(&self, like: Scope) -> Fault {
        if like.backend == Backend::Nftables {
            let call = nft_calls::delete_table(&like);
            return Fault::new(like.backend, call, Effect::Wipe(vec![like]));
        }
        let tables =
            self.tables(|scope| (scope.backend, scope.family) == (like.backend, like.family));
        let input = tables.iter().map(|scope| format!("*{}\nCOMMIT\n", scope.table)).collect();
        let call = Call::other(&format!("{}-restore -w 5", iptables_program(&like)), input);
        Fault::new(like.backend, call, Effect::Wipe(tables))
    }

    fn firewall_script(&self, like: &Scope) -> Result<Fault, Unfit> {
        if like.backend == Backend::Nftables {
            let effect = Effect::Reload(self.flushable_tables());
            return Ok(Fault::new(like.backend, script::nftables(), effect));
        }
        let table = |name| Scope::new(like.backend, like.family, name);
        let input = table("filter").key(Kind::Chain, "INPUT");
        // The script would create it, and it would outlast the round.
        if !self.rules.contains_key(&input) {
            return Err(Unfit::Refused(format!("{input} does not exist")));
        }
        // The filter table goes first: its rules may drop what the mangle table has not marked.
        let mut tables = Vec::from(["filter", "nat", "mangle"].map(table));
        tables.retain(|scope| self.rules.keys().any(|key| key.scope == *scope));
        let call = script::iptables(&input.scope, &tables);
        Ok(Fault::new(like.backend, call, Effect::Reload(tables)))
    }

    fn delete_jump(&self, table: &Scope) -> Result<Fault, Unfit> {
        let native = table.backend == Backend::Nftables;
        let (from, to) = if native {
            (proxy::NFT_OUTPUT, proxy::NFT_SERVICES)
        } else {
            ("OUTPUT", proxy::SERVICES)
        };
        let key = table.key(Kind::Chain, from);
        let leads_there = |action: &Action| *action == Action::Verdict(Verdict::Jump(to.into()));
        let mut items = items_of(self.rules.get(&key)).iter();
        let jump = items.find(|item| dialect_of(&key).rule(&key, item).actions().any(leads_there));
        let jump = jump.ok_or_else(|| Unfit::Refused(format!("{key} has no jump to {to}")))?;
        let call = if native {
            nft_calls::delete_rule(&key, jump.handle)
        } else {
            // By content: in a shared chain, a position may be someone else's by now.
            let arguments =
                format!("-D {from} -j {to} -m comment --comment '{SERVICES_JUMP_COMMENT}'");
            Call::Iptables { scope: table.clone(), arguments }
        };
        Ok(Fault::new(table.backend, call, Effect::Rule(key, jump.hash)))
    }

    fn route(&self) -> Option<&ServicePath> {
        let (family, protocol, port) = (self.family(), Protocol::Tcp, self.probe.port());
        let route = |address| self.routes.get(&Frontend { family, protocol, address, port });
        route(Some(self.probe.ip())).or_else(|| route(None))
    }

    fn change_dnat(&self) -> Result<Fault, Unfit> {
        let probe = self.probe;
        let unfit =
            || Unfit::Refused(format!("no DNAT rule of kube-proxy's leads from {probe} to a pod"));
        let route = self.route().ok_or_else(unfit)?;
        let pod = route.endpoints.first().ok_or_else(unfit)?;
        // The name goes into a command.
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_./".contains(byte);
        let chains = route.via.iter().filter(|key| {
            let proxys = key.scope.table == *KUBE_PROXY || proxy::is_endpoint_chain(key);
            key.kind == Kind::Chain && proxys && key.name.as_bytes().iter().all(is_plain)
        });
        let translates =
            |action: &Action| matches!(action, Action::Dnat { .. } | Action::DnatMap(_));
        let mut rules = chains.flat_map(|key| {
            items_of(self.rules.get(key)).iter().zip(1..).map(move |rule| (key, rule))
        });
        let (key, (item, position)) = rules
            .find(|(key, (item, _))| dialect_of(key).rule(key, item).actions().any(translates))
            .ok_or_else(unfit)?;
        let (Key { scope, name, .. }, to) = (key, SocketAddr::new(pod.ip(), CLOSED_PORT));
        let call = if scope.backend == Backend::Nftables {
            nft_calls::replace_with_dnat(key, item.handle, to, MARK)
        } else {
            let rule = format!("-p tcp -m comment --comment {MARK} -j DNAT --to-destination {to}");
            Call::Iptables {
                scope: scope.clone(),
                arguments: format!("-R {name} {position} {rule}"),
            }
        };
        Ok(Fault::new(scope.backend, call, Effect::Rule(key.clone(), item.hash)))
    }
}

fn flush(table: Scope) -> Fault {
    let call = match table.backend {
        Backend::Nftables => nft_calls::flush_table(&table),
        _ => Call::Iptables { scope: table.clone(), arguments: "-F".into() },
    };
    Fault::new(table.backend, call, Effect::Flush(vec![table]))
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
