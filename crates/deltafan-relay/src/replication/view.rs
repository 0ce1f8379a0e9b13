//! What a relay holds of one channel at one moment.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use deltafan_blobs::FetchedBlobs;
use deltafan_core::{
    Admission, Changes, ChannelName, EdgeId, Labels, Manifest, Position, Region, RolledBack, SignedPosition,
    UpdateKey, Version,
    pack::{Receiver, Unapplied},
};
use deltafan_link::{
    Follow, Transfer,
    feed::{Heads, Offer},
};

use super::{
    bad_transfer::{BadTransfer, Untaken},
    edition::{Edition, Size, Step},
};

/// A pack may unpack to no more than one message of the link could hold.
pub(super) const MAX_UNPACKED_BYTES: usize = u32::MAX as usize;

/// This is far more than a center sends. The relay cannot check safeguards, so it needs a bound to keep a parent from
/// filling its memory.
const MAX_SAFEGUARDS_BYTES: usize = 16 << 10;

/// How much of a channel's history a relay keeps in memory. The center is asked for the rest.
#[derive(Clone, Copy, Debug)]
pub struct HistoryLimits {
    pub versions: usize,
    pub size_bytes: usize,
}

/// An earlier version that the relay keeps.
#[derive(Clone, Debug)]
struct Retired {
    edition: Arc<Edition>,
    /// The bytes that only this edition keeps alive.
    own_bytes: u64,
}

/// The stable version or the candidate, as a transfer gives it.
struct Incoming<'a> {
    signed: &'a SignedPosition,
    deleted: bool,
    rolled_back: &'a RolledBack,
    /// The edition that `changes` apply to. `None` for a snapshot.
    base: Option<&'a Arc<Edition>>,
    changes: &'a Changes,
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
    pub safeguards: Option<Box<[u8]>>,
    /// When its transfer was taken. `None` if it is from the disk.
    pub taken_at: Option<Instant>,
    /// Newest first.
    history: Vec<Retired>,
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

    /// The versions that the newest rollbacks undid.
    pub(crate) fn rolled_back(&self) -> RolledBack {
        self.stable.as_ref().map(|stable| stable.rolled_back.clone()).unwrap_or_default()
    }

    /// The newest edition that this edge may have. An observer has no id, and gets the stable version.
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
        self.head_editions().chain(self.history.iter().map(|retired| &retired.edition))
    }

    /// The stable edition and then the candidate, where they exist.
    fn head_editions(&self) -> impl Iterator<Item = &Arc<Edition>> {
        self.stable.iter().chain(&self.candidate)
    }

    /// The message that confirms the transfer which gave this record.
    pub(super) fn confirmation(&self) -> Follow {
        Follow {
            channel: self.channel.clone(),
            confirms: true,
            stable: self.stable.as_ref().map(|stable| stable.signed.clone()),
            candidate: self.candidate.as_ref().map(|candidate| candidate.signed.clone()),
            snapshot: false,
            token: None,
            safeguards: None,
        }
    }

    /// The message that starts following the channel from this record.
    pub(super) fn follow(&self) -> Follow {
        Follow {
            confirms: false,
            safeguards: self.safeguards.clone().map(Bytes::from),
            ..self.confirmation()
        }
    }

    /// The record after `transfer`, if every digest and signature in it is right, and every blob is at hand.
    pub(super) fn after(
        &self,
        transfer: &Transfer,
        fetched_blobs: &FetchedBlobs,
        keys: &[UpdateKey],
        limits: HistoryLimits,
    ) -> Result<Self, Untaken> {
        let mut next = Self::empty(self.channel.clone());
        next.erased_below = transfer.erased_below;
        next.public = transfer.public;
        next.settings_at = transfer.settings_at;
        let safeguards = transfer.safeguards.as_deref().filter(|signed| signed.len() <= MAX_SAFEGUARDS_BYTES);
        next.safeguards = safeguards.map(Box::from);
        if let Some(signed) = &transfer.stable {
            let base = self.find(transfer.from);
            if base.is_none() && !transfer.from.is_zero() {
                return Err(BadTransfer::UnknownBase(transfer.from).into());
            }
            let incoming = Incoming {
                signed,
                deleted: transfer.deleted,
                rolled_back: &transfer.rolled_back,
                base,
                changes: &transfer.changes,
            };
            next.stable = Some(self.edition(&incoming, fetched_blobs, keys)?);
        }
        if let Some(candidate) = &transfer.candidate {
            let incoming = Incoming {
                signed: &candidate.position,
                deleted: false,
                rolled_back: &transfer.rolled_back,
                base: next.stable.as_ref(),
                changes: &candidate.changes,
            };
            next.candidate = Some(self.edition(&incoming, fetched_blobs, keys)?);
            next.admission = Some(candidate.admission.clone());
        }
        self.check_leads_to(&next)?;
        next.history = self.history_behind(&next, limits);
        Ok(next)
    }

    /// Checks the signatures of an incoming version and makes its edition. Content that the relay holds is reused.
    fn edition(
        &self,
        incoming: &Incoming,
        fetched_blobs: &FetchedBlobs,
        keys: &[UpdateKey],
    ) -> Result<Arc<Edition>, Untaken> {
        let &Incoming { signed, deleted, .. } = incoming;
        let same = self.head_editions().find(|held| held.position() == signed.position);
        if let Some(same) = same.filter(|same| same.signed == *signed && same.deleted == deleted) {
            return Ok(Arc::clone(same));
        }
        if !signed.is_vouched_for(&self.channel, keys) || !signed.bears_out(&self.channel, deleted, keys) {
            return Err(BadTransfer::Unsigned(signed.position.version).into());
        }
        let (content, step) = match same {
            Some(same) => (same.content.clone(), same.step.clone()),
            None => self.apply(incoming, fetched_blobs)?,
        };
        Ok(Arc::new(Edition {
            channel: self.channel.clone(),
            signed: signed.clone(),
            content,
            deleted,
            rolled_back: incoming.rolled_back.clone(),
            step,
        }))
    }

    /// Applies the incoming changes, and checks the digest of the result.
    fn apply(&self, incoming: &Incoming, fetched_blobs: &FetchedBlobs) -> Result<(Manifest, Step), Untaken> {
        let changes = incoming.changes;
        let Position { version, digest } = incoming.signed.position;
        let from = incoming.base.map_or(Version::ZERO, |base| base.version());
        let base = incoming.base.map(|base| base.content.clone()).unwrap_or_default();
        let editions = self.head_editions().chain(self.history.first().map(|previous| &previous.edition));
        let held: Vec<_> = editions.map(|edition| &edition.content).collect();
        let receiver = Receiver {
            base: &base,
            held: &held,
            fetched: &fetched_blobs.values,
            max_bytes: MAX_UNPACKED_BYTES,
        };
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
        Ok((content, Step { from, size, is_a_return, patches: fetched_blobs.patches.as_slice().into() }))
    }

    /// Keeps the channel private if `held` was made private after this record's settings were made.
    ///
    /// A change of settings makes no version, so a parent that is behind may have the same version and older settings.
    pub(super) fn keep_later_closing_of(&mut self, held: &Self) {
        // A sender of release 0.2.0 does not say when the settings were made.
        let cannot_tell = self.public && self.settings_at == 0;
        if !held.public && self.settings_at < held.settings_at && !cannot_tell {
            self.public = false;
            self.settings_at = held.settings_at;
            self.safeguards.clone_from(&held.safeguards);
        }
    }

    /// Checks that `next` neither goes back nor gives one of this record's versions other content.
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

    /// The history for `next`: this record's editions that `next` replaces, and then its history, within `limits`.
    fn history_behind(&self, next: &Self, limits: HistoryLimits) -> Vec<Retired> {
        let Some(stable) = &next.stable else { return Vec::new() };
        let unchanged_bytes = stable.content.total_bytes().saturating_sub(stable.step.size.total_bytes);
        let replaced =
            self.candidate.iter().chain(&self.stable).filter(|old| old.version() < stable.version());
        let newly_retired = replaced.map(|old| Retired {
            edition: Arc::clone(old),
            own_bytes: old.content.total_bytes().saturating_sub(unchanged_bytes),
        });
        let mut history = Vec::new();
        let mut total_bytes = 0;
        for retired in newly_retired.chain(self.history.iter().cloned()).take(limits.versions) {
            total_bytes += retired.own_bytes;
            // The newest one stays if it has blobs, whatever their size, so that a rollback needs no download.
            let is_spared = history.is_empty() && retired.edition.content.has_blobs();
            let fits = is_spared || total_bytes <= limits.size_bytes as u64;
            if !fits || retired.edition.version() < next.erased_below {
                break;
            }
            history.push(retired);
        }
        history
    }
}
