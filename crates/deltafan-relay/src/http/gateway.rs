//! One connection to a gateway's listener.

use std::{io, net::IpAddr, sync::Arc};

use deltafan_gateway::{Connection, Gateways, Protocol};
use deltafan_server::{
    HttpError,
    token::{Claims, TokenError},
};
use http::StatusCode;
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::TlsAcceptor;

use super::{Client, connection::OPENING_TIMEOUT};
use crate::connections::Usage;

pub(super) async fn serve(
    (tcp, address): (TcpStream, IpAddr),
    tls: Option<TlsAcceptor>,
    (gateways, protocol): (Arc<Gateways>, Protocol),
    client: Client,
) {
    let served: io::Result<()> = match tls {
        None => gateways.serve(protocol, tcp, address, &client).await,
        // Boxed, so that plain connections do not carry the room for TLS.
        Some(tls) => {
            Box::pin(async {
                let stream = timeout(OPENING_TIMEOUT, tls.accept(tcp)).await??;
                gateways.serve(protocol, stream, address, &client).await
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
        if self.permit.lock().is_overflow() { Err(super::reply::full()) } else { Ok(()) }
    }

    fn count_against(&self, claims: &Claims) -> Result<(), HttpError> {
        let mut token = claims.id.parse().map_err(|_| TokenError::Invalid)?;
        let counted = self
            .permit
            .lock()
            .count_against(&mut token, Usage { token_is_bound: claims.edge.is_some(), is_download: false });
        self.trusted.set(counted.is_ok());
        counted.map_err(|full| {
            HttpError::new(StatusCode::TOO_MANY_REQUESTS, "too_many_connections", full.to_string())
        })
    }
}
