//! Who is at the other end of the control socket.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tokio::net::unix::UCred;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::kernel::process::place;
use crate::model::record::{CommandKind, CommandRecord};
use crate::model::who::Who;

/// A stuck ancestor's command line must not keep an operator from pausing.
const MAX_READ_TIME: Duration = Duration::from_secs(1);

/// The record of a command that is about to be carried out, while its caller still waits.
pub async fn record(caller: UCred, command: CommandKind) -> CommandRecord {
    let time = humantime::format_rfc3339_micros(SystemTime::now().max(UNIX_EPOCH)).to_string();
    let pid = caller.pid().and_then(|pid| u32::try_from(pid).ok()).filter(|&pid| pid != 0);
    let read = spawn_blocking(move || Some(Who::of(&place::living(pid?)?)));
    let who = timeout(MAX_READ_TIME, read).await.ok().and_then(Result::ok).flatten();
    let uid = caller.uid();
    CommandRecord { time, command, seconds: None, owner: None, object_count: None, uid, pid, who }
}
