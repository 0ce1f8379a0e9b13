//! The relay's settings, trust and newest content, which the listener, the workers and the link all read.

use std::sync::Arc;

use dashmap::{DashMap, DashSet};
use deltafan_core::{ChannelName, Release, protocol::code};
use deltafan_link::{ChannelLimit, Trust};
use deltafan_server::{HttpError, token::Verifier};
use parking_lot::RwLock;
use tokio::sync::watch;

use crate::{
    blobs::Blobs, clock::Clock, config::Config, fallbacks::Fallbacks, flag::Flag, metrics::Metrics,
    replication::ChannelView, turned_away::Refusals, wire::Encodings,
};

/// How many release names are kept for edges to share. The set starts afresh when it is full.
const SHARED_RELEASES: usize = 256;

pub(crate) struct RelayState {
    pub(crate) config: Config,
    pub(crate) metrics: Metrics,
    pub(crate) verifier: Verifier,
    pub(crate) clock: Clock,
    /// The channels that the center last allowed this relay.
    pub(crate) limit: RwLock<ChannelLimit>,
    /// See [`Self::share`].
    releases: DashSet<Release>,
    /// Every channel's newest record, for requests that need no shard.
    pub(crate) views: DashMap<ChannelName, Arc<ChannelView>>,
    /// The channels whose records have come on the present link.
    pub(crate) current: DashSet<ChannelName>,
    pub(crate) blobs: Blobs,
    pub(crate) encodings: Encodings,
    pub(crate) fallbacks: Fallbacks,
    pub(crate) refusals: Refusals,
    /// Whether the relay has the center's keys, from the link or from its disk.
    pub(crate) trusting: Flag,
    /// Whether the relay has a way to the center, directly or through parents.
    pub(crate) linked: Flag,
    /// Whether the center has been away for long enough to tell the edges.
    pub(crate) stale: Flag,
    /// Whether the relay is stopping.
    pub(crate) draining: Flag,
    /// While true, a channel that the relay does not hold is not public.
    pub(crate) holds_all_public: watch::Sender<bool>,
}

impl RelayState {
    /// Call it within a tokio runtime, on which large updates will be encoded.
    pub(crate) fn new(config: Config, blobs: Blobs) -> Self {
        let metrics = Metrics::new();
        Self {
            encodings: Encodings::new(
                Arc::clone(&blobs.stores),
                blobs.outgoing.clone(),
                metrics.updates_encoded.clone(),
                metrics.snapshots_encoded.clone(),
            ),
            clock: Clock::open(&config.data),
            blobs,
            config,
            metrics,
            verifier: Verifier::default(),
            limit: RwLock::default(),
            releases: DashSet::new(),
            views: DashMap::new(),
            fallbacks: Fallbacks::default(),
            refusals: Refusals::default(),
            current: Default::default(),
            trusting: Flag::default(),
            linked: Flag::default(),
            stale: Flag::default(),
            draining: Flag::default(),
            holds_all_public: watch::Sender::new(false),
        }
    }

    /// Refuses while the relay is stopping, or has no keys to check tokens with.
    pub(crate) fn require_ready(&self) -> Result<(), HttpError> {
        if self.draining.get() {
            return Err(draining());
        }
        if !self.trusting.get() {
            return Err(HttpError::unavailable(
                "not_ready",
                "this relay has no cache and has not yet reached the center",
            ));
        }
        Ok(())
    }

    pub(crate) fn count_refusal(&self, refusal: &HttpError) {
        tracing::debug!(code = refusal.code, "refused a request");
        self.metrics.refusals.with_label_values(&[refusal.code]).inc();
    }

    /// An equal release that shares its memory with those of other edges.
    pub(crate) fn share(&self, release: Release) -> Release {
        if let Some(known) = self.releases.get(&release) {
            return known.clone();
        }
        if self.releases.len() >= SHARED_RELEASES {
            self.releases.clear();
        }
        self.releases.insert(release.clone());
        release
    }

    /// Replaces the keys and revocations that tokens are checked with.
    pub(crate) fn trust(&self, trust: &Trust) {
        self.verifier.replace_sharing(trust.keys.clone(), Arc::clone(&trust.revoked));
        self.trusting.set(true);
    }
}

/// The refusal that a relay gives while it stops.
pub(crate) fn draining() -> HttpError {
    HttpError::unavailable(code::DRAINING, "this relay is stopping; use another")
}
