//! A recovery that keeps the fleet's content, while it waits for a relay to send that.

use std::time::{Duration, Instant};

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::{Change, ChannelName, SignedPosition, Value};
use deltafan_link::Down;

use crate::machine::asking::RequestId;
use crate::machine::delivering::feed::Feed;
use crate::machine::delivering::link::LinkId;
use crate::machine::publishing::log::Task;
use crate::machine::publishing::log::recovery::{FleetContent, bad_fetch};
use crate::machine::publishing::signer::Signer;
use crate::machine::running::outbox::Outbox;
use crate::machine::running::time::Now;

const TIMEOUT: Duration = Duration::from_secs(5 * 60);

#[derive(Debug)]
pub(crate) struct Fetch {
    id: RequestId,
    author: String,
    link: LinkId,
    deadline: Instant,
}

impl Fetch {
    /// Asks the relay that is furthest ahead.
    pub(crate) fn start(
        channel: &ChannelName,
        id: RequestId,
        author: String,
        feed: &Feed,
        outbox: &mut Outbox,
        now: Now,
    ) -> Result<Self, Refusal> {
        let Some(link) = feed.furthest_diverged() else {
            let message = format!(
                "no connected relay holds the fleet's content of {channel}; start one that does, \
                 or keep the center's and publish the content again"
            );
            return Err(Refusal::new(ErrorCode::Conflict, message));
        };
        outbox.send(link, Down::Fetch(channel.clone()));
        Ok(Self { id, author, link, deadline: now.after(TIMEOUT) })
    }

    pub(crate) fn caller(&self) -> RequestId {
        self.id
    }

    pub(crate) fn link(&self) -> LinkId {
        self.link
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.deadline
    }

    pub(crate) fn is_hopeless(&self, feed: &Feed, now: Now) -> bool {
        self.deadline <= now.instant || !feed.has_diverged(self.link)
    }

    /// The recovery to write, given what the relay sent.
    pub(crate) fn finish(
        self,
        channel: &ChannelName,
        signed: &SignedPosition,
        changes: Vec<Change<Value>>,
        signer: &Signer,
    ) -> Result<Task, Refusal> {
        if !signer.has_signed(channel, signed) {
            return Err(bad_fetch("is not signed by this center"));
        }
        let fleet = FleetContent {
            position: signed.position,
            changes,
            is_deleted: signer.has_signed_deletion(channel, signed),
        };
        Ok(Task::Recover { id: self.id, author: self.author, fleet: Some(fleet) })
    }
}
