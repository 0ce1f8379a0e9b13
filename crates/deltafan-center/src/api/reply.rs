//! A call's reply. Only a caller can make one, so nothing leaves without being cut down to what that caller may see.

use std::marker::PhantomData;

use axum::response::{IntoResponse, Response};
use deltafan_api::ErrorCode;
use deltafan_core::ChannelName;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode};
use serde::Serialize;

use super::caller::{Anyone, Caller, ChannelCaller, Publisher};
use super::openapi::RawBytes;
use super::refusal::{ApiResult, ErrorResponse};
use super::viewers::{self, MaySee};
use crate::blocking;

/// JSON of up to this size is written on the thread that serves the call.
const SMALL_JSON_BYTES: usize = 32 << 10;

/// A successful response that holds a `Body`.
pub(super) struct Reply<Body> {
    response: Response,
    body: PhantomData<fn() -> Body>,
}

impl<Body> Reply<Body> {
    fn new(response: impl IntoResponse) -> Self {
        Self { response: response.into_response(), body: PhantomData }
    }

    /// Replaces the usual 200.
    pub(super) fn with_status(mut self, status: StatusCode) -> Self {
        *self.response.status_mut() = status;
        self
    }
}

impl Reply<()> {
    pub(super) fn no_content() -> Self {
        Self::new(StatusCode::NO_CONTENT)
    }
}

impl<Body> IntoResponse for Reply<Body> {
    fn into_response(self) -> Response {
        self.response
    }
}

impl<Role> Caller<Role> {
    /// Replies with `body` as JSON. A viewer gets only what it may see of that.
    pub(super) async fn reply<Body>(&self, body: Body) -> ApiResult<Reply<Body>>
    where
        Role: MaySee<Body>,
        Body: Serialize + Send + 'static,
    {
        self.reply_about(None, body).await
    }

    /// Replies with bytes that are not JSON.
    pub(super) fn reply_with_bytes(&self, response: impl IntoResponse) -> Reply<RawBytes>
    where
        Role: MaySee<RawBytes>,
    {
        Reply::new(response)
    }

    async fn reply_about<Body>(&self, channel: Option<&ChannelName>, mut body: Body) -> ApiResult<Reply<Body>>
    where
        Role: MaySee<Body>,
        Body: Serialize + Send + 'static,
    {
        if !self.is::<Publisher>() {
            let quotes = Role::conceal(&mut body);
            viewers::censor(quotes, channel, &self.center, &self.claims.id).await?;
        }
        json(body).await
    }
}

impl<Role> ChannelCaller<Role> {
    /// As [`Caller::reply`], for a `body` that is about the caller's channel.
    pub(super) async fn reply<Body>(&self, body: Body) -> ApiResult<Reply<Body>>
    where
        Role: MaySee<Body>,
        Body: Serialize + Send + 'static,
    {
        self.reply_about(Some(&self.channel), body).await
    }
}

impl Anyone {
    /// Replies with all of `body`, as JSON.
    pub(super) async fn reply<Body: Serialize + Send + 'static>(&self, body: Body) -> ApiResult<Reply<Body>> {
        json(body).await
    }
}

/// A large body is written off the threads that serve publishes.
async fn json<Body: Serialize + Send + 'static>(body: Body) -> ApiResult<Reply<Body>> {
    let text = match serialise_if_small(&body) {
        Some(text) => Ok(text),
        None => blocking::run_bulk(move || serde_json::to_vec(&body)).await,
    };
    let text = text.map_err(|error| ErrorResponse::new(ErrorCode::Internal, error.to_string()))?;
    Ok(Reply::new(([(CONTENT_TYPE, HeaderValue::from_static("application/json"))], text)))
}

fn serialise_if_small(body: &impl Serialize) -> Option<Vec<u8>> {
    let mut buffer = [0; SMALL_JSON_BYTES];
    let mut unused = buffer.as_mut_slice();
    serde_json::to_writer(&mut unused, body).ok()?;
    let length = SMALL_JSON_BYTES - unused.len();
    Some(buffer[..length].to_vec())
}
