//! What a relay holds of one channel at one moment.

use std::sync::Arc;

use deltafan_core::{
    Admission, Change, Changes, ChannelName, Content, Position, SignedPosition, UpdateKey, Version,
};
use deltafan_link::{Follow, Transfer};

use crate::reclaim;

/// No more than one message of the link could hold unpacked.
pub(super) const MAX_UNPACKED_BYTES: usize = u32::MAX as usize;

/// One version of a channel, with its content.
#[derive(Debug)]
pub struct Edition {
    pub channel: ChannelName,
    /// Without signatures if it came from a lookup, and so serves only as the start of a delta.
    pub signed: SignedPosition,
    pub content: Content,
    /// This empty version deleted the channel.
    pub deleted: bool,
    /// How it was reached, which tells the size of the commonest delta without computing it.
    pub(crate) step: Step,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Step {
    pub(crate) from: Version,
    pub(crate) size_bytes: usize,
}

impl Edition {
    /// An edition with no known predecessor.
    pub fn new(channel: ChannelName, signed: SignedPosition, content: Content, deleted: bool) -> Self {
        let step = Step { from: Version::ZERO, size_bytes: content.size_bytes() };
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
        if !self.signed.is_vouched_for(&self.channel, keys) {
            return Err(BadTransfer::Unsigned(self.version()));
        }
        Ok(())
    }
}

impl Drop for Edition {
    fn drop(&mut self) {
        if self.content.size_bytes() >= reclaim::LARGE_BYTES {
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
    /// Versions below this belong to a channel that was deleted.
    pub erased_below: Version,
    /// Newest first, each with the bytes that it alone keeps alive.
    history: Vec<(Arc<Edition>, usize)>,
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
            history: Vec::new(),
        }
    }

    /// The version that everyone may have.
    pub fn stable_version(&self) -> Version {
        self.stable.as_ref().map_or(Version::ZERO, |stable| stable.version())
    }

    /// The highest version held, rolling out or not.
    pub fn newest_version(&self) -> Version {
        self.heads().last().map_or(Version::ZERO, |edition| edition.version())
    }

    /// The edition of `version`, if it is still held.
    pub fn find(&self, version: Version) -> Option<&Arc<Edition>> {
        let past = self.history.iter().map(|(edition, _)| edition);
        self.heads().chain(past).find(|edition| edition.version() == version)
    }

    fn heads(&self) -> impl Iterator<Item = &Arc<Edition>> {
        self.stable.iter().chain(&self.candidate)
    }

    pub(super) fn follow(&self, confirms: bool) -> Follow {
        let [stable, candidate] =
            [&self.stable, &self.candidate].map(|held| Some(held.as_ref()?.signed.clone()));
        Follow { channel: self.channel.clone(), confirms, stable, candidate, snapshot: false, token: None }
    }

    /// The record after `transfer`, if every digest and signature in it is right.
    pub(super) fn after(
        &self,
        transfer: Transfer,
        keys: &[UpdateKey],
        limits: HistoryLimits,
    ) -> Result<Self, BadTransfer> {
        let mut next = Self::empty(self.channel.clone());
        (next.public, next.erased_below) = (transfer.public, transfer.erased_below);
        if let Some(signed) = transfer.stable {
            let base = self.find(transfer.from);
            if base.is_none() && !transfer.from.is_zero() {
                return Err(BadTransfer::UnknownBase(transfer.from));
            }
            next.stable = Some(self.edition(base, transfer.changes, signed, transfer.deleted, keys)?);
        }
        if let Some(candidate) = transfer.candidate {
            let base = next.stable.as_ref();
            next.candidate = Some(self.edition(base, candidate.changes, candidate.position, false, keys)?);
            next.admission = Some(candidate.admission);
        }
        self.check_leads_to(&next)?;
        next.history = self.history_behind(&next, limits);
        Ok(next)
    }

    fn edition(
        &self,
        base: Option<&Arc<Edition>>,
        changes: Changes,
        signed: SignedPosition,
        deleted: bool,
        keys: &[UpdateKey],
    ) -> Result<Arc<Edition>, BadTransfer> {
        let (content, step) = match self.heads().find(|held| held.position() == signed.position) {
            Some(held) if held.signed == signed => return Ok(Arc::clone(held)),
            Some(held) => (held.content.clone(), held.step),
            None => {
                let (from, base) =
                    base.map(|base| (base.version(), base.content.clone())).unwrap_or_default();
                let changes = changes.unpack(&base, MAX_UNPACKED_BYTES);
                let changes = changes.map_err(|_| BadTransfer::BadPack(signed.position.version))?;
                let step = Step { from, size_bytes: changes.iter().map(Change::size_bytes).sum() };
                (base.apply(changes), step)
            }
        };
        let edition = Edition { channel: self.channel.clone(), signed, content, deleted, step };
        edition.check(keys).map(|()| Arc::new(edition))
    }

    pub(super) fn check_leads_to(&self, next: &Self) -> Result<(), BadTransfer> {
        let replaced = |held: &Arc<Edition>| {
            next.heads().any(|new| new.version() == held.version() && new.position() != held.position())
        };
        let goes_back = next.stable_version() < self.stable_version()
            || next.newest_version() < self.newest_version()
            || self.heads().any(replaced);
        if goes_back { Err(BadTransfer::GoesBack(self.newest_version())) } else { Ok(()) }
    }

    fn history_behind(&self, next: &Self, limits: HistoryLimits) -> Vec<(Arc<Edition>, usize)> {
        let Some(stable) = &next.stable else { return Vec::new() };
        let replaced_bytes = |old: &Edition| {
            let shared = stable.content.size_bytes().saturating_sub(stable.step.size_bytes);
            old.content.size_bytes().saturating_sub(shared)
        };
        let retired = [&self.candidate, &self.stable].into_iter().flatten();
        let retired = retired.filter(|old| old.version() < stable.version());
        let mut total_bytes = 0;
        retired
            .map(|old| (Arc::clone(old), replaced_bytes(old)))
            .chain(self.history.iter().cloned())
            .take(limits.versions)
            .take_while(|(old, size_bytes)| {
                total_bytes += size_bytes;
                total_bytes <= limits.size_bytes && old.version() >= next.erased_below
            })
            .collect()
    }
}
