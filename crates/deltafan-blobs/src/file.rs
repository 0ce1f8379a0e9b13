//! One blob's bytes, or as many of them as have arrived.
//!
//! The file holds nothing else, and is named by the blob's hash. It is whole if it has that hash, so neither a crash
//! nor damage can make a wrong one pass.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use deltafan_core::{Blob, Source, Value, ValueHash};
use parking_lot::{Mutex, RwLock};
use sha2::{Digest, Sha256};

pub(crate) const BUFFER_BYTES: usize = 64 << 10;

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
    whole: OnceLock<Blob>,
}

/// The length and the hash of the bytes so far.
#[derive(Debug, Default)]
pub(crate) struct Written {
    len: u64,
    hasher: Sha256,
}

impl Written {
    pub(crate) fn hash(&self) -> ValueHash {
        self.hasher.clone().into()
    }
}

/// Counts and hashes what its inner writer takes.
pub(crate) struct Counting<'a, Out>(pub(crate) &'a mut Written, pub(crate) Out);

impl<Out: Write> Write for Counting<'_, Out> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.1.write(bytes)?;
        self.0.hasher.update(&bytes[..len]);
        self.0.len += len as u64;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.flush()
    }
}

impl BlobFile {
    pub(crate) fn new(hash: ValueHash, place: Place, written: Written) -> Arc<Self> {
        let file = Self { hash, place, written: Mutex::new(written), whole: OnceLock::new() };
        file.note_if_whole(&file.written.lock());
        Arc::new(file)
    }

    /// Reads a file through, to learn how far it had come.
    pub(crate) fn open(hash: ValueHash, path: PathBuf) -> io::Result<Arc<Self>> {
        let mut written = Written::default();
        let mut file = io::BufReader::with_capacity(BUFFER_BYTES, File::open(&path)?);
        io::copy(&mut file, &mut Counting(&mut written, io::sink()))?;
        Ok(Self::new(hash, Place::Disk(path), written))
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        if let Place::Disk(path) = &self.place { Some(path) } else { None }
    }

    /// The value, once it is whole. The file is kept for as long as the value is.
    pub(crate) fn value(self: &Arc<Self>) -> Option<Value> {
        Some(Value::stored(*self.whole.get()?, self.clone()))
    }

    pub(crate) fn len(&self) -> u64 {
        self.written.lock().len
    }

    /// Keeps all that `write` writes, even if it then fails. It is not called unless the file ends at `offset`.
    pub(crate) fn append<Made>(
        &self,
        offset: u64,
        write: impl FnOnce(&mut dyn Write) -> Made,
    ) -> io::Result<Option<Made>> {
        let mut written = self.written.lock();
        if written.len != offset || self.whole.get().is_some() {
            return Ok(None);
        }
        let made = match &self.place {
            Place::Memory(bytes) => write(&mut Counting(&mut written, &mut *bytes.write())),
            Place::Disk(path) => {
                create_parent(path)?;
                let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
                // After a reset the old bytes are still there.
                file.set_len(offset)?;
                let mut out = BufWriter::with_capacity(BUFFER_BYTES, Counting(&mut written, file));
                let made = write(&mut out);
                out.flush().map(|()| made)?
            }
        };
        self.note_if_whole(&written);
        Ok(Some(made))
    }

    /// Forgets bytes that have proved wrong.
    pub(crate) fn reset(&self) {
        let mut written = self.written.lock();
        if self.whole.get().is_none() {
            *written = Written::default();
            if let Place::Memory(bytes) = &self.place {
                bytes.write().clear();
            }
        }
    }

    fn note_if_whole(&self, written: &Written) {
        if let Some(blob) = Blob::new(written.hash(), written.len).filter(|blob| blob.sha256 == self.hash) {
            _ = self.whole.set(blob);
        }
    }
}

impl Source for BlobFile {
    fn read(&self, Range { start, end }: Range<u64>) -> io::Result<Bytes> {
        match &self.place {
            Place::Memory(bytes) => Ok(Bytes::copy_from_slice(&bytes.read()[start as usize..end as usize])),
            Place::Disk(path) => {
                let mut bytes = vec![0; usize::try_from(end - start).map_err(io::Error::other)?];
                File::open(path)?.read_exact_at(&mut bytes, start).map(|()| bytes.into())
            }
        }
    }
}

pub(crate) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |dir| DirBuilder::new().recursive(true).mode(0o700).create(dir))
}
