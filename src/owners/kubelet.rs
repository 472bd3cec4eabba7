//! kubelet: the few iptables chains that it keeps.

use super::chains;
use crate::model::owner::{Owner, Style, WriteProfile};

/// The name of the owner and of its program.
pub const NAME: &str = "kubelet";

/// kubelet as an owner.
pub fn owner() -> Owner {
    let claims = chains("KUBE-FIREWALL KUBE-MARK-DROP KUBE-IPTABLES-HINT");
    Owner {
        name: NAME.into(),
        writers: vec![NAME.into()],
        profile: WriteProfile {
            style: Style::Edits,
            resident: true,
            direct: true,
            jumps_first: true,
            static_objects: claims.clone(),
            ..WriteProfile::default()
        },
        claims,
        ..Owner::default()
    }
}
