//! Times, as people type them.

use std::time::Duration;

/// Reads a number of seconds such as `30` or `0.5`, or a time with units such as `500ms` or `1h 30m`,
/// in any case. `inf`, `never` and a number that is too large to count give [`Duration::MAX`].
pub fn parse_seconds(text: &str) -> Result<Duration, String> {
    let lower = text.trim().to_ascii_lowercase();
    let time = match lower.trim_end_matches('s').trim_end().parse::<f64>() {
        Ok(seconds) => (seconds >= 0.0).then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        Err(_) if ["none", "never", "unlimited"].contains(&lower.as_str()) => Some(Duration::MAX),
        Err(_) => humantime::parse_duration(&lower).ok(),
    };
    time.ok_or_else(|| "give a number of seconds, such as 30 or 0.5, or a time such as 500ms or 2m".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_number_is_seconds_and_units_are_read_in_any_case() {
        let bare = [("0", 0), ("0.25", 250), (".5", 500), ("+1e1", 10_000), (" 2 s", 2000), ("2S", 2000)];
        let with_units = [("500ms", 500), ("500 MS", 500), ("10sec", 10_000), ("1.5M", 90_000), ("1h 1s", 3_601_000)];
        for (text, milliseconds) in bare.into_iter().chain(with_units) {
            assert_eq!(parse_seconds(text), Ok(Duration::from_millis(milliseconds)), "{text}");
        }
        for text in ["inf", "Infinity", "1e300", "none", "Never", "unlimited"] {
            assert_eq!(parse_seconds(text), Ok(Duration::MAX), "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "s", "-1", "-1ms", "nan", "0,5", "1:30", "1m30", "5 parsecs", "soon"] {
            assert!(parse_seconds(text).is_err(), "{text}");
        }
    }
}
