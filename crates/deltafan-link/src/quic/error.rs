//! Why a link could not be made, or ended.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use quinn::{ConnectionError, TransportErrorCode};

/// The TLS alert for ends that share no ALPN name, which is where the link's version is.
const NO_APPLICATION_PROTOCOL: u8 = 120;
/// QUIC reports a TLS alert as a transport error with one of these codes.
const TLS_ALERT_CODES: std::ops::Range<u64> = 0x100..0x200;

/// Why a link could not be made, or ended.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    /// No UDP socket could be opened.
    #[error("cannot listen on UDP {address}: {cause}")]
    Bind { address: SocketAddr, cause: io::Error },
    /// The center's address is malformed, or its name is unknown.
    #[error("cannot resolve {address:?} as HOST:PORT: {cause}")]
    Resolve { address: String, cause: io::Error },
    /// Nothing came back from the center's address.
    #[error(
        "no answer from {address} within {waited:?}: the center is down, this is not its QUIC port, \
         or UDP is blocked on the way"
    )]
    NoAnswer { address: String, waited: Duration },
    /// No TCP connection to the center could be made.
    #[error("cannot reach {address} over TCP: {cause}")]
    Tcp { address: String, cause: String },
    /// The proxy made no connection to the center.
    #[error(
        "cannot reach {address} through the proxy {proxy}: {cause}; check the credentials in HTTPS_PROXY, and \
         that the proxy allows CONNECT to this host and port"
    )]
    Proxy { proxy: String, address: String, cause: String },
    /// The proxy's URL cannot be used. It is not printed, since it may hold a password.
    #[error("the link can only use a proxy that HTTPS_PROXY names as http://[USER:PASSWORD@]HOST:PORT")]
    ProxyUrl,
    /// Both kinds of link were tried, and both failed.
    #[error("{udp}; and {tcp}")]
    Neither { udp: Box<Self>, tcp: Box<Self> },
    /// The center's certificate is not from the CA in the join token.
    #[error("the center is not the one that this relay's token was made for: {0}")]
    Untrusted(String),
    /// The two ends share no version of the link.
    #[error("the center and the relay share no version of the link; upgrade the older one")]
    Version,
    /// A certificate or key could not be made or read.
    #[error("the link's certificate is unusable: {0}")]
    Certificate(String),
    /// The peer closed the link, and said why. Control characters have been replaced.
    #[error("the peer closed the link: {reason}")]
    ClosedByPeer { reason: String },
    /// This end closed the link.
    #[error("this end closed the link")]
    ClosedHere,
    /// The peer's packets stopped coming.
    #[error("the peer went silent")]
    TimedOut,
    /// The peer no longer knows this connection.
    #[error("the peer has restarted")]
    Restarted,
    /// The TCP connection under the link ended.
    #[error("the TCP connection ended: {0}")]
    Cut(String),
    /// This end closed a link on TCP, to make one on QUIC.
    #[error("UDP passes again, so the link moves from TCP to QUIC")]
    UdpIsBack,
    /// The peer is alive, but takes no data.
    #[error("the peer has read nothing for {0:?}")]
    Stalled(Duration),
    /// A message is over the limit for its direction.
    #[error("a link message of {size_bytes} bytes is over the limit of {limit_bytes}")]
    TooLarge { size_bytes: usize, limit_bytes: usize },
    /// A frame is not a message.
    #[error("a link message is malformed: {0}")]
    Malformed(String),
    /// Any other failure of QUIC.
    #[error("the QUIC connection failed: {0}")]
    Transport(String),
}

/// Why a message was not queued.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    /// The queue is full: the peer reads more slowly than this end sends, or not at all.
    #[error("the peer is not reading, and the queue to it is full")]
    Full,
    /// The link has ended; its [`Receiver`](super::Receiver) says why.
    #[error("the link is closed")]
    Closed,
}

impl LinkError {
    pub(super) fn certificate(cause: impl ToString) -> Self {
        Self::Certificate(cause.to_string())
    }

    /// Joins the failures of both carriers. A name that cannot be resolved fails both alike, and is reported once.
    pub(super) fn neither(udp: Self, tcp: Self) -> Self {
        match tcp {
            Self::Resolve { .. } => tcp,
            _ => Self::Neither { udp: udp.into(), tcp: tcp.into() },
        }
    }

    pub(super) fn transport(cause: impl ToString) -> Self {
        Self::Transport(printable(&cause.to_string()))
    }
}

impl From<ConnectionError> for LinkError {
    fn from(error: ConnectionError) -> Self {
        let no_common_version = TransportErrorCode::crypto(NO_APPLICATION_PROTOCOL);
        match error {
            ConnectionError::ApplicationClosed(close) => {
                Self::ClosedByPeer { reason: printable(&String::from_utf8_lossy(&close.reason)) }
            }
            ConnectionError::ConnectionClosed(close) if close.error_code == no_common_version => {
                Self::Version
            }
            ConnectionError::TransportError(error) if error.code == no_common_version => Self::Version,
            ConnectionError::TransportError(error) if TLS_ALERT_CODES.contains(&error.code.into()) => {
                Self::Untrusted(printable(&error.reason))
            }
            ConnectionError::LocallyClosed => Self::ClosedHere,
            ConnectionError::TimedOut => Self::TimedOut,
            ConnectionError::Reset => Self::Restarted,
            other => Self::transport(other),
        }
    }
}

impl From<quinn::ReadError> for LinkError {
    fn from(error: quinn::ReadError) -> Self {
        match error {
            quinn::ReadError::ConnectionLost(cause) => cause.into(),
            other => Self::transport(other),
        }
    }
}

impl From<quinn::WriteError> for LinkError {
    fn from(error: quinn::WriteError) -> Self {
        match error {
            quinn::WriteError::ConnectionLost(cause) => cause.into(),
            other => Self::transport(other),
        }
    }
}

/// Replaces control characters, because the peer's words end up in logs and terminals.
fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}
