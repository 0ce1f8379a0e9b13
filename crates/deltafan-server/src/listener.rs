//! The listening socket, and accepting from it.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::flags::ServerFlags;

/// The backlog has room for a storm of reconnects. The kernel cuts it to `net.core.somaxconn`.
const BACKLOG: u32 = 65_535;
const FIRST_ACCEPT_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_ACCEPT_PAUSE: Duration = Duration::from_millis(500);

/// Why a server cannot listen.
#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    /// Tokens would cross the network in the clear.
    #[error(
        "{0} is beyond loopback, and plain HTTP would expose tokens: \
         give --tls-cert and --tls-key, or --behind-proxy if a proxy terminates TLS"
    )]
    Unencrypted(SocketAddr),
    /// The system refused the address.
    #[error("cannot listen on {address}: {cause}")]
    Bind { address: SocketAddr, cause: io::Error },
}

/// A server's TCP listener.
#[derive(Debug)]
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
}

impl Listener {
    /// Listens on `address`, within the current tokio runtime.
    pub fn bind(address: SocketAddr, flags: &ServerFlags) -> Result<Self, ListenError> {
        Self::check(address, flags)?;
        Self::bind_open_to_all(address)
    }

    /// Listens anywhere without TLS, for a server that neither takes tokens nor tells secrets.
    pub fn bind_open_to_all(address: SocketAddr) -> Result<Self, ListenError> {
        Self::open(address).map_err(|cause| ListenError::Bind { address, cause })
    }

    /// Refuses plain HTTP beyond loopback, as [`Listener::bind`] does. A server calls this before it writes anything.
    pub fn check(address: SocketAddr, flags: &ServerFlags) -> Result<(), ListenError> {
        if is_loopback(address) || flags.is_encrypted() {
            Ok(())
        } else {
            Err(ListenError::Unencrypted(address))
        }
    }

    fn open(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Accepted sockets inherit this option, which saves a system call for each.
        socket.set_nodelay(true)?;
        socket.bind(address)?;
        let socket = socket.listen(BACKLOG)?;
        Ok(Self { address: socket.local_addr()?, socket })
    }

    /// The bound address, with the real port where 0 was asked for.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Whether only this machine can connect.
    pub fn is_loopback(&self) -> bool {
        is_loopback(self.address)
    }

    /// The next connection, with `TCP_NODELAY` set. If the process is out of descriptors, this waits and tries
    /// again. It is safe to cancel.
    pub async fn accept(&self) -> (TcpStream, SocketAddr) {
        let mut pause = FIRST_ACCEPT_PAUSE;
        loop {
            match self.socket.accept().await {
                Ok(connection) => return connection,
                Err(error) if concerns_one_connection(&error) => {}
                Err(error) => {
                    if pause == FIRST_ACCEPT_PAUSE {
                        tracing::warn!(%error, "cannot accept connections for now; check the open-file limit");
                    }
                    tokio::time::sleep(pause).await;
                    pause = (pause * 2).min(LONGEST_ACCEPT_PAUSE);
                }
            }
        }
    }
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

fn concerns_one_connection(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::ConnectionAborted | io::ErrorKind::ConnectionReset)
}
