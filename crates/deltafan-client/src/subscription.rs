//! One channel, as the application sees it: updates in, answers out.

use std::ops::Deref;

use deltafan_core::protocol::Answer;
use deltafan_core::replica::Received;
use deltafan_core::{Change, ChannelName, Content, Digest, Version};

use crate::driver::Command;
use crate::machine::{Applied, Follower};
use crate::mailbox::{self, Mail};
use crate::{Client, Error, LocalCopy, Transfer};

/// A channel that a [`Client`] follows. Dropping it unsubscribes.
#[derive(Debug)]
pub struct Subscription {
    client: Client,
    mailbox: mailbox::Receiver,
    copy: LocalCopy,
    applied: Applied,
    /// The content that the next update's changes count from.
    held: Content,
}

/// The newest version, whole and verified. Its `version`, `content` and `deleted` are those of the
/// [`Received`] that it dereferences to.
#[derive(Clone, Debug)]
pub struct Update {
    received: Received,
    before: Content,
    /// What it took to get here.
    pub transfer: Transfer,
}

/// What [`Subscription::next_event`] gives.
#[derive(Debug)]
pub enum Event {
    /// Apply it, then ack or nack it.
    Update(Update),
    /// Re-read what is really in use, then [`Subscription::report`] it.
    Audit(Audit),
}

/// The center's question about what an edge really holds.
#[derive(Debug)]
pub struct Audit(u64);

impl Update {
    /// The net changes since the update before this one, sorted by key. If that one was nacked,
    /// they count from the last ack.
    pub fn changes(&self) -> Vec<Change> {
        self.before.diff(&self.content)
    }
}

impl Deref for Update {
    type Target = Received;

    fn deref(&self) -> &Received {
        &self.received
    }
}

impl Subscription {
    pub(crate) fn start(client: Client, mut copy: LocalCopy) -> Self {
        let stored = copy.take_checkpoint();
        let follower = Follower::resume(copy.channel().clone(), &stored);
        let (sender, mailbox) = mailbox::open();
        client.send(Command::Subscribe(Box::new(follower), sender));
        Self { client, mailbox, copy, held: stored.content(), applied: Applied::resume(stored) }
    }

    /// The channel that this follows.
    pub fn channel(&self) -> &ChannelName {
        self.copy.channel()
    }

    /// The version that was last acknowledged and not taken back.
    pub fn applied(&self) -> Option<&Received> {
        self.applied.received()
    }

    /// Waits for the next update. An application that is slow gets the newest, and skips those
    /// between. Audits are answered with the last ack. Cancel-safe.
    pub async fn next(&mut self) -> Result<Update, Error> {
        loop {
            match self.next_event().await? {
                Event::Update(update) => return Ok(update),
                Event::Audit(audit) => self.report(audit, self.applied.content().digest()),
            }
        }
    }

    /// Like [`Self::next`], for an application that answers audits itself. Cancel-safe.
    pub async fn next_event(&mut self) -> Result<Event, Error> {
        Ok(match self.mailbox.next().await? {
            Mail::Audit(id) => Event::Audit(Audit(id)),
            Mail::Update(received, transfer) => {
                let before = std::mem::replace(&mut self.held, received.content.clone());
                Event::Update(Update { received, before, transfer })
            }
        })
    }

    /// Says that the update is applied, once the local copy holds it. On an error nothing is said.
    pub async fn ack(&mut self, update: &Received) -> Result<(), Error> {
        self.acknowledge(update, None).await
    }

    /// Like [`Self::ack`], with a result of at most 1 KiB for the operator to see.
    pub async fn ack_with_result(&mut self, update: &Received, result: &str) -> Result<(), Error> {
        self.acknowledge(update, Some(result.to_owned())).await
    }

    /// Says that the update is rejected. The reason is cut to 1 KiB. A later ack withdraws this.
    /// To reject a version that was acknowledged, use [`Self::take_back`].
    pub fn nack(&mut self, update: &Received, reason: &str) {
        self.nack_version(update.version, reason);
    }

    /// A late nack: rejects the [applied](Self::applied) version, and says that `restored`, an
    /// earlier one, is in use again. The nack is sent even if the local copy cannot be written.
    pub async fn take_back(&mut self, reason: &str, restored: Option<&Received>) -> Result<(), Error> {
        let Some((checkpoint, answers)) = self.applied.take_back(reason, restored) else { return Ok(()) };
        self.held = checkpoint.content();
        let saved = self.copy.save(&checkpoint).await;
        answers.into_iter().for_each(|answer| self.answer(answer));
        saved
    }

    /// Replies to an audit with the digest of what was found. If that is wrong, a snapshot follows.
    pub fn report(&self, audit: Audit, found: Digest) {
        self.client.send(Command::Report(self.applied.audit_report(self.channel().clone(), audit.0, found)));
    }

    pub(crate) async fn acknowledge(
        &mut self,
        update: &Received,
        result: Option<String>,
    ) -> Result<(), Error> {
        let checkpoint = self.applied.prepare_ack(update, result)?;
        self.copy.save(&checkpoint).await?;
        self.held = update.content.clone();
        let ack = self.applied.ack(checkpoint);
        self.answer(ack);
        Ok(())
    }

    pub(crate) fn nack_version(&mut self, version: Version, reason: &str) {
        self.held = self.applied.content();
        let nack = self.applied.nack(version, reason);
        self.answer(nack);
    }

    fn answer(&self, answer: Answer) {
        self.client.send(Command::Answer(self.channel().clone(), answer));
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.client.unsubscribe(self.copy.channel());
    }
}
