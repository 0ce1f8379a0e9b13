//! One channel, as the application sees it: updates in, answers out.

use std::ops::Deref;

use deltafan_core::limits::{MAX_REASON_BYTES, MAX_RESULT_BYTES, cut};
use deltafan_core::protocol::{Answer, FromEdge};
use deltafan_core::replica::Received;
use deltafan_core::{Change, ChannelName, Content, Digest, Replica, Version};

use crate::driver::Command;
use crate::mailbox::{self, Mail};
use crate::{Client, Error, LocalCopy};

/// A channel that a [`Client`] follows. Dropping it unsubscribes.
#[derive(Debug)]
pub struct Subscription {
    client: Client,
    mailbox: mailbox::Receiver,
    copy: LocalCopy,
    /// What the application holds, as far as its answers tell.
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

/// What came over the network for an [`Update`], the versions that it skips included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Transfer {
    /// Whether the whole content came, rather than a delta.
    pub snapshot: bool,
    /// The number of keys set or deleted.
    pub keys: usize,
    /// The bytes of those keys and their values.
    pub bytes: usize,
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
    pub(crate) fn start(client: Client, copy: LocalCopy) -> Self {
        let mut replica = Replica::new(copy.channel().clone(), copy.applied().cloned());
        if let Some(applied) = copy.applied() {
            if copy.nacked == Some(applied.version) {
                // Never sent: it makes the ack start with a withdrawal.
                replica.answer(Answer::Nack { version: applied.version, reason: String::new() });
            }
            replica.answer(Answer::Ack { version: applied.version, result: copy.result().cloned() });
        }
        let (sender, mailbox) = mailbox::open();
        client.send(Command::Subscribe(Box::new(replica), sender));
        Self { client, mailbox, held: copy.content(), copy }
    }

    /// The channel that this follows.
    pub fn channel(&self) -> &ChannelName {
        self.copy.channel()
    }

    /// The version that was last acknowledged and not taken back.
    pub fn applied(&self) -> Option<&Received> {
        self.copy.applied()
    }

    /// Waits for the next update. An application that is slow gets the newest, and skips those
    /// between. Audits are answered with the last ack. Cancel-safe.
    pub async fn next(&mut self) -> Result<Update, Error> {
        loop {
            match self.next_event().await? {
                Event::Update(update) => return Ok(update),
                Event::Audit(audit) => self.report(audit, self.copy.content().digest()),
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
        (self.held, self.copy.nacked) = (self.copy.content(), Some(update.version));
        self.answer(Answer::Nack {
            version: update.version,
            reason: cut(reason, MAX_REASON_BYTES).to_owned(),
        });
    }

    /// A late nack: rejects the [applied](Self::applied) version, and says that `restored`, an
    /// earlier one, is in use again. The nack is sent even if the local copy cannot be written.
    pub async fn take_back(&mut self, reason: &str, restored: Option<&Received>) -> Result<(), Error> {
        let Some(rejected) = self.applied().cloned() else { return Ok(()) };
        let saved = self.copy.go_back(restored).await;
        self.nack(&rejected, reason);
        if let Some(restored) = restored {
            self.answer(Answer::Ack { version: restored.version, result: None });
        }
        saved
    }

    /// Answers an audit with the digest of what was found. If that is wrong, a snapshot follows.
    pub fn report(&self, audit: Audit, found: Digest) {
        let version = self.applied().map_or(Version::ZERO, |applied| applied.version);
        let report =
            FromEdge::Report { channel: self.channel().clone(), id: audit.0, version, digest: found };
        self.client.send(Command::Report(report));
    }

    pub(crate) async fn acknowledge(
        &mut self,
        update: &Received,
        result: Option<String>,
    ) -> Result<(), Error> {
        if let Some(size_bytes) = result.as_ref().map(String::len).filter(|size| *size > MAX_RESULT_BYTES) {
            return Err(Error::ResultTooLarge(size_bytes));
        }
        self.copy.save(update, result.clone()).await?;
        self.held = update.content.clone();
        self.answer(Answer::Ack { version: update.version, result });
        Ok(())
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
