//! A recovery that keeps the fleet's content, while it waits for a relay to send that.

use std::time::{Duration, Instant};

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::{Change, ChannelName, SignedPosition, Value};
use deltafan_link::Down;

use super::feed::Feed;
use super::link::LinkId;
use super::log::Task;
use super::log::recovery::{FleetContent, bad_fetch};
use super::outbox::Outbox;
use super::request::RequestId;
use super::signer::Signer;
use super::time::Now;

const TIMEOUT: Duration = Duration::from_secs(5 * 60);

#[derive(Debug)]
pub(super) struct Fetch {
    id: RequestId,
    author: String,
    link: LinkId,
    deadline: Instant,
}

impl Fetch {
    /// Asks the relay that is furthest ahead.
    pub(super) fn start(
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

    pub(super) fn caller(&self) -> RequestId {
        self.id
    }

    pub(super) fn link(&self) -> LinkId {
        self.link
    }

    pub(super) fn deadline(&self) -> Instant {
        self.deadline
    }

    pub(super) fn is_hopeless(&self, feed: &Feed, now: Now) -> bool {
        self.deadline <= now.instant || !feed.has_diverged(self.link)
    }

    /// The recovery to write, given what the relay sent.
    pub(super) fn finish(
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
