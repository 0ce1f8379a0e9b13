//! Reading a request's body within limits of size, time and memory.

use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use bytes::Bytes;
use bytesize::ByteSize;
use deltafan_api::{ErrorCode, PublishRequest};
use deltafan_core::Value;
use deltafan_core::limits::MAX_MESSAGE_BYTES;
use futures_util::StreamExt;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use tokio::time::{Instant, timeout};

use super::caller::{Caller, ChannelCaller, RequiredRole};
use super::input::Fingerprint;
use super::refusal::{ApiResult, ErrorResponse};
use crate::active::Kept;
use crate::blobs::BATCH_BYTES;
use crate::machine::Idempotency;

/// Up to this size a body is parsed in place and does not count as upload memory, so large uploads cannot keep
/// small ones out.
const SMALL_BODY_BYTES: usize = 64 << 10;
/// A body is given `--request-timeout` in all, and one more second for each so many bytes that have arrived.
const SLOWEST_BYTES_PER_SECOND: f64 = 8192.0;
const SHORTEST_CHANGE_BYTES: usize = r#"{"key":"k","value":""}"#.len();
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// How large a body may be, and what a refusal says of that.
#[derive(Clone, Copy)]
pub(super) struct SizeLimit {
    pub(super) bytes: usize,
    /// What the refusal calls the body, such as "one publish".
    pub(super) subject: &'static str,
    /// The center's flag that raises it.
    pub(super) flag: Option<&'static str>,
}

impl SizeLimit {
    /// For the bodies that carry no values.
    pub(super) const COMMAND: Self =
        Self { bytes: SMALL_BODY_BYTES, subject: "this call's body", flag: None };
    /// For the bodies that list tokens or edges.
    pub(super) const BULK: Self = Self { bytes: 64 << 20, subject: "this call's body", flag: None };
    pub(super) const MESSAGE: Self = Self { bytes: MAX_MESSAGE_BYTES, subject: "a message", flag: None };

    pub(super) fn min(self, other: Self) -> Self {
        if self.bytes <= other.bytes { self } else { other }
    }

    fn check(self, size_bytes: u64) -> ApiResult<()> {
        if size_bytes <= self.bytes as u64 {
            return Ok(());
        }
        let advice = self.flag.map(|flag| format!(", or raise the center's {flag}")).unwrap_or_default();
        let message =
            format!("{} is limited to {}: send less{advice}", self.subject, ByteSize(self.bytes as u64));
        Err(ErrorResponse::new(ErrorCode::TooLarge, message))
    }
}

/// Reads bodies, and charges large ones to the caller's upload memory.
pub(super) struct Uploads {
    /// The center's `--request-timeout`.
    timeout: Duration,
    /// The most upload memory that a body is charged while it flows into the store. It is never more than one
    /// token may take.
    streaming_bytes: usize,
}

/// A body that has arrived.
pub(super) struct Upload<T> {
    pub(super) body: T,
    pub(super) idempotency: Option<Idempotency>,
    /// The memory and the blobs that the body takes. Keep them until the call has its response.
    pub(super) kept: Kept,
}

impl<T> Upload<T> {
    pub(super) fn map<Next>(self, convert: impl FnOnce(T) -> Next) -> Upload<Next> {
        Upload { body: convert(self.body), idempotency: self.idempotency, kept: self.kept }
    }
}

/// A body on its way in.
struct Arriving {
    pieces: BodyDataStream,
    limit: SizeLimit,
    timeout: Duration,
    /// The time spent waiting for the caller. Time spent waiting for the store does not count.
    waited: Duration,
    size_bytes: usize,
    fingerprint: Option<Fingerprint>,
    kept: Kept,
}

impl Arriving {
    /// The next piece. The caller is charged upload memory for what has come, up to `max_memory_bytes`.
    async fn next(
        &mut self,
        caller: &Caller<impl RequiredRole>,
        max_memory_bytes: usize,
    ) -> ApiResult<Option<Bytes>> {
        let earned = Duration::from_secs_f64(self.size_bytes as f64 / SLOWEST_BYTES_PER_SECOND);
        let time_left = (self.timeout + earned).saturating_sub(self.waited);
        let longest_wait = time_left.min(self.timeout);
        let started = Instant::now();
        let Some(piece) = timeout(longest_wait, self.pieces.next()).await.map_err(|_| too_slow())? else {
            return Ok(None);
        };
        let piece =
            piece.map_err(|error| ErrorResponse::bad_request(format!("the body broke off: {error}")))?;
        self.waited += started.elapsed();
        self.size_bytes += piece.len();
        self.limit.check(self.size_bytes as u64)?;
        // Only bytes that have arrived are charged, so a large Content-Length reserves nothing.
        let memory_bytes = self.size_bytes.min(max_memory_bytes);
        match &mut self.kept.memory {
            Some(memory) => memory.grow_to(memory_bytes)?,
            None if memory_bytes > SMALL_BODY_BYTES => {
                self.kept.memory = Some(caller.take_upload_memory(memory_bytes)?)
            }
            None => {}
        }
        if let Some(fingerprint) = &mut self.fingerprint {
            fingerprint.add(&piece);
        }
        Ok(Some(piece))
    }

    fn finish<T>(self, body: T) -> Upload<T> {
        Upload { body, idempotency: self.fingerprint.map(Fingerprint::finish), kept: self.kept }
    }
}

impl Uploads {
    pub(super) fn new(timeout: Duration, max_publish_bytes: usize) -> Self {
        Self { timeout, streaming_bytes: max_publish_bytes.min(2 * BATCH_BYTES) }
    }

    fn begin(&self, request: Request, limit: SizeLimit) -> ApiResult<Arriving> {
        let (parts, body) = request.into_parts();
        limit.check(body.size_hint().lower())?;
        Ok(Arriving {
            fingerprint: Fingerprint::start(&parts)?,
            pieces: body.into_data_stream(),
            limit,
            timeout: self.timeout,
            waited: Duration::ZERO,
            size_bytes: 0,
            kept: Kept::default(),
        })
    }

    /// The body as it is.
    pub(super) async fn raw(
        &self,
        caller: &Caller<impl RequiredRole>,
        request: Request,
        limit: SizeLimit,
    ) -> ApiResult<Upload<Bytes>> {
        let mut arriving = self.begin(request, limit)?;
        let mut received = Vec::new();
        while let Some(piece) = arriving.next(caller, usize::MAX).await? {
            received.extend_from_slice(&piece);
        }
        Ok(arriving.finish(received.into_boxed_slice().into()))
    }

    /// The body as a value. One of `min_blob_bytes` or more flows into the store as a blob, which the upload holds.
    pub(super) async fn value(
        &self,
        caller: &ChannelCaller<impl RequiredRole>,
        request: Request,
        limit: SizeLimit,
        min_blob_bytes: usize,
    ) -> ApiResult<Upload<Value>> {
        let mut arriving = self.begin(request, limit)?;
        let mut start = Vec::new();
        while start.len() < min_blob_bytes {
            match arriving.next(caller, self.streaming_bytes).await? {
                Some(piece) => start.extend_from_slice(&piece),
                None => return Ok(arriving.finish(Bytes::from(start.into_boxed_slice()).into())),
            }
        }
        let mut upload = caller.center.blobs.upload(&caller.channel).write(&start).await?;
        while let Some(piece) = arriving.next(caller, self.streaming_bytes).await? {
            upload = upload.write(&piece).await?;
        }
        let (blob, hold) = upload.finish().await?;
        arriving.kept = Kept { memory: None, holds: vec![hold] };
        Ok(arriving.finish(blob.into()))
    }

    /// The body as JSON, whatever its `Content-Type`. An empty one is an empty object.
    pub(super) async fn json<T>(
        &self,
        caller: &Caller<impl RequiredRole>,
        request: Request,
        limit: SizeLimit,
    ) -> ApiResult<Upload<T>>
    where
        T: DeserializeOwned + Send + 'static,
    {
        self.parsed(caller, request, limit, parse).await
    }

    /// The body of a publish. A short change takes many times more memory once it is parsed, so the changes of a
    /// large body are counted first, and too many are refused.
    pub(super) async fn publish(
        &self,
        caller: &Caller<impl RequiredRole>,
        request: Request,
        limit: SizeLimit,
        max_channel_keys: usize,
    ) -> ApiResult<Upload<PublishRequest>> {
        // That is enough to delete every key of a full channel and fill it again.
        let max_changes = max_channel_keys.saturating_mul(2);
        self.parsed(caller, request, limit, move |body| {
            let could_have_too_many = body.len() > max_changes.saturating_mul(SHORTEST_CHANGE_BYTES);
            if could_have_too_many && body.len() > SMALL_BODY_BYTES {
                check_change_count(body, max_changes)?;
            }
            parse(body)
        })
        .await
    }

    async fn parsed<T: Send + 'static>(
        &self,
        caller: &Caller<impl RequiredRole>,
        request: Request,
        limit: SizeLimit,
        parse: impl FnOnce(&[u8]) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<Upload<T>> {
        let Upload { body, idempotency, kept } = self.raw(caller, request, limit).await?;
        let body = if body.len() <= SMALL_BODY_BYTES {
            parse(&body)
        } else {
            crate::blocking::run(move || parse(&body)).await
        }?;
        Ok(Upload { body, idempotency, kept })
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> ApiResult<T> {
    let text = body.strip_prefix(BYTE_ORDER_MARK).unwrap_or(body);
    let text = match text.trim_ascii_start().first() {
        None => b"{}",
        Some(b'{') => text,
        // serde would accept an array too, and read it as a struct's fields in their order.
        Some(_) => return Err(ErrorResponse::bad_request("the body must be a JSON object, in UTF-8")),
    };
    serde_json::from_slice(text).map_err(|error| {
        let fault = if error.is_data() { "is not what this call takes" } else { "is not JSON" };
        ErrorResponse::bad_request(format!("the body {fault}: {error}"))
    })
}

fn check_change_count(body: &[u8], max_changes: usize) -> ApiResult<()> {
    /// A publish with its changes skipped, so that they take no memory.
    #[derive(Deserialize)]
    struct Outline {
        #[serde(default)]
        changes: Vec<IgnoredAny>,
        #[serde(default)]
        blobs: Vec<IgnoredAny>,
    }
    let outline: Outline = parse(body)?;
    let count = outline.changes.len() + outline.blobs.len();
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
