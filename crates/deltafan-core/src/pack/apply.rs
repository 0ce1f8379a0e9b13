//! Applying changes, and finding which blobs they need that the receiver lacks.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::reader::{Unpacked, unpack};
use super::{BadPack, Changes};
use crate::{Blob, Change, Digest, Manifest, Value, ValueHash};

/// The values that a receiver has fetched for one update.
pub type Fetched = BTreeMap<ValueHash, Value>;

/// A blob to fetch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Want {
    pub blob: Blob,
    /// A held value that probably resembles it.
    pub base: Option<(ValueHash, Value)>,
    /// Its first block, made for `base`, if the pack had one.
    pub block: Option<Bytes>,
    /// The blob is the update's own pack. Once that is read, further blobs may be wanted.
    pub is_pack: bool,
}

impl From<Blob> for Want {
    fn from(blob: Blob) -> Self {
        Self { blob, base: None, block: None, is_pack: false }
    }
}

/// Why changes gave no content.
#[derive(Debug)]
pub enum Unapplied {
    Bad(BadPack),
    WrongDigest,
    /// Fetch these, and apply the changes again.
    Lacks(Vec<Want>),
}

/// What a receiver holds, and how much it takes.
pub struct Receiver<'a> {
    /// What the changes start from.
    pub base: &'a Manifest,
    /// The contents in which to look for blobs, best first.
    pub held: &'a [&'a Manifest],
    pub fetched: &'a Fetched,
    /// The limit on the keys and values that a pack unpacks to, blobs aside.
    pub max_bytes: usize,
}

impl Changes {
    /// The content after these changes, if it has `digest` and all its values are at hand. The digest is checked
    /// before any value is asked for.
    pub fn apply(&self, receiver: &Receiver, digest: Digest) -> Result<Manifest, Unapplied> {
        let Receiver { base, held, fetched, max_bytes } = *receiver;
        if let Self::InBlob(records) = self
            && let Some(blob) = records.blob().filter(|_| !records.is_readable())
        {
            if let Some(same) = held.iter().find(|held| held.digest() == digest) {
                return Ok((*same).clone());
            }
            if let Some(records) = fetched.get(&blob.sha256).filter(|records| records.is_readable()) {
                return Self::InBlob(records.clone()).apply(receiver, digest);
            }
            // A record takes fewer bytes in a pack than it is charged when it is read, so this could never be unpacked.
            if blob.bytes / 2 > max_bytes as u64 {
                return Err(Unapplied::Bad(BadPack::TooLarge(max_bytes)));
            }
            return Err(Unapplied::Lacks(vec![Want { is_pack: true, ..blob.into() }]));
        }

        let Unpacked { mut changes, mut bases } = unpack(self, base, max_bytes).map_err(Unapplied::Bad)?;
        let mut wants = BTreeMap::new();
        for (place, Change { key, value }) in changes.iter_mut().enumerate() {
            let Some(blob) = value.as_ref().and_then(Value::blob) else { continue };
            let named = bases.remove(&place);
            let named_value = named.as_ref().and_then(|named| base.get_hashed(named.key.as_str()));
            // The values that may equal or resemble the blob: the one that the pack names, then the key's earlier ones.
            let mut near =
                named_value.into_iter().chain(held.iter().filter_map(|held| held.get_hashed(key.as_str())));
            let find_same = || {
                let (same, _) =
                    near.clone().find(|(near, hash)| *hash == blob.sha256 && near.is_readable())?;
                Some(same)
            };
            if let Some(same) = fetched.get(&blob.sha256).or_else(find_same) {
                *value = Some(same.clone());
                continue;
            }
            let base = near.next().map(|(value, hash)| (hash, value.clone()));
            // The block was made for the named value, so it is of no use without that.
            let block =
                named_value.and(named).map(|named| named.first_block).filter(|block| !block.is_empty());
            wants.entry(blob.sha256).or_insert(Want { blob, base, block, is_pack: false });
        }
        let content = with_digest(base.apply(changes), digest)?;
        if wants.is_empty() { Ok(content) } else { Err(Unapplied::Lacks(wants.into_values().collect())) }
    }

    /// As [`Changes::apply`], but the content only names its new blobs, so nothing has to be fetched.
    pub fn apply_names(
        &self,
        base: &Manifest,
        digest: Digest,
        max_bytes: usize,
    ) -> Result<Manifest, Unapplied> {
        with_digest(base.apply(unpack(self, base, max_bytes).map_err(Unapplied::Bad)?.changes), digest)
    }
}

fn with_digest(content: Manifest, digest: Digest) -> Result<Manifest, Unapplied> {
    if content.digest() == digest { Ok(content) } else { Err(Unapplied::WrongDigest) }
}
