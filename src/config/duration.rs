//! Durations as people type and read them.

use std::time::Duration;

use super::error::BadValue;

/// Longer ones are mistakes, and could overflow a clock.
pub const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 3600);

/// Takes `90s`, `1.5 h`, `1 hour and 30 minutes`, `01:30:00` and `PT1H30M` alike.
pub fn parse(text: &str) -> Result<Duration, BadValue> {
    // To humantime, a capital M is a month.
    let lower = text.to_lowercase().split_whitespace().collect::<Vec<_>>().join(" ");
    let mut plain = lower.replace(", ", " ").replace(" and ", " ").replace(['μ', 'µ'], "u");
    if let [hours, minutes, seconds] = plain.split(':').collect::<Vec<_>>()[..] {
        plain = format!("{hours}h {minutes}m {seconds}s");
    }
    let plain = plain.strip_prefix("pt").unwrap_or(&plain);
    let plain = if plain.starts_with('.') { format!("0{plain}") } else { plain.to_owned() };
    match humantime::parse_duration(&plain) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(BadValue::new(text, "is longer than a year; choose a shorter time")),
        Err(_) if plain.parse::<f64>().is_ok_and(|number| number.is_finite() && number > 0.0) => {
            let mend = format!("has no unit; write \"{plain}ms\", \"{plain}s\" or \"{plain}m\"");
            Err(BadValue::new(text, mend))
        }
        Err(_) => Err(BadValue::new(
            text,
            "is not a duration; write one like \"100ms\", \"30s\" or \"1h 30m\"",
        )),
    }
}

/// Seconds with about three significant digits: `850 µs`, `23.4 ms`, `1.20 s`, `5m 30s`.
pub fn brief(seconds: f64) -> String {
    match seconds {
        ..0.001 => format!("{:.0} µs", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        ..60.0 => format!("{seconds:.2} s"),
        _ => humantime::format_duration(Duration::from_secs(seconds.round() as u64)).to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_common_spelling_gives_the_same_time() {
        let spellings = "90m|90M|90 min| 90  Minutes |1.5h|1h30m|1 hour and 30 minutes|\
                         1 hr, 30 mins|01:30:00|PT1H30M|5400s|90\u{a0}m";
        for text in spellings.split('|') {
            assert_eq!(parse(text), Ok(Duration::from_secs(5400)), "{text}");
        }
        assert_eq!(parse(".5s"), Ok(Duration::from_millis(500)));
        assert_eq!(parse("250 µs"), Ok(Duration::from_micros(250)));
    }

    #[test]
    fn what_is_ambiguous_or_absurd_is_refused() {
        assert!(parse("30").unwrap_err().to_string().contains("\"30s\""));
        for text in ["", "-5s", "1,5s", "1:30", "soon", "inf", "2 years", "99999999999999999999h"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_are_shown_in_a_fitting_unit() {
        let shown = [0.00085, 0.02341, 1.2, 330.0].map(brief);
        assert_eq!(shown, ["850 µs", "23.4 ms", "1.20 s", "5m 30s"]);
    }
}
