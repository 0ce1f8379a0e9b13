//! Admitting relays, and passing on their messages. Each connection has a task, so none waits for another.
//!
//! A connection carries the link of the relay that made it, and that of each relay below.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use deltafan_api::Refusal;
use deltafan_core::{RelayName, Role};
use deltafan_link::quic::{Listener, PendingPeer, spawn_on_link_thread};
use deltafan_link::{ChannelLimit, Down, Hello, ParentKey, Place, Renewal, Route, Trade, Up, check_tier};
use deltafan_server::token::Claims;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tracing::Instrument;

use super::Active;
use super::recovery::Recoveries;
use super::run_loop::{FromRelay, Link};
use crate::line::Line;
use crate::machine::{Admitted, LinkId};
use crate::tokens::Recipient;

const MAX_SHARDS: u32 = 1024;
/// Past this, a relay is told to have its edges ask again later.
const RENEWALS_PER_LINK: usize = 256;

/// Numbers the links, and bounds them.
struct Places {
    permits: Arc<Semaphore>,
    last_id: AtomicU64,
}

/// A relay that may join.
struct Applicant {
    id: LinkId,
    hello: Hello,
    claims: Arc<Claims>,
    permit: OwnedSemaphorePermit,
}

/// One relay on a connection.
struct Member<'a> {
    id: LinkId,
    line: Line,
    /// The relays above it, the highest first, and then itself.
    chain: Vec<RelayName>,
    limit: ChannelLimit,
    key: Option<ParentKey>,
    renewals: Arc<Semaphore>,
    recoveries: Recoveries,
    _recipient: Recipient<'a>,
    _permit: OwnedSemaphorePermit,
}

/// The relays on one connection.
struct Tree<'a> {
    center: &'a Arc<Active>,
    workers: Handle,
    places: Arc<Places>,
    members: BTreeMap<Route, Member<'a>>,
}

/// Hands each relay that may join to the center that is active, until the listener closes.
pub(crate) async fn accept_relays(
    listener: &Listener,
    active: watch::Receiver<Option<Arc<Active>>>,
    max_relays: usize,
) {
    // The machine limits relays by name and by token. This leaves room for links that it has yet to close.
    let permits = Arc::new(Semaphore::new(max_relays.saturating_mul(2).min(Semaphore::MAX_PERMITS)));
    let places = Arc::new(Places { permits, last_id: AtomicU64::new(0) });
    while let Some((first, peer)) = listener.accept().await {
        let Some(center) = active.borrow().clone().filter(|center| center.term.is_current()) else {
            peer.refuse("this center is standing by");
            continue;
        };
        let applicant = match first {
            Up::Hello(hello) => match center.tokens.take_back_keys(&hello.joining.key_lists).await {
                Ok(()) => places.check(hello, &center),
                Err(refusal) => Err(format!("cannot store the keys that this relay knows of: {refusal}")),
            },
            _ => Err("a link starts with a hello".into()),
        };
        match applicant {
            Ok(applicant) => {
                let span =
                    tracing::info_span!("link", relay = %applicant.hello.name, peer = %peer.remote_address());
                let (workers, places) = (Handle::current(), Arc::clone(&places));
                let serve = async move {
                    let tree = Tree { center: &center, workers, places, members: BTreeMap::new() };
                    tree.serve(applicant, peer).await;
                };
                spawn_on_link_thread(serve.instrument(span));
            }
            Err(reason) => {
                tracing::warn!(peer = %peer.remote_address(), reason, "refused a relay");
                peer.refuse(&reason);
            }
        }
    }
}

impl Places {
    fn check(&self, hello: Hello, center: &Active) -> Result<Applicant, String> {
        let claims = center.tokens.verifier().verify(Some(&hello.token), SystemTime::now());
        let claims = claims.map_err(|error| error.to_string())?;
        claims.require_role(&[Role::Relay]).map_err(|refusal| refusal.to_string())?;
        if !(1..=MAX_SHARDS).contains(&hello.shards) {
            return Err(format!("a relay runs from 1 to {MAX_SHARDS} threads"));
        }
        let permit = Arc::clone(&self.permits).try_acquire_owned();
        let permit = permit.map_err(|_| "the center has twice as many links as its --max-relays")?;
        Ok(Applicant { id: LinkId(self.last_id.fetch_add(1, Ordering::Relaxed) + 1), hello, claims, permit })
    }
}

impl Tree<'_> {
    async fn serve(mut self, first: Applicant, peer: PendingPeer) {
        let (sender, mut receiver) = peer.admit();
        let (id, line, limit) =
            (first.id, Line::direct(sender), ChannelLimit::of_token(&first.claims.channels));
        let blobs = Arc::clone(&self.center.blobs);
        self.workers.spawn(line.blocks().serve(move |request| {
            let (blobs, is_allowed) = (Arc::clone(&blobs), limit.covers(&request.channel));
            async move { if is_allowed { blobs.block(request).await } else { Ok(None) } }
        }));
        let mut event = self.welcome(first, line.clone()).await;
        while self.center.from_relays.send(event).await.is_ok() {
            event = loop {
                match receiver.recv().await.map(Up::traced) {
                    Ok(Some((route, message))) => {
                        if let Some(event) = self.take(route, message).await {
                            break event;
                        }
                    }
                    Ok(None) => {}
                    Err(error) => {
                        tracing::info!(%error, "a relay left");
                        let _ = self.center.from_relays.send(FromRelay::Left(id)).await;
                        return;
                    }
                }
            };
        }
        line.close(super::run_loop::STEPPED_DOWN);
    }

    /// Deals with a message of the relay at `route`, or gives the event that the machine must hear.
    async fn take(&mut self, route: Route, message: Up) -> Option<FromRelay> {
        if let Up::Hello(hello) = message {
            return self.join_below(route, hello).await;
        }
        let member = self.members.get_mut(&route)?;
        match message {
            Up::Left if !route.is_empty() => {
                tracing::info!(below = member.chain.last().map(RelayName::as_str), "a relay left");
                let id = member.id;
                route.prune(&mut self.members);
                return Some(FromRelay::Left(id));
            }
            Up::Follow(follow) if !member.limit.covers(&follow.channel) => {
                let reason = member.limit.refusal(&follow.channel);
                _ = member.line.try_send(Down::Decline { channel: follow.channel, reason });
            }
            _ if member.line.is_closed() || !member.limit.allows(&message) => {}
            Up::Renew { request, token, trade } => {
                renew(self.center, &self.workers, &member.renewals, &member.line, request, (token, trade))
            }
            Up::Revoked(returned) => {
                // Waiting bounds what a relay can queue. After a failure it joins again, and returns them again.
                match take_back(self.center, returned).await {
                    Ok(others) if others.is_empty() => {}
                    Ok(others) => _ = member.line.send_or_close(Down::NotRevoked(others)),
                    Err(refusal) => {
                        member.line.close(&format!("cannot store this relay's revocations: {refusal}"))
                    }
                }
            }
            Up::Fetched { channel, position, changes } if changes.iter().any(|it| it.blob().is_some()) => {
                member.recoveries.start(&self.workers, channel, position, changes);
            }
            message => return Some(FromRelay::Sent(member.id, message)),
        }
        None
    }

    async fn join_below(&mut self, route: Route, hello: Hello) -> Option<FromRelay> {
        // A parent need not say that a dismissed relay has left.
        self.members.retain(|_, member| !member.line.is_closed());
        let parent = self.members.get(&route.parent()?).filter(|_| !self.members.contains_key(&route))?;
        let (line, name) = (parent.line.below(route), hello.name.clone());
        let token = self.center.tokens.reveal(&hello, parent.key).map_err(|error| error.to_string());
        let token = check_tier(&parent.chain, &name).and(token);
        match token.and_then(|token| self.places.check(Hello { token, ..hello }, self.center)) {
            Ok(applicant) => Some(self.welcome(applicant, line).await),
            Err(reason) => {
                tracing::warn!(below = %name, reason, "refused a relay");
                line.close(&reason);
                None
            }
        }
    }

    async fn welcome(&mut self, Applicant { id, hello, claims, permit }: Applicant, line: Line) -> FromRelay {
        let (center, route) = (self.center, line.route().clone());
        let parent = route.parent().and_then(|route| self.members.get(&route));
        let (below, link) =
            (parent.map(|_| hello.name.as_str()), hello.joining.kind.map(|kind| kind.as_str()));
        tracing::info!(below, region = %hello.region, release = ?hello.release, link, "a relay joined");
        let (above, inherited) = parent.map(|it| (it.chain.clone(), it.limit.clone())).unwrap_or_default();
        let limit = ChannelLimit::of_token(&claims.channels).within(&inherited);
        let admitted =
            Admitted { token: claims.id.parse().ok(), parent: parent.map(|it| it.id), limit: limit.clone() };
        let chain = above.iter().chain([&hello.name]).cloned().collect();
        let place = Place { above, limit: limit.clone(), ..Place::default() };
        let member = Member {
            id,
            chain,
            limit,
            key: hello.joining.key,
            renewals: Arc::new(Semaphore::new(RENEWALS_PER_LINK)),
            recoveries: Recoveries::new(Arc::clone(center), (id, line.clone())),
            _recipient: center
                .tokens
                .authority()
                .welcome(id.0, &line, (&claims.id, &hello.joining), place)
                .await,
            _permit: permit,
            line: line.clone(),
        };
        self.members.insert(route, member);
        FromRelay::Joined(id, Box::new((hello, admitted)), Link { sender: line, claims })
    }
}

/// Takes back the revocations and keys that the store has lost. Gives what the relay need not keep.
async fn take_back(center: &Active, returned: Vec<String>) -> Result<Vec<String>, Refusal> {
    let others = Arc::clone(&center.tokens).take_back(returned).await?;
    center.tokens.take_back_keys(&others).await?;
    Ok(others)
}

fn renew(
    center: &Arc<Active>,
    workers: &Handle,
    permits: &Arc<Semaphore>,
    sender: &Line,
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
        let renewal = async {
            center.await_opening().await?;
            center.renew(&token, trade).await
        };
        let outcome = renewal.await.unwrap_or_else(|refusal| {
            tracing::warn!(%refusal, "cannot give an edge a token");
            Renewal::Unavailable
        });
        let _ = sender.try_send(Down::Renewed { request, outcome });
        drop(permit);
    });
}
