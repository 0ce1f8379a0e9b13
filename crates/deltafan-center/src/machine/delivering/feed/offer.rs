//! A channel's record as relays are to hold it, and the transfer that takes one there.

use std::sync::Arc;

use bytes::Bytes;
use deltafan_core::{Admission, Changes, ChannelName, Manifest, RolledBack, SignedPosition, Version};
use deltafan_link::feed::{self, Heads, Offer as _, Start};
use deltafan_link::{Candidate, Transfer};

use super::packer::{Packer, Target};
use crate::machine::publishing::log::{Committed, Edition, Safeguards};
use crate::machine::publishing::signer::Signer;

/// A difference of up to this many keys is computed at once, because that is quicker than handing it to a job.
const LIGHT_KEYS: u64 = 1000;

#[derive(Debug)]
struct SignedEdition {
    signed: SignedPosition,
    edition: Arc<Edition>,
}

#[derive(Debug)]
struct OfferedCandidate {
    version: SignedEdition,
    admission: Admission,
}

/// A channel's signed record. All its relays share it, and it is made and signed only if some relay follows the channel.
#[derive(Debug)]
pub(super) struct Offer {
    /// The feed's revision when the offer was made.
    revision: u32,
    /// The signer's epoch when the offer was made.
    epoch: u32,
    channel: ChannelName,
    stable: Option<SignedEdition>,
    candidate: Option<Box<OfferedCandidate>>,
    public: bool,
    deleted: bool,
    erased_below: Version,
    rolled_back: RolledBack,
    settings_at: u64,
    safeguards: Option<Box<[u8]>>,
    /// Whether the stable content equals that of two versions earlier, as it does after a rollback.
    is_a_return: bool,
}

/// A transfer's start, with the content that it stands for.
#[derive(Debug)]
pub(super) struct Base {
    start: Start,
    edition: Arc<Edition>,
    /// Whether the edition's churn is known. It tells how many keys a difference from this base may have.
    has_churn: bool,
}

impl Base {
    /// The base of a snapshot.
    pub(super) fn nothing() -> Self {
        Self { start: Start::SNAPSHOT, edition: Arc::default(), has_churn: false }
    }

    /// A base whose content was rebuilt from history.
    pub(super) fn rebuilt(start: Start, content: Manifest) -> Self {
        Self { start, edition: Arc::new(Edition { content, churn: 0, messages: 0 }), has_churn: false }
    }

    pub(super) fn start(&self) -> Start {
        self.start
    }
}

/// A transfer that took a job to make. It may take long to free, so its changes are dropped on another thread.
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

impl feed::Offer for Offer {
    fn heads(&self) -> Heads {
        Heads {
            stable: self.stable.as_ref().map(|stable| stable.signed.position),
            candidate: self.candidate.as_ref().map(|candidate| candidate.version.signed.position),
        }
    }

    fn erased_below(&self) -> Version {
        self.erased_below
    }
}

impl Offer {
    pub(super) fn new(log: &Committed, signer: &Signer, revision: u32) -> Self {
        let Committed { channel, head, history, .. } = log;
        let record = &head.record;
        let sign = |position, edition: &Arc<Edition>| SignedEdition {
            signed: SignedPosition::sign(signer.keys(), channel, position, record.is_deleted()),
            edition: Arc::clone(edition),
        };
        let stable = (!head.version().is_zero()).then(|| sign(record.stable(), head.stable()));
        let candidate = record.live_rollout().map(|rollout| {
            let version = sign(record.position, &head.newest);
            Box::new(OfferedCandidate { version, admission: rollout.admission() })
        });
        let two_versions_earlier = history.summaries().nth_back(2);
        let is_a_return = candidate.is_none()
            && two_versions_earlier.is_some_and(|earlier| earlier.position.digest == record.position.digest);
        Self {
            revision,
            epoch: signer.epoch(),
            channel: channel.clone(),
            stable,
            candidate,
            public: record.public,
            deleted: record.is_deleted(),
            erased_below: record.fresh_start(),
            // A recovery that keeps the fleet's content undoes a range in which the fleet's own versions lie too.
            rolled_back: history.rolled_back(record.kept_fleet_at),
            // On a public channel, zero means that the sender is of release 0.2.0 and cannot tell. So say at least 1.
            settings_at: record.settings_changed_at.0.max(u64::from(record.public)),
            safeguards: Safeguards::sign(channel, record, signer).as_deref().map(Box::from),
            is_a_return,
        }
    }

    /// Frees what only a transfer needs. The offer must never be sent again.
    pub(super) fn drop_signatures(&mut self) {
        self.safeguards = None;
        if let Some(stable) = &mut self.stable {
            stable.signed = SignedPosition::unsigned(stable.signed.position);
        }
    }

    pub(super) fn revision(&self) -> u32 {
        self.revision
    }

    pub(super) fn is_signed_by(&self, signer: &Signer) -> bool {
        self.epoch == signer.epoch()
    }

    /// This offer's stable content as the base for `start`, if that is where `start` is.
    pub(super) fn stable_as_base(&self, start: Start) -> Option<Base> {
        let stable = self.stable.as_ref().filter(|_| start.base == self.heads().stable)?;
        Some(Base { start, edition: Arc::clone(&stable.edition), has_churn: true })
    }

    /// The transfer, if it is so small that making it here is quicker than handing it to a job.
    pub(super) fn light_transfer_from(&self, base: &Base) -> Option<Transfer> {
        if !self.has_few_changes_from(base) {
            return None;
        }
        let transfer = self.transfer(base, |old, new| old.diff(new).into());
        let needs_packing = |changes: &Changes| changes.listed().is_some_and(Changes::are_worth_packing);
        let is_large = needs_packing(&transfer.changes)
            || transfer.candidate.as_ref().is_some_and(|candidate| needs_packing(&candidate.changes));
        (!is_large).then_some(transfer)
    }

    /// The transfer, with large changes packed. This is work for a job.
    pub(super) fn transfer_from(&self, base: &Base, packer: &Packer) -> MadeTransfer {
        let is_a_return = self.is_a_return && base.start.base.is_some();
        let pack = |old: &Manifest, content: &Manifest| {
            packer.between(&self.channel, old, Target { content, is_a_return })
        };
        MadeTransfer(self.transfer(base, pack))
    }

    fn has_few_changes_from(&self, base: &Base) -> bool {
        let Some(stable) = &self.stable else { return true };
        let stable_keys = if base.has_churn {
            stable.edition.churn.saturating_sub(base.edition.churn)
        } else {
            (base.edition.content.len() + stable.edition.content.len()) as u64
        };
        let candidate_keys =
            self.unsent_candidate(base).map_or(0, |unsent| unsent.churn - stable.edition.churn);
        stable_keys + candidate_keys <= LIGHT_KEYS
    }

    /// The candidate's edition, if there is one and a relay at `base` lacks it.
    fn unsent_candidate(&self, base: &Base) -> Option<&Edition> {
        let candidate = &self.candidate.as_ref()?.version;
        base.start.lacks_candidate(candidate.signed.position).then_some(&*candidate.edition)
    }

    /// `diff` gives the changes from its first content to its second.
    fn transfer(&self, base: &Base, diff: impl Fn(&Manifest, &Manifest) -> Changes) -> Transfer {
        let mut transfer = Transfer {
            channel: self.channel.clone(),
            from: base.start.base_version(),
            stable: None,
            changes: Changes::default(),
            candidate: None,
            public: self.public,
            deleted: self.deleted,
            erased_below: self.erased_below,
            rolled_back: self.rolled_back.clone(),
            settings_at: self.settings_at,
            safeguards: self.safeguards.clone().map(Bytes::from),
        };
        let Some(stable) = &self.stable else { return transfer };
        if let Some(candidate) = &self.candidate {
            let changes =
                self.unsent_candidate(base).map(|unsent| diff(&stable.edition.content, &unsent.content));
            transfer.candidate = Some(Candidate {
                position: candidate.version.signed.clone(),
                changes: changes.unwrap_or_default(),
                admission: candidate.admission.clone(),
            });
        }
        transfer.stable = Some(stable.signed.clone());
        transfer.changes = diff(&base.edition.content, &stable.edition.content);
        transfer
    }
}
