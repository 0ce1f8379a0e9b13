//! One blob's bytes, or as many of them as have arrived.
//!
//! The file holds nothing else, and is named by the blob's hash. It is whole if it has that hash. Every read is then
//! checked against checksums that were taken along with the hash, so later damage cannot pass either.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use deltafan_core::{Blob, Source, Value, ValueHash};
use parking_lot::{Mutex, RwLock};
use sha2::{Digest, Sha256};

pub(crate) const BUFFER_BYTES: usize = 64 << 10;
/// A file is synced as it grows, since gigabytes of unwritten pages would hold up every other sync on its disk.
pub const UNSYNCED_BYTES: u64 = 16 << 20;
/// A file is checked in pages of this size, each with a checksum of its own.
const PAGE_BYTES: u64 = 16 << 10;

#[derive(Debug)]
pub(crate) enum Place {
    Disk(PathBuf),
    Memory(RwLock<Vec<u8>>),
}

#[derive(Debug)]
pub(crate) struct BlobFile {
    hash: ValueHash,
    place: Place,
    /// Locked for the whole of a write.
    written: Mutex<Written>,
    state: Mutex<State>,
}

#[derive(Clone, Debug)]
enum State {
    Partial,
    /// It has the right hash. The numbers are the checksums of its pages.
    Whole(Blob, Arc<[u32]>),
    /// It was whole, and must be downloaded again.
    Damaged(Blob),
}

/// The length, the hash and the pages' checksums of the bytes so far.
#[derive(Debug, Default)]
pub(crate) struct Written {
    len: u64,
    hasher: Sha256,
    checksums: Vec<u32>,
}

impl Written {
    pub(crate) fn hash(&self) -> ValueHash {
        self.hasher.clone().into()
    }

    fn add(&mut self, mut bytes: &[u8]) {
        self.hasher.update(bytes);
        while !bytes.is_empty() {
            let in_page = self.len % PAGE_BYTES;
            let of_page_so_far = self.checksums.pop_if(|_| in_page > 0).unwrap_or(0);
            let mut checksum = crc32fast::Hasher::new_with_initial(of_page_so_far);
            let (piece, rest) = bytes.split_at(bytes.len().min((PAGE_BYTES - in_page) as usize));
            bytes = rest;
            checksum.update(piece);
            self.checksums.push(checksum.finalize());
            self.len += piece.len() as u64;
        }
    }
}

/// Counts and hashes what its inner writer takes.
pub(crate) struct Counting<'a, Out> {
    written: &'a mut Written,
    out: Out,
}

impl<'a, Out> Counting<'a, Out> {
    pub(crate) fn new(written: &'a mut Written, out: Out) -> Self {
        Self { written, out }
    }
}

impl<Out: Write> Write for Counting<'_, Out> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.out.write(bytes)?;
        self.written.add(&bytes[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

impl BlobFile {
    pub(crate) fn new(hash: ValueHash, place: Place, written: Written) -> Arc<Self> {
        let file = Self { hash, place, written: Mutex::new(written), state: Mutex::new(State::Partial) };
        file.note_if_whole(&mut file.written.lock());
        Arc::new(file)
    }

    /// Reads a file through, to learn how far it had come.
    pub(crate) fn open(hash: ValueHash, path: PathBuf) -> io::Result<Arc<Self>> {
        let mut written = Written::default();
        let mut file = io::BufReader::with_capacity(BUFFER_BYTES, File::open(&path)?);
        io::copy(&mut file, &mut Counting::new(&mut written, io::sink()))?;
        Ok(Self::new(hash, Place::Disk(path), written))
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        if let Place::Disk(path) = &self.place { Some(path) } else { None }
    }

    /// The value, once it is whole. The file is kept for as long as the value is.
    pub(crate) fn value(self: &Arc<Self>) -> Option<Value> {
        if let State::Whole(blob, _) = *self.state.lock() {
            Some(Value::stored(blob, self.clone()))
        } else {
            None
        }
    }

    /// The blob, if a read has found it damaged. Downloading it again repairs every `Value` that points here.
    pub(crate) fn damaged(&self) -> Option<Blob> {
        if let State::Damaged(blob) = *self.state.lock() { Some(blob) } else { None }
    }

    /// How far its download has come.
    pub(crate) fn len(&self) -> u64 {
        self.written.lock().len
    }

    /// Appends what `write` writes, and keeps it even if `write` then fails. Returns `None` without calling `write` if
    /// the file is whole, or does not end at `offset`.
    pub(crate) fn append<Made>(
        &self,
        offset: u64,
        write: impl FnOnce(&mut dyn Write) -> Made,
    ) -> io::Result<Option<Made>> {
        let mut written = self.written.lock();
        if written.len != offset || self.is_intact() {
            return Ok(None);
        }
        // A reset leaves the old bytes in place, so cut them off first.
        let made = match &self.place {
            Place::Memory(bytes) => {
                let bytes = &mut *bytes.write();
                bytes.truncate(offset as usize);
                write(&mut Counting::new(&mut written, bytes))
            }
            Place::Disk(path) => {
                create_parent(path)?;
                let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
                if file.metadata()?.len() < offset {
                    // Someone has removed it, or cut it.
                    *written = Written::default();
                    return Ok(None);
                }
                file.set_len(offset)?;
                let mut out = BufWriter::with_capacity(BUFFER_BYTES, Counting::new(&mut written, &file));
                let made = write(&mut out);
                out.into_inner().map_err(io::IntoInnerError::into_error)?;
                if written.len / UNSYNCED_BYTES > offset / UNSYNCED_BYTES {
                    file.sync_data()?;
                }
                made
            }
        };
        self.note_if_whole(&mut written);
        Ok(Some(made))
    }

    /// Forgets bytes that have proved wrong.
    pub(crate) fn reset(&self) {
        *self.written.lock() = Written::default();
    }

    fn note_if_whole(&self, written: &mut Written) {
        if let Some(blob) = Blob::new(written.hash(), written.len).filter(|blob| blob.sha256 == self.hash) {
            *self.state.lock() = State::Whole(blob, std::mem::take(written).checksums.into());
        }
    }
}

impl Source for BlobFile {
    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        let Range { start, end } = range;
        let damaged =
            || io::Error::other(format!("this machine's copy of the blob {} is damaged", self.hash));
        let State::Whole(blob, checksums) = self.state.lock().clone() else { return Err(damaged()) };
        let path = match &self.place {
            Place::Memory(bytes) => {
                return Ok(Bytes::copy_from_slice(&bytes.read()[start as usize..end as usize]));
            }
            Place::Disk(path) => path,
        };
        // Whole pages are read, since only they can be checked.
        let first = start - start % PAGE_BYTES;
        let last = end.next_multiple_of(PAGE_BYTES).min(blob.bytes);
        let mut pages = vec![0; usize::try_from(last - first).map_err(io::Error::other)?];
        let is_intact = match File::open(path).and_then(|file| file.read_exact_at(&mut pages, first)) {
            Ok(()) => {
                let expected = &checksums[(first / PAGE_BYTES) as usize..];
                pages
                    .chunks(PAGE_BYTES as usize)
                    .zip(expected)
                    .all(|(page, sum)| crc32fast::hash(page) == *sum)
            }
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => false,
            Err(error) => return Err(error),
        };
        if is_intact {
            return Ok(Bytes::from(pages).slice((start - first) as usize..(end - first) as usize));
        }
        tracing::warn!(file = %path.display(), "a large value is damaged or gone");
        *self.state.lock() = State::Damaged(blob);
        Err(damaged())
    }

    fn is_intact(&self) -> bool {
        matches!(*self.state.lock(), State::Whole(..))
    }
}

pub(crate) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |dir| DirBuilder::new().recursive(true).mode(0o700).create(dir))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_download_whose_file_is_removed_starts_again_and_any_range_then_reads_right() {
        let dir = tempfile::tempdir().unwrap();
        let bytes = Vec::from_iter((0..50_000_u32).map(|index| (index % 251) as u8));
        let file =
            BlobFile::new(ValueHash::of(&bytes), Place::Disk(dir.path().join("blob")), Written::default());
        let append = |part: Range<usize>| {
            file.append(part.start as u64, |out| out.write_all(&bytes[part]).unwrap()).unwrap()
        };
        append(0..20_001);
        std::fs::remove_file(dir.path().join("blob")).unwrap();
        assert_eq!((append(20_001..50_000), file.len()), (None, 0));

        append(0..20_001).and(append(20_001..50_000));
        for range in [0..50_000, 16_383..16_385, 49_999..50_000, 50_000..50_000] {
            assert_eq!(file.read(range.start as u64..range.end as u64).unwrap(), bytes[range]);
        }
    }
}
