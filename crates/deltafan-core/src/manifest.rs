//! A channel's keys and values, in a tree whose shape is that of the digest.
//!
//! The first byte of a key's hash picks a group, and the second a bucket. Versions share every
//! group and bucket that did not change, so history is cheap, a difference skips what is shared,
//! and a change rehashes one group, whose leaves lie in a few long runs of memory.

use std::{cmp::Ordering, fmt, sync::Arc};

use sha2::{Digest as _, Sha256};
use smallvec::SmallVec;

use crate::{Blob, Change, Digest, Key, Value, ValueHash};

type Hash = [u8; 32];
/// The hashes of a key and of its value. It is an array so that a list of leaves can be hashed as one run of bytes.
type Leaf = [Hash; 2];
const KEY_HASH: usize = 0;
const VALUE_HASH: usize = 1;
/// The bytes of a key's hash that choose its group and its bucket.
const GROUP_BYTE: usize = 0;
const BUCKET_BYTE: usize = 1;
/// Sorted by the byte of the key's hash that leads to each child. No child is empty. A single child needs no
/// allocation for its list, which matters where each device has a channel of one key.
type Children<Child> = SmallVec<[(u8, Arc<Child>); 1]>;

/// The whole content of one version, in which a large value may be a blob. It never changes, and cloning it
/// costs nothing.
#[derive(Clone)]
pub struct Manifest(Arc<Root>);

struct Root {
    digest: Digest,
    size: Size,
    groups: Children<Group>,
}

#[derive(Default)]
struct Group {
    hash: Hash,
    buckets: Children<Bucket>,
}

/// Parallel lists, sorted by leaf.
#[derive(Default)]
struct Bucket {
    leaves: Box<[Leaf]>,
    entries: Box<[(Key, Value)]>,
}

#[derive(Clone, Copy, Default)]
struct Size {
    keys: usize,
    key_bytes: usize,
    value_bytes: u64,
    /// The part of `value_bytes` that is in blobs.
    blob_bytes: u64,
}

/// One key of a bucket.
struct Row<'a> {
    value_hash: &'a Hash,
    key: &'a Key,
    value: &'a Value,
}

struct Hashed {
    key_hash: Hash,
    change: Change<Value>,
}

fn sha256(bytes: impl AsRef<[u8]>) -> Hash {
    Sha256::digest(bytes).into()
}

impl Manifest {
    /// The content that a snapshot's changes describe.
    pub fn from_changes(changes: impl IntoIterator<Item = Change<impl Into<Value>>>) -> Self {
        Self::default().apply(changes)
    }

    /// This content after `changes`. Of two changes to one key, the later wins.
    #[must_use]
    pub fn apply(&self, changes: impl IntoIterator<Item = Change<impl Into<Value>>>) -> Self {
        let mut hashed: Vec<Hashed> = changes
            .into_iter()
            .map(|change| Hashed { key_hash: sha256(change.key.as_str()), change: change.into_general() })
            .collect();
        if hashed.is_empty() {
            return self.clone();
        }
        hashed.sort_by_key(|hashed| hashed.key_hash);
        let mut size = self.0.size;
        let groups = rebuild(&self.0.groups, &hashed, GROUP_BYTE, |group, hashed| {
            let buckets = rebuild(&group.buckets, hashed, BUCKET_BYTE, |bucket, hashed| {
                bucket.apply(hashed, &mut size)
            });
            (!buckets.is_empty()).then(|| Group::new(buckets))
        });
        Self::new(groups, size)
    }

    fn new(groups: Children<Group>, size: Size) -> Self {
        let mut hasher = Sha256::new();
        for (byte, group) in &groups {
            hasher.update([*byte]);
            hasher.update(group.hash);
        }
        Self(Arc::new(Root { digest: Digest::from_bytes(hasher.finalize().into()), size, groups }))
    }

    /// The hash of all keys and values.
    pub fn digest(&self) -> Digest {
        self.0.digest
    }

    /// The number of keys.
    pub fn len(&self) -> usize {
        self.0.size.keys
    }

    /// Whether there is no key.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes of all values.
    pub fn value_bytes(&self) -> u64 {
        self.0.size.value_bytes
    }

    /// The bytes of all keys and values.
    pub fn total_bytes(&self) -> u64 {
        self.0.size.key_bytes as u64 + self.0.size.value_bytes
    }

    /// The bytes of all keys, and of the values that are no blobs.
    pub fn memory_bytes(&self) -> usize {
        (self.total_bytes() - self.0.size.blob_bytes) as usize
    }

    /// Whether any value is a blob.
    pub fn has_blobs(&self) -> bool {
        self.0.size.blob_bytes > 0
    }

    /// Every blob, once for each key that has it.
    pub fn blobs(&self) -> impl Iterator<Item = Blob> {
        self.has_blobs().then(|| self.iter()).into_iter().flatten().filter_map(|(_, value)| value.blob())
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.get_hashed(key).map(|(value, _)| value)
    }

    /// The value of `key`, with its SHA-256.
    pub fn get_hashed(&self, key: &str) -> Option<(&Value, ValueHash)> {
        let key_hash = sha256(key);
        let group = child(&self.0.groups, key_hash[GROUP_BYTE])?;
        let bucket = child(&group.buckets, key_hash[BUCKET_BYTE])?;
        let index = bucket.find(&key_hash).ok()?;
        let (_, value) = &bucket.entries[index];
        Some((value, ValueHash::from_bytes(bucket.leaves[index][VALUE_HASH])))
    }

    /// Every key and value, in the order of the keys' hashes.
    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Value)> {
        self.buckets().flat_map(|bucket| &bucket.entries).map(|(key, value)| (key, value))
    }

    /// As [`Self::iter`], with the SHA-256 of each value.
    pub fn iter_hashed(&self) -> impl Iterator<Item = (&Key, &Value, &[u8; 32])> {
        self.buckets().flat_map(Bucket::rows).map(|(_, row)| (row.key, row.value, row.value_hash))
    }

    fn buckets(&self) -> impl Iterator<Item = &Bucket> {
        self.0.groups.iter().flat_map(|(_, group)| &group.buckets).map(|(_, bucket)| &**bucket)
    }

    /// The net changes that turn this content into `target`, sorted by key.
    pub fn diff(&self, target: &Self) -> Vec<Change<Value>> {
        let mut changes = Vec::new();
        for_each_difference(&self.0.groups, &target.0.groups, |old, new| old.diff(new, &mut changes));
        changes.sort_unstable_by(|left, right| left.key.cmp(&right.key));
        changes
    }

    /// Those of [`Self::diff`] whose keys' hashes start with `byte`, in the order of the hashes.
    pub(crate) fn diff_group(&self, target: &Self, byte: u8) -> Vec<Change<Value>> {
        let empty = Group::default();
        let old = child(&self.0.groups, byte).unwrap_or(&empty);
        let new = child(&target.0.groups, byte).unwrap_or(&empty);
        let mut changes = Vec::new();
        old.diff(new, &mut changes);
        changes
    }

    /// Every key and value as a change, sorted by key.
    pub fn snapshot(&self) -> Vec<Change<Value>> {
        Self::default().diff(self)
    }
}

impl Size {
    fn add(&mut self, key: &Key, value: &Value) {
        self.keys += 1;
        self.key_bytes += key.as_str().len();
        self.value_bytes += value.len();
        self.blob_bytes += value.blob().map_or(0, |blob| blob.bytes);
    }

    fn remove(&mut self, key: &Key, value: &Value) {
        self.keys -= 1;
        self.key_bytes -= key.as_str().len();
        self.value_bytes -= value.len();
        self.blob_bytes -= value.blob().map_or(0, |blob| blob.bytes);
    }
}

impl Group {
    fn new(buckets: Children<Bucket>) -> Self {
        let mut hasher = Sha256::new();
        for (_, bucket) in &buckets {
            hasher.update(bucket.leaves.as_flattened().as_flattened());
        }
        Self { hash: hasher.finalize().into(), buckets }
    }

    fn diff(&self, target: &Self, changes: &mut Vec<Change<Value>>) {
        if self.hash != target.hash {
            for_each_difference(&self.buckets, &target.buckets, |old, new| old.diff(new, changes));
        }
    }
}

impl Bucket {
    fn find(&self, key_hash: &Hash) -> Result<usize, usize> {
        self.leaves.binary_search_by(|leaf| leaf[KEY_HASH].cmp(key_hash))
    }

    /// The rows in order, each with its key's hash.
    fn rows(&self) -> impl Iterator<Item = (&Hash, Row<'_>)> {
        let pairs = self.leaves.iter().zip(&self.entries);
        pairs.map(|(leaf, (key, value))| (&leaf[KEY_HASH], Row { value_hash: &leaf[VALUE_HASH], key, value }))
    }

    fn apply(&self, changes: &[Hashed], size: &mut Size) -> Option<Self> {
        // Of two changes to one key, only the later counts.
        let net_changes =
            || changes.chunk_by(|left, right| left.key_hash == right.key_hash).flat_map(<[_]>::last);
        let replaced = net_changes().filter(|hashed| self.find(&hashed.key_hash).is_ok()).count();
        let put = net_changes().filter(|hashed| hashed.change.value.is_some()).count();
        let mut leaves = Vec::with_capacity(self.leaves.len() - replaced + put);
        let mut entries = Vec::with_capacity(leaves.capacity());
        let rows = self.rows().map(|(key_hash, row)| (key_hash, (key_hash, row)));
        merge(rows, net_changes().map(|hashed| (&hashed.key_hash, hashed)), |old, new| match (old, new) {
            (Some((key_hash, row)), None) => {
                leaves.push([*key_hash, *row.value_hash]);
                entries.push((row.key.clone(), row.value.clone()));
            }
            (old, Some(Hashed { key_hash, change })) => {
                if let Some((_, row)) = old {
                    size.remove(row.key, row.value);
                }
                if let Some(value) = &change.value {
                    leaves.push([*key_hash, *value.hash().as_bytes()]);
                    entries.push((change.key.clone(), value.clone()));
                    size.add(&change.key, value);
                }
            }
            (None, None) => {}
        });
        (!leaves.is_empty()).then(|| Self { leaves: leaves.into(), entries: entries.into() })
    }

    fn diff(&self, target: &Self, changes: &mut Vec<Change<Value>>) {
        merge(self.rows(), target.rows(), |old, new| match (old, new) {
            (Some(old), Some(new)) if old.value_hash == new.value_hash => {}
            (_, Some(new)) => changes.push(Change { key: new.key.clone(), value: Some(new.value.clone()) }),
            (Some(old), None) => changes.push(Change { key: old.key.clone(), value: None }),
            (None, None) => {}
        });
    }
}

fn child<Child>(children: &Children<Child>, byte: u8) -> Option<&Child> {
    let index = children.binary_search_by_key(&byte, |(own, _)| *own).ok()?;
    let (_, child) = &children[index];
    Some(child)
}

/// Copies `children`, passing each one that `changes` touch through `update`. `depth` is the byte of a key's
/// hash that chooses among them.
fn rebuild<Child: Default>(
    children: &Children<Child>,
    changes: &[Hashed],
    depth: usize,
    mut update: impl FnMut(&Child, &[Hashed]) -> Option<Child>,
) -> Children<Child> {
    let mut rebuilt = Children::with_capacity(children.len());
    let byte_of = |change: &Hashed| change.key_hash[depth];
    let runs =
        changes.chunk_by(|left, right| byte_of(left) == byte_of(right)).map(|run| (byte_of(&run[0]), run));
    merge(children.iter().map(|(byte, child)| (*byte, (*byte, child))), runs, |old, run| match run {
        None => rebuilt.extend(old.map(|(byte, child)| (byte, Arc::clone(child)))),
        Some(run) => {
            let updated = update(old.map_or(&Child::default(), |(_, child)| child), run);
            rebuilt.extend(updated.map(|child| (byte_of(&run[0]), Arc::new(child))));
        }
    });
    rebuilt.shrink_to_fit();
    rebuilt
}

/// Visits the pairs of children that are not shared; a missing child counts as an empty one.
fn for_each_difference<Child: Default>(
    old: &Children<Child>,
    new: &Children<Child>,
    mut visit: impl FnMut(&Child, &Child),
) {
    let empty = Child::default();
    let [old, new] = [old, new].map(|children| children.iter().map(|(byte, child)| (*byte, &**child)));
    merge(old, new, |old, new| {
        let old = old.unwrap_or(&empty);
        let new = new.unwrap_or(&empty);
        if !std::ptr::eq(old, new) {
            visit(old, new);
        }
    });
}

/// Walks two sorted lists side by side, pairing the items that have the same order.
fn merge<Order: Ord, Left, Right>(
    left: impl Iterator<Item = (Order, Left)>,
    right: impl Iterator<Item = (Order, Right)>,
    mut visit: impl FnMut(Option<Left>, Option<Right>),
) {
    let mut left = left.peekable();
    let mut right = right.peekable();
    loop {
        let order = match (left.peek(), right.peek()) {
            (None, None) => return,
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
            (Some((left, _)), Some((right, _))) => left.cmp(right),
        };
        let left = left.next_if(|_| order.is_le()).map(|(_, item)| item);
        visit(left, right.next_if(|_| order.is_ge()).map(|(_, item)| item));
    }
}

impl Default for Manifest {
    fn default() -> Self {
        Self::new(Children::new(), Size::default())
    }
}

impl PartialEq for Manifest {
    fn eq(&self, other: &Self) -> bool {
        self.digest() == other.digest()
    }
}

impl Eq for Manifest {}

impl fmt::Debug for Manifest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Manifest({} keys, {})", self.len(), self.digest())
    }
}
