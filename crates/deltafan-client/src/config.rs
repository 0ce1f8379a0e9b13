//! What a [`Client`](crate::Client) needs to know.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use deltafan_core::{EdgeId, Labels};

use crate::error::Error;
use crate::token_source::TokenSource;

/// The settings of a client. Start from [`Config::new`], and set the fields that differ.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The relays' `http://` or `https://` base addresses, tried in this order.
    pub relays: Vec<String>,
    /// Where the edge token comes from.
    pub token: TokenSource,
    /// Without an id the client is an observer: it is not tracked, and its answers go nowhere.
    pub edge: Option<EdgeId>,
    /// What rollouts and status can select this edge by.
    pub labels: Labels,
    /// A PEM file of certificates to trust instead of the system's.
    pub ca_file: Option<PathBuf>,
    /// Where to keep a renewed token, so that it outlives a restart.
    pub renewed_token_file: Option<PathBuf>,
    /// The transports to try, best first.
    pub transports: Vec<Transport>,
    /// How long a relay may take to give its first sign of life.
    pub connect_timeout: Duration,
    /// How long an open stream may stay silent. Relays send a heartbeat every 15 s.
    pub silence_timeout: Duration,
    /// How often a quiet connection is pinged, for links that are paid by the byte. The relay honours it up
    /// to its `--max-heartbeat`, and it is added to [`Config::silence_timeout`].
    pub heartbeat: Option<Duration>,
    /// About how often the client pulls in case the stream has lost an update, and tries to return to a better
    /// transport or an earlier relay.
    pub safety_pull_interval: Duration,
}

impl Config {
    /// An observer with the default settings.
    pub fn new(relays: impl IntoIterator<Item = impl Into<String>>, token: TokenSource) -> Self {
        Self {
            relays: relays.into_iter().map(Into::into).collect(),
            token,
            edge: None,
            labels: Labels::default(),
            ca_file: None,
            renewed_token_file: None,
            transports: vec![Transport::WebSocket, Transport::Sse, Transport::LongPoll],
            connect_timeout: Duration::from_secs(5),
            silence_timeout: Duration::from_secs(40),
            heartbeat: None,
            safety_pull_interval: Duration::from_secs(60),
        }
    }
}

/// A way to get updates from a relay. As text: `websocket`, `sse` or `pull`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// All channels on one connection.
    WebSocket,
    /// A stream of server-sent events for each channel.
    Sse,
    /// A waiting request for each channel.
    LongPoll,
}

impl fmt::Display for Transport {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(match self {
            Self::WebSocket => "websocket",
            Self::Sse => "sse",
            Self::LongPoll => "pull",
        })
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.trim().to_ascii_lowercase().as_str() {
            "websocket" => Ok(Self::WebSocket),
            "sse" => Ok(Self::Sse),
            "pull" => Ok(Self::LongPoll),
            _ => Err(Error::Config(format!("{text:?} is not a transport; use websocket, sse or pull"))),
        }
    }
}
