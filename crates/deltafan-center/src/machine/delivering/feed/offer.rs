//! A channel's record as relays are to hold it, and the transfer that takes one there.

use std::sync::Arc;

use bytes::Bytes;
use deltafan_core::{Admission, Changes, ChannelName, Manifest, Position, SignedPosition, Version};
use deltafan_link::{Candidate, Follow, Transfer};

use super::packer::Packer;
use crate::machine::publishing::log::{Committed, Edition, Safeguards};
use crate::machine::publishing::signer::Signer;

/// A difference of up to this many keys is quicker found than handed to a job.
const LIGHT_KEYS: u64 = 1000;

#[derive(Debug)]
struct Signed {
    position: SignedPosition,
    edition: Arc<Edition>,
}

/// Made and signed once for all relays, and only if some relay follows the channel.
#[derive(Debug)]
pub(crate) struct Offer {
    /// The feed's revision, and the signer's epoch, when it was made.
    revision: u32,
    epoch: u32,
    channel: ChannelName,
    stable: Option<Signed>,
    candidate: Option<Box<(Signed, Admission)>>,
    public: bool,
    deleted: bool,
    erased_below: Version,
    settings_at: u64,
    safeguards: Option<Bytes>,
    /// The stable content is that of the version before the last, as after a rollback.
    is_a_return: bool,
}

/// The content that a transfer starts from. The default gives a snapshot.
#[derive(Debug, Default)]
pub(super) struct Base {
    version: Version,
    edition: Arc<Edition>,
    /// Whether the edition's churn tells the cost of a difference from it.
    has_churn: bool,
    /// The candidate that the relay holds.
    candidate: Option<Position>,
}

/// Equal for two bases of one channel if they need the same transfer.
pub(super) type BaseKey = (Version, Option<Position>);

impl Base {
    pub(super) fn key(&self) -> BaseKey {
        (self.version, self.candidate)
    }

    /// For content that was rebuilt from history.
    pub(super) fn rebuilt(version: Version, content: Manifest, candidate: Option<Position>) -> Self {
        Self { version, edition: Arc::new(Edition { content, churn: 0 }), has_churn: false, candidate }
    }
}

/// A transfer that took a job to make, and so may take long to free.
#[derive(Debug)]
pub(crate) struct MadeTransfer(Transfer);

impl MadeTransfer {
    pub(super) fn copy(&self) -> Transfer {
        self.0.clone()
    }
}

impl Drop for MadeTransfer {
    fn drop(&mut self) {
        crate::blocking::drop_elsewhere((std::mem::take(&mut self.0.changes), self.0.candidate.take()));
    }
}

pub(super) fn position_of(signed: Option<&SignedPosition>) -> Option<Position> {
    signed.map(|signed| signed.position)
}

impl Offer {
    pub(super) fn new(log: &Committed, signer: &Signer, revision: u32) -> Self {
        let (channel, head, record) = (&log.channel, &log.head, &log.head.record);
        let sign = |position, edition: &Arc<Edition>| Signed {
            position: SignedPosition::sign(signer.keys(), channel, position, record.is_deleted()),
            edition: Arc::clone(edition),
        };
        Self {
            revision,
            epoch: signer.epoch(),
            channel: channel.clone(),
            stable: (!head.version().is_zero()).then(|| sign(record.stable(), head.stable())),
            candidate: record
                .live_rollout()
                .map(|it| Box::new((sign(record.position, &head.newest), it.admission()))),
            public: record.public,
            deleted: record.is_deleted(),
            erased_below: record.fresh_start(),
            // Zero is what a center of an earlier release sends, so a public channel says at least 1.
            settings_at: record.settings_changed_at.0.max(u64::from(record.public)),
            safeguards: Safeguards::sign(channel, record, signer),
            is_a_return: record.live_rollout().is_none()
                && log
                    .history
                    .summaries()
                    .nth_back(2)
                    .is_some_and(|it| it.position.digest == record.position.digest),
        }
    }

    pub(super) fn revision(&self) -> u32 {
        self.revision
    }

    pub(super) fn is_signed_by(&self, signer: &Signer) -> bool {
        self.epoch == signer.epoch()
    }

    pub(super) fn stable_position(&self) -> Option<Position> {
        position_of(self.stable.as_ref().map(|stable| &stable.position))
    }

    fn candidate_position(&self) -> Option<Position> {
        position_of(self.candidate.as_ref().map(|candidate| &candidate.0.position))
    }

    pub(super) fn newest_version(&self) -> Version {
        self.candidate_position()
            .or(self.stable_position())
            .map_or(Version::ZERO, |position| position.version)
    }

    pub(super) fn is_confirmed_by(&self, follow: &Follow) -> bool {
        !follow.snapshot
            && position_of(follow.stable.as_ref()) == self.stable_position()
            && position_of(follow.candidate.as_ref()) == self.candidate_position()
    }

    /// Where to start for a relay that holds this offer's stable content, as stable or as candidate.
    pub(super) fn own_base(&self, candidate: Option<Position>) -> Base {
        self.stable.as_ref().map_or_else(Base::default, |stable| Base {
            version: stable.position.position.version,
            edition: Arc::clone(&stable.edition),
            has_churn: true,
            candidate,
        })
    }

    /// Where to start for a relay that holds `held`.
    pub(super) fn base_after(&self, held: &Self) -> Base {
        if held.candidate.is_some() && held.candidate_position() == self.stable_position() {
            return self.own_base(None);
        }
        let base = held.own_base(held.candidate_position());
        // A relay keeps nothing from before a deletion or an erasure, not even as a base.
        if base.version < self.erased_below { Base::default() } else { base }
    }

    /// The transfer, if it is so small that it is quicker made than handed to a job.
    pub(super) fn light_transfer_from(&self, base: &Base) -> Option<Transfer> {
        let transfer =
            self.has_few_changes_from(base).then(|| self.transfer(base, |old, new| old.diff(new).into()))?;
        let all = [&transfer.changes].into_iter().chain(transfer.candidate.as_ref().map(|it| &it.changes));
        let is_small = !all.filter_map(Changes::listed).any(Changes::are_worth_packing);
        is_small.then_some(transfer)
    }

    pub(super) fn transfer_from(&self, base: &Base, packer: &Packer) -> MadeTransfer {
        let is_a_return = self.is_a_return && !base.version.is_zero();
        MadeTransfer(self.transfer(base, |old, new| packer.between(&self.channel, (old, new), is_a_return)))
    }

    fn has_few_changes_from(&self, base: &Base) -> bool {
        let Some(stable) = &self.stable else { return true };
        let keys = if base.has_churn {
            stable.edition.churn.saturating_sub(base.edition.churn)
        } else {
            (base.edition.content.len() + stable.edition.content.len()) as u64
        };
        let unsent = self.candidate.as_ref().filter(|_| base.candidate != self.candidate_position());
        keys + unsent.map_or(0, |candidate| candidate.0.edition.churn - stable.edition.churn) <= LIGHT_KEYS
    }

    fn transfer(&self, base: &Base, between: impl Fn(&Manifest, &Manifest) -> Changes) -> Transfer {
        let stable = self.stable.as_ref();
        let candidate =
            self.candidate.as_deref().zip(stable).map(|((candidate, admission), stable)| Candidate {
                position: candidate.position.clone(),
                changes: if base.candidate == self.candidate_position() {
                    Changes::default()
                } else {
                    between(&stable.edition.content, &candidate.edition.content)
                },
                admission: admission.clone(),
            });
        Transfer {
            channel: self.channel.clone(),
            from: base.version,
            stable: stable.map(|stable| stable.position.clone()),
            changes: stable.map_or_else(Changes::default, |stable| {
                between(&base.edition.content, &stable.edition.content)
            }),
            candidate,
            public: self.public,
            deleted: self.deleted,
            erased_below: self.erased_below,
            settings_at: self.settings_at,
            safeguards: self.safeguards.clone(),
        }
    }
}
