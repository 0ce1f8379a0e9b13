//! The floor: the least that any server must do, one `write` per socket and one `read` per ack.
//!
//! It takes each update as a line on standard input, and prints a line once every edge has answered. It
//! checks no token, parses no ack and keeps no history.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Parser;
use mio::net::TcpListener;
use mio::{Events, Interest, Poll, Token};
use rustls::{ServerConfig, ServerConnection};
use socket2::SockRef;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use crate::process::orders;
use crate::wire::socket::{Peer, ReadBuffers, Socket, unless_blocked};
use crate::wire::tls::Certificate;
use crate::wire::websocket;

pub(crate) const ROLE: &str = "deltafan-floor";
const LISTENER: Token = Token(usize::MAX - 1);

#[derive(Parser)]
struct Arguments {
    /// How many answers complete a round.
    #[arg(long)]
    edges: usize,
    #[command(flatten)]
    certificate: Option<Certificate>,
}

#[derive(Clone, Copy, PartialEq)]
enum Awaiting {
    Request,
    WebSocketUpdate,
    SseUpdate,
    PollAnswer,
}

struct Connection {
    socket: Socket,
    awaiting: Awaiting,
    /// The last round that a long poll on this connection was answered with.
    round: u64,
}

/// The newest update, framed once for each transport.
#[derive(Default)]
struct Frames {
    round: u64,
    websocket: Vec<u8>,
    sse: Vec<u8>,
    poll: Vec<u8>,
}

#[derive(Default)]
struct Floor {
    connections: Vec<Option<Connection>>,
    buffers: ReadBuffers,
    frames: Frames,
    acks: usize,
}

pub(crate) fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let tls = arguments.certificate.as_ref().map(Certificate::server_config).transpose()?;
    let mut poll = Poll::new()?;
    let updates = orders::listen(&poll)?;
    let mut listener = TcpListener::bind(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
    SockRef::from(&listener).listen(i32::MAX)?;
    poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
    println!("{ROLE} listening http={}", listener.local_addr()?);

    let mut floor = Floor::default();
    let mut events = Events::with_capacity(1024);
    loop {
        match poll.poll(&mut events, None) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result?,
        }
        for event in &events {
            match event.token() {
                LISTENER => floor.accept(&listener, &poll, tls.as_ref())?,
                orders::TOKEN => updates.try_iter().try_for_each(|update| floor.sweep(&update))?,
                Token(index) => {
                    if event.is_read_closed() || floor.serve(index).is_err() {
                        floor.connections[index] = None;
                    }
                }
            }
        }
        if floor.acks >= arguments.edges {
            floor.acks = 0;
            println!("acked");
        }
    }
}

impl Floor {
    fn accept(&mut self, listener: &TcpListener, poll: &Poll, tls: Option<&Arc<ServerConfig>>) -> Result<()> {
        while let Some((mut tcp, _)) = unless_blocked(listener.accept())? {
            tcp.set_nodelay(true)?;
            let token = Token(self.connections.len());
            poll.registry().register(&mut tcp, token, Interest::READABLE | Interest::WRITABLE)?;
            let tls = tls.cloned().map(ServerConnection::new).transpose()?;
            let socket = Socket::new(tcp, tls.map(Into::into));
            self.connections.push(Some(Connection { socket, awaiting: Awaiting::Request, round: 0 }));
        }
        Ok(())
    }

    fn sweep(&mut self, update: &str) -> io::Result<()> {
        let frames = &mut self.frames;
        frames.round += 1;
        frames.websocket.clear();
        websocket::write_as_server(&mut frames.websocket, websocket::TEXT, update.as_bytes());
        frames.sse = format!("data: {update}\n\n").into();
        frames.poll = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{update}", update.len()).into();
        self.connections.iter_mut().flatten().try_for_each(|connection| connection.send_update(frames))
    }

    fn serve(&mut self, index: usize) -> Result<()> {
        let Some(connection) = &mut self.connections[index] else { return Ok(()) };
        connection.socket.receive(&mut self.buffers, Peer::Open)?;
        // An edge writes each ack or request at once, and nothing more until it is answered.
        let input = &self.buffers.input;
        if !input.is_empty() {
            let is_ack =
                connection.awaiting == Awaiting::WebSocketUpdate || connection.answer(input, &self.frames)?;
            self.acks += usize::from(is_ack);
        }
        Ok(())
    }
}

impl Connection {
    fn send_update(&mut self, frames: &Frames) -> io::Result<()> {
        match self.awaiting {
            Awaiting::Request => Ok(()),
            Awaiting::WebSocketUpdate => self.socket.send(&frames.websocket),
            Awaiting::SseUpdate => self.socket.send(&frames.sse),
            Awaiting::PollAnswer => {
                (self.awaiting, self.round) = (Awaiting::Request, frames.round);
                self.socket.send(&frames.poll)
            }
        }
    }

    /// Answers an HTTP request, and says whether it carried an ack.
    fn answer(&mut self, request: &[u8], frames: &Frames) -> Result<bool> {
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let mut parsed = httparse::Request::new(&mut headers);
        parsed.parse(request)?;
        let target = parsed.path.context("incomplete request")?;
        if parsed.method == Some("POST") {
            self.socket.send(b"HTTP/1.1 204 No Content\r\n\r\n")?;
            return Ok(true);
        }
        if let Some(key) = parsed.headers.iter().find(|header| header.name == "Sec-WebSocket-Key") {
            self.awaiting = Awaiting::WebSocketUpdate;
            let accept = derive_accept_key(key.value);
            let upgrade = "HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: websocket";
            self.socket.send(format!("{upgrade}\r\nsec-websocket-accept: {accept}\r\n\r\n").as_bytes())?;
        } else if target.contains("/events?") {
            self.awaiting = Awaiting::SseUpdate;
            self.socket.send(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")?;
        } else if target.contains("&wait=") {
            self.awaiting = Awaiting::PollAnswer;
            if self.round < frames.round {
                self.send_update(frames)?;
            }
        } else {
            self.socket.send(b"HTTP/1.1 304 Not Modified\r\n\r\n")?;
        }
        Ok(target.contains("&acked="))
    }
}
