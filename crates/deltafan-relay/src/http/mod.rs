//! The relay's HTTP side. Requests are served here, but the socket of a stream is handed on to its worker.
//!
//! A connection passes through [`admission`], [`connection`] and [`routes`], and then reaches the module of
//! its call.

mod admission;
mod answers;
mod blobs;
mod codings;
mod connection;
mod gateway;
mod headers;
mod pull;
mod query;
mod questions;
mod reply;
mod routes;
mod snapshot;
mod streams;
mod update;

use std::{
    io,
    sync::{Arc, atomic::AtomicU64},
};

pub(crate) use admission::{Entrance, GatewayPort, accept_connections};
use bytes::Bytes;
use deltafan_link::quic::Traffic;
use deltafan_server::metrics::Access;
use futures_util::stream::BoxStream;
use http::HeaderValue;
use http_body_util::{Either, Full, StreamBody};
use hyper::body::Frame;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use crate::{
    connections::Permit,
    flag::Flag,
    state::RelayState,
    upstream::Question,
    worker::{Opening, Workers},
};

type Request = http::Request<hyper::body::Incoming>;
/// A response's body is whole, except for a long update, which is streamed.
type Response = http::Response<Either<Full<Bytes>, StreamBody<BoxStream<'static, io::Result<Frame<Bytes>>>>>>;

/// What every request may use.
pub(crate) struct Frontend {
    state: Arc<RelayState>,
    workers: Workers,
    questions: mpsc::Sender<Question>,
    link_traffic: Traffic,
    metrics_access: Access,
    public_cache_control: HeaderValue,
    /// Numbers the pulls, so that each can tell its worker when it has ended.
    next_ticket: AtomicU64,
}

impl Frontend {
    pub(crate) fn new(
        state: Arc<RelayState>,
        workers: Workers,
        questions: mpsc::Sender<Question>,
        link_traffic: Traffic,
        metrics_access: Access,
    ) -> Self {
        let public_cache_control = snapshot::cache_control(state.config.public_max_age);
        Self {
            state,
            workers,
            questions,
            link_traffic,
            metrics_access,
            public_cache_control,
            next_ticket: AtomicU64::new(0),
        }
    }
}

/// The connection that a request came on.
struct Client {
    permit: Mutex<Permit>,
    /// Set once a request has shown a good token, after which the connection is never evicted.
    trusted: Arc<Flag>,
    /// Notified when the client has closed its half of the connection, or all of it.
    stopped_sending: Notify,
}

/// What comes of a request that is not refused.
enum Handled {
    Response(Response),
    /// The connection is to become a stream, and its worker writes the response.
    Stream(Box<Opening>),
}
