//! What protects a channel, and how it outlasts a restore.
//!
//! Every transfer carries the channel's safeguards under the center's signature, and each relay gives them back when it
//! joins. A restore *locks* every channel, because its settings may have changed since the backup. The newest
//! safeguards that come back unlock it, and so does an admin.

use std::sync::Arc;

use bytes::Bytes;
use deltafan_api::{Plan, RolloutState};
use deltafan_core::{ChannelName, Version, is_default};
use serde::{Deserialize, Serialize};

use super::state::Record;
use crate::machine::delivering::relays::Relays;
use crate::machine::publishing::signer::Signer;
use crate::machine::running::time::WallMs;
use crate::rows;

/// A locked channel is private and secret. This remembers what it was before.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lock {
    was_public: bool,
    was_secret: bool,
}

/// A channel's settings and erasures, which its content does not show. Fields at their defaults are not sent.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Safeguards {
    /// When the settings last changed.
    #[serde(skip_serializing_if = "is_default")]
    changed_at: WallMs,
    #[serde(skip_serializing_if = "is_default")]
    public: bool,
    #[serde(skip_serializing_if = "is_default")]
    secret: bool,
    #[serde(skip_serializing_if = "is_default")]
    size_guard: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    policy: Option<Arc<Plan>>,
    #[serde(skip_serializing_if = "is_default")]
    enforces_policy: bool,
    #[serde(skip_serializing_if = "is_default")]
    validates: bool,
    #[serde(skip_serializing_if = "is_default")]
    deleted: bool,
    /// The newest version at the time.
    pub(super) newest: Version,
    /// Whether only some edges could have that version.
    #[serde(skip_serializing_if = "is_default")]
    rolling_out: bool,
    /// The versions below this were erased.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) kept_from: Version,
    /// Whether most relays are back, so that public settings can be trusted. A single relay may have been cut off when
    /// the channel was made private.
    #[serde(skip)]
    may_open: bool,
}

impl Safeguards {
    /// What relays are to keep. A locked channel gives `None`: its settings are a guess, and relays would return
    /// them as if they were known.
    pub(crate) fn sign(channel: &ChannelName, record: &Record, signer: &Signer) -> Option<Bytes> {
        if record.lock.is_some() {
            return None;
        }
        let safeguards = Self {
            changed_at: record.settings_changed_at,
            public: record.public,
            secret: record.secret,
            size_guard: record.size_guard,
            policy: record.policy.clone(),
            enforces_policy: record.enforces_policy,
            validates: record.validates,
            deleted: record.is_deleted(),
            newest: record.position.version,
            rolling_out: record.live_rollout().is_some(),
            kept_from: record.oldest_kept(),
            may_open: false,
        };
        Some(signer.seal(channel, &rows::encode(&safeguards)))
    }

    /// What [`Self::sign`] gave for this channel. `None` for any other bytes.
    pub(crate) fn read(channel: &ChannelName, signed: &[u8], signer: &Signer) -> Option<Self> {
        rows::decode(signer.unseal(channel, signed)?).ok()
    }

    /// Lets public settings lift a lock, while most relays are back.
    pub(super) fn review_opening(&mut self, relays: &Relays) {
        self.may_open = self.public && relays.are_most_back();
    }

    fn must_wait_for_relays(&self) -> bool {
        self.public && !self.may_open
    }

    /// Adds what one relay knows to what others have said.
    pub(super) fn merge_into(self, known: &mut Option<Box<Self>>) {
        let merged = match known.take() {
            Some(earlier) => earlier.merge(self),
            None => self,
        };
        *known = Some(Box::new(merged));
    }

    /// The latest of what two relays know.
    fn merge(self, other: Self) -> Self {
        let kept_from = self.kept_from.max(other.kept_from);
        // Of two copies with the same version, the one in which its rollout has finished is the later.
        let progress = |copy: &Self| (copy.newest, !copy.rolling_out);
        let furthest = if progress(&other) > progress(&self) { &other } else { &self };
        let newest = furthest.newest;
        let rolling_out = furthest.rolling_out;
        // The newer settings win. Of two with the same time, the stricter do.
        let rank = |copy: &Self| (copy.changed_at, !copy.public, copy.secret);
        let settings = if rank(&other) > rank(&self) { other } else { self };
        Self { newest, rolling_out, kept_from, ..settings }
    }

    /// Whether `record` should take these settings.
    pub(super) fn has_settings_for(&self, record: &Record) -> bool {
        let can_unlock = record.lock.is_some() && !self.must_wait_for_relays();
        // After the clock has gone back, a lost change and a new one can have the same time.
        let is_stricter = self.secret && !record.secret;
        let wins_a_tie = can_unlock || is_stricter;
        self.changed_at > record.settings_changed_at
            || (wins_a_tie && self.changed_at == record.settings_changed_at)
    }

    /// Whether the rollout that `record` still has under way went on to reach everyone.
    pub(crate) fn finishes_rollout_of(&self, record: &Record) -> bool {
        !self.rolling_out && record.live_rollout().is_some_and(|rollout| rollout.version() == self.newest)
    }

    /// For a recovery that keeps the fleet's content. That content must not get more readers than these safeguards gave
    /// it, even if `record` has newer settings.
    pub(super) fn narrow_readers_of(&self, record: &mut Record, now: WallMs) {
        if let Some(lock) = record.lock.as_mut().filter(|_| !self.public) {
            lock.was_public = false;
            lock.was_secret |= self.secret;
            // The public settings that wait for more relays must not lift this lock.
            record.note_new_settings(now);
        } else if (record.public && !self.public) || (self.secret && !record.secret) {
            record.public = false;
            record.secret |= self.secret;
            record.note_new_settings(now);
        }
    }

    /// Gives `record` these settings, unless its own are newer.
    pub(crate) fn apply_to(&self, record: &mut Record) {
        if !self.has_settings_for(record) {
            return;
        }
        record.settings_changed_at = self.changed_at;
        self.apply_readers_to(record);
        // A lost deletion has cleared these settings. Keep the record's own, in case a recovery keeps the center's content.
        if !self.deleted {
            record.size_guard = self.size_guard;
            record.policy.clone_from(&self.policy);
            record.enforces_policy = self.enforces_policy;
            record.validates = self.validates;
        }
    }

    fn apply_readers_to(&self, record: &mut Record) {
        let is_in_use = record.kind.is_some() && record.lock.is_none();
        if !is_in_use && self.must_wait_for_relays() {
            return record.lock();
        }
        // An admin may have made the channel private since the restore, and that change can look older if the clock has
        // gone back. So these settings may lift a lock, but never open a channel that is in use.
        record.lock = None;
        record.public = self.public && (record.public || !is_in_use);
        record.secret = self.secret || (record.secret && is_in_use);
        if record.public != self.public || record.secret != self.secret {
            record.note_new_settings(self.changed_at);
        }
    }
}

impl Record {
    /// Takes the floor of the store's last restore. A record that has yet to see it is from the backup.
    pub(super) fn take_restore(&mut self, floor: Version) {
        if self.floor >= floor {
            return;
        }
        self.floor = floor;
        if self.is_of_messages() || self.bookmarks.is_some() {
            self.doubt_bookmarks();
        }
        if self.kind.is_some() {
            self.lock();
        }
        // A rollout that is running in the backup may have been paused or rolled back since.
        self.must_pause =
            self.rollout.as_ref().is_some_and(|rollout| rollout.state() == RolloutState::Running);
    }

    /// Makes the channel private and secret, and keeps its writes for admins.
    pub(super) fn lock(&mut self) {
        self.lock.get_or_insert(Lock { was_public: self.public, was_secret: self.secret });
        self.public = false;
        self.secret = true;
    }

    /// As [`Record::lock`], for content whose readers are not known. Only an admin's express setting opens it again.
    pub(super) fn lock_and_forget_readers(&mut self) {
        self.lock();
        self.lock = Some(Lock { was_public: false, was_secret: true });
    }

    /// Goes back to the settings from before the lock.
    pub(super) fn unlock(&mut self) {
        if let Some(lock) = self.lock.take() {
            self.public = lock.was_public;
            self.secret = lock.was_secret;
        }
    }

    /// Makes the present settings outrank all that relays hold.
    pub(super) fn note_new_settings(&mut self, now: WallMs) {
        self.settings_changed_at = now.max(WallMs(self.settings_changed_at.0.saturating_add(1)));
    }
}
