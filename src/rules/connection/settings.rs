//! The sysctls that stop a packet on its way through the node.

use crate::model::key::{Backend, Family, Kind, Scope};
use crate::model::traffic::{Blocker, BlockerKind, Extent};
use crate::rules::machine::{Link, Truth};
use crate::rules::site::Site;

pub fn setting_blocker(name: &str, text: String) -> Blocker {
    let key = Scope::new(Backend::Sysctl, Family::Inet, "").key(Kind::Setting, name);
    Blocker {
        kind: BlockerKind::Setting,
        extent: Extent::General,
        text,
        keys: vec![key],
        rule: None,
    }
}

impl Site<'_> {
    /// The reverse path filter on a link, if it has one. The higher of two settings counts.
    pub fn source_filter(&self, input: u32) -> Option<Blocker> {
        let (link, everywhere) = (self.link(input)?, self.topology.settings.rp_filter);
        let (place, value) = match link.rp_filter {
            own if own >= everywhere => (link.name.to_string().replace('.', "/"), own),
            _ => ("all".into(), everywhere),
        };
        let name = format!("net.ipv4.conf.{place}.rp_filter");
        let text =
            format!("{name} is {value}, and the way back does not lead out of {}", link.name);
        (value != 0 && self.family == Family::Ipv4)
            .then(|| Blocker { extent: Extent::Specific, ..setting_blocker(&name, text) })
    }

    /// Why packets that arrive on this link are not forwarded, if they are not.
    pub fn refuses_to_forward(&self, input: Link) -> Option<Blocker> {
        let is_v6 = self.family == Family::Ipv6;
        if is_v6 && self.topology.settings.forwards_ipv6 {
            return None;
        }
        let forwards =
            self.link_is(input, |it| if is_v6 { it.forwards_ipv6 } else { it.forwards_ipv4 });
        if forwards != Truth::No {
            return None;
        }
        let link = match input {
            Link::Known(index) => self.link(index),
            _ => self.pod_links.first().copied(),
        };
        let name = if is_v6 {
            "net.ipv6.conf.all.forwarding".to_owned()
        } else if self.topology.links.iter().all(|link| !link.forwards_ipv4) {
            "net.ipv4.ip_forward".to_owned()
        } else {
            link?.forwarding_setting()
        };
        Some(setting_blocker(&name, format!("{name} is 0")))
    }
}
