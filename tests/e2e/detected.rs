//! The owners that nfmend detects, as stand-ins: a program of the right name loads what the real
//! one's source writes, from `tests/fixtures/owners`. Real Docker and Podman are in `node/`.

use std::path::Path;

use crate::scenario::*;
use crate::support::*;

/// Each owner and its program.
const OWNERS: [(&str, &str); 13] = [
    ("flannel", "flanneld"),
    ("calico", "calico-node"),
    ("cilium", "cilium-agent"),
    ("aws-vpc-cni", "aws-k8s-agent"),
    ("kube-router", "kube-router"),
    ("antrea", "antrea-agent"),
    ("ip-masq-agent", "ip-masq-agent-v2"),
    ("gke-ip-masq", "configure-helper.sh"),
    ("azure-npm", "azure-npm"),
    ("kindnet", "kindnetd"),
    ("node-local-dns", "node-cache"),
    ("cri-o", "crio"),
    ("podman", "conmon"),
];
const EACH_TABLE: &str = "for table in raw mangle nat filter; do";

/// The script that writes an owner's files of those kinds.
fn rules_of(owner: &str, kinds: &[&str]) -> String {
    let load = |kind: &&str| {
        let file = format!("{}/tests/fixtures/owners/{owner}.{kind}", env!("CARGO_MANIFEST_DIR"));
        let tool = match *kind {
            "ipset" => "ipset restore -exist -file",
            "iptables" => "iptables-restore -w --noflush",
            "nft" => "nft -f",
            _ => "ip -batch",
        };
        Path::new(&file).exists().then(|| format!("{tool} '{file}'\n"))
    };
    kinds.iter().filter_map(load).collect::<String>() + "true"
}

fn start(netns: &Netns, name: &str, kinds: &[&str]) -> Resident {
    let (_, program) = OWNERS.iter().find(|(owner, _)| *owner == name).expect(name);
    let mut agent = netns.resident(program);
    agent.sh(&rules_of(name, kinds));
    agent
}

fn start_all(netns: &Netns, kinds: &[&str]) -> Vec<Resident> {
    OWNERS.iter().map(|(owner, _)| start(netns, owner, kinds)).collect()
}

#[track_caller]
fn comes_back(netns: &Netns, daemon: &Daemon, wipe: &str) {
    daemon.wait_in_sync();
    let before = netns.rules().without_empty_built_in_chains();
    netns.sh_as("firewall", wipe);
    eventually(&format!("the repair of `{wipe}`"), || {
        before.same_as(&netns.rules().without_empty_built_in_chains())
    });
}

#[track_caller]
fn stands(netns: &Netns, daemon: &Daemon, what: &str) {
    let after = netns.rules();
    daemon.wait_in_sync();
    daemon.never_breaks(what, || after == netns.rules());
}

in_modes!([iptables legacy]:
    every_owners_rules_come_back_after_each_kind_of_flush,
    each_owner_alone_comes_back_as_found_at_start,
    a_wipe_that_begins_like_an_edit_comes_back_whole,
    targeted_edits_and_restarts_are_followed,
    renamed_chains_are_no_wipe,
    what_the_owner_writes_again_is_there_once,
);

fn every_owners_rules_come_back_after_each_kind_of_flush(mode: Mode) {
    let netns = Netns::new(mode.iptables());
    let daemon = Daemon::start(&netns);
    let mut agents = Vec::new();
    for (owner, _) in OWNERS {
        agents.push(start(&netns, owner, &["ipset", "iptables"]));
        wait_until(owner, || daemon.owner(owner, mode.backend())["state"] == "guarding");
    }
    assert_no_drift(&daemon);
    let sets = netns.sh("ipset save | sed 's/ initval.*//' | sort");
    let mut wipes = vec![
        "iptables -t nat -F".to_owned(),
        "iptables -F FORWARD".to_owned(),
        format!("{EACH_TABLE} iptables -t $table -F; iptables -t $table -X; done"),
        format!("{EACH_TABLE} printf '*%s\\nCOMMIT\\n' $table; done | iptables-restore"),
        format!("{EACH_TABLE} iptables -t $table -F; done; ipset flush"),
        format!("{EACH_TABLE} iptables -t $table -F; done; sleep 0.1; ipset destroy"),
    ];
    wipes.extend((mode == Mode::IptablesNft).then(|| "nft flush ruleset".to_owned()));
    for wipe in wipes {
        comes_back(&netns, &daemon, &wipe);
        wait_until("the ipsets", || sets == netns.sh("ipset save | sed 's/ initval.*//' | sort"));
    }
}

fn each_owner_alone_comes_back_as_found_at_start(mode: Mode) {
    for (owner, _) in OWNERS {
        let netns = Netns::new(mode.iptables());
        let _agent = start(&netns, owner, &["ipset", "iptables"]);
        let daemon = Daemon::start(&netns);
        comes_back(&netns, &daemon, &format!("{EACH_TABLE} iptables -t $table -F; done"));
        daemon.wait_for_incident(0, |it| it["drift"][0]["owner"] == owner);
    }
}

/// Without its command line, the flush of a chain with one rule looks like this deletion.
fn a_wipe_that_begins_like_an_edit_comes_back_whole(mode: Mode) {
    let netns = Netns::new(mode.iptables());
    let _agent = start(&netns, "kube-router", &["ipset", "iptables"]);
    let daemon = Daemon::start(&netns);
    comes_back(&netns, &daemon, "iptables -t nat -D POSTROUTING 1; sleep 0.2; iptables -F; true");
}

#[test]
fn an_owner_that_flushes_another_ones_rules_has_done_damage() {
    let netns = Netns::new(Iptables::Nft);
    let [mut flannel, _other] = ["flannel", "kindnet"].map(|it| start(&netns, it, &["iptables"]));
    let daemon = Daemon::start(&netns);
    let rules = || netns.sh("iptables -t nat -S | grep KIND-");
    let before = rules();
    flannel.sh("iptables -t nat -F");
    let incident = daemon.wait_for_incident(0, |it| it["outcome"] == "repaired");
    assert_eq!(incident["writer"], "flanneld", "{incident}");
    assert_eq!(rules(), before);
}

#[test]
fn native_tables_come_back_after_flush_ruleset() {
    let netns = Netns::new(Iptables::Nft);
    let _agents = start_all(&netns, &["nft"]);
    let daemon = Daemon::start(&netns);
    comes_back(&netns, &daemon, "nft flush ruleset");
    netns.sh("nft delete table ip flannel-ipv4");
    stands(&netns, &daemon, "the removal of one owner's table");
}

#[test]
fn a_lone_table_comes_back_after_flush_ruleset_but_not_after_its_own_deletion() {
    let netns = Netns::new(Iptables::Nft);
    let _agent = start(&netns, "antrea", &["nft"]);
    let daemon = Daemon::start(&netns);
    comes_back(&netns, &daemon, "nft flush ruleset");
    let table = netns.sh("nft list tables");
    assert_eq!(table.lines().count(), 1, "{table}");
    netns.sh(&format!("nft delete {table}"));
    stands(&netns, &daemon, "the removal of the table by its name");
}

#[test]
fn routes_and_ip_rules_come_back_after_a_flush_only() {
    let netns = Netns::new(Iptables::Nft);
    let _agents =
        ["calico", "aws-vpc-cni"].map(|owner| start(&netns, owner, &["ipset", "iptables", "ip"]));
    let daemon = Daemon::start(&netns);
    let show =
        "ip route show proto 80; for rule in 512 1024 1536; do ip rule show priority $rule; done";
    let before = netns.sh(show);
    // systemd-networkd deletes the rules that it does not know one at a time.
    let one_by_one =
        "for it in 512 1024 1536; do echo rule del priority $it; sleep 0.1; done | ip -b -";
    for wipe in ["ip route flush table main", one_by_one] {
        netns.sh_as("systemd-networkd", wipe);
        wait_until(wipe, || netns.sh(show) == before);
        daemon.wait_in_sync();
    }
    netns.sh("ip route del 10.244.2.0/24");
    daemon.wait_in_sync();
    daemon.never_breaks("one route's removal", || !netns.sh(show).contains("10.244.2.0"));
}

fn targeted_edits_and_restarts_are_followed(mode: Mode) {
    let netns = Netns::new(mode.iptables());
    netns.sh("iptables -A FORWARD -s 203.0.113.1 -j DROP");
    let agent = start(&netns, "calico", &["ipset", "iptables"]);
    let daemon = Daemon::start(&netns);
    // A later release of the agent, under a name that nfmend does not know.
    let mut successor = netns.resident("calico-next");
    successor.sh("iptables -I cali-FORWARD -s 10.244.9.9 -j DROP");
    stands(&netns, &daemon, "a new deny rule");
    successor.sh("iptables -F cali-FORWARD; iptables -A cali-FORWARD -s 10.244.9.8 -j DROP");
    stands(&netns, &daemon, "a rewritten chain");

    drop(agent);
    let mut agent = netns.resident("calico-node");
    agent.sh("iptables -A cali-FORWARD -s 10.244.9.7 -j DROP");
    assert_no_drift(&daemon);
    netns.sh_as("firewall", "iptables -F");
    wait_until("the edited rules", || netns.rules().mention("10.244.9.8"));
    assert!(netns.rules().mention("10.244.9.7") && !netns.rules().mention("10.244.9.9"));

    drop(agent);
    wait_until("the agent's end", || daemon.owner("calico", mode.backend())["state"] == "waiting");
    netns.sh_as("firewall", "iptables -F; iptables -X");
    stands(&netns, &daemon, "a wipe after the agent has gone");
}

/// Cilium's first step when it writes its rules anew, under a name that nfmend does not know.
fn renamed_chains_are_no_wipe(mode: Mode) {
    let netns = Netns::new(mode.iptables());
    let _agent = start(&netns, "cilium", &["ipset", "iptables"]);
    let daemon = Daemon::start(&netns);
    netns.sh_as("cilium-next", "iptables -t raw -E CILIUM_PRE_raw OLD_CILIUM_PRE_raw");
    assert_no_drift(&daemon);
}

fn what_the_owner_writes_again_is_there_once(mode: Mode) {
    let netns = Netns::new(mode.iptables());
    let mut agents = ["flannel", "node-local-dns"].map(|it| start(&netns, it, &["iptables"]));
    let daemon = Daemon::start(&netns);
    let before = netns.rules();
    // Both agents check for each rule, and add it if it is missing.
    let saved = netns.sh("iptables-save");
    let mut table = "";
    let mut ensure = [String::new(), String::new()];
    for line in saved.lines() {
        table = line.strip_prefix('*').unwrap_or(table);
        if let Some(rule) = line.strip_prefix("-A ") {
            let tool = format!("iptables -w -t {table}");
            ensure[usize::from(rule.contains("NodeLocal"))] +=
                &format!("{tool} -C {rule} 2>/dev/null || {tool} -A {rule}\n");
        }
    }
    let flush = format!("{EACH_TABLE} iptables -w -t $table -F; done");
    for is_paused in [true, false, false] {
        if is_paused {
            pause(&netns);
        }
        netns.sh_as("firewall", &flush);
        for (agent, script) in agents.iter_mut().zip(&ensure) {
            agent.sh(script);
        }
        if is_paused {
            resume(&netns);
        }
        daemon.wait_in_sync();
        let sorted = |text: String| {
            let mut rules: Vec<_> =
                text.lines().filter(|it| it.starts_with("-A")).map(String::from).collect();
            rules.sort();
            rules
        };
        eventually("each rule once", || {
            let now = sorted(netns.sh("iptables-save"));
            if now == sorted(saved.clone()) { Ok(()) } else { Err(now.join("\n")) }
        });
        let chain = "ip nat FLANNEL-POSTRTG";
        assert_eq!(netns.rules().lines(chain), before.lines(chain));
    }
}

#[test]
fn detection_can_be_turned_off_and_any_owner_given_a_mode() {
    let mode = |mode: &str| format!("[[owner]]\nname = \"flannel\"\nmode = \"{mode}\"");
    let (edit, flush) = ("iptables -D FLANNEL-FWD 1", "iptables -F; iptables -t nat -F");
    for (config, undoes_edits, undoes_flushes, reports) in [
        ("detect = false".to_owned(), false, false, false),
        (mode("audit"), false, false, true),
        (mode("restore-only"), false, true, true),
        (mode("strict"), true, true, true),
    ] {
        let netns = Netns::new(Iptables::Nft);
        let _agent = start(&netns, "flannel", &["iptables"]);
        let daemon = Daemon::on(&netns).config(&config).start();
        for (script, is_undone) in [(edit, undoes_edits), (flush, undoes_flushes)] {
            if is_undone {
                comes_back(&netns, &daemon, script);
            } else {
                netns.sh_as("firewall", script);
                let after = netns.rules();
                daemon.never_breaks(&config, || after == netns.rules());
            }
        }
        if reports {
            daemon.wait_for_incident(0, |it| it["drift"][0]["owner"] == "flannel");
        } else {
            assert!(daemon.incidents().is_empty());
        }
    }
}
