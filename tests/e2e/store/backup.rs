use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use super::value;
use crate::fleet::*;

#[tokio::test]
async fn restored_center_has_its_history_tokens_keys_and_ledger_and_relays_rejoin_it() {
    let mut fleet = Fleet::start(1).await;
    fleet.cli(&["keys", "rotate"]).await.ok();
    let publisher = fleet.token(&["--role", "publisher"]).await;
    fleet.put("waf", "rule", "first").await;
    fleet.put("waf", "rule", "second").await;
    let mut edge = fleet.subscribed(0, "edge-1", "waf").await;
    edge.update_to(2).await;
    edge.ack("waf", 2).await;
    fleet.status_becomes("waf", json!({"acked": 1})).await;
    let keys = fleet.api().get("/v1/keys").await.json();

    fleet.cli(&["backup", "copy"]).await.ok().says("wrote copy");
    assert_eq!(fs::metadata(fleet.path("copy")).unwrap().permissions().mode() & 0o777, 0o600);
    fleet.restore_center("copy").await;

    assert_eq!(fs::read_to_string(fleet.admin_token_file()).unwrap().trim(), fleet.admin_token);
    assert_eq!(fleet.api().get("/v1/keys").await.json(), keys);
    fleet.status_becomes("waf", json!({"version": 2, "acked": 1})).await;
    let rollback = fleet.api().with_token(&publisher).post("/v1/channels/waf/rollback", &json!({})).await;
    let version = rollback.expect(201).json()["version"].as_u64().unwrap();
    assert_eq!(edge.update_to(version).await["changes"], json!([{"key": "rule", "value": "first"}]));
}

#[tokio::test]
async fn backup_taken_during_publishes_holds_one_whole_version() {
    let mut fleet = Fleet::start(0).await;
    let publish = async |number: u64| {
        let changes: Vec<_> = ["a", "z"].map(|key| json!({"key": key, "value": number.to_string()})).into();
        assert_eq!(fleet.publish("pair", json!({ "changes": changes })).await, number);
    };
    publish(1).await;
    let publish_for_good = async {
        for number in 2.. {
            publish(number).await;
        }
    };
    tokio::select! {
        () = publish_for_good => unreachable!(),
        backup = fleet.cli(&["backup", "copy"]) => backup.ok(),
    };
    fleet.restore_center("copy").await;

    let version = fleet.api().get("/v1/channels/pair").await.json()["version"].to_string();
    assert_eq!(value(&fleet, "pair", "a").await.unwrap(), version);
    assert_eq!(value(&fleet, "pair", "z").await.unwrap(), version);
}

#[tokio::test]
async fn failed_backup_leaves_the_earlier_one_alone() {
    let fleet = Fleet::start(0).await;
    let backup = fleet.file("backups/copy", "the earlier one");
    let publisher = fleet.file("publisher.token", fleet.token(&["--role", "publisher"]).await);
    fleet.cli(&["backup", &backup, "--token-file", &publisher]).await.exits(1).says("admin");
    fleet.cli(&["backup", "backups"]).await.exits(1).says("not an ordinary file");
    fleet.cli(&["backup", "nowhere/copy"]).await.exits(1).says("cannot write nowhere/copy");

    assert_eq!(fs::read_to_string(&backup).unwrap(), "the earlier one");
    assert_eq!(fs::read_dir(fleet.path("backups")).unwrap().count(), 1);
}

#[tokio::test]
async fn restore_overwrites_nothing_and_takes_only_a_whole_backup() {
    let mut fleet = Fleet::start(0).await;
    fleet.cli(&["backup", "copy"]).await.ok();
    fleet.put("waf", "rule", "newer than the backup").await;
    let whole = fs::read(fleet.path("copy")).unwrap();
    fleet.file("cut", &whole[..whole.len() - 1]);

    fleet.cli(&["restore", "cut", "--data", "new"]).await.exits(1).says("cut short");
    fleet.cli(&["restore", "edge.token", "--data", "new"]).await.exits(1).says("not a file made by");
    assert!(!fleet.dir().join("new").exists());
    fleet.cli(&["init", "--keys", "other"]).await.ok();
    fleet
        .cli(&["restore", "copy", "--data", "new", "--keys", "other"])
        .await
        .exits(1)
        .says("already holds keys");
    fleet.cli(&["restore", "copy", "--data", "center"]).await.exits(1).says("in use");
    fleet.center.kill();
    fleet.cli(&["restore", "copy", "--data", "center"]).await.exits(1).says("never overwritten");

    fleet.center.restart().await;
    assert_eq!(value(&fleet, "waf", "rule").await.unwrap(), "newer than the backup");
}
