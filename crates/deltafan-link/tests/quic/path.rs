//! A proxy that stands for the network between one relay and its center, for UDP and TCP on one port.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

const SEGMENT_BYTES: usize = 16 << 10;
/// A thin line drops a UDP packet that would have to wait longer.
const LONGEST_QUEUE: Duration = Duration::from_millis(200);
const RECHECK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub(crate) struct Conditions {
    /// Where the path leads. Changing it cuts every TCP connection.
    pub(crate) center: SocketAddr,
    /// The share of packets that are lost. On TCP a loss holds up the stream for a round trip, and a share of 1 holds
    /// it up for as long as that lasts.
    pub(crate) loss: f64,
    pub(crate) one_way_delay: Duration,
    pub(crate) max_payload_bytes: usize,
    /// How many more bytes may pass. After those, nothing does.
    pub(crate) bytes_left: usize,
    /// Each UDP flow is dropped after this many packets, as by a firewall. TCP still passes.
    pub(crate) udp_packets_per_flow: usize,
    /// The time that a byte takes on the way from the center.
    pub(crate) byte_time: Duration,
}

impl Conditions {
    pub(crate) fn perfect(center: SocketAddr) -> Self {
        Self {
            center,
            loss: 0.0,
            one_way_delay: Duration::ZERO,
            max_payload_bytes: usize::MAX,
            bytes_left: usize::MAX,
            udp_packets_per_flow: usize::MAX,
            byte_time: Duration::ZERO,
        }
    }
}

/// The packets between one of the relay's UDP sockets and the center. A relay may have several sockets at once.
struct Flow {
    relay: SocketAddr,
    /// The path's own socket, which stands for the relay's at the center.
    socket: Arc<UdpSocket>,
    packets: usize,
}

struct Packet {
    /// The index of its flow.
    flow: usize,
    /// The center that sent it, or `None` if the relay did.
    from_center: Option<SocketAddr>,
    bytes: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    ToCenter,
    ToRelay,
}

#[derive(Clone)]
pub(crate) struct Path {
    pub(crate) address: String,
    conditions: Arc<Mutex<Conditions>>,
}

impl Path {
    pub(crate) async fn new(conditions: Conditions) -> Self {
        let (listener, socket) = loop {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            if let Ok(socket) = UdpSocket::bind(listener.local_addr().unwrap()).await {
                break (listener, socket);
            }
        };
        let address = socket.local_addr().unwrap().to_string();
        let path = Self { address, conditions: Arc::new(Mutex::new(conditions)) };
        tokio::spawn(path.clone().carry_packets(Arc::new(socket)));
        let own = path.clone();
        tokio::spawn(async move {
            while let Ok((relay, _)) = listener.accept().await {
                tokio::spawn(own.clone().carry_connection(relay));
            }
        });
        path
    }

    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Conditions) -> T) -> T {
        change(&mut self.conditions.lock().unwrap())
    }

    /// Counts bytes as passing, and returns the conditions that they meet.
    fn charge(&self, size_bytes: usize) -> Conditions {
        self.change(|now| {
            now.bytes_left = now.bytes_left.saturating_sub(size_bytes);
            *now
        })
    }

    async fn carry_packets(self, socket: Arc<UdpSocket>) {
        let mut random = fastrand::Rng::with_seed(7);
        let mut buffer = vec![0; 1 << 16];
        let mut flows = Vec::<Flow>::new();
        let mut line_free_at = Instant::now();
        let (replies_in, mut replies) = mpsc::unbounded_channel();
        loop {
            let Packet { flow, from_center, bytes } = tokio::select! {
                Ok((size, relay)) = socket.recv_from(&mut buffer) => {
                    let flow = flows.iter().position(|flow| flow.relay == relay).unwrap_or(flows.len());
                    if flow == flows.len() {
                        let socket = Arc::new(UdpSocket::bind("127.0.0.1:0").await.unwrap());
                        tokio::spawn(read_replies(socket.clone(), flow, replies_in.clone()));
                        flows.push(Flow { relay, socket, packets: 0 });
                    }
                    Packet { flow, from_center: None, bytes: buffer[..size].to_vec() }
                }
                Some(reply) = replies.recv() => reply,
            };
            let flow = &mut flows[flow];
            let now = self.charge(bytes.len());
            flow.packets += 1;
            if flow.packets > now.udp_packets_per_flow
                || bytes.len() > now.max_payload_bytes.min(now.bytes_left)
                || random.f64() < now.loss
            {
                continue;
            }
            match from_center {
                None => send_at(Instant::now() + now.one_way_delay, flow.socket.clone(), now.center, bytes),
                Some(center) if center == now.center && line_free_at < Instant::now() + LONGEST_QUEUE => {
                    line_free_at = line_free_at.max(Instant::now()) + now.byte_time * bytes.len() as u32;
                    send_at(line_free_at + now.one_way_delay, socket.clone(), flow.relay, bytes);
                }
                Some(_) => {}
            }
        }
    }

    async fn carry_connection(self, mut relay: TcpStream) -> io::Result<()> {
        let address = self.charge(0).center;
        let mut center = TcpStream::connect(address).await?;
        relay.set_nodelay(true)?;
        center.set_nodelay(true)?;
        let (from_relay, to_relay) = relay.split();
        let (from_center, to_center) = center.split();
        let up = self.carry_bytes(from_relay, to_center, Direction::ToCenter);
        let down = self.carry_bytes(from_center, to_relay, Direction::ToRelay);
        let moved = async {
            while self.charge(0).center == address {
                sleep(RECHECK).await;
            }
        };
        tokio::select! {
            _ = async { tokio::join!(up, down) } => {}
            () = moved => {}
        }
        Ok(())
    }

    async fn carry_bytes(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>, direction: Direction) {
        let (segments_in, mut segments) = mpsc::unbounded_channel();
        let read = async move {
            let mut random = fastrand::Rng::with_seed(7);
            let mut buffer = vec![0; SEGMENT_BYTES];
            loop {
                let room = SEGMENT_BYTES.min(self.charge(0).max_payload_bytes);
                let size = from.read(&mut buffer[..room]).await.unwrap_or(0);
                let mut now = self.charge(size);
                while now.loss >= 1.0 || now.bytes_left == 0 {
                    sleep(RECHECK).await;
                    now = self.charge(0);
                }
                if direction == Direction::ToRelay {
                    wait_until(Instant::now() + now.byte_time * size as u32).await;
                }
                let delay = now.one_way_delay * if random.f64() < now.loss { 3 } else { 1 };
                if size == 0 || segments_in.send((Instant::now() + delay, buffer[..size].to_vec())).is_err() {
                    return;
                }
            }
        };
        let write = async move {
            while let Some((due, segment)) = segments.recv().await {
                wait_until(due).await;
                to.write_all(&segment).await?;
            }
            to.shutdown().await
        };
        let _ = tokio::join!(read, write);
    }
}

async fn read_replies(socket: Arc<UdpSocket>, flow: usize, to: mpsc::UnboundedSender<Packet>) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok((size, center)) = socket.recv_from(&mut buffer).await {
        let _ = to.send(Packet { flow, from_center: Some(center), bytes: buffer[..size].to_vec() });
    }
}

fn send_at(due: Instant, socket: Arc<UdpSocket>, to: SocketAddr, bytes: Vec<u8>) {
    tokio::spawn(async move {
        wait_until(due).await;
        socket.send_to(&bytes, to).await
    });
}

/// Sets no timer for a time that has passed, since a timer may take up to a millisecond.
async fn wait_until(due: Instant) {
    if due > Instant::now() {
        sleep_until(due).await;
    }
}
