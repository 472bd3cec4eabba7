//! How soon nfmend says that another program's rule has cut every Service off.

use std::time::Instant;

use crate::costs::wait_until_quiet;
use crate::results::Tracing;
use crate::support::*;

pub fn measure(cluster: &Cluster, daemon: &Daemon) -> Tracing {
    let wait_for_gauge = |name, is_above_zero| {
        wait::within(120.0, name, || {
            let value = daemon.metric(name, &[]);
            ((value > 0.0) == is_above_zero).then_some(()).ok_or_else(|| value.to_string())
        })
    };
    wait_for_gauge("nfmend_services_traced", true);
    wait_for_gauge("nfmend_services_broken", false);
    wait_until_quiet(daemon);
    cluster.sh("iptables -w -I FORWARD -j DROP");
    let blocked = Instant::now();
    wait_for_gauge("nfmend_services_broken", true);
    let noticed_ms = blocked.elapsed().as_secs_f64() * 1e3;
    cluster.sh("iptables -w -D FORWARD -j DROP");
    wait_for_gauge("nfmend_services_broken", false);
    wait_until_quiet(daemon);
    Tracing { noticed_ms }
}
