//! Copying a whole store: into a backup file, back out of one, and from SQLite to PostgreSQL.

mod format;

use std::path::Path;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};

use self::format::{BackupFile, Record};
use super::backend::{Backend, Rows};
use super::changes::Changes;
use super::data_dir::{DataDir, Use};
use super::sqlite::{self, Sqlite};
use super::{Lane, OpenError, Row, Scan, StorageSettings, StoreError, Table, postgres};
use crate::blocking;
use crate::keys::{KeysError, RootSecret};
use crate::postgres::Database;

/// Some rows of one table.
pub(super) struct TablePage {
    pub(super) table_number: u8,
    pub(super) rows: Vec<Row>,
}

/// All the rows of a store.
pub(super) type Pages = BoxStream<'static, Result<TablePage, OpenError>>;

/// The bytes of a backup file.
pub(super) fn encode(
    secret: &RootSecret,
    snapshot: Box<dyn Rows>,
) -> BoxStream<'static, Result<Bytes, StoreError>> {
    let records = stream::iter([Ok(Record::Keys(secret.to_text()))])
        .chain(pages_of(snapshot).map_ok(Record::of_page))
        .chain(stream::iter([Ok(Record::End)]));
    let frames = records
        .enumerate()
        .then(|(number, record)| blocking::run_bulk(move || record?.to_frame(number as u64)));
    // The stream stops after its first error. Otherwise the end record would make a copy with a hole look whole.
    let mut has_failed = false;
    let frames = frames.take_while(move |frame| {
        let follows_an_error = has_failed;
        has_failed = frame.is_err();
        std::future::ready(!follows_an_error)
    });
    stream::iter([Ok(format::header())]).chain(frames).boxed()
}

/// Every row of a snapshot, in pages that are not empty.
fn pages_of(snapshot: Box<dyn Rows>) -> BoxStream<'static, Result<TablePage, StoreError>> {
    let reader = SnapshotReader { snapshot, next: Some(Scan::table_number(0)) };
    let pages = stream::try_unfold(reader, SnapshotReader::next_page);
    pages.try_filter(|page| std::future::ready(!page.rows.is_empty())).boxed()
}

/// Tries every possible table number, so that a new table cannot be left out of backups by mistake.
struct SnapshotReader {
    snapshot: Box<dyn Rows>,
    next: Option<Scan>,
}

impl SnapshotReader {
    async fn next_page(mut self) -> Result<Option<(TablePage, Self)>, StoreError> {
        let Some(scan) = self.next.take() else { return Ok(None) };
        let table_number = scan.table_number;
        let page = self.snapshot.scan(scan).await?;
        self.next = page.next.or_else(|| table_number.checked_add(1).map(Scan::table_number));
        Ok(Some((TablePage { table_number, rows: page.rows }, self)))
    }
}

/// Reads a backup file through, and returns its number of rows if it is whole.
pub async fn verify(file: &Path) -> Result<u64, OpenError> {
    read_through(file, |_, _| {}).await
}

/// As [`verify`], and shows `visit` each page of rows with the number of its table.
pub(crate) async fn read_through(file: &Path, mut visit: impl FnMut(u8, &[Row])) -> Result<u64, OpenError> {
    let mut pages = BackupFile::open(file)?.into_pages();
    let mut row_count = 0;
    while let Some(TablePage { table_number, rows }) = pages.try_next().await? {
        row_count += rows.len() as u64;
        visit(table_number, &rows);
    }
    Ok(row_count)
}

/// Where a backup is to be restored.
pub(crate) struct Destination<'a> {
    settings: &'a StorageSettings,
    database: Option<Database>,
}

impl<'a> Destination<'a> {
    /// Checks the settings, and touches nothing yet.
    pub(crate) fn new(settings: &'a StorageSettings) -> Result<Self, OpenError> {
        let database = settings.postgres_url.as_deref().map(Database::from_url).transpose()?;
        Ok(Self { settings, database })
    }

    /// Makes the keys and the store from a backup file, and puts `mark` into [`Table::Restore`] with the backup's
    /// rows. Refuses to overwrite a store or other keys.
    pub(crate) async fn import(self, file: &Path, mark: Row) -> Result<(), OpenError> {
        let Self { settings, database } = self;
        let backup = BackupFile::open(file)?;
        let secret = backup.secret().clone();
        let mark = TablePage { table_number: Table::Restore.number(), rows: vec![mark] };
        let pages = backup.into_pages().chain(stream::iter([Ok(mark)])).boxed();

        let dir = DataDir::lock(&settings.data, settings.keys.as_deref())?;
        if matches!(dir.past_use()?, Some(Use::Sqlite | Use::Postgres)) {
            return Err(OpenError::Occupied(format!("the directory {}", dir.path().display())));
        }
        let present_keys = RootSecret::load(dir.keys_dir())?;
        if present_keys.as_ref().is_some_and(|present| present.fingerprint() != secret.fingerprint()) {
            return Err(KeysError::AlreadyThere(dir.keys_dir().into()).into());
        }
        if let Some(database) = &database {
            postgres::require_no_store(database).await?;
        }

        // The marker comes first. If the restore stopped after the keys, a center would otherwise make an empty store.
        dir.record_use(Use::Restoring)?;
        if present_keys.is_none() {
            secret.save(dir.keys_dir())?;
        }
        dir.write_first_admin_token(&secret)?;
        if let Some(database) = &database {
            postgres::import(database, &secret, pages).await?;
            dir.record_use(Use::Postgres)
        } else {
            import_into_sqlite(dir.path(), &secret, pages).await?;
            dir.record_use(Use::Sqlite)
        }
    }
}

async fn import_into_sqlite(dir: &Path, secret: &RootSecret, mut pages: Pages) -> Result<(), OpenError> {
    Sqlite::create(dir, secret)?;
    let sqlite = Sqlite::open(dir, secret)?;
    while let Some(TablePage { table_number, rows }) = pages.try_next().await? {
        sqlite.write(Lane::of_table_number(table_number), Changes::of_rows(table_number, rows)).await?;
    }
    sqlite.release().await;
    Ok(())
}

/// Copies the SQLite store of a stopped center into a database that has none. Returns the number of rows.
///
/// From then on a center starts on this directory only with `--store`. The SQLite files are deleted, since no later
/// erasure would reach the values in them.
pub async fn move_to_postgres(
    data: &Path,
    keys: Option<&Path>,
    postgres_url: &str,
) -> Result<u64, OpenError> {
    let database = Database::from_url(postgres_url)?;
    if !sqlite::has_traces_in(data)? {
        return Err(OpenError::NoStore(data.into()));
    }
    let dir = DataDir::lock(data, keys)?;
    if dir.past_use()? != Some(Use::Sqlite) {
        return Err(OpenError::NoStore(data.into()));
    }
    let secret = dir.existing_secret()?;
    let snapshot = Sqlite::open(data, &secret)?.snapshot().await?;
    let row_count = postgres::import(&database, &secret, pages_of(snapshot).err_into().boxed()).await?;
    dir.record_use(Use::Postgres)?;
    sqlite::remove_from(data)?;
    Ok(row_count)
}
