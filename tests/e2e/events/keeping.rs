//! What no flood or crash takes out of the events, and what an erasure does.

use std::collections::BTreeMap;

use serde_json::json;

use crate::fleet::*;

#[tokio::test]
async fn every_secret_that_was_read_is_found_with_its_reader_and_its_number_of_reads() {
    let mut fleet = Fleet::start(0).await;
    fleet.cli(&["channels", "set", "db", "--secret"]).await.ok();
    let keys: Vec<_> = (0..150).map(|number| format!("key-{number}")).collect();
    let changes: Vec<_> = keys.iter().map(|key| json!({"key": key, "value": "hunter2"})).collect();
    fleet.publish("db", json!({"changes": changes})).await;
    let token = fleet.token(&["--role", "publisher", "--name", "alice"]).await;
    let alice = fleet.api().with_token(&token);

    let mut reads = BTreeMap::new();
    for key in keys.iter().map(String::as_str).chain(["key-7"; 110]) {
        alice.get(&format!("/v1/channels/db/keys/{key}")).await.expect(200);
        *reads.entry(key).or_insert(0) += 1;
    }
    fleet.center.kill();
    fleet.center.restart().await;
    fleet.center.ready().await;

    let events = fleet.events("secret.read").await;
    let mut recorded = BTreeMap::new();
    for event in &events {
        assert_eq!(event["actor"], "alice");
        *recorded.entry(event["details"]["key"].as_str().unwrap()).or_insert(0) +=
            event["count"].as_u64().unwrap();
    }
    assert_eq!(recorded, reads);
    assert_eq!(events.len(), 149 + 100 + 1, "the repeats of one key are folded");
}

#[tokio::test]
async fn a_flood_pushes_out_only_events_of_its_own_family() {
    let fleet = Fleet::builder().center_flags(&["--events-size", "8KiB"]).start(0).await;
    fleet.cli(&["channels", "set", "db", "--secret"]).await.ok();
    fleet.put("db", "password", "hunter2").await;
    fleet.api().get("/v1/channels/db/keys/password").await.expect(200);
    let records = "secret.*,token.*,channel.*";
    let before = fleet.events(records).await;
    assert_eq!(before.len(), 4);

    for number in 0..80 {
        fleet.put(&format!("device-{number}"), "key", "value").await;
    }
    eventually("old publishes are gone", async || fleet.events("version.*").await.len() < 45).await;
    assert_eq!(fleet.events(records).await, before);
    fleet.cli(&["events", "--type", "secret.read"]).await.ok().says("read \"password\" of db");
    fleet.cli(&["events", "--last", "1000"]).await.ok().says("device-79");
}

#[tokio::test]
async fn an_erasure_takes_what_edges_said_out_of_the_channels_earlier_events() {
    let fleet = Fleet::start(1).await;
    for channel in ["db", "other"] {
        let mut edge = fleet.subscribed(0, "till", channel).await;
        edge.update_to(fleet.put(channel, "password", "old").await).await;
        edge.ack(channel, 1).await;
        fleet.status_becomes(channel, json!({"acked": 1})).await;
        let _put = fleet.spawn(&["put", channel, "password", "new", "--rollout", "100%"]);
        edge.update_to(2).await;
        edge.nack(channel, 2, &format!("cannot log in with {channel}-hunter2")).await;
        edge.update_to(3).await;
    }
    let recorded = async || json!(fleet.events("rollout.rolled_back").await).to_string();
    assert!(recorded().await.contains("db-hunter2"));

    fleet.cli(&["history", "erase", "db", "--before", "3"]).await.ok();
    eventually("no event quotes the edge", async || !recorded().await.contains("db-hunter2")).await;
    let left = recorded().await;
    assert!(left.contains("rolled back version 2 of db") && left.contains("other-hunter2"), "{left}");
}
