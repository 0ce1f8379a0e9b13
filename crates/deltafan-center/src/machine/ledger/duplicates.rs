//! Telling two machines that share an id from one that has reconnected.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use deltafan_core::{ChannelName, EdgeId};

/// One takeover is a reconnect; this many in a row are two machines pushing each other out.
const TAKEOVERS_OF_A_DUPLICATE: u8 = 3;
/// Takeovers further apart than this are not in a row.
const TAKEOVER_MEMORY: Duration = Duration::from_secs(5 * 60);

#[derive(Debug, Default)]
struct Suspicion {
    /// Since when two relays claim it.
    contested_since: Option<Instant>,
    /// How many in a row, and when the last was.
    takeovers: Option<(u8, Instant)>,
}

impl Suspicion {
    fn recent_takeovers(&self, now: Instant) -> u8 {
        self.takeovers.filter(|(_, last)| now < *last + TAKEOVER_MEMORY).map_or(0, |(count, _)| count)
    }

    fn has_passed(&self, now: Instant) -> bool {
        self.contested_since.is_none() && self.recent_takeovers(now) == 0
    }
}

#[derive(Debug)]
pub(crate) struct Duplicates {
    contest_limit: Duration,
    suspicions: BTreeMap<EdgeId, BTreeMap<ChannelName, Suspicion>>,
}

impl Duplicates {
    pub(crate) fn new(contest_limit: Duration) -> Self {
        Self { contest_limit, suspicions: BTreeMap::new() }
    }

    pub(crate) fn includes(&self, edge: &EdgeId, now: Instant) -> bool {
        self.suspicions.get(edge).into_iter().flat_map(BTreeMap::values).any(|suspicion| {
            let contest = suspicion.contested_since.map(|since| now.saturating_duration_since(since));
            contest.is_some_and(|contest| contest >= self.contest_limit)
                || suspicion.recent_takeovers(now) >= TAKEOVERS_OF_A_DUPLICATE
        })
    }

    pub(crate) fn edges(&self, now: Instant) -> impl Iterator<Item = &EdgeId> {
        self.suspicions.keys().filter(move |edge| self.includes(edge, now))
    }

    pub(super) fn note_contest(
        &mut self,
        edge: &EdgeId,
        channel: &ChannelName,
        contested: bool,
        now: Instant,
    ) {
        self.update(edge, channel, now, |suspicion| {
            suspicion.contested_since = contested.then(|| suspicion.contested_since.unwrap_or(now));
        });
    }

    pub(super) fn note_takeover(&mut self, edge: &EdgeId, channel: &ChannelName, now: Instant) {
        self.update(edge, channel, now, |suspicion| {
            suspicion.takeovers = Some((suspicion.recent_takeovers(now).saturating_add(1), now));
        });
    }

    pub(super) fn clear(&mut self, edge: &EdgeId, channel: &ChannelName, now: Instant) {
        self.update(edge, channel, now, |suspicion| *suspicion = Suspicion::default());
    }

    pub(crate) fn tidy(&mut self, now: Instant) {
        self.suspicions.retain(|_, channels| {
            channels.retain(|_, suspicion| !suspicion.has_passed(now));
            !channels.is_empty()
        });
    }

    fn update(
        &mut self,
        edge: &EdgeId,
        channel: &ChannelName,
        now: Instant,
        change: impl FnOnce(&mut Suspicion),
    ) {
        let mut channels = self.suspicions.remove(edge).unwrap_or_default();
        let mut suspicion = channels.remove(channel).unwrap_or_default();
        change(&mut suspicion);
        if !suspicion.has_passed(now) {
            channels.insert(channel.clone(), suspicion);
        }
        if !channels.is_empty() {
            self.suspicions.insert(edge.clone(), channels);
        }
    }
}
