//! Parsers for the numbers in flags.

use std::time::Duration;

use deltafan_server::settings::parse_duration;

/// Reads a percentage, such as `95` or `95%`.
pub(super) fn parse_percent(text: &str) -> Result<f64, String> {
    let percent = text.trim().trim_end_matches('%').parse().ok();
    percent
        .filter(|percent| (0.0..=100.0).contains(percent))
        .ok_or("expected a percentage from 0 to 100".into())
}

/// Reads a duration, or bare seconds as in the API's `timeout`.
pub(super) fn parse_timeout(text: &str) -> Result<Duration, String> {
    parse_duration(text).or_else(|error| match text.parse::<f64>() {
        Ok(_) => parse_duration(&format!("{text}s")),
        Err(_) => Err(error),
    })
}

/// A parser for one of the API's own words, such as an edge's state. It reads the word as the API would.
pub(crate) fn one_of<T>(words: &'static [&'static str]) -> impl clap::builder::TypedValueParser<Value = T>
where
    T: serde::de::DeserializeOwned + Clone + Send + Sync + 'static,
{
    use clap::builder::{PossibleValuesParser, TypedValueParser};
    PossibleValuesParser::new(words).try_map(|word| serde_json::from_value(word.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_as_people_type_them() {
        assert_eq!(parse_percent("99.5%"), Ok(99.5));
        assert_eq!(parse_timeout("90"), Ok(Duration::from_secs(90)));
        assert_eq!(parse_timeout("500ms"), Ok(Duration::from_millis(500)));
        for text in ["101", "-1", "NaN", ""] {
            assert!(parse_percent(text).is_err(), "{text}");
        }
        for text in ["-1", "inf", "1e300", "soon"] {
            assert!(parse_timeout(text).is_err(), "{text}");
        }
    }
}
