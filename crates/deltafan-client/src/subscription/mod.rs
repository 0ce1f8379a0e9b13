//! One channel, as the application sees it: updates in, answers out.

mod second_chances;
mod skips;

use std::ops::Deref;

use deltafan_core::protocol::Answer;
use deltafan_core::replica::Received;
use deltafan_core::results::Results;
use deltafan_core::{Change, ChannelName, Content, Digest, Manifest, RolledBack, Version};

use self::second_chances::SecondChances;
use self::skips::Skips;
use crate::disk::{LargeValues, LocalCopy};
use crate::error::Error;
use crate::holding::Holding;
use crate::machine::{AckRepeats, Applied, Follower, Occasion, ResultsSoFar, Transfer};
use crate::mailbox::{self, Mail};
use crate::shell::{Command, Handle, NewChannel, fetch_fallback};
use crate::status::StatusSlot;

/// A channel that a [`Client`](crate::Client) follows. Dropping it unsubscribes.
#[derive(Debug)]
pub struct Subscription<Held = Content> {
    task: Handle,
    mailbox: mailbox::Receiver,
    copy: LocalCopy<Held>,
    applied: Applied,
    /// What `applied` holds, in the form in which the application is given it.
    shown: Option<Received<Held>>,
    /// The content that the next update's changes count from.
    held: Manifest,
    /// `None` until there is a version that could be given again.
    chances: Option<SecondChances>,
    skips: Skips,
    /// What came over the network for the versions that were passed over since the last one was given.
    skipped: Transfer,
    acks: Acks,
    status: StatusSlot,
}

/// When the ack of the applied version may be sent again.
#[derive(Debug)]
struct Acks {
    repeats: AckRepeats,
    /// Whether the application is to be asked for a recheck, although no relay has asked.
    is_recheck_due: bool,
    /// Whether the applied version has been nacked since its ack. A repeated ack would withdraw that nack.
    is_applied_nacked: bool,
}

/// The newest version, whole and verified. Its `version`, `content` and `deleted` are those of the
/// [`Received`] that it dereferences to.
#[derive(Clone, Debug)]
pub struct Update<Held = Content> {
    received: Received<Held>,
    before: Manifest,
    /// What came over the network for this update.
    pub transfer: Transfer,
    /// Why the update is given. An application that has applied nothing gets more updates than the relay sends.
    pub occasion: Occasion,
}

/// What [`Subscription::next_event`] gives.
#[derive(Debug)]
pub enum Event<Held = Content> {
    /// Apply it, then ack or nack it.
    Update(Update<Held>),
    /// Re-read what is really in use, then [`Subscription::report`] it.
    Audit(Audit),
}

/// What [`Subscription::next_news`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub enum News<Held = Content> {
    /// As from [`Subscription::next_event`].
    Event(Event<Held>),
    /// Check that the applied version still works, and if so call [`Subscription::repeat_ack`]. If this `is_probe`, the
    /// center is waiting, as after a rollout's bake. If not, the connection is new, or a version was taken back.
    Recheck { is_probe: bool },
}

/// The center's question about what an edge really holds.
#[derive(Debug)]
pub struct Audit {
    id: u64,
}

impl Update {
    /// The net changes since the update before this one, sorted by key. If that one was nacked,
    /// they count from the last ack.
    pub fn changes(&self) -> Vec<Change> {
        Content::try_from(self.before.clone()).unwrap_or_default().diff(&self.content)
    }
}

impl<Held> Deref for Update<Held> {
    type Target = Received<Held>;

    fn deref(&self) -> &Received<Held> {
        &self.received
    }
}

impl<Held: Holding> Subscription<Held> {
    /// Follows the channel of `copy`. Only a message channel has `results`.
    pub(crate) fn start(
        task: Handle,
        mut copy: LocalCopy<Held>,
        results: Option<ResultsSoFar>,
        ack_repeats: AckRepeats,
    ) -> Result<Self, Error> {
        let stored = copy.take_checkpoint();
        let shown = copy.take_applied();
        let status = task.reserve(copy.channel(), stored.version())?;
        let (sender, mailbox) = mailbox::open(status.clone());
        task.send(Command::Subscribe(NewChannel {
            follower: Box::new(Follower::resume(copy.channel().clone(), &stored, results)),
            ack_repeats,
            mailbox: sender,
            blobs: copy.blobs().clone(),
        }));
        let chances = stored.received.clone().map(|newest| SecondChances::new(newest, status.clone()));
        Ok(Self {
            task,
            mailbox,
            copy,
            shown,
            chances,
            skips: Skips::default(),
            skipped: Transfer::default(),
            acks: Acks { repeats: ack_repeats, is_recheck_due: false, is_applied_nacked: false },
            status,
            held: stored.content(),
            applied: Applied::resume(stored),
        })
    }

    /// The channel that this follows.
    pub fn channel(&self) -> &ChannelName {
        self.copy.channel()
    }

    /// The version that was last acknowledged and not taken back.
    pub fn applied(&self) -> Option<&Received<Held>> {
        self.shown.as_ref()
    }

    /// The versions that were rolled back, as far as the updates so far have said. If an update fails, do not go back to
    /// one of these.
    pub fn rolled_back(&self) -> RolledBack {
        self.mailbox.rolled_back()
    }

    /// Waits for the next update. An application that is slow gets the newest, and skips those
    /// between. Audits are answered with the last ack. Cancel-safe.
    pub async fn next(&mut self) -> Result<Update<Held>, Error> {
        loop {
            match self.next_event().await? {
                Event::Update(update) => return Ok(update),
                Event::Audit(audit) => self.report(audit, self.applied.content().digest()),
            }
        }
    }

    /// Like [`Self::next`], for an application that answers audits itself. Cancel-safe.
    pub async fn next_event(&mut self) -> Result<Event<Held>, Error> {
        loop {
            match self.next_news().await? {
                News::Event(event) => return Ok(event),
                News::Recheck { .. } => self.repeat_ack(),
            }
        }
    }

    /// Like [`Self::next_event`], for a subscription from
    /// [`Client::resume_with_rechecks`](crate::Client::resume_with_rechecks). Cancel-safe.
    pub async fn next_news(&mut self) -> Result<News<Held>, Error> {
        if std::mem::take(&mut self.acks.is_recheck_due) {
            return Ok(News::Recheck { is_probe: false });
        }
        loop {
            let mail = tokio::select! {
                biased;
                mail = self.mailbox.next() => mail?,
                Some((due, occasion)) = async { Some(self.chances.as_mut()?.next().await) } => {
                    if occasion == Occasion::Repeated && self.passes_over(due.version, &due.content) {
                        continue;
                    }
                    return Ok(self.give(due, Transfer::default(), occasion));
                }
            };
            match mail {
                Mail::Audit(id) => return Ok(News::Event(Event::Audit(Audit { id }))),
                Mail::Recheck { is_probe } => return Ok(News::Recheck { is_probe }),
                Mail::Update { received, mut transfer } => {
                    transfer.add(std::mem::take(&mut self.skipped));
                    if transfer.snapshot {
                        self.copy.start_afresh();
                    }
                    self.chances = Some(SecondChances::new(received.clone(), self.status.clone()));
                    if self.passes_over(received.version, &received.content) {
                        self.skipped = transfer;
                        continue;
                    }
                    return Ok(self.give(received, transfer, Occasion::Received));
                }
                Mail::Unstored { version, cause } => {
                    let error = Error::Unstored(cause);
                    // The application never saw that version, so its next changes still count from what it holds.
                    let held = self.held.clone();
                    self.nack_version(version, &error.to_string());
                    self.held = held;
                    if self.copy.blobs().large_values == LargeValues::OnDisk {
                        return Err(error);
                    }
                    tracing::warn!(channel = %self.channel(), "{error}");
                }
            }
        }
    }

    /// Makes the update for the application, from which the changes of the next one will count.
    fn give(&mut self, offered: Received<Manifest>, transfer: Transfer, occasion: Occasion) -> News<Held> {
        let received = offered.convert().expect("blobs are read into memory for whoever cannot hold them");
        let before = std::mem::replace(&mut self.held, offered.content);
        News::Event(Event::Update(Update { received, before, transfer, occasion }))
    }

    /// Whether a newer version has come since, which takes back or replaces a change of this one. If so, do not put the
    /// update to use, and give no answer: the newer one follows, and its changes count from the last ack.
    ///
    /// Call this after any slow preparation, such as a check. Except for a rollback or a deletion, it is true at most
    /// three times in a row, so that a key which never stops changing is still applied.
    pub fn skip_if_withdrawn(&mut self, update: &Update<Held>) -> bool {
        let skips = update.occasion != Occasion::Fallback
            && self.passes_over(update.version, &update.content.clone().into());
        if skips {
            self.held = self.applied.content();
        }
        skips
    }

    fn passes_over(&mut self, version: Version, content: &Manifest) -> bool {
        if self.rolled_back().contains(version) {
            return true;
        }
        let Some(newest) = self.mailbox.newer_than(version) else { return false };
        self.skips.passes_over(&self.applied.content(), content, &newest)
    }

    /// Replies to a [`News::Recheck`]. It sends nothing if the applied version has been nacked since its ack.
    pub fn repeat_ack(&self) {
        if let Some(ack) = self.applied.standing_ack()
            && !self.acks.is_applied_nacked
        {
            self.answer(ack);
        }
    }

    /// Says that the update is applied, once the local copy holds it. On an error nothing is said.
    pub async fn ack(&mut self, update: &Received<Held>) -> Result<(), Error> {
        self.acknowledge(update, None, None).await
    }

    /// Like [`Self::ack`], with a result of at most 1 KiB for the operator to see.
    pub async fn ack_with_result(&mut self, update: &Received<Held>, result: &str) -> Result<(), Error> {
        self.acknowledge(update, Some(result.to_owned()), None).await
    }

    /// Says that the update is rejected. The reason is cut to 1 KiB. A later ack withdraws this.
    /// To reject a version that was acknowledged, use [`Self::take_back`].
    ///
    /// While nothing is applied, the update comes again after a pause, in turns with the last version that the fleet accepted.
    pub fn nack(&mut self, update: &Received<Held>, reason: &str) {
        let is_fallback = self.chances.as_ref().is_some_and(|chances| chances.is_fallback(update.version));
        self.plan_second_chance(update.version);
        if is_fallback {
            // The fallback is not nacked. The nack of the newest version tells the center enough, and a nack of the
            // fallback would outweigh its later ack.
            self.held = self.applied.content();
        } else {
            self.nack_version(update.version, reason);
        }
    }

    /// Only an application that has applied nothing gets a second chance.
    fn plan_second_chance(&mut self, rejected: Version) {
        if let Some(chances) = &mut self.chances
            && self.shown.is_none()
        {
            chances.rejected(rejected, |newest| {
                let channel = self.copy.channel().clone();
                fetch_fallback(channel, newest, self.copy.blobs().clone(), self.task.latest_relay.clone())
            });
        }
    }

    /// A late nack: rejects the [applied](Self::applied) version, and says that `restored`, an
    /// earlier one, is in use again. The nack is sent even if the local copy cannot be written.
    ///
    /// With [`Client::resume_with_rechecks`](crate::Client::resume_with_rechecks), the ack of `restored` waits for a
    /// [`News::Recheck`], which comes next.
    pub async fn take_back(&mut self, reason: &str, restored: Option<&Received<Held>>) -> Result<(), Error> {
        let restored_manifest = restored.map(Received::to_general);
        let Some((checkpoint, answers)) = self.applied.take_back(reason, restored_manifest.as_ref()) else {
            return Ok(());
        };
        if let Some(rejected) = std::mem::replace(&mut self.shown, restored.cloned()) {
            self.plan_second_chance(rejected.version);
        }
        self.held = checkpoint.content();
        let saved = self.copy.save(&checkpoint).await;
        // The restored version may have been erased since, so it must leave the file when the next one is saved.
        self.copy.start_afresh();
        self.acks.is_applied_nacked = false;
        for answer in answers {
            if self.acks.repeats == AckRepeats::AfterRecheck && matches!(answer, Answer::Ack { .. }) {
                self.acks.is_recheck_due = true;
                self.status.change(|status| status.note(&answer));
            } else {
                self.answer(answer);
            }
        }
        saved
    }

    /// A late nack for an application that has nothing to go back to. The [applied](Self::applied) version stays in the
    /// local copy, with a note that lets its ack after a restart withdraw this nack. The nack is sent even if that fails.
    pub async fn reject_applied(&mut self, reason: &str) -> Result<(), Error> {
        let Some(applied) = self.applied.received().cloned() else { return Ok(()) };
        self.nack_version(applied.version, reason);
        self.copy.save(&self.applied.prepare_ack(&applied, None)?).await
    }

    /// Stores versions that were applied earlier beside the local copy, in place of those that were stored before. After
    /// a restart [`LocalCopy::take_earlier`] has them, so that the application can still [go back](Self::take_back).
    pub async fn keep_earlier(&self, versions: &[Received<Held>]) -> Result<(), Error> {
        self.copy.save_earlier(versions.iter().map(Received::to_general).collect()).await
    }

    /// Replies to an audit with the digest of what was found. If that is wrong, a snapshot follows.
    pub fn report(&self, audit: Audit, found: Digest) {
        let report = self.applied.audit_report(self.channel().clone(), audit.id, found);
        self.task.send(Command::AuditReport(report));
    }

    /// Saves the local copy and then acks. Only a message channel has `results`.
    pub(crate) async fn acknowledge(
        &mut self,
        update: &Received<Held>,
        result: Option<String>,
        results: Option<Box<Results>>,
    ) -> Result<(), Error> {
        let checkpoint = self.applied.prepare_ack(&update.to_general(), result)?;
        match self.copy.save(&checkpoint).await {
            // The cursor is stored apart, so the copy of a message channel only saves a download. A full disk must not
            // hold up the message that would clean it. The ack of a deletion, though, says that the copy is gone.
            Err(error) if results.is_some() && !update.deleted => tracing::warn!("{error}"),
            saved => saved?,
        }
        self.held = checkpoint.content();
        self.shown = Some(update.clone());
        self.skips.note_answer();
        self.acks.is_applied_nacked = false;
        let ack = self.applied.ack(checkpoint, results);
        self.answer(ack);
        if let Some(chances) = &mut self.chances {
            chances.applied(update.version);
        }
        Ok(())
    }

    pub(crate) fn nack_version(&mut self, version: Version, reason: &str) {
        self.held = self.applied.content();
        self.skips.note_answer();
        self.acks.is_applied_nacked |= self.shown.as_ref().is_some_and(|applied| applied.version == version);
        let nack = self.applied.nack(version, reason);
        self.answer(nack);
    }

    pub(crate) fn answer(&self, answer: Answer) {
        // The answer is sent before the status changes, because whoever waits for the status may then close the client.
        let channel = self.channel().clone();
        self.task.send(Command::Answer { channel, answer: answer.clone() });
        self.status.change(|status| status.note(&answer));
    }
}

impl<Held> Drop for Subscription<Held> {
    fn drop(&mut self) {
        self.task.unsubscribe(self.copy.channel());
    }
}
