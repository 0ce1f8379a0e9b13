//! The requests that are made beside a connection. [`SideRequest`](crate::machine::SideRequest) says what each is for.

use deltafan_core::ChannelName;
use deltafan_core::protocol::{FromEdge, Subscribe};
use deltafan_core::results::StartingPoint;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::config::Transport;
use crate::machine::{Finding, Incoming, Outgoing};
use crate::transport::{Connection, Endpoint, Freshness, freshness, pull};

pub(super) async fn safety_pull(endpoint: Endpoint, from: Subscribe) -> Finding {
    match pull(&endpoint.as_observer(), &from).await {
        Ok(Incoming::Update(update)) => Finding::Pulled(Some(update)),
        _ => Finding::Pulled(None),
    }
}

pub(super) async fn try_transports(
    endpoint: Endpoint,
    transports: Vec<Transport>,
    from: Subscribe,
) -> Finding {
    for (rank, transport) in transports.into_iter().enumerate() {
        let mut connection = Connection::open(endpoint.as_observer(), transport);
        let subscription = Outgoing::Message(FromEdge::Subscribe(from.clone()));
        // The handshake and the first message may each take the whole timeout.
        if connection.send(subscription).is_ok()
            && let Ok(Ok(_)) = timeout(2 * endpoint.connect_timeout, connection.next()).await
        {
            return Finding::WorkingTransport(Some(rank));
        }
    }
    Finding::WorkingTransport(None)
}

/// Each endpoint comes with its relay's index.
pub(super) async fn find_fresh_relay(endpoints: Vec<(usize, Endpoint)>, from: Subscribe) -> Finding {
    let mut finding = Finding::FreshRelay(None);
    for (relay, endpoint) in endpoints {
        match freshness(&endpoint.as_observer(), &from).await {
            Freshness::Fresh => return Finding::FreshRelay(Some(relay)),
            Freshness::TokenRevoked => finding = Finding::TokenRevoked { relay },
            Freshness::NotFresh => {}
        }
    }
    finding
}

pub(super) async fn locate(
    endpoint: Endpoint,
    channel: ChannelName,
    reply: oneshot::Sender<Option<StartingPoint>>,
) {
    match endpoint.locate(&channel).await {
        Ok(point) => _ = reply.send(Some(point)),
        Err(fault) => {
            tracing::warn!(%channel, "this edge has no cursor, and runs nothing until it has the center's: {fault}");
        }
    }
}
