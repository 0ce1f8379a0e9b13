//! The generations of the signing key. A rotation adds a generation, and retiring drops all but the newest.

use std::collections::BTreeSet;

use deltafan_core::{SigningKey, UpdateKey};
use deltafan_server::token::Signer;
use serde::{Deserialize, Serialize};

use crate::keys::RootSecret;
use crate::store::{Batch, Store, StoreError, Table};

/// The row of the active generations. A store without it has only generation 0.
const ROW_KEY: &[u8] = b"generations";

const SALT_BYTES: usize = 32;

/// What the store holds of a generation. MessagePack writes it as an array, so the order of the fields is part of the
/// stored format.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct StoredGeneration {
    number: u32,
    salt: Vec<u8>,
}

/// One signing key.
#[derive(Clone)]
pub struct Generation {
    /// The first generation has the number 0.
    pub number: u32,
    /// Signs every position while the generation is active.
    pub key: SigningKey,
    /// The key derives from this and the root secret. It is useless alone, so the store may hold it.
    salt: Vec<u8>,
}

/// The active generations. There is always at least one.
#[derive(Clone)]
pub struct KeyRing {
    secret: RootSecret,
    generations: Vec<Generation>,
    signer: Signer,
}

impl KeyRing {
    /// The generations that the store lists.
    pub async fn load(secret: &RootSecret, store: &dyn Store) -> Result<Self, StoreError> {
        let stored: Vec<StoredGeneration> = match store.get(Table::Keys, "", ROW_KEY).await? {
            Some(row) => rmp_serde::from_slice(&row).unwrap_or_default(),
            None => vec![StoredGeneration { number: 0, salt: Vec::new() }],
        };
        Self::from_stored(secret, stored)
            .ok_or_else(|| StoreError::Unavailable("its list of keys is damaged".into()))
    }

    fn from_stored(secret: &RootSecret, stored: impl IntoIterator<Item = StoredGeneration>) -> Option<Self> {
        let mut generations: Vec<_> = stored
            .into_iter()
            .map(|StoredGeneration { number, salt }| Generation {
                number,
                key: secret.signing_key(&salt),
                salt,
            })
            .collect();
        let newest = generations.pop()?;
        Some(Self::new(secret, generations, newest))
    }

    fn new(secret: &RootSecret, mut generations: Vec<Generation>, newest: Generation) -> Self {
        let signer = Signer::new(&newest.key);
        generations.push(newest);
        Self { secret: secret.clone(), generations, signer }
    }

    /// The active generations, oldest first.
    pub fn generations(&self) -> &[Generation] {
        &self.generations
    }

    /// The keys that sign each position, oldest first.
    pub fn signing_keys(&self) -> Vec<SigningKey> {
        self.generations.iter().map(|generation| generation.key.clone()).collect()
    }

    /// The public halves of the signing keys, oldest first.
    pub fn update_keys(&self) -> Vec<UpdateKey> {
        self.generations.iter().map(|generation| generation.key.update_key()).collect()
    }

    /// The signing key with this public half, if its generation is active.
    pub(crate) fn signing_key_of(&self, public: UpdateKey) -> Option<&SigningKey> {
        self.generations.iter().map(|generation| &generation.key).find(|key| key.update_key() == public)
    }

    /// Signs tokens with the newest generation.
    pub fn signer(&self) -> &Signer {
        &self.signer
    }

    /// The ring with one more generation.
    pub fn rotate(&self) -> Self {
        let mut salt = vec![0; SALT_BYTES];
        aws_lc_rs::rand::fill(&mut salt).expect("the library aborts rather than fail to give random bytes");
        let number = self.newest().number.saturating_add(1);
        let newest = Generation { number, key: self.secret.signing_key(&salt), salt };
        Self::new(&self.secret, self.generations.clone(), newest)
    }

    /// The ring with only the newest generation.
    pub fn retire(&self) -> Self {
        Self::new(&self.secret, Vec::new(), self.newest().clone())
    }

    /// The write that stores this ring. A changed ring must sign nothing until that is durable.
    pub fn to_batch(&self) -> Batch {
        let mut batch = Batch::new();
        batch.put(Table::Keys, "", ROW_KEY, self.list());
        batch
    }

    /// Whether the keys are still those of a center's first start.
    pub fn is_first(&self) -> bool {
        self.newest().number == 0
    }

    /// The list of the generations, as the store holds it.
    pub fn list(&self) -> Vec<u8> {
        rmp_serde::to_vec(&self.stored()).expect("generations are plain data")
    }

    /// The ring with the rotations and retirements that another [`Self::list`] shows.
    /// Returns `None` if that list shows nothing new.
    pub fn merge(&self, list: &[u8]) -> Option<Self> {
        let own = self.stored();
        let other: BTreeSet<StoredGeneration> = rmp_serde::from_slice(list).ok()?;
        // Each list has retired whatever comes before its first generation.
        let oldest = own.first()?.max(other.first()?);
        let merged: BTreeSet<_> =
            own.union(&other).filter(|generation| *generation >= oldest).cloned().collect();
        if merged == own {
            return None;
        }
        Self::from_stored(&self.secret, merged)
    }

    fn stored(&self) -> BTreeSet<StoredGeneration> {
        self.generations
            .iter()
            .map(|generation| StoredGeneration { number: generation.number, salt: generation.salt.clone() })
            .collect()
    }

    fn newest(&self) -> &Generation {
        self.generations.last().expect("a ring is made with a newest generation")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generation_is_stored_as_a_pair_of_its_number_and_salt() {
        let stored = StoredGeneration { number: 2, salt: vec![7, 200] };
        assert_eq!(rmp_serde::to_vec(&stored).unwrap(), rmp_serde::to_vec(&(2, vec![7, 200])).unwrap());
    }
}
