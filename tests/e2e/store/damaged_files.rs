use std::fs;

use super::value;
use crate::fleet::*;

#[tokio::test]
async fn center_refuses_to_start_on_any_damaged_file_and_starts_once_it_is_back() {
    let mut fleet = Fleet::start(0).await;
    fleet.put("waf", "rule", "deny").await;
    assert!(fleet.center.terminate().await.success());

    for name in ["store.sqlite", "ledger.sqlite", "keys/root.key"] {
        let path = fleet.center.data_dir().join(name);
        let whole = fs::read(&path).unwrap();
        for damaged in [Some(&[][..]), Some(&whole[..whole.len() / 2]), Some(&vec![0; whole.len()]), None] {
            damaged.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
            let start = Run::of(fleet.center.command()).await.exits(1).says(name);
            assert_eq!(start.stdout, "", "it must not have listened");
        }
        fs::write(&path, whole).unwrap();
    }
    fleet.center.restart().await;
    assert_eq!(value(&fleet, "waf", "rule").await.unwrap(), "deny");
}

#[tokio::test]
async fn center_that_crashed_and_lost_its_log_does_not_forget_an_answered_publish_in_silence() {
    let mut fleet = Fleet::start(0).await;
    fleet.put("waf", "rule", "deny").await;
    fleet.center.kill();

    fs::write(fleet.center.data_dir().join("store.sqlite-wal"), "").unwrap();
    Run::of(fleet.center.command()).await.exits(1).says("commits are gone");
}

#[tokio::test]
async fn second_center_on_the_same_directory_is_refused_and_disturbs_nothing() {
    let fleet = Fleet::start(0).await;
    let flags = ["--data", &fleet.path("center"), "--http", "127.0.0.1:0", "--quic", "127.0.0.1:0"];
    Run::of(command(CENTER, &flags)).await.exits(1).says("in use by another process");
    assert_eq!(fleet.put("waf", "rule", "deny").await, 1);
}
