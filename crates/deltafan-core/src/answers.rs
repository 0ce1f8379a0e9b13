//! How an edge's acks, nacks and withdrawals add up, on a relay and in the ledger alike.

use serde::{Deserialize, Serialize};

use crate::Version;

/// The answers of one edge on one channel that it has not taken back.
///
/// It keeps the two newest of each kind, so that taking one back uncovers the one before. What it
/// forgets can only make the edge count as less far along, never as further.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Answers {
    acks: NewestTwo,
    nacks: NewestTwo,
}

impl Answers {
    /// Records an ack. Returns false if a nack outweighs it.
    #[inline]
    pub fn ack(&mut self, version: Version) -> bool {
        // Below the older nack there may be nacks that are no longer remembered.
        let stands = version != self.nacks.newest && version > self.nacks.older;
        if stands {
            self.acks.insert(version);
        }
        stands
    }

    /// Records a nack, which takes back an ack of the same version.
    pub fn nack(&mut self, version: Version) {
        self.nacks.insert(version);
        self.acks.retain(|acked| acked != version);
    }

    /// Forgets the answers to every version above `keep`.
    pub fn withdraw_above(&mut self, keep: Version) {
        self.acks.retain(|version| version <= keep);
        self.nacks.retain(|version| version <= keep);
    }

    /// The newest version that the edge has applied, or zero.
    #[inline]
    pub fn applied(&self) -> Version {
        self.acks.newest
    }

    /// The newest version that the edge has rejected, or zero. It may be below [`Self::applied`].
    #[inline]
    pub fn rejected(&self) -> Version {
        self.nacks.newest
    }

    /// The acks that stand, oldest first.
    pub fn acks(&self) -> impl Iterator<Item = Version> + use<> {
        self.acks.oldest_first()
    }

    /// The nacks that stand, oldest first.
    pub fn nacks(&self) -> impl Iterator<Item = Version> + use<> {
        self.nacks.oldest_first()
    }
}

/// Up to two versions, where zero stands for none. It is stored and sent as a pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "[Version; 2]", into = "[Version; 2]")]
struct NewestTwo {
    newest: Version,
    older: Version,
}

impl From<[Version; 2]> for NewestTwo {
    fn from(pair: [Version; 2]) -> Self {
        let [newest, older] = pair;
        Self { newest, older }
    }
}

impl From<NewestTwo> for [Version; 2] {
    fn from(two: NewestTwo) -> Self {
        [two.newest, two.older]
    }
}

impl NewestTwo {
    #[inline]
    fn insert(&mut self, version: Version) {
        if version > self.newest {
            self.older = self.newest;
            self.newest = version;
        } else if version < self.newest && version > self.older {
            self.older = version;
        }
    }

    fn retain(&mut self, keep: impl Fn(Version) -> bool) {
        let before = std::mem::take(self);
        for version in before.oldest_first().filter(|version| keep(*version)) {
            self.insert(version);
        }
    }

    fn oldest_first(self) -> impl Iterator<Item = Version> {
        [self.older, self.newest].into_iter().filter(|version| !version.is_zero())
    }
}
