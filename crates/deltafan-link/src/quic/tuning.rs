//! What both ends agree on: version, windows, sockets and threads.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use quinn::congestion::BbrConfig;
use quinn::{
    AckFrequencyConfig, Connection, Endpoint, EndpointConfig, ServerConfig, TransportConfig, VarInt,
};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};

use super::LinkError;

/// The version of the link. New fields, messages and features do not change it; see [`crate::codec`].
pub(super) const ALPN: &[u8] = b"deltafan-link/2";

/// How many large messages travel at once, in each direction.
pub(super) const LARGE_STREAMS: u32 = 4;

/// How many requests for blocks are open at once, in each direction.
const BLOCK_STREAMS: u32 = 256;

/// This allows 40 MiB/s on a path with a round trip of 200 ms.
const STREAM_WINDOW_BYTES: u32 = 8 << 20;
/// Room for every stream at once, so that large messages cannot use up the ordered stream's share.
const CONNECTION_WINDOW_BYTES: u32 = (LARGE_STREAMS + 2) * STREAM_WINDOW_BYTES;
/// The most that a peer can make this end buffer before it is trusted.
const UNTRUSTED_WINDOW_BYTES: u32 = 32 << 10;
/// The size that is asked for. Linux cuts it to `net.core.rmem_max` and `wmem_max`.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;
const TCP_BACKLOG: i32 = 1024;

/// Links have a thread of their own. A short timeout is safe only if keep-alives get their replies while the rest of
/// the process is busy. One thread is enough, because large messages are encoded elsewhere, and a second would be
/// woken for every packet.
pub(super) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("link")
        .enable_all()
        .build()
        .expect("the operating system refused a thread for the link")
});

/// Runs `task` on the links' thread, where it takes their messages without waking another. The task must
/// do no more than pass them on, since every link waits while it runs.
pub fn spawn_on_link_thread(task: impl Future<Output = ()> + Send + 'static) {
    RUNTIME.spawn(task);
}

/// The settings of a connection that is not yet trusted. QUIC uses the shorter of the two ends' timeouts.
pub(super) fn transport(idle_timeout: Duration, keep_alive: Duration) -> TransportConfig {
    let idle_ms = u32::try_from(idle_timeout.as_millis()).unwrap_or(u32::MAX);
    let mut config = TransportConfig::default();
    config
        .max_idle_timeout(Some(VarInt::from_u32(idle_ms).into()))
        .keep_alive_interval(Some(keep_alive))
        // The default of 333 ms would leave room for only two tries at a handshake.
        .initial_rtt(Duration::from_millis(100))
        // Fits an MTU of 1280 under IPv6; larger packets are used once probes have got through.
        .initial_mtu(1200)
        // Cubic takes every loss for congestion: at 10 % loss and 200 ms it needed 20 s for 500 kB, and BBR 1 s.
        // BBR also keeps a bottleneck's queue short, in which small updates would wait behind a snapshot.
        .congestion_controller_factory(Arc::new(BbrConfig::default()))
        .max_concurrent_bidi_streams(1u32.into())
        .max_concurrent_uni_streams(0u32.into())
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        .receive_window(UNTRUSTED_WINDOW_BYTES.into())
        .send_window(CONNECTION_WINDOW_BYTES.into())
        .datagram_receive_buffer_size(None);
    config
}

/// Asks the peer to acknowledge a packet at once. A center hears from each relay a few times a second, so a
/// delayed acknowledgement would cover no second packet, and its timer would wake the center a second time.
pub(super) fn acknowledge_at_once() -> AckFrequencyConfig {
    let mut config = AckFrequencyConfig::default();
    config.ack_eliciting_threshold(0u32.into()).reordering_threshold(1u32.into());
    config
}

/// Opens the windows to a peer that has proved who it is.
pub(super) fn trust(connection: &Connection) {
    connection.set_receive_window(CONNECTION_WINDOW_BYTES.into());
    connection.set_max_concurrent_uni_streams(LARGE_STREAMS.into());
    connection.set_max_concurrent_bi_streams(BLOCK_STREAMS.into());
}

/// Ends a connection at once. The peer sees `reason`.
pub(super) fn close(connection: &Connection, reason: &str) {
    connection.close(0u32.into(), reason.as_bytes());
}

pub(super) fn endpoint(
    address: SocketAddr,
    config: EndpointConfig,
    server: Option<ServerConfig>,
) -> Result<Endpoint, LinkError> {
    let _on_link_thread = RUNTIME.enter();
    udp_socket(address)
        .and_then(|socket| Endpoint::new(config, server, socket, Arc::new(quinn::TokioRuntime)))
        .map_err(|cause| LinkError::Bind { address, cause })
}

pub(super) fn tcp_listener(address: SocketAddr) -> io::Result<TcpListener> {
    let _on_link_thread = RUNTIME.enter();
    let socket = dual_stack(address, Type::STREAM, Protocol::TCP)?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(TCP_BACKLOG)?;
    TcpListener::from_std(socket.into())
}

fn dual_stack(address: SocketAddr, kind: Type, protocol: Protocol) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, Some(protocol))?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    Ok(socket)
}

fn udp_socket(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = dual_stack(address, Type::DGRAM, Protocol::UDP)?;
    socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES)?;
    socket.set_send_buffer_size(SOCKET_BUFFER_BYTES)?;
    socket.bind(&address.into())?;
    Ok(socket.into())
}
