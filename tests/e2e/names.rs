//! Neither a name like an owner's, nor an unusual shell, nor another encoding makes a write drift.

use crate::scenario::*;
use crate::support::process::unpacked;
use crate::support::*;

in_modes!([iptables legacy]: chains_named_like_an_owners_stay_their_makers);
in_modes!([iptables legacy]: a_save_and_restore_is_no_drift);

/// A program's chain in `nat`, the rule that jumps to it, and its own rule.
struct LookAlike {
    maker: &'static str,
    chain: &'static str,
    jump: &'static str,
    rule: &'static str,
}

const LOOK_ALIKES: [LookAlike; 5] = [
    LookAlike {
        maker: "edgemesh-agent",
        chain: "KUBE-PORTALS-CONTAINER",
        jump: "PREROUTING",
        rule: "-d 198.51.100.9 -p tcp --dport 80 -j DNAT --to 169.254.96.16:40001",
    },
    LookAlike {
        maker: "edgemesh-agent",
        chain: "KUBE-NODEPORT-HOST",
        jump: "OUTPUT -m addrtype --dst-type LOCAL",
        rule: "-p tcp --dport 31000 -j DNAT --to 169.254.96.16:40002",
    },
    LookAlike {
        maker: "egress-cni",
        chain: "CNI-E4-0123456789abcdef01234",
        jump: "POSTROUTING -s 169.254.172.2",
        rule: "-j SNAT --to-source 192.0.2.1",
    },
    LookAlike {
        maker: "setup",
        chain: "KUBE-API",
        jump: "PREROUTING",
        rule: "-d 198.51.100.7 -p tcp --dport 6443 -j DNAT --to 10.244.0.10:8080",
    },
    LookAlike {
        maker: "setup",
        chain: "KUBE-SVC-REGISTRY",
        jump: "PREROUTING",
        rule: "-d 198.51.100.8 -p tcp --dport 5000 -j DNAT --to 10.244.0.11:8080",
    },
];

impl LookAlike {
    fn run(&self, netns: &Netns, commands: &[String]) {
        let lines: Vec<_> = commands.iter().map(|it| format!("iptables -w -t nat {it}")).collect();
        netns.sh_as(self.maker, &lines.join("\nsleep 0.05\n"));
    }

    fn make(&self, netns: &Netns) {
        let Self { chain, jump, rule, .. } = self;
        let add = [format!("-A {chain} {rule}"), format!("-A {jump} -j {chain}")];
        self.run(netns, &[&[format!("-N {chain}")][..], &add].concat());
    }

    fn edit(&self, netns: &Netns) {
        let chain = self.chain;
        self.run(netns, &[format!("-I {chain} -s 203.0.113.1 -j RETURN"), format!("-D {chain} 2")]);
    }

    fn remove(&self, netns: &Netns) {
        let Self { chain, jump, .. } = self;
        self.run(
            netns,
            &[format!("-D {jump} -j {chain}"), format!("-F {chain}"), format!("-X {chain}")],
        );
    }
}

fn chains_named_like_an_owners_stay_their_makers(mode: Mode) {
    let cluster = Cluster::start(mode);
    let (twin, kube_proxys) = (Twin::of(&cluster), cluster.kube_rules());
    twin.copy_rules();
    let on_both = |step: fn(&LookAlike, &Netns)| {
        for netns in [&*twin, &**cluster] {
            LOOK_ALIKES.iter().for_each(|one| step(one, netns));
        }
    };
    let resynced = cluster.dir().join("resynced");
    let config = format!("proxy_lag = \"1s\"\nresync_command = [\"touch\", {resynced:?}]\n");
    let assert_left_alone = |daemon: &Daemon, what: &str| {
        assert_no_drift(daemon);
        assert_eq!(twin.same_rules(), Ok(()), "{what}");
        assert!(!resynced.exists(), "{what}: a resync was requested");
    };

    on_both(LookAlike::make);
    let_proxy_age();
    let daemon = Daemon::on(&cluster).api(&cluster).config(&config).start();
    assert_left_alone(&daemon, "there before nfmend started");
    on_both(LookAlike::edit);
    on_both(LookAlike::remove);
    on_both(LookAlike::make);
    assert_left_alone(&daemon, "edited, removed and made again");
    on_both(LookAlike::edit);
    assert_left_alone(&daemon, "made later, and edited");

    // They are not guarded either.
    cluster.sh("iptables -w -t nat -F; iptables -w -t nat -X");
    cluster.wait_for_kube_rules(&kube_proxys, "kube-proxy's rules alone");
    assert!(!cluster.rules().mention("CNI-E4"));
}

#[test]
fn an_owners_write_stands_through_any_shell_and_a_strangers_does_not() {
    let netns = Netns::new(Iptables::Nft);
    let config = "[[owner]]\nname = \"site\"\nwriters = [\"siteagent\"]\nchains = [\"SITE\"]\n";
    let daemon = Daemon::on(&netns).config(config).start();
    let mut agent = netns.resident("siteagent");
    agent.sh("iptables -N SITE");

    // Distributions install ksh93 under either name.
    let ksh = unpacked("bin/ksh93").join("bin/ksh93").display().to_string();
    netns.sh(&format!("ln -s {ksh} bin/ksh"));
    let zsh = format!("{} -f", unpacked("bin/zsh").join("bin/zsh").display());
    let shells = [&zsh, &ksh, "ksh", "bash", "dash"];
    let write = |shell, port| {
        format!("{shell} -c 'iptables -A SITE -p tcp --dport {port} -j ACCEPT; sleep 0.1; :'")
    };
    for (port, shell) in (1..).zip(shells) {
        agent.sh(&write(shell, port));
    }
    assert_no_drift(&daemon);
    let rules = netns.rules();
    assert_eq!(rules.lines("ip filter SITE").len(), shells.len());

    for shell in shells {
        netns.sh_as("stranger", &write(shell, 99));
        eventually(shell, || rules.same_as(&netns.rules()));
    }
}

/// `rewrite` gives some of kube-proxy's rules other bytes with the same meaning.
fn is_followed(mode: Mode, rewrite: &str) {
    let cluster = Cluster::with_shapes(mode);
    let daemon = Daemon::start(&cluster);
    let fingerprint = || daemon.owner("kube-proxy", mode.backend())["live_fingerprint"].clone();
    let (before, first) = (cluster.kube_rules(), fingerprint());
    cluster.sh_as("kube-router", rewrite);
    assert_no_drift(&daemon);
    assert_ne!(fingerprint(), first, "the rewrite changed no byte, so this shows nothing");
    before.assert_same(&cluster.kube_rules(), "the rewrite changed the meaning");

    heals(
        &cluster,
        &daemon,
        "iptables -t nat -R KUBE-POSTROUTING 1 -m mark --mark 0x4000/0x4000 -j RETURN",
    );
    heals(&cluster, &daemon, "iptables -t nat -F");
    assert_shapes_answer(&cluster);
}

#[test]
fn a_rewrite_with_the_same_meaning_is_no_drift() {
    is_followed(
        Mode::IptablesNft,
        r#"handle=$(nft --handle list chain ip nat KUBE-POSTROUTING | awk '/return/ { print $NF }')
        nft "replace rule ip nat KUBE-POSTROUTING handle $handle meta mark & 0x4000 != 0x4000 return""#,
    );
}

/// A save spells out the mask of session affinity's `recent` match.
fn a_save_and_restore_is_no_drift(mode: Mode) {
    is_followed(mode, "for ip in ip ip6; do ${ip}tables-save | ${ip}tables-restore; done");
}

#[test]
#[ignore = "needs the xtables-nft-multi of another release in NFMEND_OTHER_IPTABLES"]
fn a_save_and_restore_by_another_release_is_no_drift() {
    let other = std::env::var("NFMEND_OTHER_IPTABLES").expect("NFMEND_OTHER_IPTABLES");
    is_followed(
        Mode::IptablesNft,
        &format!("for ip in ip ip6; do ${{ip}}tables-save | {other} ${{ip}}tables-restore; done"),
    );
}
