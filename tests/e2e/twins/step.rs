//! What can happen to a node. Each step makes sense alone, so that any of them can be left out.

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::support::Mode;
use crate::support::damage;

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
        match rng.u8(..32) {
            0..3 => Self::Scale(pods),
            3..5 => Self::OddService(rng.usize(..3)),
            5..10 => Self::Damage(damage),
            10..13 => Self::DamageWhileScaling(damage, pods),
            13..16 => Self::Firewall { pause_ms: rng.u64(..2000), is_wrapped: rng.u8(..3) == 0 },
            16..18 => Self::RemakeIpsets,
            18..20 => Self::BounceTunnel,
            20..22 => Self::Block(rng.usize(..BLOCKS.len())),
            22..24 => Self::DamageDuringPause(damage),
            24..26 => Self::AcceptDamage(damage),
            26..28 => Self::DamageWhileNfmendIsDown { damage, is_killed: rng.bool() },
            28..30 => Self::ReloadNfmend,
            30 => Self::RestartProxy,
            _ => Self::Reboot,
        }
    }

    pub fn new_pods(&self) -> Option<&Pods> {
        match self {
            Self::Scale(pods) | Self::DamageWhileScaling(_, pods) => Some(pods),
            _ => None,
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

    /// Whether kube-proxy writes while its rules are damaged: for new endpoints, or a lost canary.
    pub fn makes_proxy_write(&self) -> bool {
        match self {
            Self::DamageWhileScaling(..) => true,
            Self::Damage(damage)
            | Self::DamageDuringPause(damage)
            | Self::AcceptDamage(damage)
            | Self::DamageWhileNfmendIsDown { damage, .. } => matches!(damage, Damage::Wipe),
            _ => false,
        }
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
                script
                    .strip_suffix(" -t nat -D KUBE-SERVICES 1")
                    .map_or(script.clone(), damage::unlist_web)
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
