//! Serving an axum router, with the bounds that `axum::serve` lacks.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use http_body_util::BodyExt;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;

use crate::half_close::Watched;
use crate::listener::Listener;

/// This bounds a request's head, and what a connection buffers.
const BUFFER_BYTES: usize = 128 << 10;
/// A client that takes nothing of its response for this long is dropped.
#[cfg(target_os = "linux")]
const STALLED_WRITE_TIMEOUT: Duration = Duration::from_secs(60);

/// How long a read may go on once its client has stopped sending. The client has most likely gone, and an
/// abandoned read would keep a thread from others.
const READ_GRACE: Duration = Duration::from_secs(1);
/// How long a write may go on once its client has stopped sending.
const WRITE_GRACE: Duration = Duration::from_secs(30);

const MAX_CONNECTIONS: u64 = 10_000;
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);

/// The limits on what clients may cost the server.
#[derive(Debug, Clone, Copy)]
pub struct ServeLimits {
    /// At this many, a new connection takes the place of the oldest idle one, or is closed at once.
    pub max_connections: usize,
    /// How long the TLS handshake, and the head of each request, may take. It also closes an idle connection.
    pub head_timeout: Duration,
    /// How long requests in progress may go on after the shutdown.
    pub drain: Duration,
}

impl ServeLimits {
    /// Limits that leave half of `open_file_limit` to the rest of the process.
    pub fn new(open_file_limit: u64, drain: Duration) -> Self {
        let max_connections = (open_file_limit / 2).min(MAX_CONNECTIONS) as usize;
        Self { max_connections, head_timeout: HEAD_TIMEOUT, drain }
    }
}

/// Serves `router` until `shutdown` is cancelled and the requests in progress have their responses.
///
/// Handlers can extract `ConnectInfo<SocketAddr>`. Limits on a request's body are theirs to set.
pub async fn serve(
    listener: Listener,
    tls: Option<Arc<rustls::ServerConfig>>,
    router: Router,
    limits: ServeLimits,
    shutdown: CancellationToken,
) {
    let (_, no_others) = mpsc::channel(1);
    serve_also(no_others, listener, tls, router, limits, shutdown).await;
}

/// Like [`serve`], but also serves the connections from `secured`, whose TLS handshake was made elsewhere. All
/// count toward the same limits.
pub async fn serve_also(
    mut secured: mpsc::Receiver<(TlsStream<TcpStream>, SocketAddr)>,
    listener: Listener,
    tls: Option<Arc<rustls::ServerConfig>>,
    router: Router,
    limits: ServeLimits,
    shutdown: CancellationToken,
) {
    let tls = tls.map(TlsAcceptor::from);
    let mut connections = JoinSet::new();
    let mut open = OpenConnections { handles: VecDeque::new(), limit: limits.max_connections };
    loop {
        let (stream, peer) = tokio::select! {
            () = shutdown.cancelled() => break,
            (stream, peer) = listener.accept() => (Accepted::Fresh(stream), peer),
            Some((stream, peer)) = secured.recv() => (Accepted::Secured(Box::new(stream)), peer),
        };
        while connections.try_join_next().is_some() {}
        let Some(handle) = open.admit() else {
            tracing::debug!(%peer, "closing a connection past the limit");
            continue;
        };
        let evicted = handle.evicted.clone();
        let connection =
            Connection { router: router.clone(), peer, limits, handle, shutdown: shutdown.clone() };
        connections.spawn(evicted.run_until_cancelled_owned(connection.run(stream, tls.clone())));
    }
    drop((listener, secured));
    if timeout(limits.drain, connections.join_all()).await.is_err() {
        tracing::warn!("ending requests that outlasted the drain");
    }
}

/// The open connections, oldest first.
///
/// Anyone can open a connection and stay silent, without a token. So at the limit the oldest idle connection is
/// evicted, or such clients could lock everyone else out.
struct OpenConnections {
    handles: VecDeque<Weak<Handle>>,
    limit: usize,
}

/// A connection holds one reference to this, and a request in progress holds another. So the count of references
/// tells whether the connection is closed, idle or busy.
#[derive(Default)]
struct Handle {
    evicted: CancellationToken,
}

impl OpenConnections {
    /// Returns the handle for a new connection, or `None` if the limit is reached and every connection is busy.
    fn admit(&mut self) -> Option<Arc<Handle>> {
        if self.handles.len() >= self.limit {
            self.handles.retain(|handle| handle.strong_count() > 0);
        }
        if self.handles.len() >= self.limit {
            let idle = self.handles.iter().position(|handle| handle.strong_count() <= 1)?;
            if let Some(handle) = self.handles.remove(idle)?.upgrade() {
                handle.evicted.cancel();
            }
        }
        let handle = Arc::default();
        self.handles.push_back(Arc::downgrade(&handle));
        Some(handle)
    }
}

enum Accepted {
    Fresh(TcpStream),
    Secured(Box<TlsStream<TcpStream>>),
}

impl Accepted {
    #[cfg(target_os = "linux")]
    fn socket(&self) -> &TcpStream {
        match self {
            Self::Fresh(socket) => socket,
            Self::Secured(stream) => {
                let (socket, _tls) = stream.get_ref();
                socket
            }
        }
    }
}

struct Connection {
    handle: Arc<Handle>,
    router: Router,
    peer: SocketAddr,
    limits: ServeLimits,
    shutdown: CancellationToken,
}

impl Connection {
    async fn run(self, stream: Accepted, tls: Option<TlsAcceptor>) {
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(stream.socket()).set_tcp_user_timeout(Some(STALLED_WRITE_TIMEOUT));
        let stream = match stream {
            Accepted::Fresh(stream) => stream,
            Accepted::Secured(stream) => return self.respond(stream).await,
        };
        let Some(tls) = tls else { return self.respond(stream).await };
        let handshake = timeout(self.limits.head_timeout, tls.accept(stream));
        match self.shutdown.run_until_cancelled(handshake).await {
            Some(Ok(Ok(stream))) => self.respond(stream).await,
            Some(Ok(Err(error))) => tracing::debug!(peer = %self.peer, %error, "TLS handshake failed"),
            Some(Err(_)) | None => {}
        }
    }

    async fn respond(self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
        let Self { handle, router, peer, limits, shutdown } = self;
        let router = TowerToHyperService::new(router);
        let stream = &Watched::new(stream);
        let service = service_fn(move |mut request: http::Request<hyper::body::Incoming>| {
            request.extensions_mut().insert(ConnectInfo(peer));
            let grace = if request.method().is_safe() { READ_GRACE } else { WRITE_GRACE };
            let response = router.call(request);
            let in_progress = Arc::clone(&handle);
            // This closure changes no error. The response's body owns it, which keeps the connection marked as
            // busy until the body has been sent.
            let hold = move |error| {
                let _held = &in_progress;
                error
            };
            async move {
                tokio::select! {
                    biased;
                    Ok(response) = response => Ok(response.map(|body| body.map_err(hold))),
                    error = stream.abandoned(grace, || ()) => Err(error),
                }
            }
        });
        let mut connection = pin!(
            http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(limits.head_timeout)
                .half_close(true)
                .max_buf_size(BUFFER_BYTES)
                .serve_connection(TokioIo::new(stream), service)
        );
        let result = match shutdown.run_until_cancelled(connection.as_mut()).await {
            Some(result) => result,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        if let Err(error) = result {
            tracing::debug!(%peer, %error, "connection ended badly");
        }
    }
}
