//! Finds the streams whose tokens may have expired, been revoked or lost their signing key.

use std::collections::HashMap;

use deltafan_core::TokenId;
use deltafan_server::token::split_revocation;
use roaring::RoaringBitmap;

use crate::fanout::SubscriberId;

/// Bounds how long checking a whole fleet's tokens keeps updates waiting.
const CHECKS_PER_TURN: usize = 512;

#[derive(Default)]
pub(super) struct TokenWatch {
    streams: HashMap<TokenId, RoaringBitmap>,
    /// Streams whose token may no longer be good. Each is checked before it is sent another update.
    unchecked: RoaringBitmap,
    /// No checked stream's token expires before this, in Unix seconds.
    earliest_expiry: Option<u64>,
}

impl TokenWatch {
    pub(super) fn add(&mut self, token: &TokenId, id: SubscriberId) {
        self.streams.entry(token.clone()).or_default().insert(id as u32);
    }

    pub(super) fn remove(&mut self, token: &TokenId, id: SubscriberId) {
        let Some(streams) = self.streams.get_mut(token) else { return };
        streams.remove(id as u32);
        if streams.is_empty() {
            self.streams.remove(token);
        }
    }

    /// Marks the streams of the revoked tokens as unchecked.
    pub(super) fn doubt_revoked(&mut self, revocations: &[String]) {
        for revocation in revocations {
            let (token, _) = split_revocation(revocation);
            if let Some(streams) = self.streams.get(token) {
                self.unchecked |= streams;
            }
        }
    }

    /// Marks every subscriber below `id_limit` as unchecked. The checks will find the earliest expiry anew.
    pub(super) fn doubt_all(&mut self, id_limit: SubscriberId) {
        self.earliest_expiry = None;
        self.unchecked.insert_range(0..id_limit as u32);
    }

    pub(super) fn has_unchecked(&self) -> bool {
        !self.unchecked.is_empty()
    }

    /// Takes the streams to check in this turn.
    pub(super) fn take_batch(&mut self) -> Vec<SubscriberId> {
        let batch: Vec<_> =
            self.unchecked.iter().take(CHECKS_PER_TURN).map(|id| id as SubscriberId).collect();
        self.unchecked.remove_smallest(batch.len() as u64);
        batch
    }

    /// Returns true if the stream was unchecked. The caller must then check it.
    pub(super) fn take(&mut self, id: SubscriberId) -> bool {
        self.has_unchecked() && self.unchecked.remove(id as u32)
    }

    /// Notes when a token that has just passed its check will expire.
    pub(super) fn note_expiry(&mut self, expires_at: u64) {
        self.earliest_expiry = Some(self.earliest_expiry.map_or(expires_at, |known| known.min(expires_at)));
    }

    pub(super) fn earliest_expiry(&self) -> Option<u64> {
        self.earliest_expiry
    }
}
