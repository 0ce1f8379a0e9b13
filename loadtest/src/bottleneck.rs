//! A proxy that stands for a thin or unreliable line, on either hop.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

/// A relay behind the proxy must give its link up within this.
pub(crate) const OUTAGE: Duration = Duration::from_millis(1500);
/// A packet that would wait longer is dropped.
const QUEUE: Duration = Duration::from_millis(100);
const PIECE_BYTES: usize = 16 << 10;

pub(crate) struct Bottleneck {
    pub(crate) address: SocketAddr,
    line: Arc<Line>,
    _task: AbortOnDropHandle<Result<()>>,
}

/// The way down. The way up has no limit.
struct Line {
    state: Mutex<State>,
    cut: Notify,
}

struct State {
    bytes_per_second: f64,
    cut_every_bytes: u64,
    passed_bytes: u64,
    up_bytes: u64,
    clear_at: Instant,
    down_until: Instant,
}

impl Bottleneck {
    /// Between edges and a relay. A cut closes every connection.
    pub(crate) async fn tcp(relay: SocketAddr) -> Result<Self> {
        let (listener, line) = (TcpListener::bind("127.0.0.1:0").await?, Line::new());
        let (address, own) = (listener.local_addr()?, Arc::clone(&line));
        let accept = async move {
            let mut connections = JoinSet::new();
            loop {
                connections.spawn(Arc::clone(&own).carry_connection(listener.accept().await?.0, relay));
            }
        };
        Ok(Self { address, line, _task: AbortOnDropHandle::new(tokio::spawn(accept)) })
    }

    /// Between one relay and the center. A cut drops every packet for [`OUTAGE`].
    pub(crate) async fn udp(center: SocketAddr) -> Result<Self> {
        let (socket, line) = (UdpSocket::bind("127.0.0.1:0").await?, Line::new());
        let address = socket.local_addr()?;
        let task = tokio::spawn(Arc::clone(&line).carry_packets(socket, center));
        Ok(Self { address, line, _task: AbortOnDropHandle::new(task) })
    }

    /// Also starts the count of bytes again.
    pub(crate) fn set(&self, bytes_per_second: u64, cut_every_bytes: Option<u64>) {
        let state = &mut *self.line.state.lock();
        (state.bytes_per_second, state.passed_bytes, state.up_bytes) = (bytes_per_second as f64, 0, 0);
        state.cut_every_bytes = cut_every_bytes.unwrap_or(u64::MAX);
    }

    pub(crate) fn passed_bytes(&self) -> u64 {
        self.line.state.lock().passed_bytes
    }

    /// What edges have sent over TCP.
    pub(crate) fn up_bytes(&self) -> u64 {
        self.line.state.lock().up_bytes
    }
}

impl Line {
    fn new() -> Arc<Self> {
        let now = Instant::now();
        let state = State {
            bytes_per_second: f64::MAX,
            cut_every_bytes: u64::MAX,
            passed_bytes: 0,
            up_bytes: 0,
            clear_at: now,
            down_until: now,
        };
        Arc::new(Self { state: Mutex::new(state), cut: Notify::new() })
    }

    /// Counts bytes that pass, and gives the time at which they have.
    fn pass(&self, bytes: usize) -> Instant {
        let (state, now) = (&mut *self.state.lock(), Instant::now());
        let cuts = state.passed_bytes / state.cut_every_bytes;
        state.passed_bytes += bytes as u64;
        if state.passed_bytes / state.cut_every_bytes > cuts {
            state.down_until = now + OUTAGE;
            self.cut.notify_waiters();
        }
        state.clear_at =
            state.clear_at.max(now) + Duration::from_secs_f64(bytes as f64 / state.bytes_per_second);
        state.clear_at
    }

    async fn carry_connection(self: Arc<Self>, mut edge: TcpStream, relay: SocketAddr) -> Result<()> {
        let mut relay = TcpStream::connect(relay).await?;
        edge.set_nodelay(true).and(relay.set_nodelay(true))?;
        let ((mut from_edge, mut to_edge), (mut from_relay, mut to_relay)) = (edge.split(), relay.split());
        let down = async {
            let mut piece = vec![0; PIECE_BYTES];
            while let len @ 1.. = from_relay.read(&mut piece).await? {
                sleep_until(self.pass(len)).await;
                to_edge.write_all(&piece[..len]).await?;
            }
            Ok(())
        };
        let up = async {
            let mut piece = vec![0; PIECE_BYTES];
            while let len @ 1.. = from_edge.read(&mut piece).await? {
                self.state.lock().up_bytes += len as u64;
                to_relay.write_all(&piece[..len]).await?;
            }
            Ok(())
        };
        tokio::select! {
            outcome = down => outcome,
            outcome = up => outcome,
            () = self.cut.notified() => Ok(()),
        }
    }

    async fn carry_packets(self: Arc<Self>, socket: UdpSocket, center: SocketAddr) -> Result<()> {
        let (mut relay, mut packet) = (center, vec![0; 1 << 16]);
        let mut queue = std::collections::VecDeque::<(Instant, Vec<u8>)>::new();
        loop {
            while let Some((_, due)) = queue.pop_front_if(|(at, _)| *at <= Instant::now()) {
                socket.send_to(&due, relay).await?;
            }
            let wake_at = queue.front().map_or_else(|| Instant::now() + OUTAGE, |(at, _)| *at);
            let Ok(received) = tokio::time::timeout_at(wake_at, socket.recv_from(&mut packet)).await else {
                continue;
            };
            let ((len, from), now) = (received?, Instant::now());
            let (is_down, is_full) = {
                let state = self.state.lock();
                (state.down_until > now, state.clear_at > now + QUEUE)
            };
            if !is_down && from != center {
                relay = from;
                socket.send_to(&packet[..len], center).await?;
            } else if !is_down && !is_full {
                queue.push_back((self.pass(len), packet[..len].to_vec()));
            }
        }
    }
}
