//! The earlier versions that new edges start with while the newest is bad. Edges that come together share one question.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use deltafan_core::{ChannelName, Version};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::replication::Edition;

/// The center's choice may change as edges answer.
const SHARED_FOR: Duration = Duration::from_secs(1);
/// An edge may need this long to fetch the pack.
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
    /// `None` if `ask` gave none, here or for another edge.
    pub(crate) async fn get(
        &self,
        channel: &ChannelName,
        rejected: Version,
        ask: impl Future<Output = Option<Reply>>,
    ) -> Option<Reply> {
        let reply = {
            let mut questions = self.0.lock();
            let is_shared = |it: &Question| {
                it.rejected == rejected && (!it.reply.initialized() || it.asked_at.elapsed() < SHARED_FOR)
            };
            if !questions.get(channel).is_some_and(is_shared) {
                let oldest = questions.iter().min_by_key(|(_, it)| it.asked_at).map(|(name, _)| name.clone());
                oldest.filter(|_| questions.len() >= MAX_CHANNELS).and_then(|name| questions.remove(&name));
                questions.insert(
                    channel.clone(),
                    Question { rejected, asked_at: Instant::now(), reply: Arc::default() },
                );
            }
            Arc::clone(&questions.get(channel)?.reply)
        };
        reply.get_or_init(|| ask).await.clone()
    }

    pub(crate) fn find(&self, channel: &ChannelName, version: Version) -> Reply {
        self.0.lock().get(channel)?.edition().filter(|edition| edition.version() == version)
    }

    /// Follows a deletion or an erasure. Only the center knows which earlier versions are left.
    pub(crate) fn forget(&self, channel: &ChannelName) {
        self.0.lock().remove(channel);
    }

    /// Drops the old ones, and those that `is_wanted` denies.
    pub(crate) fn tidy(&self, is_wanted: impl Fn(&Edition) -> bool) {
        self.0
            .lock()
            .retain(|_, it| it.asked_at.elapsed() < KEPT_FOR && it.edition().is_none_or(|it| is_wanted(&it)));
    }
}
