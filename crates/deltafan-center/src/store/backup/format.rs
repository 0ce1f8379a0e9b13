//! The backup file: a header, then numbered records, each compressed and checksummed alone.
//!
//! The keys come first and an end record comes last, so a reader notices if any part of the file is missing.
//!
//! MessagePack writes the structs here as arrays. The order of their fields is therefore part of the format.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use deltafan_server::files::FileError;
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Pages, TablePage};
use crate::blocking;
use crate::keys::RootSecret;
use crate::store::{FORMAT, OpenError, Row, StoreError};

const MAGIC: &[u8; 16] = b"deltafan backup\n";
const LENGTH_BYTES: usize = size_of::<u64>();
const COMPRESSION_LEVEL: i32 = 1;
const DAMAGED: &str = "damaged or cut short; use another backup";

#[derive(Serialize, Deserialize)]
pub(super) enum Record {
    /// The text of the key file.
    Keys(String),
    /// A table's number, and some of its rows.
    Rows(u8, Vec<RecordRow>),
    End,
}

#[derive(Serialize, Deserialize)]
pub(super) struct RecordRow {
    scope: String,
    key: Bytes,
    value: Bytes,
}

/// The magic bytes, and then the store's format number, which is also the format number of this file.
pub(super) fn header() -> Bytes {
    [MAGIC.as_slice(), &FORMAT.to_be_bytes()].concat().into()
}

impl Record {
    pub(super) fn of_page(page: TablePage) -> Self {
        let stored = |Row { scope, key, value }| RecordRow { scope, key: key.into(), value };
        Self::Rows(page.table_number, page.rows.into_iter().map(stored).collect())
    }

    /// The record as the file holds it: a length, and then a zstd frame of `number` and the record in MessagePack.
    pub(super) fn to_frame(&self, number: u64) -> Result<Bytes, StoreError> {
        let compress = || {
            let mut encoder = zstd::Encoder::new(vec![0; LENGTH_BYTES], COMPRESSION_LEVEL)?;
            encoder.include_checksum(true)?;
            encoder.write_all(&rmp_serde::to_vec(&(number, self)).map_err(io::Error::other)?)?;
            encoder.finish()
        };
        let mut frame = compress().map_err(|error| StoreError::Unavailable(error.to_string()))?;
        let length = (frame.len() - LENGTH_BYTES) as u64;
        frame[..LENGTH_BYTES].copy_from_slice(&length.to_be_bytes());
        Ok(frame.into())
    }
}

/// A backup file whose keys have been read.
pub(super) struct BackupFile {
    secret: RootSecret,
    records: Records,
}

impl BackupFile {
    pub(super) fn open(path: &Path) -> Result<Self, OpenError> {
        let file = BufReader::new(File::open(path).map_err(FileError::during("read", path))?);
        let mut records = Records { path: path.into(), file, next_number: 0 };
        if records.read_array().ok().as_ref() != Some(MAGIC) {
            return Err(OpenError::BadBackup {
                path: path.into(),
                damage: "not a file made by `deltafan backup`",
            });
        }
        let format = i32::from_be_bytes(records.read_array().map_err(|_| records.damaged())?);
        if format > FORMAT {
            return Err(OpenError::NewerFormat { what: format!("the backup {}", path.display()), format });
        }
        let Record::Keys(text) = records.next()? else { return Err(records.damaged()) };
        Ok(Self { secret: RootSecret::parse(text.as_bytes(), path)?, records })
    }

    pub(super) fn secret(&self) -> &RootSecret {
        &self.secret
    }

    pub(super) fn into_pages(self) -> Pages {
        let next_page = |mut records: Records| match records.next()? {
            Record::Rows(table_number, rows) => {
                let rows = rows.into_iter().map(|RecordRow { scope, key, value }| Row {
                    scope,
                    key: key.into(),
                    value,
                });
                Ok(Some((TablePage { table_number, rows: rows.collect() }, records)))
            }
            Record::End => Ok(None),
            Record::Keys(_) => Err(records.damaged()),
        };
        stream::try_unfold(self.records, move |records| blocking::run(move || next_page(records))).boxed()
    }
}

struct Records {
    path: PathBuf,
    file: BufReader<File>,
    next_number: u64,
}

impl Records {
    fn next(&mut self) -> Result<Record, OpenError> {
        let length = u64::from_be_bytes(self.read_array().map_err(|_| self.damaged())?);
        let plain = zstd::decode_all((&mut self.file).take(length)).map_err(|_| self.damaged())?;
        match rmp_serde::from_slice::<(u64, Record)>(&plain) {
            Ok((number, record)) if number == self.next_number => {
                self.next_number += 1;
                Ok(record)
            }
            _ => Err(self.damaged()),
        }
    }

    fn read_array<const LENGTH: usize>(&mut self) -> io::Result<[u8; LENGTH]> {
        let mut bytes = [0; LENGTH];
        self.file.read_exact(&mut bytes).map(|()| bytes)
    }

    fn damaged(&self) -> OpenError {
        OpenError::BadBackup { path: self.path.clone(), damage: DAMAGED }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_stored_as_an_array_of_scope_key_and_value() {
        let row = Row { scope: "s".into(), key: b"k".into(), value: "v".into() };
        let record = Record::of_page(TablePage { table_number: 3, rows: vec![row] });
        let expected = b"\x81\xa4Rows\x92\x03\x91\x93\xa1s\xc4\x01k\xc4\x01v";
        assert_eq!(rmp_serde::to_vec(&record).unwrap(), expected);
    }
}
