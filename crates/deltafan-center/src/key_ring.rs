//! The generations of the signing key.

use std::collections::BTreeSet;

use deltafan_core::{SigningKey, UpdateKey};
use deltafan_server::token::Signer;

use crate::keys::RootSecret;
use crate::store::{Batch, Store, StoreError, Table};

/// The row of the active generations. A store without it has only generation 0.
const ROW_KEY: &[u8] = b"generations";

/// One signing key.
#[derive(Clone)]
pub struct Generation {
    /// From 0.
    pub number: u32,
    /// Signs every position while the generation is active.
    pub key: SigningKey,
    /// Useless without the root secret, so the store may hold it.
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
        let salts: Vec<(u32, Vec<u8>)> = match store.get(Table::Keys, "", ROW_KEY).await? {
            Some(row) => rmp_serde::from_slice(&row).unwrap_or_default(),
            None => vec![(0, Vec::new())],
        };
        Self::from_salts(secret, salts)
            .ok_or_else(|| StoreError::Unavailable("its list of keys is damaged".into()))
    }

    fn from_salts(secret: &RootSecret, salts: impl IntoIterator<Item = (u32, Vec<u8>)>) -> Option<Self> {
        let mut generations: Vec<_> = salts
            .into_iter()
            .map(|(number, salt)| Generation { number, key: secret.signing_key(&salt), salt })
            .collect();
        let newest = generations.pop()?;
        Some(Self::new(secret, generations, newest))
    }

    fn new(secret: &RootSecret, mut generations: Vec<Generation>, newest: Generation) -> Self {
        let signer = Signer::new(&newest.key);
        generations.push(newest);
        Self { secret: secret.clone(), generations, signer }
    }

    /// Oldest first.
    pub fn generations(&self) -> &[Generation] {
        &self.generations
    }

    /// The keys that sign each position, oldest first.
    pub fn signing_keys(&self) -> Vec<SigningKey> {
        self.generations.iter().map(|generation| generation.key.clone()).collect()
    }

    /// Their public halves, oldest first.
    pub fn update_keys(&self) -> Vec<UpdateKey> {
        self.generations.iter().map(|generation| generation.key.update_key()).collect()
    }

    /// Signs tokens with the newest generation.
    pub fn signer(&self) -> &Signer {
        &self.signer
    }

    /// The ring with one more generation, to be used once the batch is committed.
    pub fn rotate(&self) -> (Self, Batch) {
        let mut salt = vec![0; 32];
        aws_lc_rs::rand::fill(&mut salt).expect("the library aborts rather than fail to give random bytes");
        let number = self.newest().number.saturating_add(1);
        let newest = Generation { number, key: self.secret.signing_key(&salt), salt };
        Self::new(&self.secret, self.generations.clone(), newest).with_batch()
    }

    /// The ring with only the newest generation, to be used once the batch is committed.
    pub fn retire(&self) -> (Self, Batch) {
        Self::new(&self.secret, Vec::new(), self.newest().clone()).with_batch()
    }

    /// Whether the keys are still those of a center's first start.
    pub fn is_first(&self) -> bool {
        self.newest().number == 0
    }

    /// The list of the generations, as the store holds it.
    pub fn list(&self) -> Vec<u8> {
        rmp_serde::to_vec(&self.salts()).expect("salts are plain data")
    }

    /// The ring with the rotations and retirements that another [`Self::list`] shows, to be used once the batch is
    /// committed. `None` if that list shows nothing new.
    pub fn merge(&self, list: &[u8]) -> Option<(Self, Batch)> {
        let own = self.salts();
        let other: BTreeSet<(u32, Vec<u8>)> = rmp_serde::from_slice(list).ok()?;
        // Each list has retired whatever comes before its first generation.
        let oldest = own.first()?.max(other.first()?);
        let merged: BTreeSet<_> = own.union(&other).filter(|salt| *salt >= oldest).cloned().collect();
        if merged == own {
            return None;
        }
        Self::from_salts(&self.secret, merged).map(Self::with_batch)
    }

    fn salts(&self) -> BTreeSet<(u32, Vec<u8>)> {
        self.generations.iter().map(|generation| (generation.number, generation.salt.clone())).collect()
    }

    fn newest(&self) -> &Generation {
        self.generations.last().expect("a ring is made with a newest generation")
    }

    fn with_batch(self) -> (Self, Batch) {
        let mut batch = Batch::new();
        batch.put(Table::Keys, "", ROW_KEY, self.list());
        (self, batch)
    }
}
