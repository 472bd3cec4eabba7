//! Which lines reach the log, from `--log-level` and `RUST_LOG`.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::{ParseError, Targets};

const OWN_TARGET: &str = env!("CARGO_CRATE_NAME");

/// nfmend's own lines at `level`, or from `info` up, and none of a library's.
pub fn own(level: Option<LevelFilter>) -> Targets {
    Targets::new().with_target(OWN_TARGET, level.unwrap_or(LevelFilter::INFO))
}

/// `directives` are `RUST_LOG`'s. Where they say nothing of nfmend, it logs as without them, so
/// that a value meant for another program hides no incident.
pub fn parse(level: Option<LevelFilter>, directives: &str) -> Result<Targets, ParseError> {
    let directives: Vec<_> =
        directives.split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
    if directives.is_empty() {
        return Ok(own(level));
    }
    let mut filter: Targets = directives.join(",").parse()?;
    let covers_nfmend =
        filter.default_level().is_some() || filter.iter().any(|(target, _)| target == OWN_TARGET);
    if level.is_some() || !covers_nfmend {
        filter.extend(own(level));
    }
    Ok(filter)
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn the_flag_beats_the_variable_which_beats_the_default() {
        let (debug, warn) = (Some(LevelFilter::DEBUG), Some(LevelFilter::WARN));
        for (flag, variable, guard, library) in [
            (None, "", Some(Level::INFO), None),
            (debug, "", Some(Level::DEBUG), None),
            (None, "debug", Some(Level::DEBUG), Some(Level::DEBUG)),
            (None, " kube=debug, ", Some(Level::INFO), Some(Level::DEBUG)),
            (None, "nfmend::watch=debug", Some(Level::DEBUG), None),
            (None, "nfmend=off", None, None),
            (warn, "nfmend=debug", Some(Level::WARN), None),
        ] {
            let filter = parse(flag, variable).unwrap();
            let levels = [Level::TRACE, Level::DEBUG, Level::INFO, Level::WARN, Level::ERROR];
            let lowest = |target| levels.into_iter().find(|it| filter.would_enable(target, it));
            assert_eq!((lowest("nfmend::watch"), lowest("kube")), (guard, library), "{variable}");
        }
        assert!(parse(None, "nfmend=loud").is_err());
    }
}
