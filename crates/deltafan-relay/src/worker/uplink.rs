//! What a shard sends toward the center: its reports, and its interest in channels.

use deltafan_link::{Up, quic::Sender};
use tokio::sync::mpsc;

use crate::{fanout::Shard, replication::Interest};

pub(super) struct Uplink {
    shard_number: u32,
    /// Reports go straight to the link. It is `None` while the relay has no link.
    pub(super) link: Option<Sender<Up>>,
    /// Interests go to the task that follows channels for all shards.
    interests: mpsc::Sender<(u32, Interest)>,
}

impl Uplink {
    pub(super) fn new(shard_number: u32, interests: mpsc::Sender<(u32, Interest)>) -> Self {
        Self { shard_number, link: None, interests }
    }

    /// Sends what `shard` has ready, and never waits. An interest that finds no room stays in the shard.
    pub(super) fn send_from(&mut self, shard: &mut Shard) {
        while let Some(message) = shard.poll_up() {
            let Some(link) = &self.link else { continue };
            if link.try_send(message).is_err() {
                // A report is lost, so a new link is needed, on which every slot is announced again.
                link.close("the center is not reading this relay's reports");
                self.link = None;
            }
        }
        while let Ok(room) = self.interests.try_reserve()
            && let Some(interest) = shard.poll_interest()
        {
            room.send((self.shard_number, interest));
        }
    }
}
