//! Closing the streams whose tokens have expired, were revoked or have lost their key.

use std::collections::HashMap;

use deltafan_core::TokenId;
use deltafan_server::token::{split_revocation, unix_seconds};
use roaring::RoaringBitmap;

use super::{Worker, closing::Ending};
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
    pub(super) fn has_unchecked(&self) -> bool {
        !self.unchecked.is_empty()
    }

    pub(super) fn revoke(&mut self, ids: &[String]) {
        for streams in ids.iter().filter_map(|id| self.streams.get(split_revocation(id).0)) {
            self.unchecked |= streams;
        }
    }
}

impl Worker {
    /// Starts to watch a new stream's token, which may have been revoked on the stream's way here.
    pub(super) fn watch_token(&mut self, id: SubscriberId) {
        let Some(who) = self.shard.identity_of(id) else { return };
        self.tokens.streams.entry(who.token.clone()).or_default().insert(id as u32);
        self.check_token(id);
    }

    pub(super) fn unwatch_token(&mut self, id: SubscriberId) {
        let Some(who) = self.shard.identity_of(id) else { return };
        let Some(streams) = self.tokens.streams.get_mut(&who.token) else { return };
        streams.remove(id as u32);
        if streams.is_empty() {
            self.tokens.streams.remove(&who.token);
        }
    }

    /// Has every stream's token checked over the next turns.
    pub(super) fn doubt_all_tokens(&mut self) {
        self.tokens.earliest_expiry = None;
        self.tokens.unchecked.insert_range(0..self.peers.0.len() as u32);
    }

    pub(super) fn watch_for_expiry(&mut self) {
        if self.tokens.earliest_expiry.is_some_and(|expiry| unix_seconds(self.state.clock.now()) >= expiry) {
            self.doubt_all_tokens();
        }
    }

    pub(super) fn check_some_tokens(&mut self) {
        let batch: Vec<_> = self.tokens.unchecked.iter().take(CHECKS_PER_TURN).collect();
        self.tokens.unchecked.remove_smallest(batch.len() as u64);
        batch.into_iter().for_each(|id| self.check_token(id as SubscriberId));
    }

    pub(super) fn check_token_if_doubted(&mut self, id: SubscriberId) {
        if self.tokens.has_unchecked() && self.tokens.unchecked.remove(id as u32) {
            self.check_token(id);
        }
    }

    fn check_token(&mut self, id: SubscriberId) {
        let Some(stream) = self.peers.stream(id) else { return };
        match self.state.verifier.recheck(&stream.claims, self.state.clock.now()) {
            Err(cause) => self.close(id, Ending::Token(cause)),
            Ok(()) => {
                let earliest = &mut self.tokens.earliest_expiry;
                *earliest = earliest.iter().chain(&stream.claims.expires_at).copied().min();
            }
        }
    }
}
