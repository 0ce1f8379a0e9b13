//! Admitting relays, and passing on their messages. Each connection has a task, so none waits for another.
//!
//! A connection carries the link of the relay that made it, and the link of each relay below that one.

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
use super::run_loop::{FromRelay, Joined, Link, STEPPED_DOWN};
use crate::line::Line;
use crate::machine::{Admitted, LinkId};
use crate::tokens::Recipient;

const MAX_SHARDS: u32 = 1024;
/// The most renewals of edges' tokens under way for one relay. Further edges are told to ask again later.
const RENEWALS_PER_LINK: usize = 256;

/// Gives each link its id, and limits how many there are.
struct LinkPool {
    permits: Arc<Semaphore>,
    last_id: AtomicU64,
}

/// A relay whose token is valid, and which has yet to be welcomed.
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
    /// While this lives, the relay is told of new keys and revocations.
    _recipient: Recipient<'a>,
    _permit: OwnedSemaphorePermit,
}

/// The relays on one connection.
struct Tree<'a> {
    center: &'a Arc<Active>,
    /// The shared runtime, for work that must not hold up the thread of the links.
    workers: Handle,
    link_pool: Arc<LinkPool>,
    members: BTreeMap<Route, Member<'a>>,
}

/// Hands each relay that may join to the center that is active, until the listener closes.
pub(crate) async fn accept_relays(
    listener: &Listener,
    active: watch::Receiver<Option<Arc<Active>>>,
    max_relays: usize,
) {
    // The machine enforces the limit on relays. Twice as many permits leave room for links that it has yet to close.
    let permits = Arc::new(Semaphore::new(max_relays.saturating_mul(2).min(Semaphore::MAX_PERMITS)));
    let link_pool = Arc::new(LinkPool { permits, last_id: AtomicU64::new(0) });
    while let Some((first, peer)) = listener.accept().await {
        let Some(center) = active.borrow().clone().filter(|center| center.term.is_current()) else {
            peer.refuse("this center is standing by");
            continue;
        };
        let applicant = match first {
            Up::Hello(hello) => match center.tokens.take_back_keys(&hello.joining.key_lists).await {
                Ok(()) => link_pool.admit(hello, &center),
                Err(refusal) => Err(format!("cannot store the keys that this relay knows of: {refusal}")),
            },
            _ => Err("a link starts with a hello".into()),
        };
        match applicant {
            Ok(applicant) => {
                let span =
                    tracing::info_span!("link", relay = %applicant.hello.name, peer = %peer.remote_address());
                let workers = Handle::current();
                let link_pool = Arc::clone(&link_pool);
                let serve = async move {
                    let tree = Tree { center: &center, workers, link_pool, members: BTreeMap::new() };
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

impl LinkPool {
    /// Checks a relay's token and hello, and gives it an id.
    fn admit(&self, hello: Hello, center: &Active) -> Result<Applicant, String> {
        let claims = center.tokens.verifier().verify(Some(&hello.token), SystemTime::now());
        let claims = claims.map_err(|error| error.to_string())?;
        claims.require_role(&[Role::Relay]).map_err(|refusal| refusal.to_string())?;
        if !(1..=MAX_SHARDS).contains(&hello.shards) {
            return Err(format!("a relay runs from 1 to {MAX_SHARDS} threads"));
        }
        let permit = Arc::clone(&self.permits).try_acquire_owned();
        let permit = permit.map_err(|_| "the center has twice as many links as its --max-relays")?;
        let id = LinkId(self.last_id.fetch_add(1, Ordering::Relaxed) + 1);
        Ok(Applicant { id, hello, claims, permit })
    }
}

impl Tree<'_> {
    /// Runs the connection until it breaks, or the term ends.
    async fn serve(mut self, first: Applicant, peer: PendingPeer) {
        let (sender, mut receiver) = peer.admit();
        let id = first.id;
        let line = Line::direct(sender);
        let limit = ChannelLimit::of_token(&first.claims.channels);
        let blobs = Arc::clone(&self.center.blobs);
        self.workers.spawn(line.blocks().serve(move |request| {
            let blobs = Arc::clone(&blobs);
            let is_allowed = limit.covers(&request.channel);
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
                        _ = self.center.from_relays.send(FromRelay::Left(id)).await;
                        return;
                    }
                }
            };
        }
        line.close(STEPPED_DOWN);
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
                member.start_renewal(self.center, &self.workers, request, token, trade);
            }
            Up::Revoked(returned) => {
                // The connection waits for the store, which bounds what a relay can queue. After a failure the
                // relay joins again, and returns its revocations again.
                match take_back(self.center, returned).await {
                    Ok(others) if others.is_empty() => {}
                    Ok(others) => _ = member.line.send_or_close(Down::NotRevoked(others)),
                    Err(refusal) => {
                        member.line.close(&format!("cannot store this relay's revocations: {refusal}"))
                    }
                }
            }
            Up::Fetched { channel, position, changes }
                if changes.iter().any(|change| change.blob().is_some()) =>
            {
                member.recoveries.start(&self.workers, channel, position, changes);
            }
            message => return Some(FromRelay::Sent(member.id, message)),
        }
        None
    }

    async fn join_below(&mut self, route: Route, hello: Hello) -> Option<FromRelay> {
        // A parent need not say that a relay which the center has dismissed has left, so those are dropped here.
        self.members.retain(|_, member| !member.line.is_closed());
        if self.members.contains_key(&route) {
            return None;
        }
        let parent = self.members.get(&route.parent()?)?;
        let line = parent.line.below(route);
        let name = hello.name.clone();
        let token = self.center.tokens.reveal(&hello, parent.key).map_err(|error| error.to_string());
        let token = check_tier(&parent.chain, &name).and(token);
        match token.and_then(|token| self.link_pool.admit(Hello { token, ..hello }, self.center)) {
            Ok(applicant) => Some(self.welcome(applicant, line).await),
            Err(reason) => {
                tracing::warn!(below = %name, reason, "refused a relay");
                line.close(&reason);
                None
            }
        }
    }

    async fn welcome(&mut self, applicant: Applicant, line: Line) -> FromRelay {
        let Applicant { id, hello, claims, permit } = applicant;
        let center = self.center;
        let route = line.route().clone();
        let parent = route.parent().and_then(|route| self.members.get(&route));
        let below = parent.map(|_| hello.name.as_str());
        let link = hello.joining.kind.map(|kind| kind.as_str());
        tracing::info!(below, region = %hello.region, release = ?hello.release, link, "a relay joined");
        let above = parent.map(|parent| parent.chain.clone()).unwrap_or_default();
        let parents_limit = parent.map(|parent| parent.limit.clone()).unwrap_or_default();
        let limit = ChannelLimit::of_token(&claims.channels).within(&parents_limit);
        let admitted = Admitted {
            token: claims.id.parse().ok(),
            parent: parent.map(|parent| parent.id),
            limit: limit.clone(),
        };
        let chain = above.iter().chain([&hello.name]).cloned().collect();
        let place = Place { above, limit: limit.clone(), ..Place::default() };
        let member = Member {
            id,
            chain,
            limit,
            key: hello.joining.key,
            renewals: Arc::new(Semaphore::new(RENEWALS_PER_LINK)),
            recoveries: Recoveries::new(Arc::clone(center), id, line.clone()),
            _recipient: center
                .tokens
                .authority()
                .welcome(id.0, &line, &claims.id, &hello.joining, place)
                .await,
            _permit: permit,
            line: line.clone(),
        };
        self.members.insert(route, member);
        FromRelay::Joined(Box::new(Joined { id, hello, admitted, link: Link { line, claims } }))
    }
}

/// Takes back the revocations and keys that a restore has lost. It returns all but the revocations that are
/// still needed, so that the relay can drop the rest.
async fn take_back(center: &Active, returned: Vec<String>) -> Result<Vec<String>, Refusal> {
    let others = Arc::clone(&center.tokens).take_back(returned).await?;
    center.tokens.take_back_keys(&others).await?;
    Ok(others)
}

impl Member<'_> {
    /// Renews or trades the token of one of this relay's edges, in a task of its own.
    fn start_renewal(
        &self,
        center: &Arc<Active>,
        workers: &Handle,
        request: u64,
        token: String,
        trade: Option<Trade>,
    ) {
        // A lost reply only costs the edge one more try, so a full queue is no reason to close the link.
        let Ok(permit) = Arc::clone(&self.renewals).try_acquire_owned() else {
            _ = self.line.try_send(Down::Renewed { request, outcome: Renewal::Unavailable });
            return;
        };
        let center = Arc::clone(center);
        let line = self.line.clone();
        workers.spawn(async move {
            let renewing = async {
                center.await_opening().await?;
                center.renew(&token, trade).await
            };
            let renewal = renewing.await.unwrap_or_else(|refusal| {
                tracing::warn!(%refusal, "cannot give an edge a token");
                Renewal::Unavailable
            });
            _ = line.try_send(Down::Renewed { request, outcome: renewal });
            drop(permit);
        });
    }
}
