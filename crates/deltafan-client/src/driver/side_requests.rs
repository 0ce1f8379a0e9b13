//! Requests made beside a working connection, which they never hold up.

use deltafan_core::ChannelName;
use deltafan_core::protocol::{FromEdge, Subscribe, Update};
use deltafan_core::results::StartingPoint;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::token::Token;
use crate::transport::{Connection, Endpoint, Incoming, Outgoing, is_fresh, pull};
use crate::{Error, Fault, Transport};

/// What a side request found.
pub(super) enum Finding {
    /// A safety pull brought an update that the stream may have lost.
    Update(Update),
    /// The transport at this place in the list works again.
    BetterTransport(usize),
    /// This relay has the center.
    FreshRelay(usize),
    NoFreshRelay,
    RenewedToken(Token),
}

pub(super) async fn safety_pull(endpoint: Endpoint, from: Subscribe) -> Option<Finding> {
    match pull(&endpoint.as_observer(), &from).await {
        Ok(Incoming::Update(update)) => Some(Finding::Update(update)),
        _ => None,
    }
}

pub(super) async fn try_transports(
    endpoint: Endpoint,
    better: Vec<Transport>,
    from: Subscribe,
) -> Option<Finding> {
    for (rank, transport) in better.into_iter().enumerate() {
        let mut connection = Connection::open(endpoint.as_observer(), transport);
        connection.send(Outgoing::Message(FromEdge::Subscribe(from.clone()))).ok()?;
        if let Ok(Ok(_)) = timeout(2 * endpoint.connect_timeout, connection.next()).await {
            return Some(Finding::BetterTransport(rank));
        }
    }
    None
}

/// The edge moves only to a relay that has the center, so that a fleet stays in place when the center is down.
pub(super) async fn find_fresh_relay(relays: Vec<(usize, Endpoint)>, from: Subscribe) -> Option<Finding> {
    for (relay, endpoint) in relays {
        if is_fresh(&endpoint.as_observer(), &from).await {
            return Some(Finding::FreshRelay(relay));
        }
    }
    Some(Finding::NoFreshRelay)
}

pub(super) async fn renew_token(endpoint: Endpoint) -> Option<Finding> {
    let renewal = endpoint.renew_token().await;
    renewal
        .inspect_err(|fault| tracing::warn!("cannot renew the token yet: {fault}"))
        .ok()
        .map(Finding::RenewedToken)
}

pub(super) async fn trade_token(
    endpoint: Endpoint,
    secret: Result<String, Error>,
) -> (Endpoint, Result<Token, Fault>) {
    let traded = match secret {
        Ok(secret) => endpoint.trade_token(&secret).await,
        Err(error) => Err(Fault::Network(error.to_string())),
    };
    (endpoint, traded)
}

pub(super) async fn locate(
    endpoint: Endpoint,
    channel: ChannelName,
    reply: oneshot::Sender<Option<StartingPoint>>,
) -> Option<Finding> {
    match endpoint.locate(&channel).await {
        Ok(point) => drop(reply.send(Some(point))),
        Err(fault) => {
            tracing::warn!(%channel, "this edge has no cursor, and runs nothing until it has the center's: {fault}")
        }
    }
    None
}
