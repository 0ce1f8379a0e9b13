//! The tasks that fetch blobs, one for each channel.

use std::collections::HashMap;

use deltafan_core::ChannelName;
use tokio::task::{AbortHandle, JoinSet};

use crate::{FetchError, FetchedBlobs};

type Ended = (ChannelName, Result<FetchedBlobs, FetchError>);

/// The running tasks. Dropping this stops them all.
#[derive(Default)]
pub struct Downloads {
    tasks: JoinSet<Ended>,
    newest: HashMap<ChannelName, AbortHandle>,
}

impl Downloads {
    /// Starts the channel's task. An earlier one is left to end by itself, since it may hold bytes that are not stored yet.
    pub fn start(
        &mut self,
        channel: ChannelName,
        task: impl Future<Output = Result<FetchedBlobs, FetchError>> + Send + 'static,
    ) {
        let own = channel.clone();
        self.newest.insert(channel, self.tasks.spawn(async { (own, task.await) }));
    }

    /// Whether the channel has a task whose end [`Downloads::next`] has not given yet.
    pub fn is_running(&self, channel: &ChannelName) -> bool {
        self.newest.contains_key(channel)
    }

    /// Ends the channel's task, if it has one.
    pub fn stop(&mut self, channel: &ChannelName) {
        if let Some(task) = self.newest.remove(channel) {
            task.abort();
        }
    }

    /// Waits until the newest task of some channel ends. `None` if there is no task. It is safe to cancel.
    pub async fn next(&mut self) -> Option<Ended> {
        loop {
            if let Ok((id, (channel, result))) = self.tasks.join_next_with_id().await?
                && self.newest.get(&channel).is_some_and(|newest| newest.id() == id)
            {
                self.newest.remove(&channel);
                return Some((channel, result));
            }
        }
    }
}
