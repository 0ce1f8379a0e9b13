//! What a center finds after a crash, a power cut or a slip of the hand.

use std::fs;
use std::path::Path;

use deltafan_center::restore;
use deltafan_center::store::{Storage, StorageSettings};
use futures_util::TryStreamExt;

use crate::site::{Site, become_active, copy_dir, keys, put, refusal, start_and_stop, term_of};

type Damage = fn(&Path);

const DAMAGES: [(&str, Damage); 4] = [
    ("missing", |path| fs::remove_file(path).unwrap()),
    ("empty", |path| fs::write(path, "").unwrap()),
    ("zeroed", |path| fs::write(path, vec![0; fs::read(path).unwrap().len()]).unwrap()),
    ("cut short", |path| {
        let bytes = fs::read(path).unwrap();
        fs::write(path, &bytes[..bytes.len() / 2]).unwrap();
    }),
];

fn copy_of(site: &Site, name: &str) -> StorageSettings {
    copy_dir(&site.settings.data, &site.path(name));
    StorageSettings { data: site.path(name), ..site.settings.clone() }
}

#[tokio::test]
async fn damaged_file_is_named_and_the_center_refuses_every_time() {
    let site = Site::sqlite().await;
    let (_storage, term) = become_active(&site.settings).await;
    put(&term, "key", vec![1; 50_000]).await.unwrap();
    term.release().await;

    // The copies are numbered, because a directory that was named after the file would pass the check by itself.
    for (index, file) in ["store.sqlite", "ledger.sqlite", "keys/root.key"].into_iter().enumerate() {
        for (damage, inflict) in DAMAGES {
            let copy = copy_of(&site, &format!("{damage} {index}"));
            inflict(&copy.data.join(file));
            for _ in 0..2 {
                let refusal = refusal(&copy).await;
                assert!(refusal.contains(file), "{file} is {damage}: {refusal}");
            }
        }
    }
}

#[tokio::test]
async fn commits_lost_with_the_log_are_noticed() {
    let site = Site::sqlite().await;
    let (_storage, term) = become_active(&site.settings).await;
    // A backup that is being read keeps the commits from being moved out of the log.
    let _reader = term.backup().await.unwrap();
    for key in ["a", "b", "c"] {
        put(&term, key, "value").await.unwrap();
    }
    assert_eq!(keys(&term_of(&copy_of(&site, "crashed")).await).await, "a b c");

    for (damage, inflict) in DAMAGES {
        let copy = copy_of(&site, damage);
        inflict(&copy.data.join("store.sqlite-wal"));
        assert!(refusal(&copy).await.contains("commits are gone"), "{damage}");
        fs::remove_file(copy.data.join("store.sqlite-commits")).unwrap();
        assert_ne!(keys(&term_of(&copy).await).await, "a b c");
    }
}

#[tokio::test]
async fn damage_to_a_file_that_holds_no_data_is_mended() {
    let site = Site::sqlite().await;
    let (_storage, term) = become_active(&site.settings).await;
    put(&term, "key", "value").await.unwrap();
    term.release().await;
    let token = fs::read(site.path("data/admin.token")).unwrap();

    for (damage, inflict) in DAMAGES {
        let copy = copy_of(&site, damage);
        for file in ["admin.token", "lock", "store.sqlite-shm", "store.sqlite-commits"] {
            inflict(&copy.data.join(file));
        }
        assert_eq!(keys(&term_of(&copy).await).await, "key");
        assert_eq!(fs::read(copy.data.join("admin.token")).unwrap(), token);
    }
}

#[tokio::test]
async fn crash_at_any_step_of_the_first_start_does_not_prevent_the_second() {
    let site = Site::sqlite().await;
    drop(Storage::open(&site.settings).await.unwrap());

    let steps = ["lock", "keys", "ledger.sqlite", "store.sqlite", "backend", "admin.token"];
    for done in 1..steps.len() {
        let data = site.path(&format!("after step {done}"));
        fs::create_dir(&data).unwrap();
        for name in &steps[..done] {
            copy_dir(&site.settings.data.join(name), &data.join(name));
        }
        fs::write(data.join(format!("{}.partial", steps[done])), "half").unwrap();

        let (_storage, term) =
            become_active(&StorageSettings { data: data.clone(), ..site.settings.clone() }).await;
        put(&term, "key", "value").await.unwrap();
        assert!(data.join("admin.token").exists());
    }
}

#[tokio::test]
async fn backup_with_any_part_lost_or_changed_restores_nothing() {
    let site = Site::sqlite().await;
    let (_storage, term) = become_active(&site.settings).await;
    put(&term, "key", "value").await.unwrap();
    let parts: Vec<_> = term.backup().await.unwrap().try_collect().await.unwrap();
    let whole = parts.concat();

    let without_a_part = (0..parts.len()).map(|gone| [&parts[..gone], &parts[gone + 1..]].concat().concat());
    let cut_short = (0..whole.len()).map(|length| whole[..length].to_vec());
    let [_header, _keys, rows, end] = &parts[..] else { panic!("the backup has {} parts", parts.len()) };
    let middle_of_rows = whole.len() - end.len() - rows.len() / 2;
    let mut changed = whole.clone();
    changed[middle_of_rows] = !changed[middle_of_rows];
    let target = StorageSettings { data: site.path("restored"), ..site.settings.clone() };
    for bytes in without_a_part.chain(cut_short).chain([changed]) {
        fs::write(site.path("backup"), &bytes).unwrap();
        assert!(restore::from_backup(&site.path("backup"), &target).await.is_err(), "{bytes:?}");
        assert!(!target.data.exists());
    }
}

#[tokio::test]
async fn center_refuses_a_database_that_lost_its_store_or_has_a_newer_one() {
    let mut site = Site::postgres().await;
    start_and_stop(&site.settings).await;
    let forgot_the_flag = StorageSettings { postgres_url: None, ..site.settings.clone() };
    assert!(refusal(&forgot_the_flag).await.contains("give --store"));

    let client = site.server().client().await;
    client.batch_execute("UPDATE deltafan_store SET format = format + 1").await.unwrap();
    assert!(refusal(&site.settings).await.contains("newer than this release"));
    client
        .batch_execute("DROP TABLE deltafan_store, deltafan_lease, deltafan_lanes, deltafan_rows")
        .await
        .unwrap();
    let refusal = refusal(&site.settings).await;
    assert!(refusal.contains("is missing") && !refusal.contains("hunter2"), "{refusal}");
}
