//! A tunnel carries QUIC's packets inside TLS on a TCP connection. Each packet follows its length, which is two
//! big-endian bytes.
//!
//! QUIC decides what goes into a packet only when the socket can take it. The queues here and in the kernel
//! are kept short, because a small message cannot pass the packets that are queued already.

use std::future::pending;
use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use quinn::udp::{RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, Endpoint, EndpointConfig, ServerConfig, TransportConfig, UdpPoller};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::net::TcpStream;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsStream;
use tokio_util::sync::PollSender;

use super::LinkError;
use super::tuning::RUNTIME;
use super::window::WindowFactory;

/// The largest packet, and also the largest TLS record. The peer sees a sign of life only when a whole record has
/// arrived, and at 5 kB/s one of this size takes under a second.
pub(super) const PACKET_BYTES: u16 = 4096;
const QUEUED_PACKETS: usize = 4;
/// What the kernel may hold that it has not sent yet. Bytes in flight do not count, so a long path stays fast.
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 16 << 10;
/// How long to wait for the last packet, which says why the link ends, to get from one task to the next.
const SETTLE: Duration = Duration::from_millis(50);
/// The longest that a tunnel stays open after it was dropped.
const LINGER: Duration = Duration::from_secs(1);

/// A listener closes all its tunnels by setting a reason here. Each tunnel holds this until it has closed, so that
/// the listener can wait for that.
pub(super) type Closing = watch::Receiver<Option<String>>;

/// What a tunnel needs on the side that accepted its TCP connection.
pub(super) struct Accepted {
    pub(super) config: ServerConfig,
    pub(super) closing: Closing,
    /// Counts the connection against the listener's limit of pending peers.
    pub(super) permit: OwnedSemaphorePermit,
}

/// A QUIC endpoint with one peer. Dropping it closes the TCP connection, within a second.
#[derive(Debug)]
pub(super) struct Tunnel {
    endpoint: Endpoint,
    peer: SocketAddr,
    /// Gets the cause when the TCP connection ends.
    ended: watch::Receiver<Option<String>>,
    /// Until the peer is trusted, it counts as pending for as long as its TCP connection is open.
    permit: Arc<Mutex<Option<OwnedSemaphorePermit>>>,
}

impl Tunnel {
    /// `accepted` is `None` on the side that dialed.
    pub(super) fn open(stream: TlsStream<TcpStream>, accepted: Option<Accepted>) -> Result<Self, LinkError> {
        let mut server = None;
        let mut closing = None;
        let mut permit = None;
        if let Some(accepted) = accepted {
            server = Some(accepted.config);
            closing = Some(accepted.closing);
            permit = Some(accepted.permit);
        }
        let permit = Arc::new(Mutex::new(permit));
        let (tcp, _tls) = stream.get_ref();
        let local = tcp.local_addr().map_err(cut)?;
        let peer = tcp.peer_addr().map_err(cut)?;
        let (outgoing, to_write) = mpsc::channel(QUEUED_PACKETS);
        let (read, incoming) = mpsc::channel(QUEUED_PACKETS);
        let socket = Arc::new(Socket { local, peer, outgoing, incoming: Mutex::new(incoming) });
        let mut config = EndpointConfig::default();
        config.max_udp_payload_size(PACKET_BYTES).map_err(LinkError::transport)?;

        let _on_link_thread = RUNTIME.enter();
        let endpoint =
            Endpoint::new_with_abstract_socket(config, server, socket, Arc::new(quinn::TokioRuntime))
                .map_err(LinkError::transport)?;
        let (end, ended) = watch::channel(None);
        let tunnel = Self { endpoint: endpoint.clone(), peer, ended, permit: Arc::clone(&permit) };
        RUNTIME.spawn(async move {
            let _permit = permit;
let (reader, writer) = split(stream);
let write_and_stay = async {
let _ = write_packets(writer, to_write).await;
// After a failed write there may still be packets to read.
pending::<()>().await
};
            tokio::select! {
                Err(error) = read_packets(reader, read) => {
                    sleep(SETTLE).await;
                    end.send_replace(Some(match error.kind() {
                        io::ErrorKind::UnexpectedEof => "the peer has stopped, or something on the way closed it".into(),
                        _ => error.to_string(),
                    }));
                }
                () = write_and_stay => {}
                () = wind_down(&endpoint, &end, closing) => {}
            }
        });
        Ok(tunnel)
    }

    /// Stops counting the peer as pending.
    pub(super) fn trust(&self) {
        self.permit.lock().unwrap_or_else(PoisonError::into_inner).take();
    }

    pub(super) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub(super) fn peer(&self) -> SocketAddr {
        self.peer
    }

    /// Runs `work`, unless the TCP connection ends first. QUIC would only notice that by its timeout.
    pub(super) async fn carry<T>(
        &self,
        work: impl Future<Output = Result<T, LinkError>>,
    ) -> Result<T, LinkError> {
        let mut ended = self.ended.clone();
        tokio::select! {
            biased;
            result = work => result,
            cause = ended.wait_for(Option::is_some) => {
                Err(cause.ok().and_then(|cause| cause.clone()).map_or(LinkError::ClosedHere, LinkError::Cut))
            }
        }
    }
}

/// Makes a fresh TCP connection fit for a tunnel.
pub(super) fn tune_socket(stream: &TcpStream) -> Result<(), LinkError> {
    #[cfg(target_os = "linux")]
    if let Err(error) = socket2::SockRef::from(stream).set_tcp_notsent_lowat(UNSENT_BYTES) {
        tracing::debug!(%error, "cannot keep the send buffer short, so small updates may wait behind large ones");
    }
    stream.set_nodelay(true).map_err(cut)
}

/// A tunnel takes packets of any size, so there is no MTU to find. It also needs its own kind of window.
pub(super) fn tune_transport(mut config: TransportConfig) -> TransportConfig {
    config.initial_mtu(PACKET_BYTES).min_mtu(PACKET_BYTES).mtu_discovery_config(None);
    config.congestion_controller_factory(Arc::new(WindowFactory));
    config
}

fn cut(error: io::Error) -> LinkError {
    LinkError::Cut(error.to_string())
}

/// Returns once the tunnel has been dropped or its listener has closed, and the last packets have had time to leave.
async fn wind_down(endpoint: &Endpoint, end: &watch::Sender<Option<String>>, mut closing: Option<Closing>) {
    let reason = async { closing.as_mut()?.wait_for(Option::is_some).await.ok()?.clone() };
    tokio::select! {
        Some(reason) = reason => endpoint.close(0u32.into(), reason.as_bytes()),
        () = end.closed() => {}
    }
    let _ = tokio::join!(timeout(LINGER, endpoint.wait_idle()), sleep(SETTLE));
}

async fn read_packets(mut reader: impl AsyncRead + Unpin, read: mpsc::Sender<Vec<u8>>) -> io::Result<()> {
    loop {
        let size_bytes = reader.read_u16().await?;
        if size_bytes > PACKET_BYTES {
            return Err(io::Error::other("the peer sent something that is not a packet of the link"));
        }
        let mut packet = vec![0; size_bytes.into()];
        reader.read_exact(&mut packet).await?;
        read.send(packet).await.map_err(io::Error::other)?;
    }
}

async fn write_packets(
    mut writer: impl AsyncWrite + Unpin,
    mut to_write: mpsc::Receiver<Vec<u8>>,
) -> io::Result<()> {
    let mut packets = Vec::new();
    while to_write.recv_many(&mut packets, QUEUED_PACKETS).await > 0 {
        writer.write_all(&packets.concat()).await?;
        writer.flush().await?;
        packets.clear();
    }
    Ok(())
}

/// Stands in for QUIC's UDP socket. Once the TCP connection has ended, it is silent and drops what it is given.
#[derive(Debug)]
struct Socket {
    local: SocketAddr,
    peer: SocketAddr,
    outgoing: mpsc::Sender<Vec<u8>>,
    incoming: Mutex<mpsc::Receiver<Vec<u8>>>,
}

impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(Room(PollSender::new(self.outgoing.clone())))
    }

    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        match self.outgoing.try_reserve() {
            Ok(room) => {
                let length = (transmit.contents.len() as u16).to_be_bytes();
                room.send([&length, transmit.contents].concat());
            }
            Err(TrySendError::Full(())) => return Err(io::ErrorKind::WouldBlock.into()),
            Err(TrySendError::Closed(())) => {}
        }
        Ok(())
    }

    fn poll_recv(
        &self,
        cx: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut incoming = self.incoming.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(packet) = ready!(incoming.poll_recv(cx)) else { return Poll::Pending };
        let len = packet.len();
        buffers[0][..len].copy_from_slice(&packet);
        meta[0] = RecvMeta { addr: self.peer, len, stride: len, ..RecvMeta::default() };
        Poll::Ready(Ok(1))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.local)
    }
}

/// Wakes QUIC when the queue to the TCP connection has room.
#[derive(Debug)]
struct Room(PollSender<Vec<u8>>);

impl UdpPoller for Room {
    fn poll_writable(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        if ready!(self.0.poll_reserve(cx)).is_ok() {
            self.0.abort_send();
        }
        Poll::Ready(Ok(()))
    }
}
