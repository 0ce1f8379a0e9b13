//! The keys and revocations in force, here and on every linked relay.
//!
//! A revocation costs the same however many came before it. Whatever touches all of them runs on a blocking
//! thread.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use deltafan_link::quic::{SendError, Sender};
use deltafan_link::{Down, Features, Trust};
use deltafan_server::token::Verifier;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::record::Revoked;
use crate::blocking;
use crate::key_ring::KeyRing;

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
    /// By the link's number.
    links: Mutex<HashMap<u64, Sender<Down>>>,
}

/// A link that is told each change, until this is dropped.
pub(crate) struct Recipient<'a> {
    authority: &'a Authority,
    link: u64,
}

impl Authority {
    pub(super) fn new(ring: KeyRing, revoked: BTreeMap<String, Revoked>) -> Self {
        let verifier = Verifier::default();
        let trust = install(&verifier, &ring, revoked.keys().cloned().collect());
        Self {
            verifier,
            ring: watch::Sender::new(Arc::new(ring)),
            revoked: RwLock::new(revoked),
            trust: trust.into(),
            links: Mutex::default(),
        }
    }

    pub(super) fn verifier(&self) -> &Verifier {
        &self.verifier
    }

    pub(super) fn ring(&self) -> Arc<KeyRing> {
        Arc::clone(&self.ring.borrow())
    }

    /// Follows the signing keys, and also wakes when a token is revoked. By then each link has the change queued.
    pub(crate) fn watch(&self) -> watch::Receiver<Arc<KeyRing>> {
        self.ring.subscribe()
    }

    /// Sends a relay its welcome, and from then on each change to the keys and revocations.
    pub(crate) async fn welcome(&self, link: u64, sender: &Sender<Down>) -> Recipient<'_> {
        let trust = self.trust.lock().await;
        send(sender, Down::Welcome { trust: trust.clone(), features: Features::default() });
        send(sender, time());
        self.links.lock().insert(link, sender.clone());
        Recipient { authority: self, link }
    }

    /// Tells every relay the time by which tokens expire, until this is dropped.
    pub(crate) async fn keep_telling_time(&self) {
        loop {
            tokio::time::sleep(TIME_PERIOD).await;
            let senders: Vec<_> = self.links.lock().values().cloned().collect();
            senders.iter().for_each(|sender| send(sender, time()));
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
            let ids: Vec<_> = revocations.iter().map(|(id, _)| id.clone()).collect();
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
            *trust = install(&authority.verifier, &ring, revoked.keys().cloned().collect());
            // The relays are told first, so that no version reaches one before the key that signed it.
            authority.broadcast(&Down::Trust(trust.clone()));
            authority.ring.send_replace(ring);
        })
        .await;
    }

    async fn change(self: &Arc<Self>, work: impl FnOnce(&Self, &mut Trust) + Send + 'static) {
        let authority = Arc::clone(self);
        blocking::run(move || work(&authority, &mut authority.trust.blocking_lock())).await;
    }

    fn broadcast(&self, message: &Down) {
        let senders: Vec<_> = self.links.lock().values().cloned().collect();
        senders.iter().for_each(|sender| send(sender, message.clone()));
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
fn install(verifier: &Verifier, ring: &KeyRing, revoked: BTreeSet<String>) -> Trust {
    verifier.replace(ring.update_keys(), revoked.iter().cloned());
    Trust { keys: ring.update_keys(), revoked: Arc::new(revoked) }
}

/// A relay that would miss a change is made to join again, and then gets the whole trust.
fn send(sender: &Sender<Down>, message: Down) {
    if let Err(SendError::Full) = sender.try_send(message) {
        sender.close("the relay does not keep up with the center");
    }
}
