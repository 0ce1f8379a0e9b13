//! What a webhook's response means for the event that was posted.

use std::time::{Duration, SystemTime};

use http::header::RETRY_AFTER;
use http::{HeaderMap, StatusCode};

/// A longer `Retry-After` is cut to this, so that a mistake in it cannot silence the webhook for long.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60 * 60);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Taken,
    /// The receiver objects to this event, and would do so again.
    Refused(StatusCode),
    /// The receiver wants no further event.
    Gone,
    /// The same post may succeed later. A wrong secret or path counts as this too, so that it loses no event.
    Failed {
        cause: String,
        retry_after: Duration,
    },
}

impl Verdict {
    pub(super) fn of(status: StatusCode, headers: &HeaderMap, now: SystemTime) -> Self {
        let retry_after = retry_after(headers, now);
        match status {
            _ if status.is_success() => Self::Taken,
            StatusCode::GONE => Self::Gone,
            StatusCode::BAD_REQUEST
            | StatusCode::NOT_ACCEPTABLE
            | StatusCode::CONFLICT
            | StatusCode::PAYLOAD_TOO_LARGE
            | StatusCode::UNPROCESSABLE_ENTITY
                if retry_after.is_none() =>
            {
                Self::Refused(status)
            }
            _ => Self::Failed {
                cause: format!("it responded with {status}"),
                retry_after: retry_after.unwrap_or_default(),
            },
        }
    }

    pub(super) fn failed(cause: String) -> Self {
        Self::Failed { cause, retry_after: Duration::ZERO }
    }
}

/// The header is a number of seconds, or a date.
fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    let wait = match text.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(now).unwrap_or_default(),
    };
    Some(wait.min(LONGEST_RETRY_AFTER))
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    /// The seconds that the receiver asks for, if the event is to be posted again.
    fn wait(status: u16, retry_after: Option<&str>) -> Option<u64> {
        let headers = retry_after.iter().map(|text| (RETRY_AFTER, text.parse().unwrap())).collect();
        match Verdict::of(StatusCode::from_u16(status).unwrap(), &headers, UNIX_EPOCH) {
            Verdict::Failed { retry_after, .. } => Some(retry_after.as_secs()),
            _ => None,
        }
    }

    #[test]
    fn an_event_is_posted_again_unless_the_receiver_objects_to_the_event_itself() {
        for status in [301, 401, 403, 404, 408, 429, 500, 503] {
            assert_eq!(wait(status, None), Some(0), "{status}");
        }
        for status in [400, 406, 409, 413, 422] {
            assert_eq!(wait(status, None), None, "{status}");
        }
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_and_at_most_an_hour() {
        assert_eq!(wait(429, Some("120")), Some(120));
        assert_eq!(wait(413, Some("5")), Some(5));
        assert_eq!(wait(503, Some("Thu, 01 Jan 1970 00:01:30 GMT")), Some(90));
        assert_eq!(wait(503, Some("99999999999")), Some(3600));
        assert_eq!(wait(503, Some("soon")), Some(0));
    }
}
