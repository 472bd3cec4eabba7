//! Frees the UDP flows that the standby may have sent to an endpoint that has since been removed.
//!
//! kube-proxy deletes such a flow's conntrack entry just after its own write. The standby trails
//! that write, so it can make the entry again, and kube-proxy does not look a second time.

use std::io;

use crate::kernel::conntrack::{self, Routes};

/// Each UDP endpoint that a table in the kernel has offered, until its flows have been freed.
#[derive(Default)]
pub struct Offered(Routes);

impl Offered {
    pub fn note(&mut self, routes: &Routes) {
        self.0.extend(routes);
    }

    /// Deletes the flows to every offered endpoint that is not in `current`. Call it only once no
    /// table offers those. After an error, the next call tries them again.
    pub fn free_removed(&mut self, current: &Routes) -> io::Result<()> {
        conntrack::unpin(&(&self.0 - current))?;
        self.0.retain(|route| current.contains(route));
        Ok(())
    }
}
