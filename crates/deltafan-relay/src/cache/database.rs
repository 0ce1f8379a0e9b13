//! The cache's format: one SQLite file with a row per channel and per key. A blob's row holds only its hash.

use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use deltafan_blobs::BlobStores;
use deltafan_core::{Change, ChannelName, Manifest, RolledBack, SignedPosition, Value, Version};
use deltafan_link::Trust;
use deltafan_server::files::{self, FileError};
use rusqlite::{Connection, ErrorCode, OptionalExtension, params, types::ValueRef};
use serde::{Deserialize, Serialize};

use crate::replication::{ChannelView, Edition};

const FILE_NAME: &str = "cache.db";
const FORMAT_VERSION: u32 = 2;
/// The first format that has the table `revoked`.
const FORMAT_WITH_REVOKED: u32 = 2;
const FORMAT_1: &str = "
    CREATE TABLE center (id INTEGER PRIMARY KEY CHECK (id = 1), ca BLOB NOT NULL, trust BLOB NOT NULL);
    CREATE TABLE channels (channel TEXT PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE entries (channel TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, UNIQUE (channel, key));";
/// Format 2 adds a table for the ids that were revoked since `trust` was written, so that a revocation does not rewrite
/// all the others. From this format on, an entry whose value is text and not bytes holds the hash of a blob.
const FORMAT_2: &str = "CREATE TABLE revoked (id TEXT NOT NULL); PRAGMA user_version = 2;";
/// With these settings a power cut may lose the last writes, but never half of one. The center has what is lost.
const PRAGMAS: &str = "
    PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
    PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 8388608; PRAGMA cache_size = -512;";

/// Why the relay cannot start on its cache. A damaged cache is not such a reason: it is replaced.
#[derive(Debug, thiserror::Error)]
pub enum CacheError {
    #[error(
        "{} has format {found}, and this release reads up to {FORMAT_VERSION}; \
         run the newer release, or delete the file to fetch afresh",
        path.display()
    )]
    Newer { path: PathBuf, found: u32 },
    #[error("cannot use {}: {cause}", path.display())]
    Unusable { path: PathBuf, cause: rusqlite::Error },
    #[error(transparent)]
    File(#[from] FileError),
}

/// Why a cache file gives nothing to serve from.
#[derive(Debug, thiserror::Error)]
enum Unread {
    #[error("it has format {0}")]
    Newer(u32),
    #[error("it is empty")]
    Empty,
    #[error("it is from another center")]
    OtherCenter,
    #[error(transparent)]
    Record(#[from] rmp_serde::decode::Error),
    #[error(transparent)]
    Name(#[from] deltafan_core::Invalid),
    #[error(transparent)]
    Sqlite(#[from] rusqlite::Error),
}

/// What the disk held, checked against its digests and signatures.
#[derive(Debug, Default)]
pub struct Stored {
    /// `None` if the relay has never reached its center.
    pub trust: Option<Trust>,
    pub views: Vec<Arc<ChannelView>>,
}

/// What has changed since the last write.
#[derive(Debug, Default)]
pub(super) struct Unwritten {
    pub(super) trust: Option<Trust>,
    /// The ids that were revoked after `trust`, or after the last write.
    pub(super) revoked: Vec<String>,
    /// Each channel's newest record, or `None` if the channel is to be removed.
    pub(super) views: BTreeMap<ChannelName, Option<Arc<ChannelView>>>,
}

impl Unwritten {
    pub(super) fn replace_trust(&mut self, trust: Trust) {
        self.trust = Some(trust);
        self.revoked.clear();
    }

    /// Adds changes that were made after these.
    pub(super) fn append(&mut self, newer: Self) {
        if let Some(trust) = newer.trust {
            self.replace_trust(trust);
        }
        self.revoked.extend(newer.revoked);
        self.views.extend(newer.views);
    }
}

/// What the file holds of one channel.
#[derive(Debug)]
struct Written {
    content: Manifest,
    erased_below: Version,
}

impl Written {
    /// `None` if nothing is published, in which case the file has no row for the channel.
    fn of(view: &ChannelView) -> Option<Self> {
        Some(Self { content: view.stable.as_ref()?.content.clone(), erased_below: view.erased_below })
    }
}

/// A channel's row. The names of the fields are stored.
#[derive(Serialize, Deserialize)]
struct Record {
    stable: SignedPosition,
    deleted: bool,
    public: bool,
    erased_below: Version,
    #[serde(default)]
    safeguards: Option<Bytes>,
    #[serde(default)]
    settings_at: u64,
    #[serde(default)]
    rolled_back: RolledBack,
}

/// The open cache file.
#[derive(Debug)]
pub struct Database {
    connection: Connection,
    ca: Vec<u8>,
    /// The file's format. An older one is raised by the first write and not on opening, so that a relay can start on a
    /// full disk.
    format: u32,
    /// What the file holds, so that only differences are written.
    written: HashMap<ChannelName, Written>,
}

impl Database {
    /// Opens the cache in `dir`, for the center with this CA. A cache that is damaged is replaced.
    pub fn open(dir: &Path, ca: &[u8], blobs: &BlobStores) -> Result<(Self, Stored), CacheError> {
        let path = dir.join(FILE_NAME);
        if files::exists(&path)? {
            match Self::load(&path, ca, blobs) {
                Ok(opened) => return Ok(opened),
                Err(Unread::Newer(found)) => return Err(CacheError::Newer { path, found }),
                Err(Unread::Sqlite(cause)) if is_the_disks_fault(&cause) => {
                    return Err(CacheError::Unusable { path, cause });
                }
                Err(cause) => {
                    tracing::warn!(path = %path.display(), %cause, "the cache is damaged or unusable; fetching afresh")
                }
            }
        }
        files::remove_if_present(&files::with_suffix(&path, "-wal"))?;
        files::create_private_file(&path)?;
        let created = Connection::open(&path).and_then(|connection| {
            connection.execute_batch(&format!("BEGIN; {FORMAT_1} {FORMAT_2} COMMIT; {PRAGMAS}"))?;
            Ok(Self { connection, ca: ca.into(), format: FORMAT_VERSION, written: HashMap::new() })
        });
        Ok((created.map_err(|cause| CacheError::Unusable { path, cause })?, Stored::default()))
    }

    fn load(path: &Path, ca: &[u8], blobs: &BlobStores) -> Result<(Self, Stored), Unread> {
        let connection = Connection::open(path)?;
        connection.execute_batch(PRAGMAS)?;
        let format = match connection.pragma_query_value(None, "user_version", |row| row.get(0))? {
            0 => return Err(Unread::Empty),
            format @ ..=FORMAT_VERSION => format,
            newer => return Err(Unread::Newer(newer)),
        };
        let center = connection
            .query_row("SELECT ca, trust FROM center", [], |row| <(Vec<u8>, Vec<u8>)>::try_from(row));
        let mut stored = Stored::default();
        if let Some((stored_ca, trust)) = center.optional()? {
            if stored_ca != ca {
                return Err(Unread::OtherCenter);
            }
            let trust = stored.trust.insert(rmp_serde::from_slice(&trust)?);
            if format >= FORMAT_WITH_REVOKED {
                for id in connection.prepare("SELECT id FROM revoked")?.query_map([], |row| row.get(0))? {
                    Arc::make_mut(&mut trust.revoked).insert(id?);
                }
            }
            stored.views = load_views(&connection, trust, blobs)?;
        }
        let written =
            stored.views.iter().filter_map(|view| Some((view.channel.clone(), Written::of(view)?))).collect();
        Ok((Self { connection, ca: ca.into(), format, written }, stored))
    }

    /// Writes all of it or none.
    pub(super) fn write(&mut self, unwritten: &Unwritten) -> rusqlite::Result<()> {
        let transaction = self.connection.transaction()?;
        if self.format < FORMAT_WITH_REVOKED {
            transaction.execute_batch(FORMAT_2)?;
        }
        if let Some(trust) = &unwritten.trust {
            transaction.execute("REPLACE INTO center VALUES (1, ?, ?)", params![self.ca, encode(trust)?])?;
            transaction.execute("DELETE FROM revoked", [])?;
        }
        for id in &unwritten.revoked {
            transaction.prepare_cached("INSERT INTO revoked VALUES (?)")?.execute([id])?;
        }
        let mut erases = false;
        for (channel, view) in &unwritten.views {
            let written = self.written.get(channel);
            erases |= written.is_some_and(|written| {
                view.as_ref().is_none_or(|view| view.erased_below > written.erased_below)
            });
            write_channel(&transaction, channel, written.map(|written| &written.content), view.as_deref())?;
        }
        transaction.commit()?;
        self.format = FORMAT_VERSION;
        for (channel, view) in &unwritten.views {
            match view.as_deref().and_then(Written::of) {
                Some(held) => self.written.insert(channel.clone(), held),
                None => self.written.remove(channel),
            };
        }
        // Erased values would otherwise stay readable in SQLite's write-ahead log.
        if erases { self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)") } else { Ok(()) }
    }
}

fn is_the_disks_fault(error: &rusqlite::Error) -> bool {
    use ErrorCode::{CannotOpen, DatabaseBusy, DiskFull, PermissionDenied};
    matches!(error.sqlite_error_code(), Some(CannotOpen | DatabaseBusy | DiskFull | PermissionDenied))
}

fn encode(value: &impl Serialize) -> rusqlite::Result<Vec<u8>> {
    rmp_serde::to_vec_named(value).map_err(|cause| rusqlite::Error::ToSqlConversionFailure(cause.into()))
}

/// Reads every channel. One that fails its digest or signature is removed, and will be fetched again.
fn load_views(
    connection: &Connection,
    trust: &Trust,
    blobs: &BlobStores,
) -> Result<Vec<Arc<ChannelView>>, Unread> {
    const KEY_COLUMN: usize = 0;
    const VALUE_COLUMN: usize = 1;
    let mut entries = connection.prepare("SELECT key, value FROM entries WHERE channel = ?")?;
    let mut channels = connection.prepare("SELECT channel, record FROM channels")?;
    let mut views = Vec::new();
    for row in channels.query_map([], |row| <(String, Vec<u8>)>::try_from(row))? {
        let (name, record) = row?;
        let channel: ChannelName = name.parse()?;
        let record: Record = rmp_serde::from_slice(&record)?;
        let mut changes = Vec::new();
        let mut rows = entries.query([name])?;
        while let Some(row) = rows.next()? {
            // A blob that is missing or damaged leaves its key out, which the digest then shows.
            let value = match row.get_ref(VALUE_COLUMN)? {
                ValueRef::Text(hash) => {
                    let hash = String::from_utf8_lossy(hash).parse()?;
                    blobs.get(&channel).and_then(|store| store.find(hash))
                }
                _ => Some(Value::InMemory(row.get::<_, Vec<u8>>(VALUE_COLUMN)?.into())),
            };
            changes.push(Change { key: row.get::<_, String>(KEY_COLUMN)?.parse()?, value });
        }
        let mut stable =
            Edition::new(channel.clone(), record.stable, Manifest::from_changes(changes), record.deleted);
        stable.rolled_back = record.rolled_back;
        if let Err(cause) = stable.check(&trust.keys) {
            tracing::warn!(%channel, %cause, "the cached copy is damaged; fetching afresh");
            write_channel(connection, &channel, None, None)?;
            continue;
        }
        let mut view = ChannelView::empty(channel);
        view.stable = Some(Arc::new(stable));
        view.public = record.public;
        view.erased_below = record.erased_below;
        view.safeguards = record.safeguards.as_deref().map(Box::from);
        view.settings_at = record.settings_at;
        views.push(Arc::new(view));
    }
    Ok(views)
}

/// Turns the channel's rows from `written` into `view`. Without a view, it removes them.
fn write_channel(
    connection: &Connection,
    channel: &ChannelName,
    written: Option<&Manifest>,
    view: Option<&ChannelView>,
) -> rusqlite::Result<()> {
    let run = |sql, parameters: &[&dyn rusqlite::ToSql]| {
        connection.prepare_cached(sql)?.execute(parameters).map(drop)
    };
    let name = channel.as_str();
    let stable = view.and_then(|view| Some((view, view.stable.as_ref()?)));
    if written.is_none() || stable.is_none() {
        run("DELETE FROM entries WHERE channel = ?", params![name])?;
    }
    let Some((view, stable)) = stable else {
        return run("DELETE FROM channels WHERE channel = ?", params![name]);
    };
    for Change { key, value } in written.cloned().unwrap_or_default().diff(&stable.content) {
        const PUT: &str = "REPLACE INTO entries VALUES (?, ?, ?)";
        match value {
            Some(Value::InMemory(bytes)) => run(PUT, params![name, key.as_str(), &bytes[..]])?,
            Some(blob) => run(PUT, params![name, key.as_str(), blob.hash().to_string()])?,
            None => run("DELETE FROM entries WHERE channel = ? AND key = ?", params![name, key.as_str()])?,
        }
    }
    let record = Record {
        stable: stable.signed.clone(),
        deleted: stable.deleted,
        public: view.public,
        erased_below: view.erased_below,
        safeguards: view.safeguards.clone().map(Bytes::from),
        settings_at: view.settings_at,
        rolled_back: view.rolled_back(),
    };
    run("REPLACE INTO channels VALUES (?, ?)", params![name, encode(&record)?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cache_of_format_1_takes_revocations_and_keeps_all_that_it_had() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join(FILE_NAME);
        std::fs::write(&path, include_bytes!("../../../../tests/fixtures/relay-format-1/cache.db")).unwrap();
        let ca: Vec<u8> = Connection::open(&path)
            .unwrap()
            .query_row("SELECT ca FROM center", [], |row| row.get(0))
            .unwrap();
        let held = |unwritten: Unwritten| {
            let (mut database, _) = Database::open(dir.path(), &ca, &BlobStores::default()).unwrap();
            database.write(&unwritten).unwrap();
            drop(database);
            let (_, stored) = Database::open(dir.path(), &ca, &BlobStores::default()).unwrap();
            (stored.views.len(), stored.trust.unwrap())
        };
        let (channels, trust) = held(Unwritten { revoked: vec!["later".into()], ..Unwritten::default() });
        assert_eq!((channels, trust.revoked.len(), trust.revoked.contains("later")), (3, 2, true));

        let trust = Trust { revoked: Arc::default(), ..trust };
        assert_eq!(held(Unwritten { trust: Some(trust.clone()), ..Unwritten::default() }), (3, trust));
    }
}
