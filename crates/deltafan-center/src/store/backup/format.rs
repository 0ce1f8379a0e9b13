//! The backup file: a header, then numbered records, each compressed and checksummed alone.
//!
//! The keys come first and an end mark last, so a file that lacks any part is known to.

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
const COMPRESSION_LEVEL: i32 = 1;
const DAMAGED: &str = "damaged or cut short; use another backup";

#[derive(Serialize, Deserialize)]
pub(super) enum Record {
    /// The text of the key file.
    Keys(String),
    /// A table's number, and the scope, key and value of each row.
    Rows(u8, Vec<(String, Bytes, Bytes)>),
    End,
}

/// The magic, then the store's format, which also covers this file's.
pub(super) fn header() -> Bytes {
    [MAGIC.as_slice(), &FORMAT.to_be_bytes()].concat().into()
}

impl Record {
    pub(super) fn of_page((table_number, rows): TablePage) -> Self {
        Self::Rows(table_number, rows.into_iter().map(|row| (row.scope, row.key.into(), row.value)).collect())
    }

    /// Eight bytes of length, then a zstd frame of the number and the record in MessagePack.
    pub(super) fn to_frame(&self, number: u64) -> Result<Bytes, StoreError> {
        let compress = || {
            let mut encoder = zstd::Encoder::new(vec![0; 8], COMPRESSION_LEVEL)?;
            encoder.include_checksum(true)?;
            encoder.write_all(&rmp_serde::to_vec(&(number, self)).map_err(io::Error::other)?)?;
            encoder.finish()
        };
        let mut frame = compress().map_err(|error| StoreError::Unavailable(error.to_string()))?;
        let length = frame.len() as u64 - 8;
        frame[..8].copy_from_slice(&length.to_be_bytes());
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
                let rows = rows.into_iter().map(|(scope, key, value)| Row { scope, key: key.into(), value });
                Ok(Some(((table_number, rows.collect()), records)))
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
