//! A report as people read it.

use std::fmt;
use std::time::Duration;

use super::{Clients, Explained, Report};

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, frontend) in self.frontends.iter().enumerate() {
            write!(f, "{}{frontend}", if index == 0 { "" } else { "\n" })?;
        }
        if !self.frontends.is_empty() && self.breaks.len() + self.notes.len() > 0 {
            writeln!(f)?;
        }
        remarks(f, "", &self.notes, &self.breaks)
    }
}

fn remarks(
    f: &mut fmt::Formatter<'_>,
    indent: &str,
    notes: &[String],
    breaks: &[String],
) -> fmt::Result {
    notes.iter().try_for_each(|note| writeln!(f, "{indent}note: {note}"))?;
    breaks.iter().try_for_each(|fault| writeln!(f, "{indent}BROKEN: {fault}"))
}

impl fmt::Display for Explained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.service.iter().try_for_each(|service| write!(f, "{service} "))?;
        writeln!(f, "{} on {}", self.frontend, self.backend)?;
        self.entries.iter().try_for_each(|entry| writeln!(f, "  {}", entry.join(" -> ")))?;
        self.clients.iter().try_for_each(|clients| write!(f, "{clients}"))?;
        if let Some(seconds) = self.affinity_seconds {
            let time = humantime::format_duration(Duration::from_secs(seconds.into()));
            let time = if seconds == 0 { "good".into() } else { time.to_string() };
            writeln!(
                f,
                "  affinity: a client keeps its pod for {time}; the shares are for new clients"
            )?;
        }
        remarks(f, "  ", &self.notes, &self.breaks)
    }
}

impl fmt::Display for Clients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let source = match (self.paths.iter().any(|way| way.endpoint.is_some()), self.masqueraded) {
            (false, _) => "",
            (true, true) => ", masqueraded",
            (true, false) => ", source address kept",
        };
        write!(f, "  from {}{source}", self.from)?;
        // The chains that all paths share are printed once.
        let first = self.paths.first().map_or(&[][..], |way| &way.chains);
        let is_shared =
            |at: &usize| self.paths.iter().all(|way| way.chains.get(*at) == first.get(*at));
        let shared = (0..first.len()).take_while(is_shared).count();
        writeln!(f, "{}{}", if shared > 0 { ": " } else { "" }, first[..shared].join(" -> "))?;
        let end =
            |way: &super::Way| way.endpoint.map_or(way.outcome.to_string(), |it| it.to_string());
        let width = self.paths.iter().map(|way| end(way).len()).max().unwrap_or(0);
        for way in &self.paths {
            let (percent, chains) = (way.share * 100.0, way.chains[shared..].join(" -> "));
            let digits = if percent < 1.0 { 3 } else { 1 };
            writeln!(
                f,
                "{}",
                format!("    {percent:5.digits$}%  {:width$}  {chains}", end(way)).trim_end()
            )?;
        }
        Ok(())
    }
}
