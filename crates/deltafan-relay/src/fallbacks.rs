//! The fallbacks that the relay has asked the center for.
//!
//! A fallback is the last version that the fleet accepted, for an edge that has applied nothing and rejects the newest.
//! Edges that ask at about the same time share one request to the center.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use deltafan_core::{ChannelName, Version};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::replication::Edition;

/// How long other edges get the same reply. It is short, because the center's choice may change as edges answer.
const SHARED_FOR: Duration = Duration::from_secs(1);
/// How long a fallback's content is kept, because an edge may need this long to fetch its pack.
const KEPT_FOR: Duration = Duration::from_secs(10 * 60);
const MAX_CHANNELS: usize = 64;

/// `None` if the center has no earlier version to give.
type Reply = Option<Arc<Edition>>;

struct Question {
    rejected: Version,
    asked_at: Instant,
    /// Holds `None` if the center could not tell.
    reply: Arc<OnceCell<Option<Reply>>>,
}

impl Question {
    fn edition(&self) -> Reply {
        self.reply.get()?.clone()?
    }
}

#[derive(Default)]
pub(crate) struct Fallbacks(Mutex<HashMap<ChannelName, Question>>);

impl Fallbacks {
    /// The fallback for an edge that has rejected `rejected`. It runs `ask` unless another edge has just asked the
    /// same. `None` if the center could not tell.
    pub(crate) async fn get(
        &self,
        channel: &ChannelName,
        rejected: Version,
        ask: impl Future<Output = Option<Reply>>,
    ) -> Option<Reply> {
        let reply = self.reply_cell(channel, rejected);
        reply.get_or_init(|| ask).await.clone()
    }

    /// Where the reply is, or will be put. That is an earlier question's cell if this question can share it.
    fn reply_cell(&self, channel: &ChannelName, rejected: Version) -> Arc<OnceCell<Option<Reply>>> {
        let mut questions = self.0.lock();
        if let Some(earlier) = questions.get(channel)
            && earlier.rejected == rejected
            && (!earlier.reply.initialized() || earlier.asked_at.elapsed() < SHARED_FOR)
        {
            return Arc::clone(&earlier.reply);
        }
        if questions.len() >= MAX_CHANNELS
            && let Some((oldest, _)) = questions.iter().min_by_key(|(_, question)| question.asked_at)
        {
            let oldest = oldest.clone();
            questions.remove(&oldest);
        }
        let reply = Arc::default();
        questions.insert(
            channel.clone(),
            Question { rejected, asked_at: Instant::now(), reply: Arc::clone(&reply) },
        );
        reply
    }

    /// The channel's fallback, if the relay has one with this version.
    pub(crate) fn find(&self, channel: &ChannelName, version: Version) -> Reply {
        self.0.lock().get(channel)?.edition().filter(|edition| edition.version() == version)
    }

    /// Drops the channel's fallback. Call it after a deletion or an erasure, since only the center knows which earlier
    /// versions are left.
    pub(crate) fn forget(&self, channel: &ChannelName) {
        self.0.lock().remove(channel);
    }

    /// Drops the fallbacks that are old, or that `is_wanted` denies.
    pub(crate) fn tidy(&self, is_wanted: impl Fn(&Edition) -> bool) {
        self.0.lock().retain(|_, question| {
            question.asked_at.elapsed() < KEPT_FOR
                && question.edition().is_none_or(|edition| is_wanted(&edition))
        });
    }
}
