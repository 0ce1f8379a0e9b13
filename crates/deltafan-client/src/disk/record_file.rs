//! The one format of every state file: checksummed records, appended or replaced atomically.
//!
//! ```text
//! "deltafan KIND FORMAT\n"
//! the bytes of all committed records, as a big-endian u64
//! for each record: its length as a big-endian u64, its SHA-256, and its MessagePack
//! ```
//!
//! An append counts only once the header says so. That tells a write that a crash interrupted,
//! which is harmless, from a file that was cut short, which is damage.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use crate::error::Error;

/// Refuses to write through a symbolic link.
const NO_FOLLOW: i32 = rustix::fs::OFlags::NOFOLLOW.bits().cast_signed();
const LENGTH_BYTES: usize = size_of::<u64>();
const CHECKSUM_BYTES: usize = 32;
/// A *frame* is a record's MessagePack, after a head with its length and its SHA-256.
const FRAME_HEAD_BYTES: usize = LENGTH_BYTES + CHECKSUM_BYTES;

/// One state file. It is public only for the agent, and is no part of the stable API.
#[derive(Clone, Debug)]
pub struct RecordFile {
    path: PathBuf,
    kind: &'static str,
    /// The format that is written. Every earlier one can be read.
    format: u32,
}

/// What a file holds.
pub(crate) enum Found<Record> {
    Missing,
    Damaged,
    /// Only a file of the present format has `committed_bytes`, and can be appended to.
    Records {
        records: Vec<Record>,
        committed_bytes: Option<u64>,
    },
}

impl RecordFile {
    pub fn new(path: PathBuf, kind: &'static str) -> Self {
        Self { path, kind, format: 1 }
    }

    pub(crate) fn with_format(self, format: u32) -> Self {
        Self { format, ..self }
    }

    pub(crate) fn read<Record: DeserializeOwned>(&self) -> Result<Found<Record>, Error> {
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Found::Missing),
            other => other.map_err(|cause| self.failed(cause))?,
        };
        let records = match self.split_title(&bytes) {
            Some((format, _)) if format > self.format => {
                return Err(Error::NewerFormat { path: self.path.clone(), format });
            }
            Some((format @ 1.., body)) => self.decode(body, format),
            _ => None,
        };
        Ok(records.unwrap_or_else(|| self.damaged()))
    }

    pub fn read_last<Record: DeserializeOwned>(&self) -> Result<Option<Record>, Error> {
        Ok(match self.read()? {
            Found::Records { mut records, .. } => records.pop(),
            Found::Missing | Found::Damaged => None,
        })
    }

    /// Logs that the file is damaged, and gives the finding that says so.
    pub(crate) fn damaged<Record>(&self) -> Found<Record> {
        tracing::warn!("{} is damaged; starting afresh without it", self.path.display());
        Found::Damaged
    }

    /// Makes `record` the only one, and gives its size in bytes.
    pub fn replace(&self, record: &impl Serialize) -> Result<u64, Error> {
        let mut draft = self.path.clone().into_os_string();
        draft.push(".new");
        let write = || {
            let _ = fs::remove_file(&draft);
            let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
            // A snapshot may be large, so it is not gathered in memory, and its lengths are filled in afterwards.
            let title = self.title();
            file.write_all(&[title.as_bytes(), &[0; LENGTH_BYTES + FRAME_HEAD_BYTES]].concat())?;
            let mut payload = BufWriter::new(Checksummed { file: &file, sha256: Sha256::new(), bytes: 0 });
            rmp_serde::encode::write(&mut payload, record).map_err(cause_of)?;
            let Checksummed { sha256, bytes, .. } = payload.into_inner()?;
            let frame_bytes = FRAME_HEAD_BYTES as u64 + bytes;
            let heads = [&frame_bytes.to_be_bytes()[..], &bytes.to_be_bytes(), &sha256.finalize()].concat();
            file.write_all_at(&heads, title.len() as u64)?;
            file.sync_all()?;
            fs::rename(&draft, &self.path)?;
            // The new name outlasts a power cut only once the directory is synced.
            let path = std::path::absolute(&self.path)?;
            File::open(path.parent().unwrap_or(Path::new("/")))?.sync_all()?;
            Ok(frame_bytes)
        };
        write().map_err(|cause| self.failed(cause))
    }

    /// As [`Self::replace`], but in place and without a sync, so that a power cut may leave the file damaged.
    pub(crate) fn overwrite(&self, record: &impl Serialize) -> Result<(), Error> {
        let write = || {
            let frame = encode(record)?;
            // The file is not truncated, since that would make ext4 flush it.
            let file = OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .custom_flags(NO_FOLLOW)
                .open(&self.path)?;
            file.write_all_at(
                &[self.title().as_bytes(), &(frame.len() as u64).to_be_bytes(), &frame].concat(),
                0,
            )
        };
        write().map_err(|cause| self.failed(cause))
    }

    pub fn remove(&self) -> Result<(), Error> {
        match fs::remove_file(&self.path) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(self.failed(cause)),
            _ => Ok(()),
        }
    }

    /// Adds a record to a file that was read or replaced, and gives the new size of all records.
    pub(crate) fn append(&self, record: &impl Serialize, committed_bytes: u64) -> Result<u64, Error> {
        let write = || {
            let frame = encode(record)?;
            let title_bytes = self.title().len() as u64;
            let file = OpenOptions::new().write(true).custom_flags(NO_FOLLOW).open(&self.path)?;
            file.write_all_at(&frame, title_bytes + LENGTH_BYTES as u64 + committed_bytes)?;
            file.sync_data()?;
            let committed_bytes = committed_bytes + frame.len() as u64;
            file.write_all_at(&committed_bytes.to_be_bytes(), title_bytes)?;
            file.sync_data()?;
            Ok(committed_bytes)
        };
        write().map_err(|cause| self.failed(cause))
    }

    fn title(&self) -> String {
        format!("deltafan {} {}\n", self.kind, self.format)
    }

    /// Gives the format that the first line names, and what follows that line.
    fn split_title<'a>(&self, bytes: &'a [u8]) -> Option<(u32, &'a [u8])> {
        let rest = bytes.strip_prefix(format!("deltafan {} ", self.kind).as_bytes())?;
        let end = rest.iter().position(|byte| *byte == b'\n')?;
        Some((str::from_utf8(&rest[..end]).ok()?.parse().ok()?, &rest[end + 1..]))
    }

    /// Reads what follows the first line of a file of this format. Gives `None` if it is damaged.
    fn decode<Record: DeserializeOwned>(&self, body: &[u8], format: u32) -> Option<Found<Record>> {
        let (committed_bytes, rest) = split_length(body)?;
        let mut frames = rest.get(..committed_bytes).filter(|frames| !frames.is_empty())?;
        let mut records = Vec::new();
        while !frames.is_empty() {
            let (length, rest) = split_length(frames)?;
            let (checksum, rest) = rest.split_first_chunk::<CHECKSUM_BYTES>()?;
            let (payload, rest) = rest.split_at_checked(length)?;
            if Sha256::digest(payload)[..] != checksum[..] {
                return None;
            }
            records.push(rmp_serde::from_slice(payload).ok()?);
            frames = rest;
        }
        let may_append = format == self.format;
        Some(Found::Records { records, committed_bytes: may_append.then_some(committed_bytes as u64) })
    }

    pub(super) fn failed(&self, cause: io::Error) -> Error {
        Error::Disk { path: self.path.clone(), cause }
    }
}

/// Writes to a file, and keeps the checksum and the count of what it has written.
struct Checksummed<'a> {
    file: &'a File,
    sha256: Sha256,
    bytes: u64,
}

impl Write for Checksummed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all(bytes)?;
        self.sha256.update(bytes);
        self.bytes += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Keeps the disk's own error, which the encoder's message leaves out.
fn cause_of(error: rmp_serde::encode::Error) -> io::Error {
    match error {
        rmp_serde::encode::Error::InvalidValueWrite(cause) => cause.into(),
        other => io::Error::other(other),
    }
}

/// Makes a record's frame.
fn encode(record: &impl Serialize) -> io::Result<Vec<u8>> {
    let payload = rmp_serde::to_vec(record).map_err(io::Error::other)?;
    Ok([&(payload.len() as u64).to_be_bytes()[..], &Sha256::digest(&payload), &payload].concat())
}

/// Gives the length that `bytes` begins with, and what follows it.
fn split_length(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    Some((u64::from_be_bytes(*length).try_into().ok()?, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes a file with two records, and gives it with its bytes.
    fn two_records(dir: &Path) -> (RecordFile, Vec<u8>) {
        let file = RecordFile::new(dir.join("file"), "test");
        file.append(&"two", file.replace(&"one").unwrap()).unwrap();
        let bytes = fs::read(&file.path).unwrap();
        (file, bytes)
    }

    #[test]
    fn every_cut_and_every_changed_byte_is_noticed() {
        let dir = tempfile::tempdir().unwrap();
        let (file, bytes) = two_records(dir.path());
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 0x80;
            for damaged in [&bytes[..at], &changed, &vec![0; at]] {
                fs::write(&file.path, damaged).unwrap();
                assert!(matches!(file.read::<String>(), Ok(Found::Damaged)), "at byte {at}");
            }
        }
    }

    #[test]
    fn append_that_a_crash_interrupted_is_ignored() {
        let dir = tempfile::tempdir().unwrap();
        let (file, bytes) = two_records(dir.path());
        fs::write(&file.path, [&bytes[..], &encode(&"three").unwrap()[..20]].concat()).unwrap();
        assert!(
            matches!(file.read::<String>(), Ok(Found::Records { records, .. }) if records == ["one", "two"])
        );
    }
}
