//! What holds on SQLite and on PostgreSQL alike.

use deltafan_center::store::{Batch, MemoryRows, Scan, StorageSettings, StoreError, Table, Term};
use deltafan_center::{keys, restore};
use fastrand::Rng;
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;

use crate::site::{Site, become_active, keys, put, refusal, start_and_stop, term_of};

macro_rules! on_both_back_ends {
    ($($test:ident),* $(,)?) => {
        mod sqlite {
            $(#[tokio::test] async fn $test() { super::$test(super::Site::sqlite().await).await })*
        }
        mod postgres {
            $(#[tokio::test] async fn $test() { super::$test(super::Site::postgres().await).await })*
        }
    };
}

on_both_back_ends!(
    random_batches_leave_the_rows_that_a_map_would,
    large_values_arrive_whole_in_short_pages,
    first_page_ends_the_scan_at_its_rows_or_bytes,
    release_writes_what_is_queued_and_nothing_later,
    backup_holds_one_moment_and_restores_onto_the_same_back_end,
    only_four_backups_are_read_at_once,
    other_keys_are_refused,
);

const TABLES: [Table; 3] = [Table::Tokens, Table::Channels, Table::Ledger];
const SCOPES: [&str; 5] = ["", "a", "a.b", "B", "规则"];

fn random_key(rng: &mut Rng) -> Vec<u8> {
    (0..rng.usize(0..3)).map(|_| [0, 1, b'\'', 0xff][rng.usize(0..4)]).collect()
}

fn random_batch(rng: &mut Rng) -> Batch {
    let mut batch = Batch::new();
    // A batch may write to only one lane.
    let tables: &[Table] = if rng.bool() { &[Table::Tokens, Table::Channels] } else { &[Table::Ledger] };
    for _ in 0..rng.usize(0..8) {
        let table = *rng.choice(tables).unwrap();
        let scope = rng.choice(SCOPES).unwrap();
        match rng.u8(0..20) {
            0 => batch.erase_scope(table, scope),
            1..3 => batch.delete_range(table, scope, random_key(rng), random_key(rng)),
            3..6 => batch.delete(table, scope, random_key(rng)),
            _ => batch.put(table, scope, random_key(rng), vec![rng.u8(..); rng.usize(0..4)]),
        }
    }
    batch
}

fn random_scan(rng: &mut Rng) -> Scan {
    let table = rng.choice(TABLES).unwrap();
    let scope = rng.choice(SCOPES).unwrap();
    let scan = match rng.u8(0..3) {
        0 => Scan::table(table),
        1 => Scan::scope(table, scope),
        _ => Scan::range(table, scope, random_key(rng), random_key(rng)),
    };
    let rows = rng.usize(1..20);
    match rng.u8(0..3) {
        0 => scan.first_page(rows, rng.usize(0..12)),
        1 => scan.last_page(rows, rng.usize(0..12)),
        _ => scan.page_rows(rows),
    }
}

async fn assert_same_rows(term: &Term, model: &MemoryRows) {
    for scan in TABLES.map(Scan::table) {
        assert_eq!(term.store().scan_all(scan.clone()).await.unwrap(), model.scan_all(scan));
    }
}

async fn random_batches_leave_the_rows_that_a_map_would(site: Site) {
    let (storage, term) = become_active(&site.settings).await;
    let store = term.store();
    let mut model = MemoryRows::default();
    let mut rng = Rng::with_seed(7);
    for _ in 0..60 {
        // The batches are sent without waiting, so that they share a commit.
        let batches: Vec<_> = (0..rng.usize(1..10)).map(|_| random_batch(&mut rng)).collect();
        for batch in &batches {
            model.apply(batch);
        }
        try_join_all(batches.into_iter().map(|batch| store.commit(batch))).await.unwrap();

        for scan in [random_scan(&mut rng), random_scan(&mut rng)] {
            assert_eq!(store.scan(scan.clone()).await.unwrap(), model.scan(scan.clone()));
            assert_eq!(store.scan_all(scan.clone()).await.unwrap(), model.scan_all(scan));
        }
        let key = random_key(&mut rng);
        assert_eq!(store.get(Table::Ledger, "a", &key).await.unwrap(), model.get(Table::Ledger, "a", &key));
    }
    term.release().await;
    drop((storage, term, store));
    assert_same_rows(&term_of(&site.settings).await, &model).await;
}

async fn large_values_arrive_whole_in_short_pages(site: Site) {
    let (_storage, term) = become_active(&site.settings).await;
    let values = [1, 2, 3].map(|byte| vec![byte; 9 << 20]);
    let mut batch = Batch::new();
    for value in &values {
        batch.put(Table::Channels, &"c".repeat(200), &value[..1800], value.clone());
    }
    term.store().commit(batch).await.unwrap();

    assert_eq!(term.store().scan(Scan::table(Table::Channels)).await.unwrap().rows.len(), 2);
    let rows = term.store().scan_all(Scan::table(Table::Channels)).await.unwrap();
    assert!(rows.iter().map(|row| &row.value).eq(&values));
}

async fn first_page_ends_the_scan_at_its_rows_or_bytes(site: Site) {
    let (_storage, term) = become_active(&site.settings).await;
    try_join_all(["a", "b", "c", "d"].map(|key| put(&term, key, "ten bytes."))).await.unwrap();
    for (rows, bytes, expected) in [(3, 100, 3), (9, 11, 2), (9, 0, 1), (9, 100, 4)] {
        let scan = Scan::table(Table::Channels).first_page(rows, bytes);
        assert_eq!(term.store().scan_all(scan).await.unwrap().len(), expected);
    }
}

async fn release_writes_what_is_queued_and_nothing_later(site: Site) {
    let (storage, term) = become_active(&site.settings).await;
    let mut mixed = Batch::new();
    mixed.put(Table::Channels, "scope", "mixed", "");
    mixed.put(Table::Ledger, "scope", "mixed", "");
    assert!(matches!(term.store().commit(mixed).await, Err(StoreError::Unavailable(_))));

    drop(put(&term, "queued", ""));
    term.release().await;
    assert!(!term.is_current());
    assert_eq!(put(&term, "late", "").await, Err(StoreError::LeaseLost));
    assert_eq!(keys(&crate::site::soon(storage.campaign("http://first")).await.unwrap()).await, "queued");
}

async fn backup_holds_one_moment_and_restores_onto_the_same_back_end(site: Site) {
    let (storage, term) = become_active(&site.settings).await;
    let mut model = MemoryRows::default();
    let mut rng = Rng::with_seed(8);
    for batch in (0..50).map(|_| random_batch(&mut rng)) {
        model.apply(&batch);
        term.store().commit(batch).await.unwrap();
    }
    let stream = term.backup().await.unwrap();
    put(&term, "after the backup began", "").await.unwrap();
    let file = site.path("backup");
    std::fs::write(&file, stream.try_collect::<Vec<_>>().await.unwrap().concat()).unwrap();
    term.release().await;
    let first_tokens = storage.secret().first_tokens();
    drop((storage, term));

    let in_place = restore::from_backup(&file, &site.settings).await.unwrap_err().to_string();
    assert!(in_place.contains("already holds a center's data"), "{in_place}");
    let elsewhere = StorageSettings { data: site.path("restored"), ..site.settings.clone() };
    if let Some(postgres) = &site.postgres {
        assert!(
            restore::from_backup(&file, &elsewhere).await.unwrap_err().to_string().contains("the database")
        );
        let drop_tables = "DROP TABLE deltafan_store, deltafan_lease, deltafan_lanes, deltafan_rows";
        postgres.client().await.batch_execute(drop_tables).await.unwrap();
    }
    restore::from_backup(&file, &elsewhere).await.unwrap();
    let (storage, term) = become_active(&elsewhere).await;
    assert_same_rows(&term, &model).await;
    assert_eq!(storage.secret().first_tokens(), first_tokens);
}

async fn only_four_backups_are_read_at_once(site: Site) {
    let (_storage, term) = become_active(&site.settings).await;
    let mut backups = try_join_all((0..4).map(|_| term.backup())).await.unwrap();
    assert!(matches!(term.backup().await, Err(StoreError::Unavailable(_))));
    backups.pop();
    assert!(term.backup().await.is_ok());
}

async fn other_keys_are_refused(site: Site) {
    start_and_stop(&site.settings).await;
    keys::init(&site.path("other")).unwrap();
    let with_keys = |name| StorageSettings { keys: Some(site.path(name)), ..site.settings.clone() };
    assert!(refusal(&with_keys("other")).await.contains("made with other keys"));
    assert!(refusal(&with_keys("none")).await.contains("root.key is missing"));
    assert!(!site.path("none").exists());
}
