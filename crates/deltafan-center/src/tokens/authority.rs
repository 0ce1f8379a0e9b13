//! The keys and revocations in force, here and on every linked relay.
//!
//! A revocation costs the same however many came before it. Whatever touches all of them runs on a blocking
//! thread.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use deltafan_link::quic::Identity;
use deltafan_link::{Down, Features, Joining, Place, Seals, Trust, TrustDigest};
use deltafan_server::token::Verifier;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::proof::Prover;
use super::record::Revoked;
use crate::blocking;
use crate::key_ring::KeyRing;
use crate::line::Line;

/// A relay's clock drifts, and the center's may be set.
const TIME_PERIOD: Duration = Duration::from_secs(30);

/// What decides whether a token is good.
pub(crate) struct Authority {
    verifier: Verifier,
    ring: watch::Sender<Arc<KeyRing>>,
    /// Only blocking threads lock it.
    revoked: RwLock<BTreeMap<String, Revoked>>,
    /// Held for the whole of a change, so that a relay that joins meanwhile misses none.
    trust: tokio::sync::Mutex<Trust>,
    /// Of `trust`, once a relay below a parent has needed it.
    digest: Mutex<Option<TrustDigest>>,
    identity: Identity,
    prover: Prover,
    /// By the link's number, so a parent comes before its children. Those have seals.
    links: Mutex<BTreeMap<u64, (Line, Option<Seals>)>>,
}

/// A link that is told each change, until this is dropped.
pub(crate) struct Recipient<'a> {
    authority: &'a Authority,
    link: u64,
}

impl Authority {
    pub(super) fn new(
        identity: Identity,
        prover: Prover,
        ring: KeyRing,
        revoked: BTreeMap<String, Revoked>,
    ) -> Self {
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
        (token_id, joining): (&str, &Joining),
        mut place: Place,
    ) -> Recipient<'_> {
        place.certificate = joining.key.and_then(|key| self.identity.certify(&key).ok());
        let in_force = self.trust.lock().await;
        let (mut trust, mut seals) = (in_force.clone(), None);
        if !line.route().is_empty() {
            let (known, whole) = (*self.digest.lock(), std::mem::replace(&mut trust, keys_of(&in_force)));
            let digest = match known {
                Some(digest) => digest,
                None => blocking::run(move || TrustDigest::of(&whole)).await,
            };
            *self.digest.lock() = Some(digest);
            let seals = seals.insert(Seals::new(token_id.into(), joining.nonce, place.limit.clone()));
            place.seal = Some(self.identity.seal(seals, digest));
        }
        _ = line.send_or_close(Down::Welcome { trust, features: Features::default(), place });
        _ = line.send_or_close(time());
        self.links.lock().insert(link, (line.clone(), seals));
        Recipient { authority: self, link }
    }

    /// Tells every relay the time by which tokens expire, until this is dropped.
    pub(crate) async fn keep_telling_time(&self) {
        loop {
            tokio::time::sleep(TIME_PERIOD).await;
            let lines: Vec<_> = self.links.lock().values().map(|(line, _)| line.clone()).collect();
            lines.iter().for_each(|line| _ = line.send_or_close(time()));
        }
    }

    /// Those of `ids` that are not revoked, sorted, and the number of all that are. Unlike
    /// [`Self::with_revoked`] it waits for no bulk work, because a revocation is urgent.
    pub(super) async fn not_yet_revoked(self: &Arc<Self>, mut ids: Vec<String>) -> (Vec<String>, usize) {
        let authority = Arc::clone(self);
        blocking::run(move || {
            let revoked = authority.revoked.read();
            ids.retain(|id| !revoked.contains_key(id));
            ids.sort_unstable();
            ids.dedup();
            (ids, revoked.len())
        })
        .await
    }

    /// Runs `work` on the revocations, as bulk work.
    pub(super) async fn with_revoked<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&BTreeMap<String, Revoked>) -> T + Send + 'static,
    ) -> T {
        let authority = Arc::clone(self);
        blocking::run_bulk(move || work(&authority.revoked.read())).await
    }

    /// Puts durable revocations in force.
    pub(super) async fn revoke(self: &Arc<Self>, revocations: Vec<(String, Revoked)>) {
        self.change(move |authority, trust| {
            let ids: Vec<_> = revocations.iter().map(|(id, it)| authority.prover.write(id, it)).collect();
            authority.verifier.revoke(ids.iter().cloned());
            authority.revoked.write().extend(revocations);
            // This copies the set only if a welcome that shares it has yet to be sent.
            Arc::make_mut(&mut trust.revoked).extend(ids.iter().cloned());
            authority.broadcast(&Down::Revoked(ids));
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

    /// Tells the relays that hang from the center. One that would miss a change is made to join again.
    fn broadcast(&self, message: &Down) {
        let links = self.links.lock();
        let direct = links.values().filter(|(_, seals)| seals.is_none());
        let lines: Vec<_> = direct.map(|(line, _)| line.clone()).collect();
        drop(links);
        lines.iter().for_each(|line| _ = line.send_or_close(message.clone()));
    }

    fn seal_for_children(&self, trust: &Trust) {
        let links: Vec<_> = self.links.lock().keys().copied().collect();
        for link in links {
            // The lock is not held while the digest is made, since a link that ends waits for it.
            let Some((line, Some(mut seals))) = self.links.lock().get(&link).cloned() else { continue };
            let digest = *self.digest.lock().get_or_insert_with(|| TrustDigest::of(trust));
            let seal = self.identity.seal(&mut seals, digest);
            _ = line.send_or_close(Down::SealedTrust { trust: keys_of(trust), seal });
            self.links.lock().entry(link).and_modify(|(_, counted)| *counted = Some(seals));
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
fn install(
    verifier: &Verifier,
    ring: &KeyRing,
    prover: &Prover,
    revoked: &BTreeMap<String, Revoked>,
) -> Trust {
    verifier.replace(ring.update_keys(), revoked.keys().cloned());
    let mut revoked: BTreeSet<_> = revoked.iter().map(|(id, it)| prover.write(id, it)).collect();
    if !ring.is_first() {
        revoked.insert(prover.write_keys(&ring.list()));
    }
    Trust { keys: ring.update_keys(), revoked: Arc::new(revoked) }
}

/// The revoked ids cross each line once, so a parent adds its own copy of them.
fn keys_of(trust: &Trust) -> Trust {
    Trust { keys: trust.keys.clone(), ..Trust::default() }
}
