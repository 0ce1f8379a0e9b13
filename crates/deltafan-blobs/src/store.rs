//! The blobs of one channel that one holder has.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use deltafan_core::{Blob, Manifest, Value, ValueHash};
use parking_lot::Mutex;

use crate::file::{BUFFER_BYTES, BlobFile, Counting, Place, Written, create_parent};

/// A server runs one round of collection a second. A pack stays for 15 minutes after it was last asked for, which
/// gives a slow edge the time to read a block.
const PACK_ROUNDS: u32 = 900;
/// A pack goes sooner if the packs that were asked for after it take this much.
const MAX_PACK_BYTES: u64 = 1 << 30;
/// A download stays for an hour if its update is never applied.
const DOWNLOAD_ROUNDS: u32 = 3600;

/// A blob is kept for as long as any [`Value`] of it exists. After that, [`BlobStore::collect`] removes it.
#[derive(Debug, Default)]
pub struct BlobStore {
    /// `None` keeps the blobs in memory.
    dir: Option<PathBuf>,
    entries: Mutex<HashMap<ValueHash, Entry>>,
}

#[derive(Debug)]
struct Entry {
    file: Arc<BlobFile>,
    /// For how many more rounds of collection it is kept as a pack.
    pack_rounds: u32,
    /// For how many more rounds of collection it is kept as a download.
    download_rounds: u32,
    /// The next round removes it, even if some `Value` still points to it.
    is_erased: bool,
}

impl Entry {
    fn new(file: Arc<BlobFile>) -> Self {
        Self { file, pack_rounds: 0, download_rounds: DOWNLOAD_ROUNDS, is_erased: false }
    }

    fn is_unused(&self) -> bool {
        self.is_erased || (self.pack_rounds + self.download_rounds == 0 && Arc::strong_count(&self.file) == 1)
    }
}

impl BlobStore {
    /// A store in `dir`, which is created when it is needed. This reads and hashes every file that is there.
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        let mut entries = HashMap::new();
        for path in list(&dir)? {
            match path.file_name().and_then(|name| name.to_str()?.parse().ok()) {
                Some(hash) => drop(entries.insert(hash, Entry::new(BlobFile::open(hash, path)?))),
                // A pack that was being written.
                None => _ = fs::remove_file(path),
            }
        }
        Ok(Self { dir: Some(dir), entries: Mutex::new(entries) })
    }

    pub(crate) fn empty(dir: Option<PathBuf>) -> Self {
        Self { dir, ..Self::default() }
    }

    /// The blob with this hash, if all of it is here.
    pub fn find(&self, hash: ValueHash) -> Option<Value> {
        let mut entries = self.entries.lock();
        let entry = entries.get_mut(&hash).filter(|entry| !entry.is_erased)?;
        entry.pack_rounds = if entry.pack_rounds > 0 { PACK_ROUNDS } else { 0 };
        entry.file.value()
    }

    /// `value`, or what is stored here if it only names a blob. `None` if that is missing or damaged.
    pub fn resolve(&self, value: Value) -> Option<Value> {
        value.blob().map_or(Some(value), |blob| self.find(blob.sha256))
    }

    /// Keeps what `write` writes as a blob. Writing nothing is an error.
    pub fn put(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<Value> {
        let mut written = Written::default();
        let mut bytes = Vec::new();
        let mut draft = None;
        match &self.dir {
            None => write(&mut Counting::new(&mut written, &mut bytes))?,
            Some(dir) => {
                create_parent(&dir.join("any"))?;
                let file = draft.insert(tempfile::NamedTempFile::new_in(dir)?);
                let mut out = BufWriter::with_capacity(BUFFER_BYTES, Counting::new(&mut written, file));
                write(&mut out).and_then(|()| out.flush())?;
            }
        }
        let hash = written.hash();
        let mut entries = self.entries.lock();
        if entries.get(&hash).is_none_or(|entry| entry.file.value().is_none()) {
            let place = self.place_of(hash, bytes);
            if let (Some(draft), Place::Disk(path)) = (draft.take(), &place) {
                draft.persist(path)?;
            }
            entries.insert(
                hash,
                Entry { download_rounds: 0, ..Entry::new(BlobFile::new(hash, place, written)) },
            );
        }
        let entry = entries.get_mut(&hash).ok_or(io::ErrorKind::NotFound)?;
        entry.pack_rounds = PACK_ROUNDS;
        entry.is_erased = false;
        entry.file.value().ok_or_else(|| io::Error::other("a blob cannot be empty"))
    }

    /// The file to download a blob into, with whatever has arrived before.
    pub(crate) fn file_for(&self, hash: ValueHash) -> Arc<BlobFile> {
        let empty = || Entry::new(BlobFile::new(hash, self.place_of(hash, Vec::new()), Written::default()));
        let mut entries = self.entries.lock();
        let entry = entries.entry(hash).or_insert_with(empty);
        entry.download_rounds = DOWNLOAD_ROUNDS;
        entry.is_erased = false;
        Arc::clone(&entry.file)
    }

    /// Makes these blobs outlast a power cut.
    pub fn sync(&self, hashes: impl IntoIterator<Item = ValueHash>) -> io::Result<()> {
        let Some(dir) = &self.dir else { return Ok(()) };
        let mut paths: Vec<_> = hashes.into_iter().map(|hash| dir.join(hash.to_string())).collect();
        if !paths.is_empty() {
            paths.push(dir.clone());
        }
        paths.iter().try_for_each(|path| File::open(path)?.sync_all())
    }

    /// Says that no update is being fetched, so that what is left of downloads can go.
    pub fn settle(&self) {
        for entry in self.entries.lock().values_mut() {
            entry.download_rounds = 0;
        }
    }

    /// Removes what is left of earlier downloads, at the start of a new one. This blocks.
    pub(crate) fn collect_abandoned(&self) {
        for entry in self.entries.lock().values_mut().filter(|entry| Arc::strong_count(&entry.file) == 1) {
            entry.download_rounds = 0;
        }
        self.collect();
    }

    /// Has the next round remove every blob that `kept` lack, as after a channel's deletion.
    pub fn erase_all_but<'a>(&self, kept: impl IntoIterator<Item = &'a Manifest>) {
        let kept: HashSet<_> = kept.into_iter().flat_map(Manifest::blobs).map(|blob| blob.sha256).collect();
        for (hash, entry) in self.entries.lock().iter_mut() {
            entry.is_erased = !kept.contains(hash);
        }
    }

    /// Has the next round remove every pack that nobody holds.
    pub fn give_up_packs(&self) {
        for entry in self.entries.lock().values_mut() {
            entry.pack_rounds = 0;
            entry.download_rounds = 0;
        }
    }

    /// One round of removing what nobody needs. This blocks.
    pub fn collect(&self) {
        self.give_up_surplus_packs();
        let mut unused = Vec::new();
        for (hash, entry) in self.entries.lock().iter_mut() {
            unused.extend(entry.is_unused().then_some(*hash));
            entry.pack_rounds = entry.pack_rounds.saturating_sub(1);
            entry.download_rounds = entry.download_rounds.saturating_sub(1);
        }
        for hash in unused {
            let mut entries = self.entries.lock();
            let Some(entry) = entries.get(&hash).filter(|entry| entry.is_unused()) else { continue };
            // Freeing a large file's disk space is slow, and happens only when the file is closed. So keep the file open
            // until the lock is released.
            let mut open_file = None;
            if let Some(path) = entry.file.path() {
                open_file = File::open(path).ok();
                _ = fs::remove_file(path);
            }
            entries.remove(&hash);
            drop(entries);
            drop(open_file);
        }
    }

    fn give_up_surplus_packs(&self) {
        let mut entries = self.entries.lock();
        let mut packs: Vec<_> = entries.values_mut().filter(|entry| entry.pack_rounds > 0).collect();
        packs.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.pack_rounds));
        let mut newer_bytes = 0;
        for entry in packs {
            entry.pack_rounds = if newer_bytes < MAX_PACK_BYTES { entry.pack_rounds } else { 0 };
            newer_bytes += entry.file.value().map_or(0, |pack| pack.len());
        }
    }

    /// The blobs that are in use, and that a read has found damaged.
    pub fn damaged(&self) -> Vec<Blob> {
        let entries = self.entries.lock();
        let in_use = entries.values().filter(|entry| !entry.is_erased && Arc::strong_count(&entry.file) > 1);
        in_use.filter_map(|entry| entry.file.damaged()).collect()
    }

    /// Whether it holds nothing, not even the start of a blob.
    pub fn is_empty(&self) -> bool {
        self.entries.lock().is_empty()
    }

    /// Removes the directory too, if there is no blob. Returns whether there is none.
    pub(crate) fn remove_if_empty(&self) -> bool {
        let is_empty = self.is_empty();
        if is_empty && let Some(dir) = &self.dir {
            _ = fs::remove_dir(dir);
        }
        is_empty
    }

    fn place_of(&self, hash: ValueHash, bytes: Vec<u8>) -> Place {
        self.dir
            .as_ref()
            .map_or_else(|| Place::Memory(bytes.into()), |dir| Place::Disk(dir.join(hash.to_string())))
    }
}

/// A missing directory is an empty one.
pub(crate) fn list(dir: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries?.map(|entry| Ok(entry?.path())).collect(),
    }
}
