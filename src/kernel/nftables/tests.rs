//! Generated rulesets and edits, through the real kernel and the stock tools.

mod generated;
mod round_trips;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::NftStore;
use super::session::Session;
use crate::config::Settings;
use crate::kernel::store::{ReadMode, Store};
use crate::kernel::testbed::{in_namespace, sh};
use crate::model::key::{Family, Kind};
use crate::model::object::{Object, Ruleset, changes, put};
use crate::model::owner::{Claim, Owner};
use crate::model::update::{ApplyError, Edit, Plan, Source, Span, Update, Writer};
use crate::rules::NftDecoder;
use crate::wire::nftables::batch::Batch;
use crate::wire::nftables::uapi;

struct Bench {
    store: NftStore,
    live: Ruleset,
}

impl Bench {
    fn new() -> Self {
        let identify = Box::new(|_, _: Option<&[u8]>| Writer::Unknown(Some("tool".into())));
        let store = NftStore::open(&NftDecoder, identify).unwrap();
        let mut bench = Self { store, live: Ruleset::default() };
        bench.look(ReadMode::Full);
        bench
    }

    /// Guards what the daemon guards by default.
    fn configured() -> Self {
        let mut bench = Self::new();
        bench.configure(&[]);
        bench.look(ReadMode::Events);
        bench
    }

    /// Guards these native tables as well.
    fn configure(&mut self, tables: &[&str]) {
        let claims = tables.iter().map(|name| Claim::table(None, name)).collect();
        let mut owners = Settings::default().all_owners();
        owners.push(Owner { claims, ..Owner::default() });
        self.store.configure(&Settings::default(), &owners);
    }

    /// Takes updates as the loop does, up to the end of a full read.
    fn look(&mut self, mut look: ReadMode) -> Vec<Update> {
        let mut updates = Vec::new();
        loop {
            if let Some(update) = self.store.next(&self.live, look).unwrap() {
                for (key, version) in &update.changes {
                    put(&mut self.live, key, version.clone());
                }
                updates.push(update);
            } else if self.store.is_verifying() {
                let wakeup = PollFd::from_borrowed_fd(self.store.wakeup().unwrap(), PollFlags::IN);
                let limit = Timespec { tv_sec: 60, tv_nsec: 0 };
                assert_eq!(poll(&mut [wakeup], Some(&limit)), Ok(1), "nothing woke the loop");
            } else {
                return updates;
            }
            look = ReadMode::Events;
        }
    }

    /// Applies all events, and checks that they add up to what a dump says.
    fn follow(&mut self) -> Vec<Update> {
        let updates = self.look(ReadMode::Events);
        assert_eq!(changes(&self.live, &super::read().unwrap()), [], "events disagree with a dump");
        updates
    }

    fn plan(&self, want: &Ruleset) -> Plan {
        let edit = |(key, want)| Edit { live: self.live.get(&key).cloned(), key, want };
        let differs = |edit: &Edit| {
            !edit.live.as_ref().zip(edit.want.as_ref()).is_some_and(|(a, b)| a.same_content(b))
        };
        let mut plan: Plan =
            changes(&self.live, want).into_iter().map(edit).filter(differs).collect();
        plan.sort_by_key(|edit| {
            (edit.key.kind != Kind::Table, edit.want.as_ref().map(|object| object.handle))
        });
        plan
    }

    /// Does the damage, undoes it, and checks that the stock tools cannot tell.
    fn survives(&mut self, damage: &str, listing: fn() -> Vec<String>) {
        self.follow();
        let (want, before) = (self.live.clone(), listing());
        sh(damage);
        self.follow();
        for _ in 0..3 {
            let plan = self.plan(&want);
            if !plan.is_empty() {
                self.store
                    .apply(&plan, &self.live)
                    .unwrap_or_else(|refusal| panic!("after `{damage}`: {refusal:?}"));
                assert!(self.follow().iter().all(|update| update.writer == Writer::Nfmend));
            }
        }
        assert!(self.plan(&want).is_empty(), "`{damage}` was not undone");
        assert_eq!(listing(), before, "after `{damage}`");
    }
}

/// One entry per chain and set: an object that was made anew is listed last.
fn nft_listing() -> Vec<String> {
    let text = sh("nft --stateless list ruleset");
    let text = text.replace("\n\n", "\n").replace("\n\t\t", "|").replace("\n\t}", "");
    let mut blocks: Vec<String> = text.lines().map(String::from).collect();
    blocks.sort();
    blocks
}

const NATIVE: &str = r#"table ip t {
    comment "mine"
    counter seen {}
    quota spent { over 1 mbytes }
    set plain { type ipv4_addr; elements = { 10.0.0.1 }; }
    set ranges { type ipv4_addr; flags interval; elements = { 10.1.0.0/16, 10.2.0.0/16, 10.9.0.1-10.9.0.7 }; }
    set boxes { type ipv4_addr . inet_service; flags interval; elements = { 10.1.0.0/16 . 1-9 }; }
    set sticky { type ipv4_addr; flags dynamic,timeout; timeout 3h; }
    map ports { type inet_proto . inet_service : verdict; elements = { tcp . 80 comment "web" : goto a }; }
    chain in { type filter hook input priority 3; policy accept; jump c; }
    chain a { comment "first"; }
    chain b { counter; }
    chain c { meta l4proto . th dport vmap @ports; ip saddr @plain jump a; }
}"#;

#[test]
fn a_large_set_comes_back_in_one_transaction() {
    in_namespace(|| {
        sh("nft add table ip t; nft 'add set ip t s { type inet_service; flags interval; }'");
        sh("echo \"add element ip t s { $(seq -s, 1 2 9000) }\" | nft -f -");
        Bench::new().survives("nft flush ruleset", nft_listing);
    });
}

#[test]
fn a_plan_lands_behind_unrelated_commits_only() {
    for (write, is_unrelated) in [
        ("nft 'add table ip bans; add chain ip bans c'", true),
        ("iptables-nft -t nat -A OTHER -j RETURN; iptables-nft -t nat -N NEW", true),
        ("iptables-nft -t nat -A PREROUTING -j OTHER", true),
        ("iptables-nft -t nat -A OUTPUT -j OTHER", false),
        ("iptables-nft -t nat -A KUBE-SVC-1 -j RETURN", false),
        ("iptables-nft -t nat -D PREROUTING -j KUBE-SERVICES", false),
        ("iptables-nft -t nat -R PREROUTING 1 -j OTHER", false),
        ("iptables-nft -t nat -E KUBE-SVC-1 RENAMED", false),
        ("nft add table ip bans; nft add table ip kube-proxy", false),
    ] {
        in_namespace(|| {
            sh(&iptables_sync(2));
            sh("for rule in '-N OTHER' '-A OUTPUT -j KUBE-SERVICES' '-A PREROUTING -j KUBE-SERVICES'
                do iptables-nft -t nat $rule; done");
            let mut bench = Bench::configured();
            let want = bench.live.clone();
            sh("iptables-nft -t nat -F OUTPUT");
            bench.follow();
            let plan = bench.plan(&want);
            sh(write);
            let expected = if is_unrelated { Ok(()) } else { Err(ApplyError::Conflict) };
            assert_eq!(bench.store.apply(&plan, &bench.live), expected, "{write}");
            let is_back = sh("iptables-nft -t nat -S OUTPUT").contains("KUBE-SERVICES");
            assert_eq!(is_back, is_unrelated, "{write}");

            let updates = bench.look(ReadMode::Events);
            assert!(updates.iter().all(|update| update.source == Source::Event), "{write}");
            let mut kernel = super::read().unwrap();
            kernel.retain(|key, _| key.scope.table != *"bans");
            assert_eq!(changes(&bench.live, &kernel), [], "{write}");
        });
    }
}

/// Runs `work` while another thread keeps deleting and making chains in `table`, whose chains
/// `OTHER-0` to `OTHER-99` must exist.
fn beside_a_busy_writer(table: &str, work: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (stop, mut session) = (AtomicBool::new(false), Session::open().unwrap());
    std::thread::scope(|threads| {
        threads.spawn(|| {
            for n in (0..).take_while(|_| !stop.load(Ordering::Relaxed)) {
                let scope = uapi::scope(Family::Ipv4, table.as_bytes());
                let key = |n: usize| scope.key(Kind::Chain, format!("OTHER-{n}").as_str());
                let chain = Some(Object::default().into());
                let plan = [
                    Edit { key: key(n), live: chain.clone(), want: None },
                    Edit { key: key(n + 100), live: None, want: chain },
                ];
                let batch = Batch::new(&plan, &Ruleset::default(), &|_, _| Vec::new(), 0);
                assert_eq!(session.send(&batch).unwrap(), []);
                std::thread::sleep(Duration::from_millis(5));
            }
        });
        let _stop = Stop(&stop);
        work();
    });
}

#[test]
fn reads_and_repairs_go_on_beside_a_busy_writer() {
    for table in ["bans", "filter", "nat"] {
        in_namespace(|| {
            sh(&format!("nft add table ip {table}"));
            sh(&format!("seq 0 99 | sed 's/^/add chain ip {table} OTHER-/' | nft -f -"));
            sh(&iptables_sync(1000));
            let ours = |mut rules: Ruleset| {
                rules.retain(|key, _| key.name.as_bytes().starts_with(b"KUBE-"));
                rules
            };
            let want = ours(super::read().unwrap());
            beside_a_busy_writer(table, || {
                let mut bench = Bench::configured();
                let others =
                    bench.live.keys().filter(|it| it.name.as_bytes().starts_with(b"OTHER"));
                assert_eq!(others.count(), if table == "bans" { 0 } else { 100 });
                assert_eq!(changes(&ours(bench.live.clone()), &want), []);
                let mut found = bench.look(ReadMode::Full);
                found.retain(|update| update.source == Source::Poll);
                assert!(matches!(&found[..], [check] if check.changes.is_empty()), "{found:?}");

                sh("iptables-nft -t nat -F KUBE-SERVICES");
                bench.look(ReadMode::Events);
                let mut plan = bench.plan(&want);
                plan.retain(|edit| want.contains_key(&edit.key));
                std::thread::sleep(Duration::from_millis(50));
                assert_eq!(bench.store.apply(&plan, &bench.live), Ok(()));
                assert_eq!(sh("iptables-nft -t nat -S KUBE-SERVICES").lines().count(), 1001);
            });
        });
    }
}

#[test]
fn a_read_is_right_whatever_is_committed_during_it() {
    in_namespace(|| {
        sh(&format!("nft -f - <<'E'\n{NATIVE}\nE\n{}", iptables_sync(300)));
        let writes = format!(
            "for n in 1 2 3; do {} nft -f - <<'E'\ndelete table ip t\n{NATIVE}\nE
            nft 'add rule ip t c tcp dport {{ 1, 2 }}; add element ip t plain {{ 10.0.0.9 }}'
            nft 'add counter ip t more; delete quota ip t spent'; done",
            iptables_sync(300)
        );
        let is_done = AtomicBool::new(false);
        std::thread::scope(|threads| {
            // Each read is where a store starts from, so a wrong one is still wrong at the end.
            let readers = threads.spawn(|| {
                let mut benches = vec![Bench::new()];
                while !is_done.load(Ordering::Relaxed) && benches.len() < 40 {
                    benches.push(Bench::new());
                }
                benches
            });
            sh(&writes);
            is_done.store(true, Ordering::Relaxed);
            readers.join().unwrap().iter_mut().for_each(|bench| drop(bench.follow()));
        });
    });
}

#[test]
fn a_full_look_finds_in_the_background_what_events_missed() {
    in_namespace(|| {
        sh(&iptables_sync(3));
        let mut bench = Bench::new();
        let key = uapi::scope(Family::Ipv4, b"nat").key(Kind::Chain, "KUBE-SVC-1");
        let chain = bench.live.remove(&key);
        assert!(bench.store.next(&bench.live, ReadMode::Full).is_ok_and(|it| it.is_none()));
        assert!(bench.store.is_verifying());
        sh("iptables-nft -t nat -F KUBE-SVC-2");
        let updates = bench.follow();
        assert_eq!((updates.len(), updates[0].source), (2, Source::Event));
        assert_eq!(
            (&updates[1].changes[..], updates[1].source),
            (&[(key, chain)][..], Source::Poll)
        );
    });
}

#[test]
fn a_reload_keeps_queued_commits_and_reads_only_new_tables() {
    in_namespace(|| {
        sh(&iptables_sync(3));
        sh("nft 'add table ip old; add table ip new; add chain ip new a'");
        let mut bench = Bench::configured();
        bench.configure(&["old"]);
        bench.look(ReadMode::Events);
        sh("iptables-nft -t nat -F; nft add chain ip new b");
        bench.configure(&["new"]);
        sh("nft delete table ip nat");
        let updates = bench.look(ReadMode::Full);
        let seen: Vec<_> = updates.iter().map(|it| (it.writer.clone(), it.changes.len())).collect();
        let (tool, nobody) = (Writer::Unknown(Some("tool".into())), Writer::Unknown(None));
        assert_eq!(seen, [(tool.clone(), 4), (tool, 5), (nobody.clone(), 4), (nobody, 0)]);
        sh("nft 'add chain ip new c; delete table ip old'");
        assert_eq!((bench.follow().len(), bench.store.rereads()), (1, 0));
    });
}

#[test]
fn writers_to_other_tables_are_named_on_request_but_not_the_standby() {
    in_namespace(|| {
        let mut bench = Bench::configured();
        sh(&format!("nft add table ip {}1; iptables-nft -N OTHER", super::STANDBY_TABLE_PREFIX));
        bench.look(ReadMode::Events);
        assert_eq!(bench.store.take_untracked_writers(), []);
        sh("for n in $(seq 10); do nft add table ip t$n; done");
        assert!(bench.look(ReadMode::Events).is_empty());
        assert_eq!(bench.store.take_untracked_writers().len(), 8);
        assert_eq!(bench.store.take_untracked_writers(), []);
    });
}

#[test]
fn lost_events_lead_to_a_clean_read() {
    in_namespace(|| {
        let mut bench = Bench::new();
        bench.store.shrink_queue().unwrap();
        sh(
            "nft add table ip t; seq 500 | sed 's/^/add chain ip t c/' | nft -f -; nft add chain ip t last",
        );
        let spans: Vec<_> = bench.follow().iter().map(|update| update.span).collect();
        assert_eq!((spans, bench.live.len(), bench.store.rereads()), (vec![Span::Many], 502, 1));
    });
}

/// A full sync as kube-proxy writes it in iptables mode.
fn iptables_sync(services: usize) -> String {
    let chains: String = (0..services).map(|n| format!(":KUBE-SVC-{n} -\n")).collect();
    let rules: String = (0..services)
        .map(|n| format!("-A KUBE-SERVICES -j KUBE-SVC-{n}\n-A KUBE-SVC-{n} -j RETURN\n"))
        .collect();
    format!("iptables-nft-restore -n <<E\n*nat\n:KUBE-SERVICES -\n{chains}{rules}COMMIT\nE\n")
}

/// The same in nftables mode, with every flush ahead of the first addition.
fn nft_sync(services: usize) -> String {
    let each = |verb: &str, rest: &str| -> String {
        (0..services).map(|n| format!("{verb} ip kube-proxy service-{n} {rest}\n")).collect()
    };
    let (chains, flushes) = (each("add chain", ""), each("flush chain", ""));
    format!(
        "nft -f - <<E\nadd table ip kube-proxy\n{chains}E\nnft -f - <<E\n{flushes}{}E\n",
        each("add rule", "counter")
    )
}

#[test]
fn only_a_large_wipe_is_told_from_its_first_events() {
    let iptables = |size| iptables_sync(size) + "iptables-nft -t nat -A OUTPUT -j KUBE-SERVICES";
    for (setup, write, is_wipe) in [
        (iptables(150), "iptables-nft -t nat -F", true),
        (iptables(150), "iptables-nft -N OTHER; iptables-nft -t nat -F", true),
        (iptables(150), "printf '*nat\\nCOMMIT\\n' | iptables-nft-restore", true),
        (iptables(150), "nft flush ruleset", true),
        (iptables(150), &iptables_sync(150), false),
        (
            iptables(150),
            "iptables-nft -t nat -F OUTPUT; iptables-nft -t nat -F KUBE-SERVICES",
            false,
        ),
        (iptables(10), "iptables-nft -t nat -F", false),
        (nft_sync(150), "nft flush ruleset", true),
        (nft_sync(150), "nft flush table ip kube-proxy", true),
        (nft_sync(150), "nft delete table ip kube-proxy", true),
        (nft_sync(150), &nft_sync(150), false),
        (nft_sync(150), "nft flush chain ip kube-proxy service-1", false),
        (nft_sync(10), "nft flush ruleset", false),
    ] {
        in_namespace(|| {
            sh(&setup);
            let mut bench = Bench::configured();
            sh(write);
            assert_eq!(bench.store.wipe_under_way(&bench.live), is_wipe, "{write}");
            assert!(bench.follow().iter().all(|update| update.source == Source::Event));
        });
    }
}

#[test]
fn mangled_events_never_panic() {
    let events = in_namespace(|| {
        let mut socket = crate::kernel::netlink::socket::Socket::open(
            Some(rustix::net::netlink::NETFILTER),
            uapi::EVENT_GROUP,
        )
        .unwrap();
        sh(&format!("nft -f - <<'E'\n{NATIVE}\nadd rule ip t a tcp dport {{ 1, 2 }}\nE"));
        std::iter::from_fn(|| socket.receive().unwrap().map(|messages| messages.0.to_vec()))
            .flatten()
            .collect::<Vec<_>>()
    });
    assert!(events.len() > 1000);
    let mut rng = Rng::with_seed(3);
    for _ in 0..1000 {
        let mut mangled = events.clone();
        (0..rng.usize(1..30)).for_each(|_| mangled[rng.usize(..events.len())] = rng.u8(..));
        super::fuzz(&mangled);
    }
}
