//! Counting the names that someone follows although they are not known to be channels.
//!
//! Anyone can make up names without end, and each costs memory here and at the center. So a name counts from
//! its first use until something is published under it, or until the shard keeps nothing of it any more.

use deltafan_server::quota::Quota;

use super::EdgeError;

/// The most such names that one holder may have, unless `--max-subscriptions` is higher. It is below the
/// center's rough limit of 256, so that an edge which keeps to this one never meets that one.
const MAX_NAMES: usize = 240;

/// How many such names each holder has. A holder is an edge id or a token. One that has no such name takes no
/// memory.
#[derive(Debug)]
pub(super) struct UnpublishedNames<Holder> {
    limit: usize,
    counts: Quota<Holder>,
}

impl<Holder> Default for UnpublishedNames<Holder> {
    fn default() -> Self {
        Self { limit: MAX_NAMES, counts: Quota::default() }
    }
}

impl<Holder: Ord + Clone> UnpublishedNames<Holder> {
    pub(super) fn new(max_subscriptions: usize) -> Self {
        Self { limit: MAX_NAMES.max(max_subscriptions), counts: Quota::default() }
    }

    /// Whether the holder may have one more.
    pub(super) fn check_room(&self, holder: &Holder) -> Result<(), EdgeError> {
        if self.counts.used_by(holder) >= self.limit {
            return Err(EdgeError::TooManyUnpublished(self.limit));
        }
        Ok(())
    }

    pub(super) fn is_within_limit(&self, holder: &Holder) -> bool {
        self.counts.used_by(holder) <= self.limit
    }

    pub(super) fn add(&mut self, holder: &Holder) {
        self.counts.take(Some(holder), 1);
    }

    pub(super) fn remove(&mut self, holder: &Holder) {
        self.counts.give_back(Some(holder), 1);
    }
}
