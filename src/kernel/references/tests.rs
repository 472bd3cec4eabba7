use std::path::Path;

use super::*;
use crate::kernel::nftables::NftStore;
use crate::kernel::polled::rig::Rig;
use crate::kernel::process::ProcessTracker;
use crate::kernel::store::{ReadMode, Store};
use crate::kernel::testbed::{in_namespace, sh};
use crate::kernel::xtables;
use crate::model::key::Kind;
use crate::model::object::Ruleset;
use crate::model::owner::Claim;
use crate::model::update::Writer;
use crate::rules::NftDecoder;

const SETS: &str = "ipset create allowed hash:ip; ipset create seen hash:ip";
const RULES: &str = "ipt -N POLICY; ipt -A FORWARD -j POLICY
    ipt -A FORWARD -m set --match-set allowed src -j SET --add-set seen src
    ipt -A POLICY -m set --match-set allowed src -m set ! --match-set seen dst -j ACCEPT
    ipt -A POLICY -j DROP";

/// The kernel frees a deleted rule's ipsets a moment later.
const DESTROY: &str =
    "for try in $(seq 500); do ipset destroy 2>/dev/null && break; sleep 0.01; done";

fn nf_tables() -> Box<dyn Store> {
    Box::new(NftStore::open(&NftDecoder, Box::new(|_, _| Writer::Unknown(None))).unwrap())
}

/// One of iptables' back ends, whose tool is `ipt` in scripts.
struct Iptables<'a> {
    rig: Rig,
    tool: &'a str,
    lock: &'a Path,
}

impl Iptables<'_> {
    fn sh(&self, script: &str) -> String {
        let (tool, lock) = (self.tool, self.lock.display());
        sh(&format!("ipt() {{ XTABLES_LOCKFILE={lock} {tool} \"$@\"; }}\n{script}"))
    }

    fn run(&mut self, script: &str) -> Ruleset {
        self.sh(script);
        self.look()
    }

    fn look(&mut self) -> Ruleset {
        self.rig.look(ReadMode::Poll);
        while self.rig.store.is_verifying() {
            self.rig.look(ReadMode::Poll);
        }
        self.rig.live.clone()
    }

    fn apply(&mut self, want: &Ruleset) -> Result<(), ApplyError> {
        let mut plan = self.rig.plan(want);
        plan.retain(|edit| {
            edit.live.as_ref().zip(edit.want.as_ref()).is_none_or(|(a, b)| !a.same_content(b))
        });
        let answer = self.rig.store.apply(&plan, &self.rig.live);
        self.look();
        answer
    }
}

fn on_both_back_ends(test: impl Fn(&mut Iptables<'_>) + Sync) {
    for tool in ["iptables-nft", "iptables-legacy", "ip6tables-legacy"] {
        in_namespace(|| {
            let directory = tempfile::tempdir().unwrap();
            let lock = &directory.path().join("lock");
            let store = match tool {
                "iptables-nft" => nf_tables(),
                _ => xtables::open_with_lock(lock.clone(), ProcessTracker::start()).unwrap(),
            };
            test(&mut Iptables { rig: Rig::new(store, Vec::new()), tool, lock });
        });
    }
}

fn sets(node: &Iptables<'_>, commands: &str) -> String {
    let family = if node.tool.starts_with("ip6") { "inet6" } else { "inet" };
    commands.replace("hash:ip", &format!("hash:ip family {family}"))
}

fn same_content(one: &Ruleset, other: &Ruleset) -> bool {
    one.iter().all(|(key, object)| other.get(key).is_some_and(|it| it.same_content(object)))
}

#[test]
fn a_rule_follows_its_ipsets_to_their_new_numbers() {
    on_both_back_ends(|node| {
        let want = node.run(&format!("{}; {RULES}", sets(node, SETS)));
        let before = node.sh("ipt -S");
        let again = "for set in blocked seen allowed; do ipset create $set hash:ip; done";
        node.run(&format!("ipt -F; {DESTROY}; {}", sets(node, again)));
        node.apply(&want).unwrap();
        assert_eq!(node.sh("ipt -S"), before, "{}", node.tool);
        assert!(same_content(&want, &node.rig.live), "{}", node.tool);
    });
}

#[test]
fn without_its_ipset_a_policy_waits_whole_and_a_built_in_chain_gets_the_rest() {
    on_both_back_ends(|node| {
        let mut want = node.run(&format!("{}; {RULES}", sets(node, SETS)));
        let others = sets(node, "ipset create blocked hash:ip; ipset create seen hash:ip");
        let flushed = node.run(&format!("ipt -F; {DESTROY}; {others}"));
        let Err(ApplyError::Objects { keys, reason }) = node.apply(&want) else { panic!("taken") };
        assert!(matches!(&keys[..], [key] if key.name == *"POLICY"), "{keys:?}");
        assert!(reason.contains("needs ipset allowed"), "{reason}");

        want.insert(keys[0].clone(), flushed[&keys[0]].clone());
        node.apply(&want).unwrap();
        assert_eq!(node.sh("ipt -S | grep ^-A"), "-A FORWARD -j POLICY\n");
        assert!(matches!(node.apply(&want), Err(ApplyError::Objects { .. })));
    });
}

#[test]
fn a_rule_that_went_before_it_was_read_is_not_given_the_next_sets_name() {
    in_namespace(|| {
        let mut rig = Rig::new(nf_tables(), Vec::new());
        sh(&format!(
            "ipset create allowed hash:ip; iptables-nft -A INPUT -m set --match-set allowed src
            iptables-nft -F; {DESTROY}; ipset create blocked hash:ip"
        ));
        let updates = rig.look(ReadMode::Events);
        let written = updates[0].changes.iter().find(|(key, _)| key.kind == Kind::Chain).unwrap();
        let mut want = rig.live.clone();
        want.insert(written.0.clone(), written.1.clone().unwrap());
        let refusal = rig.apply(&want).unwrap_err().to_string();
        assert!(refusal.contains("which ipset it matches"), "{refusal}");
    });
}

#[test]
fn a_rule_that_lands_on_another_set_is_taken_out_again() {
    in_namespace(|| {
        sh("ipset create allowed hash:ip; iptables-nft -A INPUT -m set --match-set allowed src");
        let mut rig = Rig::new(nf_tables(), Vec::new());
        let want = rig.live.clone();
        sh("iptables-nft -F");
        rig.look(ReadMode::Events);
        let (mut resolver, plan) = (Resolver::default(), rig.plan(&want));
        let sent = resolver.resolve(&plan).unwrap();
        sh(&format!("{DESTROY}; ipset create blocked hash:ip"));
        let landed = resolver.confirm(&sent[0]).unwrap();

        let both = landed.with_items([&landed.items[..], &want[&plan[0].key].items].concat());
        let next = [Edit { key: plan[0].key.clone(), live: Some(landed), want: Some(both.into()) }];
        assert!(items_of(resolver.resolve(&next).unwrap()[0].want.as_ref()).is_empty());
    });
}

#[test]
fn what_names_a_link_by_its_index_is_left_out_once_the_index_means_another() {
    in_namespace(|| {
        sh("for link in kept:7 lost:8 moved:9; do ip link add ${link%:*} index ${link#*:} type bridge; done
            nft -f - <<'END'
            table inet site {
              set ports { type ipv6_addr . iface_index; elements = { ::1 . kept, ::2 . moved }; }
              chain c {
                iif kept accept; iif lost accept; oif moved accept; iif { kept, moved } accept
                fib daddr oif moved accept
              }
            }
END");
        let mut rig = Rig::new(nf_tables(), vec![Claim::table(None, "site")]);
        let want = rig.live.clone();
        sh("nft flush ruleset; ip link del lost; ip link del moved
            ip link add outside index 9 type bridge");
        rig.look(ReadMode::Events);
        rig.apply(&want).unwrap();
        let restored = sh("nft list ruleset");
        assert!(!restored.contains("outside"), "{restored}");
        for line in ["iif \"kept\" accept", "iif 8 accept", "::1 . \"kept\""] {
            assert!(restored.contains(line), "{restored}");
        }
        rig.look(ReadMode::Events);
        let refusal = rig.apply(&want).unwrap_err().to_string();
        assert!(refusal.contains("link moved"), "{refusal}");
    });
}
