//! The side of a channel that faces the application: what it has applied, and what must be stored.

use deltafan_core::limits::{MAX_REASON_BYTES, MAX_RESULT_BYTES, cut};
use deltafan_core::protocol::{Answer, FromEdge};
use deltafan_core::replica::Received;
use deltafan_core::results::Results;
use deltafan_core::{ChannelName, Digest, Manifest, Version};

use crate::error::Error;

/// All that an edge stores of a channel's content. A version that was received but not acked is
/// fetched again after a restart.
#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    /// The version that was last acked, and not taken back.
    pub(crate) received: Option<Received<Manifest>>,
    /// What the application said with that ack.
    pub(crate) result: Option<String>,
    /// The version was nacked before this ack, and the center may not have heard the withdrawal.
    pub(crate) overturns_nack: bool,
}

impl Checkpoint {
    pub(crate) fn content(&self) -> Manifest {
        self.received.as_ref().map(|received| received.content.clone()).unwrap_or_default()
    }

    pub(crate) fn version(&self) -> Version {
        self.received.as_ref().map_or(Version::ZERO, |received| received.version)
    }

    pub(super) fn ack(&self, results: Option<Box<Results>>) -> Answer {
        let digest = self.received.as_ref().map(|received| received.content.digest());
        Answer::Ack { version: self.version(), digest, result: self.result.clone(), results }
    }
}

/// What the application has applied, as its answers tell.
#[derive(Debug)]
pub struct Applied {
    checkpoint: Checkpoint,
    /// The version last nacked. An ack of it must withdraw that nack, even after a restart.
    nacked: Option<Version>,
}

impl Applied {
    /// Starts from what was stored.
    pub fn resume(checkpoint: Checkpoint) -> Self {
        Self { nacked: checkpoint.overturns_nack.then(|| checkpoint.version()), checkpoint }
    }

    /// The version that was last acked, and not taken back.
    pub fn received(&self) -> Option<&Received<Manifest>> {
        self.checkpoint.received.as_ref()
    }

    /// The content of that version, or none.
    pub fn content(&self) -> Manifest {
        self.checkpoint.content()
    }

    /// Gives what an ack must store. Store it, and then give it to [`Self::ack`].
    pub fn prepare_ack(
        &self,
        update: &Received<Manifest>,
        result: Option<String>,
    ) -> Result<Checkpoint, Error> {
        check_result(result.as_deref())?;
        Ok(self.checkpoint_of(Some(update), result))
    }

    /// Gives the ack of a checkpoint that has been stored.
    pub fn ack(&mut self, stored: Checkpoint, results: Option<Box<Results>>) -> Answer {
        self.checkpoint = stored;
        self.checkpoint.ack(results)
    }

    /// The ack that stands, to send again.
    pub(crate) fn standing_ack(&self) -> Option<Answer> {
        self.received().map(|_| self.checkpoint.ack(None))
    }

    /// Gives the nack of `version`. Nothing is stored: after a restart the edge subscribes below that
    /// version, which withdraws the nack.
    pub fn nack(&mut self, version: Version, reason: &str) -> Answer {
        self.nacked = Some(version);
        Answer::Nack { version, reason: cut(reason, MAX_REASON_BYTES).to_owned() }
    }

    /// Rejects the applied version in favour of `restored`. Gives what to store, and the answers to
    /// send whether or not that works.
    pub fn take_back(
        &mut self,
        reason: &str,
        restored: Option<&Received<Manifest>>,
    ) -> Option<(Checkpoint, Vec<Answer>)> {
        let rejected = self.received()?.version;
        self.checkpoint = self.checkpoint_of(restored, None);
        let mut answers = vec![self.nack(rejected, reason)];
        answers.extend(restored.map(|_| self.checkpoint.ack(None)));
        Some((self.checkpoint.clone(), answers))
    }

    /// The reply to audit `id`, given the digest of what the application really holds.
    pub fn audit_report(&self, channel: ChannelName, id: u64, found: Digest) -> FromEdge {
        FromEdge::Report { channel, id, version: self.checkpoint.version(), digest: found }
    }

    fn checkpoint_of(&self, received: Option<&Received<Manifest>>, result: Option<String>) -> Checkpoint {
        let overturns_nack = received.is_some_and(|received| self.nacked == Some(received.version));
        Checkpoint { received: received.cloned(), result, overturns_nack }
    }
}

/// Refuses a result that is too long for an ack.
pub(super) fn check_result(result: Option<&str>) -> Result<(), Error> {
    match result.map_or(0, str::len) {
        ..=MAX_RESULT_BYTES => Ok(()),
        size_bytes => Err(Error::ResultTooLarge(size_bytes)),
    }
}
