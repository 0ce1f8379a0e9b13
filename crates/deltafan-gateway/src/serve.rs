//! Hands a connection to the protocol of its listener.

use std::{io, net::IpAddr};

use tokio::io::{AsyncRead, AsyncWrite};

use crate::{apollo, gateways::Gateways, http1, nacos, peer::Peer, relay::Connection};

/// What a listener speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    NacosHttp,
    NacosGrpc,
    Apollo,
}

impl Gateways {
    /// Serves one connection to its end. If it has TLS, `io` is the decrypted stream.
    pub async fn serve(
        &self,
        protocol: Protocol,
        io: impl AsyncRead + AsyncWrite + Unpin,
        address: IpAddr,
        connection: &dyn Connection,
    ) -> io::Result<()> {
        let peer = &Peer { gateways: self, connection, address: address.to_canonical() };
        // Each future is boxed, so that a connection takes only the memory that its own protocol needs.
        match protocol {
            Protocol::NacosHttp => {
                Box::pin(http1::serve(io, peer, |request| nacos::respond(request, peer))).await
            }
            Protocol::NacosGrpc => Box::pin(nacos::serve_grpc(io, peer)).await,
            Protocol::Apollo => {
                Box::pin(http1::serve(io, peer, |request| apollo::respond(request, peer))).await
            }
        }
    }
}
