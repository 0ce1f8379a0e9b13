//! The keys and revocations in force, here and on every linked relay.
//!
//! A revocation costs the same however many came before it. Whatever touches all of them runs on a blocking
//! thread.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use deltafan_api::Refusal;
use deltafan_link::quic::Identity;
use deltafan_link::{Down, Features, Joining, Place, Seals, Trust, TrustDigest};
use deltafan_server::token::Verifier;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::proof::Prover;
use super::record::{REVOKED, Revoked, RevokedById, decode};
use super::table::TokenTable;
use crate::blocking;
use crate::key_ring::KeyRing;
use crate::keys::RootSecret;
use crate::line::Line;

/// Relays are told the time this often, because their clocks drift and the center's may be set.
const TIME_PERIOD: Duration = Duration::from_secs(30);

/// What decides whether a token is good.
pub(crate) struct Authority {
    verifier: Verifier,
    ring: watch::Sender<Arc<KeyRing>>,
    /// Only threads that may block take this lock.
    revoked: RwLock<RevokedById>,
    /// The keys and revocations as relays are told them. A change holds this lock throughout, so that a relay which
    /// joins meanwhile does not miss it.
    trust: tokio::sync::Mutex<Trust>,
    /// The digest of `trust`, once a relay below a parent has needed it.
    digest: Mutex<Option<TrustDigest>>,
    identity: Identity,
    prover: Prover,
    /// The links are ordered by their numbers, so a parent is told of a change before its children.
    links: Mutex<BTreeMap<u64, Link>>,
}

#[derive(Clone)]
struct Link {
    line: Line,
    /// Only a relay below a parent has seals.
    seals: Option<Seals>,
}

/// Which of some ids have yet to be revoked.
pub(super) struct NotYetRevoked {
    /// They are sorted, and none is there twice.
    pub(super) ids: Vec<String>,
    /// How many tokens the center has revoked in all.
    pub(super) revoked_count: usize,
}

/// A link that is told each change, until this is dropped.
pub(crate) struct Recipient<'a> {
    authority: &'a Authority,
    link: u64,
}

impl Authority {
    /// Reads the revocations from the store.
    pub(super) async fn load(
        secret: &RootSecret,
        ring: KeyRing,
        table: &TokenTable,
    ) -> Result<Self, Refusal> {
        let rows = table.read_all(REVOKED).await?;
        let identity = secret.link_identity().clone();
        let prover = Prover::new(secret);
        blocking::run(move || {
            let mut revoked = RevokedById::new();
            for row in rows {
                revoked.insert(String::from_utf8_lossy(&row.key).into_owned(), decode(&row.value)?);
            }
            Ok(Self::new(identity, prover, ring, revoked))
        })
        .await
    }

    fn new(identity: Identity, prover: Prover, ring: KeyRing, revoked: RevokedById) -> Self {
        let verifier = Verifier::default();
        let trust = install(&verifier, &ring, &prover, &revoked);
        Self {
            verifier,
            ring: watch::Sender::new(Arc::new(ring)),
            revoked: RwLock::new(revoked),
            trust: trust.into(),
            digest: Mutex::default(),
            identity,
            prover,
            links: Mutex::default(),
        }
    }

    pub(super) fn verifier(&self) -> &Verifier {
        &self.verifier
    }

    pub(super) fn is_revoked(&self, id: &str) -> bool {
        self.verifier.is_revoked(id)
    }

    pub(super) fn prover(&self) -> &Prover {
        &self.prover
    }

    pub(super) fn ring(&self) -> Arc<KeyRing> {
        Arc::clone(&self.ring.borrow())
    }

    /// Follows the signing keys, and also wakes when a token is revoked. By then each link has the change queued.
    pub(crate) fn watch(&self) -> watch::Receiver<Arc<KeyRing>> {
        self.ring.subscribe()
    }

    /// Sends a relay its welcome, and from then on each change to the keys and revocations.
    pub(crate) async fn welcome(
        &self,
        link: u64,
        line: &Line,
        token_id: &str,
        joining: &Joining,
        mut place: Place,
    ) -> Recipient<'_> {
        place.certificate = joining.key.and_then(|key| self.identity.certify(&key).ok());
        let in_force = self.trust.lock().await;
        let mut seals = None;
        let trust = if line.route().is_empty() {
            in_force.clone()
        } else {
            let digest = self.digest_of(&in_force).await;
            let seals = seals.insert(Seals::new(token_id.into(), joining.nonce, place.limit.clone()));
            place.seal = Some(self.identity.seal(seals, digest));
            keys_of(&in_force)
        };
        _ = line.send_or_close(Down::Welcome { trust, features: Features::default(), place });
        _ = line.send_or_close(time());
        self.links.lock().insert(link, Link { line: line.clone(), seals });
        Recipient { authority: self, link }
    }

    /// The digest of the trust in force, which the caller must have locked.
    async fn digest_of(&self, in_force: &Trust) -> TrustDigest {
        if let Some(known) = *self.digest.lock() {
            return known;
        }
        let trust = in_force.clone();
        let digest = blocking::run(move || TrustDigest::of(&trust)).await;
        *self.digest.lock() = Some(digest);
        digest
    }

    /// Tells every relay the time by which tokens expire, until this is dropped.
    pub(crate) async fn keep_telling_time(&self) {
        loop {
            tokio::time::sleep(TIME_PERIOD).await;
            let lines: Vec<_> = self.links.lock().values().map(|link| link.line.clone()).collect();
            for line in lines {
                _ = line.send_or_close(time());
            }
        }
    }

    /// Unlike [`Self::with_revoked`], this waits for no bulk work, because a revocation is urgent.
    pub(super) async fn not_yet_revoked(self: &Arc<Self>, mut ids: Vec<String>) -> NotYetRevoked {
        let authority = Arc::clone(self);
        blocking::run(move || {
            let revoked = authority.revoked.read();
            ids.retain(|id| !revoked.contains_key(id));
            ids.sort_unstable();
            ids.dedup();
            NotYetRevoked { ids, revoked_count: revoked.len() }
        })
        .await
    }

    /// Runs `work` on the revocations, as bulk work.
    pub(super) async fn with_revoked<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&RevokedById) -> T + Send + 'static,
    ) -> T {
        let authority = Arc::clone(self);
        blocking::run_bulk(move || work(&authority.revoked.read())).await
    }

    /// Puts durable revocations in force.
    pub(super) async fn revoke(self: &Arc<Self>, revocations: Vec<(String, Revoked)>) {
        self.change(move |authority, trust| {
            let ids: Vec<_> =
                revocations.iter().map(|(id, revoked)| authority.prover.write(id, revoked)).collect();
            authority.verifier.revoke(ids.iter().cloned());
            authority.revoked.write().extend(revocations);
            // This copies the set only if a welcome that shares it has yet to be sent.
            Arc::make_mut(&mut trust.revoked).extend(ids.iter().cloned());
            authority.broadcast(&Down::Revoked(ids));
            // The keys are the same. This only wakes those who watch for revocations.
            authority.ring.send_modify(|_| {});
        })
        .await;
    }

    /// Puts durable keys in force, and drops the revocations of `forgotten`.
    pub(super) async fn replace(self: &Arc<Self>, ring: Arc<KeyRing>, forgotten: Vec<String>) {
        self.change(move |authority, trust| {
            let mut revoked = authority.revoked.write();
            for id in &forgotten {
                revoked.remove(id);
            }
            *trust = install(&authority.verifier, &ring, &authority.prover, &revoked);
            // The relays are told first, so that no version reaches one before the key that signed it.
            authority.broadcast(&Down::Trust(trust.clone()));
            authority.seal_for_children(trust);
            authority.ring.send_replace(ring);
        })
        .await;
    }

    async fn change(self: &Arc<Self>, work: impl FnOnce(&Self, &mut Trust) + Send + 'static) {
        let authority = Arc::clone(self);
        blocking::run(move || {
            let mut trust = authority.trust.blocking_lock();
            *authority.digest.lock() = None;
            work(&authority, &mut trust);
        })
        .await;
    }

    /// Tells the relays that are linked straight to the center. A relay that would miss a change is made to join again.
    fn broadcast(&self, message: &Down) {
        let links = self.links.lock();
        let direct = links.values().filter(|link| link.seals.is_none());
        let lines: Vec<_> = direct.map(|link| link.line.clone()).collect();
        drop(links);
        for line in lines {
            _ = line.send_or_close(message.clone());
        }
    }

    /// Tells the relays below parents of the keys, under a seal that shows them to be the center's.
    fn seal_for_children(&self, trust: &Trust) {
        let links: Vec<_> = self.links.lock().keys().copied().collect();
        for link in links {
            // The lock is not held while the digest is made, since a link that ends waits for it.
            let Some(Link { line, seals: Some(mut seals) }) = self.links.lock().get(&link).cloned() else {
                continue;
            };
            let digest = *self.digest.lock().get_or_insert_with(|| TrustDigest::of(trust));
            let seal = self.identity.seal(&mut seals, digest);
            _ = line.send_or_close(Down::SealedTrust { trust: keys_of(trust), seal });
            // Each seal changes the state that the next is made from, so that state is kept.
            if let Some(link) = self.links.lock().get_mut(&link) {
                link.seals = Some(seals);
            }
        }
    }
}

impl Drop for Recipient<'_> {
    fn drop(&mut self) {
        self.authority.links.lock().remove(&self.link);
    }
}

fn time() -> Down {
    Down::Time(UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64)
}

/// Gives the verifier these keys and ids, and returns the same for the relays.
fn install(verifier: &Verifier, ring: &KeyRing, prover: &Prover, revoked: &RevokedById) -> Trust {
    verifier.replace(ring.update_keys(), revoked.keys().cloned());
    let mut revoked: BTreeSet<_> = revoked.iter().map(|(id, revoked)| prover.write(id, revoked)).collect();
    if !ring.is_first() {
        revoked.insert(prover.write_keys(&ring.list()));
    }
    Trust { keys: ring.update_keys(), revoked: Arc::new(revoked) }
}

/// The trust without its revocations. A parent adds its own copy of those, so that they cross each connection only once.
fn keys_of(trust: &Trust) -> Trust {
    Trust { keys: trust.keys.clone(), ..Trust::default() }
}
