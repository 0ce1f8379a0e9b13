use serde_json::json;

use super::value;
use crate::fleet::*;

#[tokio::test]
async fn store_moves_from_sqlite_to_postgres_and_the_fleet_carries_on() {
    let postgres = Postgres::start().await;
    let mut fleet = Fleet::start(1).await;
    fleet.put("waf", "rule", "first").await;
    let keyed = fleet.api().with_header("idempotency-key", "once");
    let answer = keyed.put("/v1/channels/waf/keys/rule", "second").await.expect(201).json();
    let mut edge = fleet.subscribed(0, "edge-1", "waf").await;
    edge.update_to(2).await;
    edge.ack("waf", 2).await;
    fleet.status_becomes("waf", json!({"acked": 1})).await;

    let url = postgres.url();
    let move_store = ["store", "move", "--data", "center", "--to", &url];
    fleet.cli(&move_store).await.exits(1).says("in use");
    assert!(fleet.center.terminate().await.success());
    let mut too_early = fleet.center.command();
    too_early.args(["--store", &url]);
    Run::of(too_early).await.exits(1).says("deltafan store move");
    fleet
        .cli(&["store", "move", "--data", "centre", "--to", &url])
        .await
        .exits(1)
        .says("holds no SQLite store");
    fleet.cli(&move_store).await.ok();
    for file in std::fs::read_dir(fleet.dir().join("center")).unwrap() {
        let name = file.unwrap().file_name();
        assert!(!name.to_string_lossy().contains("sqlite"), "{name:?} would keep values past their erasure");
    }
    fleet.cli(&move_store).await.exits(1);
    Run::of(fleet.center.command()).await.exits(1).says("give --store");

    fleet.center.flags.extend(["--store".into(), url]);
    fleet.center.restart().await;
    fleet.status_becomes("waf", json!({"version": 2, "acked": 1})).await;
    assert_eq!(keyed.put("/v1/channels/waf/keys/rule", "second").await.expect(201).json(), answer);
    fleet.cli(&["rollback", "waf"]).await.ok();
    assert_eq!(edge.update_to(3).await["changes"], json!([{"key": "rule", "value": "first"}]));
}

#[tokio::test]
async fn store_moves_back_from_postgres_through_a_backup() {
    let postgres = Postgres::start().await;
    let mut fleet = Fleet::builder().center_flags(&["--store", &postgres.url()]).start(0).await;
    fleet.put("waf", "rule", "deny").await;
    fleet.cli(&["backup", "copy"]).await.ok();
    fleet.cli(&["restore", "copy", "--data", "on-sqlite"]).await.ok();
    fleet
        .cli(&["store", "move", "--data", "on-sqlite", "--to", &postgres.url()])
        .await
        .exits(1)
        .says("never overwritten");

    fleet.center = Server::center(&fleet.dir().join("on-sqlite"), &[], None).await;
    assert_eq!(value(&fleet, "waf", "rule").await.unwrap(), "deny");
}
