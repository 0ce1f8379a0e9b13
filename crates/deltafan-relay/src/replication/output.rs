//! What replication asks its shell to do.

use std::sync::Arc;

use deltafan_core::{ChannelName, pack::Want};
use deltafan_link::{ChildId, Down, Trust, Up};

use super::{BadTransfer, ChannelView, Job, ShardEvent};

/// Work for the shell, to be done in order.
#[derive(Debug)]
pub enum Output {
    /// Send this to the center, or to the parent.
    Send(Up),
    /// Send this to a child. The first message for a child is its welcome.
    Pass(ChildId, Box<Down>),
    /// End a child's link, with this reason.
    Dismiss(ChildId, String),
    /// Give this to the shard with this number, or with `None` to all shards.
    Tell(Option<u32>, ShardEvent),
    /// Run this job, here or on another thread.
    Run(Job),
    /// Fetch these blobs over the present link. Give the result of the channel's newest download to
    /// [`Replication::handle_downloaded`](super::Replication::handle_downloaded).
    Download(ChannelName, Vec<Want>),
    /// The channel's download is no longer wanted.
    StopDownload(ChannelName),
    /// Serve this new record of a channel, and write it to disk.
    Keep(Arc<ChannelView>),
    /// The channel is no longer followed; remove it from disk.
    Discard(ChannelName),
    /// Check tokens with these keys and revocations, and write them to disk.
    Trust(Trust),
    /// Also refuse the tokens with these ids, and write the ids to disk.
    Revoked(Vec<String>),
    /// The center's reply to the question with this number.
    Reply(u64, Box<Down>),
    /// The relay holds a position of this channel that the center's history lacks.
    Diverged(ChannelName),
    /// The relay now holds every channel that was public when the link began.
    HoldsAllPublic,
    /// A transfer was not taken.
    Refused(ChannelName, BadTransfer),
}
