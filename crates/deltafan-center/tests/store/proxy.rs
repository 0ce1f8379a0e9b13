//! Stands between a center and PostgreSQL, and misbehaves at the next commit.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

const READ_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The server commits, and the connection breaks before its reply.
    LoseReply,
    /// The center sees the connection break, while the server keeps the transaction open.
    LoseCommit,
    /// From the commit on, nothing passes on any connection and none closes, as with SIGSTOP.
    Freeze,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Passing,
    Armed(Fault),
    Frozen,
}

pub(crate) struct Proxy {
    pub(crate) address: SocketAddr,
    state: Arc<watch::Sender<State>>,
}

impl Proxy {
    pub(crate) async fn to(server: String) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap(),
            state: Arc::new(watch::Sender::new(State::Passing)),
        };
        let state = proxy.state.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(pass(client, TcpStream::connect(&server).await.unwrap(), state.clone()));
            }
        });
        proxy
    }

    pub(crate) fn at_next_commit(&self, fault: Fault) {
        self.state.send_replace(State::Armed(fault));
    }

    /// Whether the commit has come for which the fault was set.
    pub(crate) fn has_struck(&self) -> bool {
        !matches!(*self.state.borrow(), State::Armed(_))
    }

    pub(crate) fn thaw(&self) {
        self.state.send_replace(State::Passing);
    }
}

/// Copies bytes both ways between one client and the server.
async fn pass(
    mut client: TcpStream,
    mut server: TcpStream,
    state: Arc<watch::Sender<State>>,
) -> io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let thawed = async || drop(state.subscribe().wait_for(|state| *state != State::Frozen).await);
    loop {
        let mut request = Vec::with_capacity(READ_BYTES);
        let mut reply = Vec::with_capacity(READ_BYTES);
        let read = tokio::select! {
            read = client.read_buf(&mut request) => read,
            read = server.read_buf(&mut reply) => read,
        };
        let now = *state.borrow();
        if let State::Armed(fault) = now
            && request.ends_with(b"COMMIT\0")
        {
            state.send_replace(if fault == Fault::Freeze { State::Frozen } else { State::Passing });
            if fault == Fault::LoseReply {
                server.write_all(&request).await?;
                return server.read_u8().await.map(drop);
            }
            if fault == Fault::LoseCommit {
                drop(client);
                return server.read_to_end(&mut reply).await.map(drop);
            }
        }
        thawed().await;
        if read? == 0 {
            return Ok(());
        }
        server.write_all(&request).await?;
        client.write_all(&reply).await?;
    }
}
