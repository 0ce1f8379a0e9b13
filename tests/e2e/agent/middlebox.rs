//! A TCP proxy in front of a relay, which misbehaves as networks do.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::fleet::Server;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Open,
    /// Accepts connections, and passes nothing either way.
    Silent,
    /// Passes the headers of an answer, and nothing after them.
    SilentAfterHandshake,
    /// Answers 400 to every request that contains one of these.
    Blocking(&'static [&'static str]),
    /// Closes each connection once the relay has sent this many bytes on it.
    CutAfter(usize),
    /// Passes nothing more on a connection once the relay has sent this many bytes on it.
    StallAfter(usize),
    /// Passes what the relay sends at this many bytes a second.
    Slow(usize),
    /// Overwrites this text with spaces in what the relay sends, which keeps frames and JSON valid.
    Erasing(&'static str),
}

pub(super) struct Middlebox {
    pub(super) url: String,
    mode: watch::Sender<Mode>,
    _task: AbortOnDropHandle<()>,
}

impl Middlebox {
    pub(super) async fn before(relay: &Server, mode: Mode) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, relay) = (format!("http://{}", listener.local_addr().unwrap()), relay.address());
        let (mode, modes) = watch::channel(mode);
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((edge, _)) = listener.accept().await {
                connections.spawn(forward(edge, relay.clone(), modes.clone()));
            }
        });
        Self { url, mode, _task: AbortOnDropHandle::new(task) }
    }

    /// Also applies to the connections that are open.
    pub(super) fn switch_to(&self, mode: Mode) {
        self.mode.send_replace(mode);
    }
}

async fn forward(mut edge: TcpStream, relay: String, modes: watch::Receiver<Mode>) -> io::Result<()> {
    let mut relay = TcpStream::connect(relay).await?;
    let (mut up, mut down, mut sent_bytes) = (vec![0; 16_384], vec![0; 16_384], 0);
    loop {
        let (is_request, bytes) = tokio::select! {
            count = edge.read(&mut up) => (true, &up[..count?]),
            count = relay.read(&mut down) => (false, &down[..count?]),
        };
        let (mode, text) = (*modes.borrow(), String::from_utf8_lossy(bytes));
        match (mode, is_request) {
            _ if bytes.is_empty() => return Ok(()),
            (Mode::Silent, _) => {}
            (Mode::Blocking(words), true) if words.iter().any(|word| text.contains(word)) => {
                return edge
                    .write_all(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                    .await;
            }
            (_, true) => relay.write_all(bytes).await?,
            (Mode::SilentAfterHandshake, false) => {
                if let Some(end) = text.find("\r\n\r\n").filter(|_| text.starts_with("HTTP/")) {
                    edge.write_all(&bytes[..end + 4]).await?;
                }
            }
            (Mode::CutAfter(limit), false) if sent_bytes + bytes.len() > limit => return Ok(()),
            (Mode::StallAfter(limit), false) if sent_bytes > limit => {}
            (Mode::Erasing(unwanted), false) => {
                let mut bytes = bytes.to_vec();
                if let Some(at) = bytes.windows(unwanted.len()).position(|part| part == unwanted.as_bytes()) {
                    bytes[at..at + unwanted.len()].fill(b' ');
                }
                edge.write_all(&bytes).await?;
            }
            (Mode::Slow(bytes_per_second), false) => {
                for piece in bytes.chunks(bytes_per_second / 20) {
                    edge.write_all(piece).await?;
                    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                }
            }
            (_, false) => {
                sent_bytes += bytes.len();
                edge.write_all(bytes).await?;
            }
        }
    }
}
