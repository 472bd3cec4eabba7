//! What can happen to a node. Each step makes sense alone, so that any of them can be left out.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::support::Mode;
use crate::support::damage::{self, WEB_CHAIN};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Step {
    /// `web` and `dns` get these pods.
    Scale(Pods),
    /// A tenant creates an object that kube-proxy ignores.
    OddService(usize),
    Damage(Damage),
    DamageWhileScaling(Damage, Pods),
    /// A script flushes kube-proxy's chains, pauses, and deletes them.
    Firewall {
        pause_ms: u64,
        is_wrapped: bool,
    },
    /// A script flushes the pod network's rules, and makes another ipset in place of its one.
    RemakeIpsets,
    BounceTunnel,
    Block(usize),
    DamageDuringPause(Damage),
    AcceptDamage(Damage),
    DamageWhileNfmendIsDown {
        damage: Damage,
        is_killed: bool,
    },
    ReloadNfmend,
    RestartProxy,
    Reboot,
}

/// Indexes of the node's pods; never none.
pub type Pods = Vec<usize>;

/// One of the kinds of damage that a mode has.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Damage {
    Flush,
    Wipe,
    Edit(usize),
}

/// Rules of another program's that cut Services off, less `-I` or `-D`.
pub const BLOCKS: [&str; 4] = [
    "FORWARD -p tcp --dport 8080 -j REJECT",
    "FORWARD -p udp -j DROP",
    "PREROUTING -t raw -p tcp --dport 30000 -j DROP",
    "FORWARD -d 10.245.0.0/16 -j REJECT",
];

impl Step {
    pub fn random(rng: &mut Rng) -> Self {
        let damage = Damage::random(rng);
        let first = rng.usize(..3);
        let pods = (first..first + rng.usize(1..=3)).map(|pod| pod % 3).collect();
        match rng.u8(..17) {
            0 => Self::Scale(pods),
            1 => Self::OddService(rng.usize(..3)),
            2 | 3 => Self::Damage(damage),
            4 | 5 => Self::DamageWhileScaling(damage, pods),
            6 | 7 => Self::Firewall { pause_ms: rng.u64(..2000), is_wrapped: rng.u8(..3) == 0 },
            8 => Self::RemakeIpsets,
            9 => Self::BounceTunnel,
            10 => Self::Block(rng.usize(..BLOCKS.len())),
            11 => Self::DamageDuringPause(damage),
            12 => Self::AcceptDamage(damage),
            13 => Self::DamageWhileNfmendIsDown { damage, is_killed: rng.bool() },
            14 => Self::ReloadNfmend,
            15 => Self::RestartProxy,
            _ => Self::Reboot,
        }
    }

    /// Whether it leaves something that an operator must put right on a node without nfmend.
    pub fn disturbs(&self) -> bool {
        !matches!(
            self,
            Self::Scale(_)
                | Self::OddService(_)
                | Self::ReloadNfmend
                | Self::RestartProxy
                | Self::Reboot
        )
    }

    /// Whether it touches kube-proxy's rules, and so may be the cause of a resync.
    pub fn damages_proxy_rules(&self) -> bool {
        self.disturbs() && !matches!(self, Self::BounceTunnel | Self::Block(_))
    }
}

impl Damage {
    fn random(rng: &mut Rng) -> Self {
        match rng.u8(..4) {
            0 => Self::Flush,
            1 => Self::Wipe,
            _ => Self::Edit(rng.usize(..100)),
        }
    }

    pub fn script(self, mode: Mode) -> String {
        match self {
            Self::Flush => mode.flush().into(),
            Self::Wipe => damage::wipe(mode).into(),
            Self::Edit(index) => {
                let mut all = damage::single(mode);
                let script = all.swap_remove(index % all.len()).script;
                // kube-proxy's list of Services has another order on each node.
                let Some(tool) = script.strip_suffix(" -D KUBE-SERVICES 1") else { return script };
                format!(
                    "{tool} -D KUBE-SERVICES $({tool} -w -nL KUBE-SERVICES --line-numbers |
                       sed -n 's/ *{WEB_CHAIN}.*//p')"
                )
            }
        }
    }
}

/// It fails if kube-proxy's rules are back before the pause ends.
pub fn firewall(mode: Mode, pause_ms: u64) -> String {
    let pause = format!("sleep {}", pause_ms as f64 / 1000.0);
    if mode == Mode::Nftables {
        return format!(
            "nft flush table ip kube-proxy; {pause}; nft delete chain ip kube-proxy services
             nft 'add table ip own; add chain ip own logins; flush chain ip own logins
               add rule ip own logins tcp dport 22 accept'"
        );
    }
    format!(
        "iptables -w -F; iptables -w -t nat -F; {pause}; iptables -w -X; iptables -w -t nat -X
         iptables -w -N logins; iptables -w -A logins -j ACCEPT
         iptables -w -A INPUT -p tcp --dport 22 -j logins"
    )
}
