//! Opens the connections of edges.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};
use rustls::{ClientConfig, ClientConnection};
use socket2::{Domain, Type};

use super::orders::{Assignment, Endpoint};
use crate::wire::socket::Socket;
use crate::wire::tls;

const NARROW_RECEIVE_BYTES: usize = 4096;
/// The sender's kernel sizes its buffer by the segment: megabytes on loopback, tens of KiB with this.
const NARROW_SEGMENT_BYTES: u32 = 1460;

pub(super) struct Dialer {
    registry: Registry,
    tls: Option<Arc<ClientConfig>>,
}

impl Dialer {
    pub(super) fn new(registry: Registry, assignment: &Assignment) -> Result<Self> {
        let needs_tls = assignment.servers.iter().any(|server| server.tls_name.is_some());
        let tls = needs_tls.then(|| tls::client_config(assignment.ca_file.as_deref())).transpose()?;
        Ok(Self { registry, tls })
    }

    /// Starts to connect. The socket takes writes at once, and sends them when it can.
    pub(super) fn dial(&self, server: &Endpoint, token: Token, narrow: bool) -> Result<Socket> {
        let socket = socket2::Socket::new(Domain::for_address(server.address), Type::STREAM, None)?;
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        // Closing resets, so no socket in TIME_WAIT keeps a source port from the next run.
        socket.set_linger(Some(Duration::ZERO))?;
        if narrow {
            socket.set_recv_buffer_size(NARROW_RECEIVE_BYTES)?;
            socket.set_tcp_mss(NARROW_SEGMENT_BYTES)?;
        }
        if server.address.ip() == Ipv4Addr::LOCALHOST {
            // From one source address, `connect` searches ever longer for a free port.
            socket.bind(&SocketAddr::from(([127, 1, fastrand::u8(..), fastrand::u8(..)], 0)).into())?;
        }
        match socket.connect(&server.address.into()) {
            Err(error) if error.raw_os_error() == Some(rustix::io::Errno::INPROGRESS.raw_os_error()) => {}
            result => result?,
        }
        let mut tcp = TcpStream::from_std(socket.into());
        self.registry.register(&mut tcp, token, Interest::READABLE | Interest::WRITABLE)?;
        let tls = match self.tls.clone().zip(server.tls_name.clone()) {
            Some((config, name)) => Some(ClientConnection::new(config, name.try_into()?)?.into()),
            None => None,
        };
        Ok(Socket::new(tcp, tls))
    }
}
