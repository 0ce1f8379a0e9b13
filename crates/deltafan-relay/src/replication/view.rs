//! What a relay holds of one channel at one moment.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use deltafan_blobs::Haul;
use deltafan_core::{
    Admission, Change, Changes, ChannelName, EdgeId, Labels, Manifest, Position, Region, SignedPosition,
    UpdateKey, Value, Version,
    pack::{Receiver, Unapplied, Want, block::BlockName},
};
use deltafan_link::{
    Follow, Transfer,
    feed::{Heads, Offer},
};

use crate::reclaim;

/// No more than one message of the link could hold unpacked.
pub(super) const MAX_UNPACKED_BYTES: usize = u32::MAX as usize;

/// Far more than a center sends. The relay cannot check them, so this keeps a parent from filling its memory.
const MAX_SAFEGUARDS_BYTES: usize = 16 << 10;

/// One version of a channel, with its content.
#[derive(Debug)]
pub struct Edition {
    pub channel: ChannelName,
    /// Without signatures if it came from a lookup, and so serves only as the start of a delta.
    pub signed: SignedPosition,
    pub content: Manifest,
    /// This empty version deleted the channel.
    pub deleted: bool,
    /// How it was reached, which tells the size of the commonest delta without computing it.
    pub(crate) step: Step,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Step {
    pub(crate) from: Version,
    pub(crate) size: Size,
    /// It leads back to content that the relay, and so most edges, held a moment ago.
    pub(crate) is_a_return: bool,
    /// The small patches by which its blobs came, to be pushed to the edges as they are.
    pub(crate) patches: Box<[(BlockName, Bytes)]>,
}

/// The bytes of some keys and values, without their blobs and with them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Size {
    pub(crate) memory_bytes: usize,
    pub(crate) total_bytes: u64,
}

impl Size {
    pub(crate) fn of_all<'a>(contents: impl IntoIterator<Item = &'a Manifest>) -> Self {
        contents.into_iter().fold(Self::default(), |sum, content| Self {
            memory_bytes: sum.memory_bytes + content.memory_bytes(),
            total_bytes: sum.total_bytes + content.total_bytes(),
        })
    }

    /// At least the size of the difference.
    pub(crate) fn between(from: Option<&Edition>, to: &Edition) -> Self {
        match from {
            Some(from) if from.version() == to.version() => Self::default(),
            Some(from) if from.version() == to.step.from => to.step.size,
            from => Self::of_all(from.into_iter().chain([to]).map(|edition| &edition.content)),
        }
    }

    fn of_changes(changes: &[Change<Value>]) -> Self {
        let memory_bytes = changes.iter().map(Change::memory_bytes).sum();
        let blob_bytes: u64 = changes.iter().filter_map(Change::blob).map(|blob| blob.bytes).sum();
        Self { memory_bytes, total_bytes: memory_bytes as u64 + blob_bytes }
    }
}

impl Edition {
    /// An edition with no known predecessor.
    pub fn new(channel: ChannelName, signed: SignedPosition, content: Manifest, deleted: bool) -> Self {
        let step = Step { size: Size::of_all([&content]), ..Step::default() };
        Self { channel, signed, content, deleted, step }
    }

    /// Its version and digest.
    pub fn position(&self) -> Position {
        self.signed.position
    }

    /// Its version.
    pub fn version(&self) -> Version {
        self.signed.position.version
    }

    /// Whether the content has the digest, and a trusted key signed it.
    pub fn check(&self, keys: &[UpdateKey]) -> Result<(), BadTransfer> {
        if self.content.digest() != self.position().digest {
            return Err(BadTransfer::WrongDigest(self.version()));
        }
        // An older cache has no second signature for an empty version, and edges then keep what they have.
        let is_borne_out = self.signed.empty_signatures.is_empty()
            || self.signed.bears_out(&self.channel, self.deleted, keys);
        if !self.signed.is_vouched_for(&self.channel, keys) || !is_borne_out {
            return Err(BadTransfer::Unsigned(self.version()));
        }
        Ok(())
    }
}

impl Drop for Edition {
    fn drop(&mut self) {
        if self.content.memory_bytes() >= reclaim::LARGE_BYTES {
            reclaim::drop_elsewhere(std::mem::take(&mut self.content));
        }
    }
}

/// Why a transfer was not taken. The relay keeps what it had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadTransfer {
    #[error("it starts from version {0}, which this relay does not hold")]
    UnknownBase(Version),
    #[error("the content of version {0} does not have its digest")]
    WrongDigest(Version),
    #[error(
        "the pack of version {0} is damaged or too large, or patches a value that this relay does not hold"
    )]
    BadPack(Version),
    #[error("no key of the center signed version {0}")]
    Unsigned(Version),
    #[error("it would take back or replace version {0}; was the center restored from a backup?")]
    GoesBack(Version),
}

/// Why a transfer gave no new record.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Untaken {
    Bad(BadTransfer),
    Lacks(Vec<Want>),
}

impl From<BadTransfer> for Untaken {
    fn from(cause: BadTransfer) -> Self {
        Self::Bad(cause)
    }
}

/// How much of a channel's past a relay keeps in memory. The center is asked for the rest.
#[derive(Clone, Copy, Debug)]
pub struct HistoryLimits {
    pub versions: usize,
    pub size_bytes: usize,
}

/// A channel's record. It never changes: a transfer makes a new one.
#[derive(Clone, Debug)]
pub struct ChannelView {
    pub channel: ChannelName,
    /// What everyone may have; `None` where the center says that nothing is published.
    pub stable: Option<Arc<Edition>>,
    /// The version that is rolling out.
    pub candidate: Option<Arc<Edition>>,
    /// Who may be sent the candidate. `None` until the center has said so on the present link,
    /// since a relay that was cut off cannot know that the rollout still stands.
    pub admission: Option<Admission>,
    pub public: bool,
    /// Versions below this were erased, or belong to a channel that was deleted.
    pub erased_below: Version,
    /// See [`Transfer::settings_at`].
    pub settings_at: u64,
    /// See [`Transfer::safeguards`].
    pub safeguards: Option<Bytes>,
    /// When its transfer was taken. `None` if it is from the disk.
    pub taken_at: Option<Instant>,
    /// Newest first, each with the bytes that it alone keeps alive.
    history: Vec<(Arc<Edition>, u64)>,
}

/// A parent offers its children the record that it holds itself.
impl Offer for ChannelView {
    fn heads(&self) -> Heads {
        Heads {
            stable: self.stable.as_ref().map(|stable| stable.position()),
            candidate: self.candidate.as_ref().map(|candidate| candidate.position()),
        }
    }

    fn erased_below(&self) -> Version {
        self.erased_below
    }
}

impl ChannelView {
    /// A channel with nothing published.
    pub fn empty(channel: ChannelName) -> Self {
        Self {
            channel,
            stable: None,
            candidate: None,
            admission: None,
            public: false,
            erased_below: Version::ZERO,
            settings_at: 0,
            safeguards: None,
            taken_at: None,
            history: Vec::new(),
        }
    }

    /// The version that everyone may have.
    pub fn stable_version(&self) -> Version {
        self.stable.as_ref().map_or(Version::ZERO, |stable| stable.version())
    }

    /// The newest edition that an edge may have, or without an id, an observer.
    pub(crate) fn served_to(
        &self,
        edge: Option<&EdgeId>,
        labels: &Labels,
        region: &Region,
    ) -> Option<&Arc<Edition>> {
        if let (Some(candidate), Some(admission), Some(edge)) = (&self.candidate, &self.admission, edge)
            && admission.admits(&self.channel, candidate.version(), edge, labels, region)
        {
            return Some(candidate);
        }
        self.stable.as_ref()
    }

    /// The highest version held, rolling out or not.
    pub fn newest_version(&self) -> Version {
        self.head_editions().last().map_or(Version::ZERO, |edition| edition.version())
    }

    /// The edition of `version`, if it is still held.
    pub fn find(&self, version: Version) -> Option<&Arc<Edition>> {
        self.editions().find(|edition| edition.version() == version)
    }

    /// Every content that the relay holds of the channel.
    pub fn contents(&self) -> impl Iterator<Item = &Manifest> {
        self.editions().map(|edition| &edition.content)
    }

    fn editions(&self) -> impl Iterator<Item = &Arc<Edition>> {
        self.head_editions().chain(self.history.iter().map(|(edition, _)| edition))
    }

    fn head_editions(&self) -> impl Iterator<Item = &Arc<Edition>> {
        self.stable.iter().chain(&self.candidate)
    }

    pub(super) fn follow(&self, confirms: bool) -> Follow {
        let [stable, candidate] =
            [&self.stable, &self.candidate].map(|held| Some(held.as_ref()?.signed.clone()));
        let safeguards = if confirms { None } else { self.safeguards.clone() };
        Follow {
            channel: self.channel.clone(),
            confirms,
            stable,
            candidate,
            snapshot: false,
            token: None,
            safeguards,
        }
    }

    /// The record after `transfer`, if every digest and signature in it is right, and every blob is at hand.
    pub(super) fn after(
        &self,
        transfer: &Transfer,
        haul: &Haul,
        keys: &[UpdateKey],
        limits: HistoryLimits,
    ) -> Result<Self, Untaken> {
        let mut next = Self::empty(self.channel.clone());
        next.erased_below = transfer.erased_below;
        next.public = transfer.public;
        next.settings_at = transfer.settings_at;
        next.safeguards = transfer.safeguards.clone().filter(|signed| signed.len() <= MAX_SAFEGUARDS_BYTES);
        if let Some(signed) = &transfer.stable {
            let base = self.find(transfer.from);
            if base.is_none() && !transfer.from.is_zero() {
                return Err(BadTransfer::UnknownBase(transfer.from).into());
            }
            next.stable =
                Some(self.edition(base, (&transfer.changes, haul), signed, transfer.deleted, keys)?);
        }
        if let Some(candidate) = &transfer.candidate {
            let base = next.stable.as_ref();
            next.candidate =
                Some(self.edition(base, (&candidate.changes, haul), &candidate.position, false, keys)?);
            next.admission = Some(candidate.admission.clone());
        }
        self.check_leads_to(&next)?;
        next.history = self.history_behind(&next, limits);
        Ok(next)
    }

    fn edition(
        &self,
        base: Option<&Arc<Edition>>,
        changes: (&Changes, &Haul),
        signed: &SignedPosition,
        deleted: bool,
        keys: &[UpdateKey],
    ) -> Result<Arc<Edition>, Untaken> {
        let same = self.head_editions().find(|held| held.position() == signed.position);
        if let Some(same) = same.filter(|same| same.signed == *signed && same.deleted == deleted) {
            return Ok(Arc::clone(same));
        }
        if !signed.is_vouched_for(&self.channel, keys) || !signed.bears_out(&self.channel, deleted, keys) {
            return Err(BadTransfer::Unsigned(signed.position.version).into());
        }
        let (content, step) = match same {
            Some(same) => (same.content.clone(), same.step.clone()),
            None => self.step(base, changes, signed.position)?,
        };
        Ok(Arc::new(Edition {
            channel: self.channel.clone(),
            signed: signed.clone(),
            content,
            deleted,
            step,
        }))
    }

    fn step(
        &self,
        base: Option<&Arc<Edition>>,
        (changes, haul): (&Changes, &Haul),
        Position { version, digest }: Position,
    ) -> Result<(Manifest, Step), Untaken> {
        let (from, base) = base.map(|base| (base.version(), base.content.clone())).unwrap_or_default();
        let editions = self.head_editions().chain(self.history.first().map(|(previous, _)| previous));
        let held: Vec<_> = editions.map(|edition| &edition.content).collect();
        let receiver =
            Receiver { base: &base, held: &held, fetched: &haul.values, max_bytes: MAX_UNPACKED_BYTES };
        let content = changes.apply(&receiver, digest).map_err(|fault| match fault {
            Unapplied::Bad(_) => BadTransfer::BadPack(version).into(),
            Unapplied::WrongDigest => BadTransfer::WrongDigest(version).into(),
            Unapplied::Lacks(wants) => Untaken::Lacks(wants),
        })?;
        let size = match changes.listed() {
            Some(changes) => Size::of_changes(changes),
            None if base.is_empty() => Size::of_all([&content]),
            None => Size::of_changes(&base.diff(&content)),
        };
        let is_a_return = held.iter().any(|held| held.digest() == digest);
        Ok((content, Step { from, size, is_a_return, patches: haul.patches.as_slice().into() }))
    }

    /// Stays private if `held` was closed later than these settings were made. A change of settings makes no version,
    /// so a parent that is behind may have the same version and older settings.
    pub(super) fn keep_later_closing_of(&mut self, held: &Self) {
        let cannot_tell = self.public && self.settings_at == 0;
        if !held.public && self.settings_at < held.settings_at && !cannot_tell {
            self.public = false;
            self.settings_at = held.settings_at;
            self.safeguards.clone_from(&held.safeguards);
        }
    }

    pub(super) fn check_leads_to(&self, next: &Self) -> Result<(), BadTransfer> {
        let replaced = |held: &Arc<Edition>| {
            next.head_editions()
                .any(|new| new.version() == held.version() && new.position() != held.position())
        };
        let goes_back = next.stable_version() < self.stable_version()
            || next.newest_version() < self.newest_version()
            || self.head_editions().any(replaced);
        if goes_back { Err(BadTransfer::GoesBack(self.newest_version())) } else { Ok(()) }
    }

    fn history_behind(&self, next: &Self, limits: HistoryLimits) -> Vec<(Arc<Edition>, u64)> {
        let Some(stable) = &next.stable else { return Vec::new() };
        let replaced_bytes = |old: &Edition| {
            let shared = stable.content.total_bytes().saturating_sub(stable.step.size.total_bytes);
            old.content.total_bytes().saturating_sub(shared)
        };
        let retired = [&self.candidate, &self.stable].into_iter().flatten();
        let retired = retired.filter(|old| old.version() < stable.version());
        let (mut total_bytes, mut is_newest) = (0, true);
        retired
            .map(|old| (Arc::clone(old), replaced_bytes(old)))
            .chain(self.history.iter().cloned())
            .take(limits.versions)
            .take_while(|(old, size_bytes)| {
                // The blobs of the version before stay whatever their size, so that a rollback needs no download.
                let is_spared = std::mem::take(&mut is_newest) && old.content.has_blobs();
                total_bytes += size_bytes;
                (is_spared || total_bytes <= limits.size_bytes as u64) && old.version() >= next.erased_below
            })
            .collect()
    }
}
