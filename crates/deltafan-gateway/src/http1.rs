//! One HTTP/1 connection, and what both protocols' requests and responses have in common.
//!
//! This does not use hyper, because nearly all of these connections are polls that wait. hyper would keep 16 KiB of
//! buffers for each, and this keeps none.

use std::{
    borrow::Cow,
    future::poll_fn,
    io::{self, Write},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use deltafan_server::HttpError;
use futures_util::stream;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Version, header};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    time::timeout,
};

use crate::{
    peer::{OPENING_TIMEOUT, Peer},
    refusal::malformed,
};

pub(crate) type Request = http::Request<Vec<u8>>;
pub(crate) type Response = http::Response<Bytes>;

pub(crate) const TEXT: &str = "text/plain;charset=UTF-8";
pub(crate) const JSON: &str = "application/json;charset=UTF-8";
/// A poll gets its response by this time, because proxies and balancers cut idle connections at 60 s.
pub(crate) const LONGEST_POLL: Duration = Duration::from_secs(55);
/// A client that polls goes on counting as online for this long after each response.
pub(crate) const BETWEEN_POLLS: Duration = Duration::from_secs(15);
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// This bounds a request's head, with room for the longest token.
const MAX_HEAD_BYTES: usize = 32 << 10;
const MAX_HEADERS: usize = 100;
const READ_BYTES: usize = 4 << 10;
/// A body up to this size is copied behind its head, and sent in the same write. A longer one is written from the
/// bytes that all clients share.
const MAX_COPIED_BYTES: usize = 16 << 10;
/// This is room enough for the head of a usual response.
const RESPONSE_HEAD_BYTES: usize = 256;

/// How a response is to be sent.
#[derive(Clone, Copy)]
struct Framing {
    keeps_open: bool,
    has_body: bool,
}

impl Framing {
    /// After a request that could not be read, nothing tells where the next one begins.
    const LAST: Self = Self { keeps_open: false, has_body: true };

    fn of(request: &Request) -> Self {
        let closes = header(request.headers(), "connection").to_ascii_lowercase().contains("close");
        Self {
            keeps_open: request.version() == Version::HTTP_11 && !closes,
            has_body: request.method() != Method::HEAD,
        }
    }
}

/// Serves the requests of one connection, one after the other.
pub(crate) async fn serve<Responding: Future<Output = Result<Response, HttpError>>>(
    io: impl AsyncRead + AsyncWrite + Unpin,
    peer: &Peer<'_>,
    respond: impl Fn(Request) -> Responding,
) -> io::Result<()> {
    let mut socket = Socket { io, unread: Vec::new() };
    let mut patience = OPENING_TIMEOUT;
    loop {
        // Reading and responding are boxed apart, so that a poll that waits takes no memory for the other stage.
        let request = Box::pin(timeout(patience, socket.read_request(peer))).await??;
        patience = IDLE_TIMEOUT;
        let mut framing = Framing::LAST;
        let result = match request {
            None => return Ok(()),
            Some(Err(refusal)) => Err(refusal),
            Some(Ok(request)) => {
                framing = Framing::of(&request);
                let responding = Box::pin(respond(request));
                tokio::select! {
                    biased;
                    result = responding => result,
                    ended = socket.hung_up() => return ended,
                }
            }
        };
        if let Err(refusal) = &result {
            peer.gateways.relay.count_refusal(refusal);
            // A busy relay closes the connection, because the client's next one may reach another relay.
            if matches!(refusal.status, StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS) {
                framing.keeps_open = false;
            }
        }
        let Encoded { head, body } = encode(result, framing)?;
        socket.io.write_all(&head).await?;
        socket.io.write_all(&body).await?;
        socket.io.flush().await?;
        if !framing.keeps_open {
            return socket.io.shutdown().await;
        }
    }
}

struct Socket<Io> {
    io: Io,
    unread: Vec<u8>,
}

impl<Io: AsyncRead + Unpin> Socket<Io> {
    /// Adds to what is unread. Returns false at the end of the stream.
    fn poll_more(&mut self, context: &mut Context<'_>) -> Poll<io::Result<bool>> {
        let mut room = [0; READ_BYTES];
        let mut room = ReadBuf::new(&mut room);
        ready!(Pin::new(&mut self.io).poll_read(context, &mut room))?;
        self.unread.extend_from_slice(room.filled());
        Poll::Ready(Ok(!room.filled().is_empty()))
    }

    /// Resolves once the client has gone, or has sent more than a next request could begin with.
    async fn hung_up(&mut self) -> io::Result<()> {
        while self.unread.len() <= MAX_HEAD_BYTES && poll_fn(|context| self.poll_more(context)).await? {}
        Ok(())
    }

    /// Reads the next request with its body, or says why it is refused. `None` means that the client has gone.
    async fn read_request(&mut self, peer: &Peer<'_>) -> io::Result<Option<Result<Request, HttpError>>> {
        let Head { mut request, head_bytes, body_bytes: mut left } = loop {
            match parse_head(&self.unread) {
                Ok(Some(head)) => break head,
                Ok(None) => {}
                Err(refusal) => return Ok(Some(Err(refusal))),
            }
            if !poll_fn(|context| self.poll_more(context)).await? {
                return Ok(None);
            }
        };
        self.unread.drain(..head_bytes);
        let pieces = stream::poll_fn(|context| self.poll_piece(&mut left, context));
        let body = peer.gateways.bodies.read(pieces).await;
        self.unread.shrink_to_fit();
        Ok(Some(body.map(|body| {
            *request.body_mut() = body;
            request
        })))
    }

    /// The next piece of a body of which `left` bytes are still to come.
    fn poll_piece(&mut self, left: &mut usize, context: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        if *left == 0 {
            return Poll::Ready(None);
        }
        if self.unread.is_empty() && !ready!(self.poll_more(context)).unwrap_or(false) {
            return Poll::Ready(Some(Err(io::ErrorKind::UnexpectedEof.into())));
        }
        let size = self.unread.len().min(*left);
        *left -= size;
        Poll::Ready(Some(Ok(Bytes::from(self.unread.drain(..size).collect::<Vec<u8>>()))))
    }
}

/// A request whose body has yet to be read.
struct Head {
    request: Request,
    head_bytes: usize,
    body_bytes: usize,
}

/// Parses the head that `bytes` begin with. It returns `None` until the head is whole.
fn parse_head(bytes: &[u8]) -> Result<Option<Head>, HttpError> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Request::new(&mut headers);
    let parsed =
        head.parse(bytes).map_err(|cause| malformed(format!("this is not plain HTTP/1: {cause}")))?;
    let httparse::Status::Complete(head_bytes) = parsed else {
        let too_large =
            || HttpError::too_large("message_too_large", "a request's head may have at most 32 KiB");
        return if bytes.len() > MAX_HEAD_BYTES { Err(too_large()) } else { Ok(None) };
    };
    let version = if head.version == Some(1) { Version::HTTP_11 } else { Version::HTTP_10 };
    let mut builder = http::Request::builder().version(version);
    builder = builder.method(head.method.unwrap_or_default()).uri(head.path.unwrap_or_default());
    for field in head.headers.iter() {
        builder = builder.header(field.name, field.value);
    }
    let request: Request = builder.body(Vec::new()).map_err(malformed)?;
    // A body whose length is unclear is refused. A proxy in front might take it to end elsewhere, and the rest
    // would pass for another request.
    let headers = request.headers();
    let length = header(headers, "content-length");
    let body_bytes: Option<usize> = match headers.get_all(header::CONTENT_LENGTH).iter().count() {
        _ if headers.contains_key(header::TRANSFER_ENCODING) => None,
        0 => Some(0),
        1 if !length.starts_with('+') => length.parse().ok(),
        _ => None,
    };
    let Some(body_bytes) = body_bytes else {
        let message = "give a body one Content-Length, and no Transfer-Encoding";
        return Err(HttpError::new(StatusCode::LENGTH_REQUIRED, "length_required", message));
    };
    Ok(Some(Head { request, head_bytes, body_bytes }))
}

/// A response's bytes. A short body is part of `head`, and `body` is then empty.
struct Encoded {
    head: Vec<u8>,
    body: Bytes,
}

fn encode(result: Result<Response, HttpError>, framing: Framing) -> io::Result<Encoded> {
    let Framing { keeps_open, has_body } = framing;
    let (response, reason) = match result {
        Ok(response) => {
            let reason = Cow::Borrowed(response.status().canonical_reason().unwrap_or_default());
            (response, reason)
        }
        // The refusal's message also goes into the status line, since many clients show that and not the body.
        Err(refusal) => {
            let reason =
                refusal.message.replace(|letter: char| !letter.is_ascii() || letter.is_ascii_control(), "?");
            (with_status(refusal.status, refusal.to_string()), Cow::Owned(reason))
        }
    };
    let (parts, mut body) = response.into_parts();
    let mut head = Vec::with_capacity(RESPONSE_HEAD_BYTES + body.len().min(MAX_COPIED_BYTES));
    write!(head, "HTTP/1.1 {} {reason}\r\n", parts.status.as_u16())?;
    for (name, value) in &parts.headers {
        // Some clients find a header only in the spelling that Nacos's and Apollo's own servers use.
        let name = match name.as_str() {
            "content-type" => "Content-Type",
            "config-type" => "Config-Type",
            "content-md5" => "Content-MD5",
            other => other,
        };
        write!(head, "{name}: {}\r\n", value.to_str().unwrap_or_default())?;
    }
    if parts.status != StatusCode::NOT_MODIFIED {
        write!(head, "content-length: {}\r\n", body.len())?;
    }
    head.extend_from_slice(if keeps_open { "\r\n" } else { "connection: close\r\n\r\n" }.as_bytes());
    if !has_body {
        body.clear();
    }
    if body.len() <= MAX_COPIED_BYTES {
        head.extend_from_slice(&std::mem::take(&mut body));
    }
    Ok(Encoded { head, body })
}

pub(crate) fn reply(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub(crate) fn with_status(status: StatusCode, text: impl Into<Bytes>) -> Response {
    let mut response = reply(TEXT, text);
    *response.status_mut() = status;
    response
}

/// The header's value, which is empty if the header is missing.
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

    /// The parameter's value, which is empty if the parameter is missing.
    pub(crate) fn get(&self, name: &str) -> &str {
        self.0.iter().find(|(own, _)| own == name).map_or("", |(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_needs_one_plain_length_and_a_head_must_end() {
        let sizes = |rest: &str| {
            let parsed = parse_head(format!("POST /a HTTP/1.1\r\n{rest}").as_bytes());
            parsed.map(|head| head.map(|head| head.body_bytes)).map_err(|refusal| refusal.status.as_u16())
        };
        assert_eq!(sizes("Content-Length: 2\r\n"), Ok(None));
        assert_eq!(sizes("Content-Length: 2\r\n\r\nab"), Ok(Some(2)));
        assert_eq!(sizes("\r\n"), Ok(Some(0)));
        for unclear in
            ["Content-Length: +2", "Content-Length: 2\r\nContent-Length: 3", "Transfer-Encoding: chunked"]
        {
            assert_eq!(sizes(&format!("{unclear}\r\n\r\n")), Err(411));
        }
        assert_eq!(sizes(&"a".repeat(MAX_HEAD_BYTES)), Err(413));
        assert_eq!(sizes("no colon\r\n\r\n"), Err(400));
    }
}
