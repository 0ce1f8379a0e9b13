//! Value parsers for settings that have a unit.

use std::time::Duration;

/// This is long enough to mean never, and short enough that adding it to any time cannot overflow.
const LONGEST_DURATION: Duration = Duration::from_secs(100 * 366 * 24 * 60 * 60);

/// Reads a duration such as `500ms`, `30s`, `5m` or `30d`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(duration) if duration <= LONGEST_DURATION => Ok(duration),
        Ok(_) => Err("a duration may be at most 100 years".into()),
        Err(_) => Err("expected a duration with its unit, such as 500ms, 30s, 5m or 30d".into()),
    }
}

/// As [`parse_duration`], for a period or a time limit, where zero makes no sense.
pub fn parse_positive_duration(text: &str) -> Result<Duration, String> {
    let duration = parse_duration(text)?;
    if duration.is_zero() { Err("the duration must be more than zero".into()) } else { Ok(duration) }
}

/// Reads a number of bytes such as `4096`, `16KiB` or `1GiB`.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let size = text.trim().parse::<bytesize::ByteSize>().ok();
    size.and_then(|size| usize::try_from(size.as_u64()).ok())
        .ok_or_else(|| "expected a size such as 4096, 16KiB, 64MiB or 1GiB".into())
}
