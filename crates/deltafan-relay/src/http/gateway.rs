//! One connection to a gateway's listener.

use std::{io, net::IpAddr};

use deltafan_gateway::Connection;
use deltafan_server::{
    HttpError,
    token::{Claims, TokenError},
};
use http::StatusCode;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;

use super::{Client, GatewayPort, connection::OPENING_TIMEOUT};
use crate::connections::Usage;

pub(super) async fn serve(
    tcp: TcpStream,
    address: IpAddr,
    tls: Option<TlsAcceptor>,
    port: GatewayPort,
    client: Client,
) {
    let served: io::Result<()> = match tls {
        None => port.gateways.serve(port.protocol, tcp, address, &client).await,
        // Boxed, so that plain connections do not carry the room for TLS.
        Some(tls) => {
            Box::pin(async {
                let stream = timeout(OPENING_TIMEOUT, tls.accept(tcp)).await??;
                port.gateways.serve(port.protocol, stream, address, &client).await
            })
            .await
        }
    };
    if let Err(error) = served {
        tracing::debug!(%error, "a connection ended badly");
    }
}

impl Connection for Client {
    fn check_room(&self) -> Result<(), HttpError> {
        if self.permit.lock().is_overflow() { Err(super::reply::relay_is_full()) } else { Ok(()) }
    }

    fn count_against(&self, claims: &Claims) -> Result<(), HttpError> {
        let mut token = claims.id.parse().map_err(|_| TokenError::Invalid)?;
        let usage = Usage { token_is_bound: claims.edge.is_some(), is_download: false };
        let counted = self.permit.lock().count_against(&mut token, usage);
        self.trusted.set(counted.is_ok());
        counted.map_err(|full| {
            HttpError::new(StatusCode::TOO_MANY_REQUESTS, "too_many_connections", full.to_string())
        })
    }
}
