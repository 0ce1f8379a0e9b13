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

use crate::Error;

/// A record's length and its SHA-256.
const FRAME_HEAD_BYTES: usize = 8 + 32;

/// One state file. It is public only for the agent, and is no part of the stable API.
#[derive(Clone, Debug)]
pub struct RecordFile {
    path: PathBuf,
    kind: &'static str,
    /// The format that is written. Every earlier one can be read.
    format: u32,
}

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
            Some((format @ 1.., body)) => decode(body, format == self.format),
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
            file.write_all(&[title.as_bytes(), &[0; 8 + FRAME_HEAD_BYTES]].concat())?;
            let mut payload = BufWriter::new(Checksummed { file: &file, sha256: Sha256::new(), bytes: 0 });
            rmp_serde::encode::write(&mut payload, record).map_err(cause_of)?;
            let Checksummed { sha256, bytes, .. } = payload.into_inner()?;
            let frame_bytes = FRAME_HEAD_BYTES as u64 + bytes;
            let heads = [&frame_bytes.to_be_bytes()[..], &bytes.to_be_bytes(), &sha256.finalize()].concat();
            file.write_all_at(&heads, title.len() as u64)?;
            file.sync_all()?;
            fs::rename(&draft, &self.path)?;
            File::open(std::path::absolute(&self.path)?.parent().unwrap_or(Path::new("/")))?.sync_all()?;
            Ok(frame_bytes)
        };
        write().map_err(|cause| self.failed(cause))
    }

    /// As [`Self::replace`], but in place and without a sync, so that a power cut may leave the file damaged.
    pub(crate) fn overwrite(&self, record: &impl Serialize) -> Result<(), Error> {
        let write = || {
            let (frame, flags) = (encode(record)?, rustix::fs::OFlags::NOFOLLOW.bits().cast_signed());
            // Truncating would make ext4 flush the file.
            let file = OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .custom_flags(flags)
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
            let flags = rustix::fs::OFlags::NOFOLLOW.bits().cast_signed();
            let file = OpenOptions::new().write(true).custom_flags(flags).open(&self.path)?;
            file.write_all_at(&frame, title_bytes + 8 + committed_bytes)?;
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

    fn split_title<'a>(&self, bytes: &'a [u8]) -> Option<(u32, &'a [u8])> {
        let rest = bytes.strip_prefix(format!("deltafan {} ", self.kind).as_bytes())?;
        let end = rest.iter().position(|byte| *byte == b'\n')?;
        Some((str::from_utf8(&rest[..end]).ok()?.parse().ok()?, &rest[end + 1..]))
    }

    pub(super) fn failed(&self, cause: io::Error) -> Error {
        Error::Disk { path: self.path.clone(), cause }
    }
}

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

fn encode(record: &impl Serialize) -> io::Result<Vec<u8>> {
    let payload = rmp_serde::to_vec(record).map_err(io::Error::other)?;
    Ok([&(payload.len() as u64).to_be_bytes()[..], &Sha256::digest(&payload), &payload].concat())
}

fn decode<Record: DeserializeOwned>(body: &[u8], is_present_format: bool) -> Option<Found<Record>> {
    let (committed_bytes, rest) = split_length(body)?;
    let mut frames = rest.get(..committed_bytes).filter(|frames| !frames.is_empty())?;
    let mut records = Vec::new();
    while !frames.is_empty() {
        let (length, rest) = split_length(frames)?;
        let (checksum, rest) = rest.split_first_chunk::<32>()?;
        let (payload, rest) = rest.split_at_checked(length)?;
        if Sha256::digest(payload)[..] != checksum[..] {
            return None;
        }
        records.push(rmp_serde::from_slice(payload).ok()?);
        frames = rest;
    }
    Some(Found::Records { records, committed_bytes: is_present_format.then_some(committed_bytes as u64) })
}

fn split_length(bytes: &[u8]) -> Option<(usize, &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    Some((u64::from_be_bytes(*length).try_into().ok()?, rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_records() -> (tempfile::TempDir, RecordFile, Vec<u8>) {
        let dir = tempfile::tempdir().unwrap();
        let file = RecordFile::new(dir.path().join("file"), "test");
        file.append(&"two", file.replace(&"one").unwrap()).unwrap();
        let bytes = fs::read(&file.path).unwrap();
        (dir, file, bytes)
    }

    #[test]
    fn every_cut_and_every_changed_byte_is_noticed() {
        let (_dir, file, bytes) = two_records();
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
        let (_dir, file, bytes) = two_records();
        fs::write(&file.path, [&bytes[..], &encode(&"three").unwrap()[..20]].concat()).unwrap();
        assert!(
            matches!(file.read::<String>(), Ok(Found::Records { records, .. }) if records == ["one", "two"])
        );
    }
}
