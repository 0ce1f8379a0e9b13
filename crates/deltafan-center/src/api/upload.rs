//! Reading a request's body within limits of size, time and memory.

use std::time::Duration;

use axum::body::HttpBody;
use axum::extract::Request;
use bytes::Bytes;
use bytesize::ByteSize;
use deltafan_api::{ErrorCode, PublishRequest};
use futures_util::StreamExt;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::time::{Instant, timeout_at};

use super::caller::{Caller, Needs};
use super::input::Fingerprint;
use super::response::{ApiResult, ErrorResponse};
use crate::machine::Idempotency;
use crate::permits::Permit;

/// Up to this size a body is parsed in place and does not count as upload memory, so large uploads cannot keep
/// small ones out.
const SMALL_BODY_BYTES: usize = 64 << 10;
/// A body that trickles in more slowly than this, once its grace is spent, is given up on.
const SLOWEST_BYTES_PER_SECOND: f64 = 8192.0;
const SHORTEST_CHANGE_BYTES: usize = r#"{"key":"k","value":""}"#.len();
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// How large a body may be, and what a refusal says of that.
#[derive(Clone, Copy)]
pub(super) struct SizeLimit {
    pub(super) bytes: usize,
    /// Such as "one publish".
    pub(super) of: &'static str,
    /// The center's flag that raises it.
    pub(super) flag: Option<&'static str>,
}

impl SizeLimit {
    /// For the bodies that carry no values.
    pub(super) const COMMAND: Self = Self { bytes: SMALL_BODY_BYTES, of: "this call's body", flag: None };
    /// For the bodies that list tokens or edges.
    pub(super) const BULK: Self = Self { bytes: 64 << 20, of: "this call's body", flag: None };

    fn check(self, size_bytes: u64) -> ApiResult<()> {
        if size_bytes <= self.bytes as u64 {
            return Ok(());
        }
        let advice = self.flag.map(|flag| format!(", or raise the center's {flag}")).unwrap_or_default();
        let message = format!("{} is limited to {}: send less{advice}", self.of, ByteSize(self.bytes as u64));
        Err(ErrorResponse::new(ErrorCode::TooLarge, message))
    }
}

/// Reads bodies, and charges large ones to the caller's upload memory.
pub(super) struct Uploads {
    patience: Duration,
}

/// A body that has arrived.
pub(super) struct Upload<T> {
    pub(super) body: T,
    pub(super) idempotency: Option<Idempotency>,
    /// Keep it until the call has its response, since the body is in memory until then.
    pub(super) memory: Option<Permit>,
}

impl Uploads {
    pub(super) fn new(patience: Duration) -> Self {
        Self { patience }
    }

    /// The body as it is.
    pub(super) async fn raw(
        &self,
        caller: &Caller<impl Needs>,
        request: Request,
        limit: SizeLimit,
    ) -> ApiResult<Upload<Bytes>> {
        let (parts, body) = request.into_parts();
        limit.check(body.size_hint().lower())?;
        let mut fingerprint = Fingerprint::start(&parts)?;
        let mut pieces = body.into_data_stream();
        let (mut received, mut memory) = (Vec::new(), None::<Permit>);
        let started = Instant::now();
        loop {
            let earned = Duration::from_secs_f64(received.len() as f64 / SLOWEST_BYTES_PER_SECOND);
            let deadline = Instant::now().min(started + earned) + self.patience;
            let Some(piece) = timeout_at(deadline, pieces.next()).await.map_err(|_| too_slow())? else {
                break;
            };
            let piece =
                piece.map_err(|error| ErrorResponse::bad_request(format!("the body broke off: {error}")))?;
            let size_bytes = received.len() + piece.len();
            limit.check(size_bytes as u64)?;
            // Only bytes that have arrived are charged, so a large Content-Length reserves nothing.
            match &mut memory {
                Some(memory) => memory.grow_to(size_bytes)?,
                None if size_bytes > SMALL_BODY_BYTES => {
                    memory = Some(caller.take_upload_memory(size_bytes)?)
                }
                None => {}
            }
            if let Some(fingerprint) = &mut fingerprint {
                fingerprint.add(&piece);
            }
            received.extend_from_slice(&piece);
        }
        let idempotency = fingerprint.map(Fingerprint::finish);
        Ok(Upload { body: received.into_boxed_slice().into(), idempotency, memory })
    }

    /// The body as JSON, whatever its `Content-Type`. An empty one is an empty object.
    pub(super) async fn json<T>(
        &self,
        caller: &Caller<impl Needs>,
        request: Request,
        limit: SizeLimit,
    ) -> ApiResult<Upload<T>>
    where
        T: DeserializeOwned + Send + 'static,
    {
        self.parsed(caller, request, limit, parse).await
    }

    /// The body of a publish. A parsed change takes many times the room of a short one's text, so too many
    /// are refused before any is kept.
    pub(super) async fn publish(
        &self,
        caller: &Caller<impl Needs>,
        request: Request,
        limit: SizeLimit,
        max_channel_keys: usize,
    ) -> ApiResult<Upload<PublishRequest>> {
        // Enough to delete every key of a full channel and fill it again.
        let max_changes = max_channel_keys.saturating_mul(2);
        self.parsed(caller, request, limit, move |body| {
            if body.len() > SMALL_BODY_BYTES.max(max_changes.saturating_mul(SHORTEST_CHANGE_BYTES)) {
                check_change_count(body, max_changes)?;
            }
            parse(body)
        })
        .await
    }

    async fn parsed<T: Send + 'static>(
        &self,
        caller: &Caller<impl Needs>,
        request: Request,
        limit: SizeLimit,
        parse: impl FnOnce(&[u8]) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<Upload<T>> {
        let Upload { body, idempotency, memory } = self.raw(caller, request, limit).await?;
        let body = if body.len() <= SMALL_BODY_BYTES {
            parse(&body)
        } else {
            crate::blocking::run(move || parse(&body)).await
        }?;
        Ok(Upload { body, idempotency, memory })
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> ApiResult<T> {
    let text = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
    let text = match text.trim_ascii_start().first() {
        None => b"{}",
        Some(b'{') => text,
        // serde would take an array for a struct's fields in order.
        Some(_) => return Err(ErrorResponse::bad_request("the body must be a JSON object, in UTF-8")),
    };
    serde_json::from_slice(text).map_err(|error| {
        let fault = if error.is_data() { "is not what this call takes" } else { "is not JSON" };
        ErrorResponse::bad_request(format!("the body {fault}: {error}"))
    })
}

fn check_change_count(body: &[u8], max_changes: usize) -> ApiResult<()> {
    #[derive(Deserialize)]
    struct Outline {
        /// These take no memory.
        #[serde(default)]
        changes: Vec<IgnoredAny>,
    }
    let count = parse::<Outline>(body)?.changes.len();
    if count <= max_changes {
        return Ok(());
    }
    let message = format!(
        "the publish has {count} changes, and the limit is {max_changes}, twice the center's --max-channel-keys"
    );
    Err(ErrorResponse::new(ErrorCode::TooLarge, message))
}

fn too_slow() -> ErrorResponse {
    ErrorResponse::new(
        ErrorCode::RequestTimeout,
        "the body came too slowly for the center's --request-timeout",
    )
}
