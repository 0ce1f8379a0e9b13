//! One HTTP/1 connection, and what both protocols' requests and responses have in common.

use std::{
    borrow::Cow,
    convert::Infallible,
    io,
    pin::pin,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bytes::Bytes;
use deltafan_server::HttpError;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};

use crate::{OPENING_TIMEOUT, Peer};

pub(crate) type Request = http::Request<Incoming>;
pub(crate) type Response = http::Response<Full<Bytes>>;

pub(crate) const TEXT: &str = "text/plain;charset=UTF-8";
pub(crate) const JSON: &str = "application/json;charset=UTF-8";
/// Proxies and balancers cut idle connections at 60 s.
pub(crate) const LONGEST_POLL: Duration = Duration::from_secs(55);
/// A client that polls goes on counting as online for this long after each response.
pub(crate) const BETWEEN_POLLS: Duration = Duration::from_secs(15);
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// Bounds a request's head, with room for the longest token.
const BUFFER_BYTES: usize = 32 << 10;

pub(crate) async fn serve<Responding: Future<Output = Result<Response, HttpError>>>(
    io: impl AsyncRead + AsyncWrite + Unpin,
    peer: &Peer<'_>,
    respond: impl Fn(Request) -> Responding,
) -> io::Result<()> {
    let was_asked = AtomicBool::new(false);
    let service = service_fn(|request| {
        was_asked.store(true, Ordering::Relaxed);
        futures_util::FutureExt::map(respond(request), |response| {
            Ok::<_, Infallible>(response.unwrap_or_else(|refusal| refuse(&refusal, peer)))
        })
    });
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_buf_size(BUFFER_BYTES)
            // Some clients look headers up as their servers spell them.
            .title_case_headers(true)
            .serve_connection(TokioIo::new(io), service)
    );
    match timeout(OPENING_TIMEOUT, &mut connection).await {
        Ok(ended) => ended.map_err(io::Error::other),
        Err(_) if was_asked.load(Ordering::Relaxed) => connection.await.map_err(io::Error::other),
        Err(late) => Err(late.into()),
    }
}

fn refuse(refusal: &HttpError, peer: &Peer) -> Response {
    peer.gateways.relay.count_refusal(refusal);
    let mut response = reply(TEXT, refusal.to_string());
    *response.status_mut() = refusal.status;
    // Many clients show the status line and not the body.
    let line = refusal.message.replace(|letter: char| !letter.is_ascii() || letter.is_ascii_control(), "?");
    if let Ok(reason) = hyper::ext::ReasonPhrase::try_from(line) {
        response.extensions_mut().insert(reason);
    }
    if matches!(refusal.status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS) {
        // The next connection may reach another relay.
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

pub(crate) fn reply(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub(crate) fn with_status(status: StatusCode, text: impl Into<Bytes>) -> Response {
    let mut response = reply(TEXT, text);
    *response.status_mut() = status;
    response
}

/// Never a 404, which clients take for a configuration that is gone.
pub(crate) fn unsupported(message: impl Into<Cow<'static, str>>) -> HttpError {
    HttpError::new(StatusCode::NOT_IMPLEMENTED, "not_supported", message)
}

/// Empty if there is none.
pub(crate) fn header<'a>(headers: &'a HeaderMap, name: &str) -> &'a str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// The parameters of a query, and of a form in the body.
pub(crate) struct Parameters<'a>(Vec<(Cow<'a, str>, Cow<'a, str>)>);

impl<'a> Parameters<'a> {
    const MOST: usize = 64;

    pub(crate) fn of(uri: &'a http::Uri, form: &'a [u8]) -> Self {
        let query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        Self(query.chain(form_urlencoded::parse(form)).take(Self::MOST).collect())
    }

    /// Empty if there is none.
    pub(crate) fn get(&self, name: &str) -> &str {
        self.0.iter().find(|(own, _)| own == name).map_or("", |(_, value)| value)
    }
}
