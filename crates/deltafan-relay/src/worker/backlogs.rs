//! Which streams have bytes that their sockets have not yet taken, and whose turn it is to write them.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use crate::{fanout::SubscriberId, wire::Encoding};

/// Fewer backlogs than this leave too little free memory to be worth releasing.
const PEAK_WORTH_RELEASING: usize = 32;
/// A peak is over once the number of backlogs has fallen by this factor.
const PEAK_OVER_FACTOR: usize = 16;

#[derive(Default)]
pub(super) struct Backlogs {
    /// Every stream that has a backlog.
    streams: BTreeSet<SubscriberId>,
    /// The streams that can write more now, in the order in which they will.
    scheduled: VecDeque<SubscriberId>,
    /// The streams that cannot go on until another thread has encoded their update.
    waits: Vec<EncodingWait>,
    /// The most streams that had a backlog at once, since the last peak ended.
    peak: usize,
}

struct EncodingWait {
    encoding: Arc<Encoding>,
    streams: BTreeSet<SubscriberId>,
}

impl Backlogs {
    pub(super) fn streams(&self) -> impl Iterator<Item = SubscriberId> {
        self.streams.iter().copied()
    }

    pub(super) fn schedule(&mut self, id: SubscriberId) {
        self.scheduled.push_back(id);
        self.streams.insert(id);
    }

    pub(super) fn has_scheduled(&self) -> bool {
        !self.scheduled.is_empty()
    }

    /// The stream may have ended since it was scheduled.
    pub(super) fn next_scheduled(&mut self) -> Option<SubscriberId> {
        self.scheduled.pop_front()
    }

    pub(super) fn remove(&mut self, id: SubscriberId) {
        self.streams.remove(&id);
    }

    /// Notes that a stream waits for `encoding`. Returns true if it is the first to do so.
    pub(super) fn wait_for(&mut self, encoding: &Arc<Encoding>, id: SubscriberId) -> bool {
        if let Some(wait) = self.waits.iter_mut().find(|wait| Arc::ptr_eq(&wait.encoding, encoding)) {
            wait.streams.insert(id);
            return false;
        }
        self.waits.push(EncodingWait { encoding: Arc::clone(encoding), streams: BTreeSet::from([id]) });
        true
    }

    /// Ends the waits whose encodings are finished, and returns their streams.
    pub(super) fn take_encoded(&mut self) -> impl Iterator<Item = SubscriberId> + use<> {
        let ended: Vec<_> = self.waits.extract_if(.., |wait| wait.encoding.is_finished()).collect();
        ended.into_iter().flat_map(|wait| wait.streams)
    }

    /// Tracks the number of backlogs. Returns true once each time that a large number has mostly been written.
    pub(super) fn pass_peak(&mut self) -> bool {
        let present = self.streams.len();
        self.peak = self.peak.max(present);
        let is_over = self.peak >= PEAK_WORTH_RELEASING && present <= self.peak / PEAK_OVER_FACTOR;
        if is_over {
            self.peak = present;
        }
        is_over
    }
}
