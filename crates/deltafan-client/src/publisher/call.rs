//! One call: its attempts over the centers, and what their failures say about its effect.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::{Bytes, BytesMut};
use deltafan_api::{ErrorBody, ErrorCode, IDEMPOTENCY_KEY_HEADER, Refusal};
use deltafan_core::{ChannelName, Value};
use futures_util::{TryStreamExt, stream};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use url::Url;

use super::error::root_cause;
use super::{Publisher, PublisherError};

/// A function that is told how many bytes of a request's body have been read so far.
pub(super) type Advance = Arc<dyn Fn(u64) + Send + Sync>;

/// A body gets as long as it would take at this rate, on top of the answer timeout.
const SLOWEST_UPLOAD_BYTES_PER_SECOND: u64 = 128 * 1024;
/// This bound stops an endless response. A larger value must be downloaded in pieces.
const MAX_RESPONSE_BYTES: usize = 2 << 30;
/// The bounds of the pause that follows each round of the centers.
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// What repeating a call does, if its first attempt went through unseen.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    /// It changes nothing that anyone can see.
    Read,
    /// The center recognises its idempotency key, and repeats the first reply.
    Keyed,
    /// It changes nothing further, but may be refused because the first attempt succeeded.
    Idempotent,
    /// It would happen twice.
    Once,
}

/// One request to the API, which can be made again at any center.
pub(super) struct Call {
    method: Method,
    effect: Effect,
    /// The segments after `/v1`, not yet escaped.
    path: Vec<String>,
    query: String,
    payload: Payload,
    /// How much longer than usual the center may take to respond.
    held: Duration,
    /// The caller's own key. Without one, a [`Effect::Keyed`] call gets a random key.
    idempotency_key: Option<String>,
}

/// The body of a request.
enum Payload {
    None,
    InMemory {
        content_type: &'static str,
        bytes: Bytes,
    },
    /// A value that is read piece by piece as it is sent.
    Streamed {
        value: Value,
        advance: Advance,
    },
}

impl Call {
    pub(super) fn new(method: Method, effect: Effect, path: &[&str]) -> Self {
        let path = path.iter().map(ToString::to_string).collect();
        Self {
            method,
            effect,
            path,
            query: String::new(),
            payload: Payload::None,
            held: Duration::ZERO,
            idempotency_key: None,
        }
    }

    pub(super) fn get(path: &[&str]) -> Self {
        Self::new(Method::GET, Effect::Read, path)
    }

    pub(super) fn post(effect: Effect, path: &[&str], body: &impl Serialize) -> Self {
        Self::new(Method::POST, effect, path).json(body)
    }

    /// A read of `/v1/channels/{channel}/{part}`.
    pub(super) fn about(channel: &ChannelName, part: &str) -> Self {
        Self::get(&["channels", channel.as_str(), part])
    }

    pub(super) fn query(self, query: &impl Serialize) -> Self {
        Self { query: serde_urlencoded::to_string(query).expect("the API's queries are flat"), ..self }
    }

    pub(super) fn json(self, body: &impl Serialize) -> Self {
        let json = serde_json::to_vec(body).expect("the API's requests are plain data");
        Self { payload: Payload::InMemory { content_type: "application/json", bytes: json.into() }, ..self }
    }

    pub(super) fn raw(self, bytes: Bytes) -> Self {
        Self { payload: Payload::InMemory { content_type: "application/octet-stream", bytes }, ..self }
    }

    pub(super) fn streamed(self, value: Value, advance: Advance) -> Self {
        Self { payload: Payload::Streamed { value, advance }, ..self }
    }

    /// Lets the center take this much longer than usual to respond.
    pub(super) fn held(self, held: Duration) -> Self {
        Self { held, ..self }
    }

    pub(super) fn under_key(self, key: &str) -> Self {
        Self { idempotency_key: Some(key.into()), ..self }
    }

    fn url(&self, center: &Url) -> Url {
        let mut url = center.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().push("v1").extend(&self.path);
        }
        url.set_query((!self.query.is_empty()).then_some(&self.query));
        url
    }
}

/// How one attempt failed.
pub(super) enum Fault {
    /// The request never left.
    NotSent(String),
    /// The request may have been acted on.
    Lost(String),
    /// The center said no.
    Refused(Refusal),
    /// A refusal from something else, such as a proxy.
    Foreign(String),
    /// A success whose body cannot be read.
    Unreadable(String),
}

impl Fault {
    /// Whether another attempt may succeed.
    fn is_passing(&self) -> bool {
        match self {
            Self::NotSent(_) | Self::Lost(_) => true,
            Self::Refused(refusal) => {
                matches!(refusal.code, ErrorCode::Busy | ErrorCode::Unavailable | ErrorCode::RequestTimeout)
            }
            Self::Foreign(_) | Self::Unreadable(_) => false,
        }
    }

    /// Whether the center looked for the idempotency key before it refused, and so has not acted on it.
    fn proves_key_unused(&self) -> bool {
        matches!(self, Self::Refused(refusal) if matches!(refusal.code.status(), 400 | 404 | 409 | 410 | 413))
    }

    /// Whether the center may have acted on the request.
    fn leaves_doubt(&self) -> bool {
        matches!(self, Self::Lost(_) | Self::Unreadable(_))
    }

    fn cause(&self) -> &str {
        match self {
            Self::NotSent(cause) | Self::Lost(cause) | Self::Foreign(cause) | Self::Unreadable(cause) => {
                cause
            }
            Self::Refused(refusal) => &refusal.message,
        }
    }

    /// The error of a call that ends with this attempt, and is known to have changed nothing.
    fn into_error(self) -> PublisherError {
        match self {
            Self::NotSent(cause) | Self::Lost(cause) => PublisherError::Unreachable(cause),
            Self::Refused(refusal) => PublisherError::Refused(refusal),
            Self::Foreign(cause) | Self::Unreadable(cause) => PublisherError::NotACenter(cause),
        }
    }
}

impl Publisher {
    /// Makes a call whose reply is JSON.
    pub(super) async fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T, PublisherError> {
        self.call_with(call, |response| async {
            let origin = origin_of(response.url());
            serde_json::from_slice(&self.read_body(response).await?)
                .map_err(|error| Fault::Unreadable(format!("{origin} gave an unreadable answer: {error}")))
        })
        .await
    }

    /// Makes a call, reading each successful response with `read`.
    pub(super) async fn call_with<T, Reading: Future<Output = Result<T, Fault>>>(
        &self,
        call: Call,
        read: impl Fn(Response) -> Reading,
    ) -> Result<T, PublisherError> {
        let key = match &call.idempotency_key {
            None if call.effect == Effect::Keyed => Some(idempotency_key()?),
            given => given.clone(),
        };
        let pauses = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_jitter();
        let mut pauses = pauses.with_max_delay(LONGEST_PAUSE).without_max_times().build();
        let first = self.preferred.load(Ordering::Relaxed);
        let mut attempts = 0;
        let mut first_failure = None;
        // Whether any attempt so far may have changed something.
        let mut in_doubt = false;
        loop {
            let center = (first + attempts) % self.centers.len();
            let result = match self.attempt(&self.centers[center], &call, key.as_deref()).await {
                Ok(response) => read(response).await,
                Err(fault) => Err(fault),
            };
            if !result.as_ref().is_err_and(Fault::is_passing) {
                self.preferred.store(center, Ordering::Relaxed);
            }
            let fault = match result {
                Ok(reply) => return Ok(reply),
                Err(fault) => fault,
            };
            attempts += 1;
            in_doubt |= call.effect != Effect::Read && fault.leaves_doubt();
            let failing_for = first_failure.get_or_insert_with(Instant::now).elapsed();
            let is_spent = attempts >= self.centers.len() && failing_for >= self.retry_for;
            if is_spent || !fault.is_passing() || (in_doubt && call.effect == Effect::Once) {
                let is_doubt_lifted = call.effect == Effect::Keyed && fault.proves_key_unused();
                if in_doubt && !is_doubt_lifted {
                    return Err(PublisherError::OutcomeUnknown(fault.cause().to_owned()));
                }
                return Err(fault.into_error());
            }
            if attempts == self.centers.len() {
                tracing::warn!(cause = fault.cause(), "no center has answered yet; trying again");
            }
            if attempts % self.centers.len() == 0 {
                tokio::time::sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
            }
        }
    }

    /// Sends the call to one center, and gives the response if it is a success.
    async fn attempt(&self, center: &Url, call: &Call, key: Option<&str>) -> Result<Response, Fault> {
        let origin = origin_of(center);
        let mut request = self.http.to(center.as_str()).request(call.method.clone(), call.url(center));
        let mut limit = self.answer_timeout.saturating_add(call.held);
        if let Some(key) = key {
            request = request.header(IDEMPOTENCY_KEY_HEADER, key);
        }
        match &call.payload {
            Payload::None => {}
            Payload::InMemory { content_type, bytes } => {
                limit = limit.saturating_add(time_to_upload(bytes.len() as u64));
                request = request.header(CONTENT_TYPE, *content_type).body(bytes.clone());
            }
            Payload::Streamed { value, advance } => {
                limit = limit.saturating_add(time_to_upload(value.len()));
                request =
                    request.header(CONTENT_LENGTH, value.len()).body(body_of(value, Arc::clone(advance)));
            }
        }
        let response = timeout(limit, request.send())
            .await
            .map_err(|_| Fault::Lost(format!("{origin} said nothing for {limit:.0?}")))?
            .map_err(|error| {
                let cause = format!("{origin}: {}", root_cause(&error));
                if error.is_connect() || error.is_builder() {
                    Fault::NotSent(cause)
                } else {
                    Fault::Lost(cause)
                }
            })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = self.read_body(response).await?;
        Err(match serde_json::from_slice(&body).map(|body: ErrorBody| body.error) {
            Ok(refusal) if refusal.code == ErrorCode::OutcomeUnknown => Fault::Lost(refusal.message),
            Ok(refusal) => Fault::Refused(refusal),
            // A proxy's 502 or 504 may come after the center has acted.
            Err(_) if status.is_server_error() => Fault::Lost(format!("{origin} answered {status}")),
            Err(_) => Fault::Foreign(format!("{origin} answered {status}")),
        })
    }

    pub(super) async fn read_body(&self, mut response: Response) -> Result<Bytes, Fault> {
        let mut body = BytesMut::new();
        while let Some(chunk) = next_chunk(&mut response, self.answer_timeout).await.map_err(Fault::Lost)? {
            if body.len() + chunk.len() > MAX_RESPONSE_BYTES {
                return Err(Fault::Unreadable(format!("{} answered over 2 GiB", origin_of(response.url()))));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body.freeze())
    }
}

fn time_to_upload(size_bytes: u64) -> Duration {
    Duration::from_secs(size_bytes / SLOWEST_UPLOAD_BYTES_PER_SECOND)
}

/// A body that reads `value` on a blocking thread, since it may lie on disk.
fn body_of(value: &Value, advance: Advance) -> Body {
    let pieces = stream::unfold(value.pieces(0..value.len()), |mut pieces| async {
        tokio::task::spawn_blocking(|| pieces.next().map(|piece| (piece, pieces))).await.ok()?
    });
    let mut read_bytes = 0;
    Body::wrap_stream(pieces.inspect_ok(move |piece| {
        read_bytes += piece.len() as u64;
        advance(read_bytes);
    }))
}

/// Waits for more of a response's body. The error says why it broke off.
pub(super) async fn next_chunk(response: &mut Response, limit: Duration) -> Result<Option<Bytes>, String> {
    match timeout(limit, response.chunk()).await {
        Ok(chunk) => chunk.map_err(|error| format!("{}: {}", origin_of(response.url()), root_cause(&error))),
        Err(_) => Err(format!("{} fell silent in the middle of its answer", origin_of(response.url()))),
    }
}

fn origin_of(url: &Url) -> String {
    url.origin().ascii_serialization()
}

/// Makes a key with the system's generator. If two publishers drew the same key, one of their writes would be lost.
fn idempotency_key() -> Result<String, PublisherError> {
    let mut key = [0; 16];
    aws_lc_rs::rand::fill(&mut key)
        .map_err(|_| PublisherError::Invalid("the system gave no random bytes".into()))?;
    Ok(hex::encode(key))
}
