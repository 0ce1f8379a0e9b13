//! Putting an earlier copy of the store into service.
//!
//! The store copies rows without knowing what they mean, and the machine says what mark a restored store must carry.
//! This module joins the two.

use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::machine::RestoreMarker;
use crate::store::backup::{self, Destination};
use crate::store::{OpenError, Scan, Storage, StorageSettings, Store, StoreError};

/// A center that has been killed holds its lease for up to this long.
const LEASE_WAIT: Duration = Duration::from_secs(30);

/// Makes a center's keys and store from a backup file, where there are none, and marks the store as restored.
/// Returns the backup's number of rows.
pub async fn from_backup(file: &Path, settings: &StorageSettings) -> Result<u64, OpenError> {
    let destination = Destination::new(settings)?;
    // The file is read twice, so that a damaged one is refused before anything is written.
    let mut marker = RestoreMarker::default();
    let row_count = backup::read_through(file, |table_number, rows| marker.read(table_number, rows)).await?;
    destination.import(file, marker.into_row(SystemTime::now())).await?;
    Ok(row_count)
}

/// Marks the store of a stopped center as restored, after other tools have put an earlier copy of it back.
pub async fn mark_store(settings: &StorageSettings) -> Result<(), OpenError> {
    if !Storage::exists(settings).await? {
        return Err(OpenError::NothingToMark);
    }
    let storage = Storage::open(settings).await?;
    let campaign = tokio::time::timeout(LEASE_WAIT, storage.campaign("")).await;
    let term = campaign.map_err(|_| OpenError::StillActive)??;
    let result = write_mark(&*term.store()).await;
    term.release().await;
    Ok(result?)
}

async fn write_mark(store: &(dyn Store + 'static)) -> Result<(), StoreError> {
    let mut marker = RestoreMarker::default();
    for table in RestoreMarker::TABLES {
        marker.read(table.number(), &store.scan_all(Scan::table(table)).await?);
    }
    store.commit(marker.into_batch(SystemTime::now())).await
}
