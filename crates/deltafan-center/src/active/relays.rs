//! Admitting relays, and passing on their messages. Each link has a task, so none waits for another.

use std::sync::Arc;
use std::time::SystemTime;

use deltafan_core::Role;
use deltafan_link::quic::{Listener, PendingPeer, Sender, spawn_on_link_thread};
use deltafan_link::{Down, Hello, Renewal, Trade, Up};
use deltafan_server::token::Claims;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, watch};
use tracing::Instrument;

use super::Active;
use super::recovery::Recoveries;
use super::run_loop::{FromRelay, Link};
use crate::machine::LinkId;

const MAX_SHARDS: u32 = 1024;
/// Past this, a relay is told to have its edges ask again later.
const RENEWALS_PER_LINK: usize = 256;

/// Hands each relay that may join to the center that is active, until the listener closes.
pub(crate) async fn accept_relays(
    listener: &Listener,
    active: watch::Receiver<Option<Arc<Active>>>,
    max_relays: usize,
) {
    // The machine limits relays by name and by token. This leaves room for links that it has yet to close.
    let permits = Arc::new(Semaphore::new(max_relays.saturating_mul(2).min(Semaphore::MAX_PERMITS)));
    let mut links = 0;
    while let Some((first, peer)) = listener.accept().await {
        let Some(center) = active.borrow().clone().filter(|center| center.term.is_current()) else {
            peer.refuse("this center is standing by");
            continue;
        };
        let admission = check(first, &center).and_then(|(hello, claims)| {
            let permit = Arc::clone(&permits).try_acquire_owned();
            Ok((hello, claims, permit.map_err(|_| "the center has twice as many links as its --max-relays")?))
        });
        match admission {
            Ok((hello, claims, permit)) => {
                links += 1;
                let span = tracing::info_span!("link", relay = %hello.name, peer = %peer.remote_address());
                let workers = Handle::current();
                let link = async move {
                    serve_link(&center, &workers, LinkId(links), hello, claims, peer).await;
                    drop(permit);
                };
                spawn_on_link_thread(link.instrument(span));
            }
            Err(reason) => {
                tracing::warn!(peer = %peer.remote_address(), reason, "refused a relay");
                peer.refuse(&reason);
            }
        }
    }
}

fn check(first: Up, center: &Active) -> Result<(Hello, Arc<Claims>), String> {
    let Up::Hello(hello) = first else { return Err("a link starts with a hello".into()) };
    let claims = center.tokens.verifier().verify(Some(&hello.token), SystemTime::now());
    let claims = claims.map_err(|error| error.to_string())?;
    claims.require_role(&[Role::Relay]).map_err(|refusal| refusal.to_string())?;
    if !(1..=MAX_SHARDS).contains(&hello.shards) {
        return Err(format!("a relay runs from 1 to {MAX_SHARDS} threads"));
    }
    Ok((hello, claims))
}

async fn serve_link(
    center: &Arc<Active>,
    workers: &Handle,
    id: LinkId,
    hello: Hello,
    claims: Arc<Claims>,
    peer: PendingPeer,
) {
    tracing::info!(region = %hello.region, release = ?hello.release, link = %peer.kind(), "a relay joined");
    let (sender, mut receiver) = peer.admit();
    let _recipient = center.tokens.authority().welcome(id.0, &sender).await;
    let renewals = Arc::new(Semaphore::new(RENEWALS_PER_LINK));
    let blobs = Arc::clone(&center.blobs);
    workers.spawn(sender.blocks().serve(move |request| {
        let blobs = Arc::clone(&blobs);
        async move { blobs.block(request).await }
    }));
    let mut recoveries = Recoveries::new(Arc::clone(center), (id, sender.blocks()));
    let mut event = FromRelay::Joined(id, Box::new(hello), Link { sender: sender.clone(), claims });
    while center.from_relays.send(event).await.is_ok() {
        event = loop {
            match receiver.recv().await {
                Ok(Up::Renew { request, token, trade }) => {
                    renew(center, workers, &renewals, &sender, request, (token, trade))
                }
                Ok(Up::Fetched { channel, position, changes })
                    if changes.iter().any(|it| it.blob().is_some()) =>
                {
                    recoveries.start(workers, channel, position, changes);
                }
                Ok(message) => break FromRelay::Sent(id, message),
                Err(error) => {
                    tracing::info!(%error, "a relay left");
                    let _ = center.from_relays.send(FromRelay::Left(id)).await;
                    return;
                }
            }
        };
    }
    sender.close(super::run_loop::STEPPED_DOWN);
}

fn renew(
    center: &Arc<Active>,
    workers: &Handle,
    permits: &Arc<Semaphore>,
    sender: &Sender<Down>,
    request: u64,
    (token, trade): (String, Option<Trade>),
) {
    // A lost reply costs the edge one more try, so a full queue is no reason to close the link.
    let Ok(permit) = Arc::clone(permits).try_acquire_owned() else {
        let _ = sender.try_send(Down::Renewed { request, outcome: Renewal::Unavailable });
        return;
    };
    let (center, sender) = (Arc::clone(center), sender.clone());
    workers.spawn(async move {
        let outcome = center.renew(&token, trade).await.unwrap_or_else(|refusal| {
            tracing::warn!(%refusal, "cannot give an edge a token");
            Renewal::Unavailable
        });
        let _ = sender.try_send(Down::Renewed { request, outcome });
        drop(permit);
    });
}
