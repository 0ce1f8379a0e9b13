//! What the SQLite store does with its files.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use deltafan_center::store::{Batch, Table};

use crate::site::{Site, become_active, put, refusal, soon};

/// The content of each file in the data directory.
fn files(site: &Site) -> Vec<Vec<u8>> {
    fs::read_dir(&site.settings.data)
        .unwrap()
        .filter_map(|entry| fs::read(entry.unwrap().path()).ok())
        .collect()
}

async fn until(condition: impl Fn() -> bool) {
    soon(async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    })
    .await;
}

#[tokio::test]
async fn second_center_on_one_directory_is_refused() {
    let site = Site::sqlite().await;
    let _first = become_active(&site.settings).await;
    assert!(refusal(&site.settings).await.contains("in use by another process"));
}

#[tokio::test]
async fn every_file_is_private() {
    let site = Site::sqlite().await;
    let (_storage, term) = become_active(&site.settings).await;
    put(&term, "key", "value").await.unwrap();
    const GROUP_AND_OTHERS: u32 = 0o077;
    for dir in ["data", "data/keys"] {
        let entries = fs::read_dir(site.path(dir)).unwrap().map(|entry| entry.unwrap().path());
        for path in entries.chain([site.path(dir)]) {
            assert_eq!(
                fs::metadata(&path).unwrap().permissions().mode() & GROUP_AND_OTHERS,
                0,
                "{}",
                path.display()
            );
        }
    }
}

#[tokio::test]
async fn erased_values_leave_the_files_even_if_a_backup_was_reading_them() {
    let site = Site::sqlite().await;
    let (_storage, term) = become_active(&site.settings).await;
    let is_on_disk = || files(&site).iter().any(|file| file.windows(6).any(|window| window == b"SECRET"));
    for during_backup in [false, true] {
        for (key, repeats) in [("small", 1), ("large", 5000), ("large", 2000), ("small", 3)] {
            put(&term, key, "SECRET".repeat(repeats)).await.unwrap();
        }
        assert!(is_on_disk());
        let backup = if during_backup { Some(term.backup().await.unwrap()) } else { None };
        let mut batch = Batch::new();
        batch.erase_scope(Table::Channels, "scope");
        term.store().commit(batch).await.unwrap();
        assert!(!during_backup || is_on_disk());
        drop(backup);
        until(|| !is_on_disk()).await;
    }
}

#[tokio::test]
async fn a_long_log_is_copied_into_the_file_and_then_cut() {
    let site = Site::sqlite().await;
    let (_storage, term) = become_active(&site.settings).await;
    let size_mib = |name: &str| fs::metadata(site.settings.data.join(name)).unwrap().len() >> 20;
    put(&term, "large", vec![1; 12 << 20]).await.unwrap();
    until(|| size_mib("store.sqlite") >= 12).await;
    soon(async {
        for number in 0_u64.. {
            put(&term, "small", number.to_string()).await.unwrap();
            if size_mib("store.sqlite-wal") <= 8 {
                break;
            }
        }
    })
    .await;
}

#[tokio::test]
async fn disk_use_levels_off_when_old_rows_are_deleted() {
    let site = Site::sqlite().await;
    let (_storage, term) = become_active(&site.settings).await;
    let mut sizes = Vec::new();
    for number in 0..300_u32 {
        let mut batch = Batch::new();
        batch.put(Table::Channels, "scope", number.to_be_bytes(), vec![1; 100_000]);
        batch.delete_range(Table::Channels, "scope", [], number.saturating_sub(10).to_be_bytes());
        term.store().commit(batch).await.unwrap();
        if number % 150 == 149 {
            sizes.push(fs::metadata(site.path("data/store.sqlite")).unwrap().len());
        }
    }
    let [halfway, at_the_end] = sizes[..] else { panic!("the size was measured twice") };
    assert!(
        halfway > 1_000_000 && at_the_end < halfway + 1_000_000,
        "{sizes:?} after 15 MB and 30 MB were written"
    );
}
