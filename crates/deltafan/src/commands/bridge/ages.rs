//! How old records are. A message's life counts from its record's timestamp, however late the bridge reads it.

use std::time::{Duration, SystemTime};

use krafka::ConsumerRecord;

/// The messages of a batch all expire with the oldest of them. So that none loses much of its life, the life is
/// divided into this many parts, and only records in the same part share a batch.
const PARTS_OF_A_LIFE: u32 = 20;

#[derive(Debug, Clone, Copy)]
pub(super) struct Ages {
    pub(super) now: SystemTime,
    pub(super) ttl: Duration,
}

impl Ages {
    /// A record without a timestamp, or with one in the future, counts as new.
    pub(super) fn written_at(self, record: &ConsumerRecord) -> SystemTime {
        let unix_ms = u64::try_from(record.timestamp).ok().filter(|ms| *ms > 0);
        let stamp = unix_ms.and_then(|ms| SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(ms)));
        stamp.map_or(self.now, |stamp| stamp.min(self.now))
    }

    pub(super) fn has_expired(self, record: &ConsumerRecord) -> bool {
        self.age(record) >= self.ttl
    }

    /// Whether the two may be sent in one batch.
    pub(super) fn are_alike(self, first: &ConsumerRecord, second: &ConsumerRecord) -> bool {
        self.part_of_life(first) == self.part_of_life(second)
    }

    /// Which part of its life the record is in, or `None` once it has expired.
    fn part_of_life(self, record: &ConsumerRecord) -> Option<u128> {
        let part = self.age(record).as_nanos() * u128::from(PARTS_OF_A_LIFE) / self.ttl.as_nanos().max(1);
        (!self.has_expired(record)).then_some(part)
    }

    fn age(self, record: &ConsumerRecord) -> Duration {
        self.now.duration_since(self.written_at(record)).unwrap_or_default()
    }
}
