//! From a topic to a channel.

use serde_json::json;

use super::{Kafka, TOPIC, content, has_read, read_so_far};
use crate::fleet::*;

#[tokio::test]
async fn a_topic_becomes_a_channel_and_a_tombstone_deletes() {
    let (fleet, mut kafka) = tokio::join!(Fleet::start(1), Kafka::start(3));
    kafka.produce(json!([[0, "tea", "2"], [1, "käse", "7"], [2, "milk", "1"], [0, "tea", "3"]])).await;
    let mut bridge = fleet.spawn(&kafka.bridge("--channel prices --metrics 127.0.0.1:0"));
    has_read(&fleet, "prices", 4).await;
    assert_eq!(content(&fleet, "prices").await, json!({"tea": "3", "käse": "7", "milk": "1"}));

    kafka.ask(json!(["set_up", false])).await;
    kafka.ask(json!(["set_up", true])).await;
    kafka.produce(json!([[2, "milk", null], [1, "käse", null], [1, "empty", ""]])).await;
    for codec in ["gzip", "snappy", "lz4", "zstd"] {
        kafka.ask(json!(["produce", TOPIC, [[0, codec, "a".repeat(1000)], [0, codec, codec]], codec])).await;
    }
    has_read(&fleet, "prices", 15).await;
    let expected =
        json!({"tea": "3", "empty": "", "gzip": "gzip", "snappy": "snappy", "lz4": "lz4", "zstd": "zstd"});
    assert_eq!(content(&fleet, "prices").await, expected);

    let metrics =
        Http::new(&format!("http://{}", bridge.prints("listening").await.rsplit('=').next().unwrap()));
    let lines = ["deltafan_bridge_records_total 15", "deltafan_bridge_lag_records 0", "deltafan_bridge_up 1"];
    eventually("the metrics say so", async || {
        let text = metrics.get("/metrics").await.text();
        lines.iter().all(|line| text.lines().any(|own| own == *line))
    })
    .await;
    assert!(bridge.terminate().await.success());
}

/// Messages, because a repeated one would show.
#[tokio::test]
async fn killing_two_rival_bridges_and_the_center_loses_and_repeats_no_record() {
    let (mut fleet, mut kafka) = tokio::join!(Fleet::start(1), Kafka::start(2));
    let mut bridges = [(); 2].map(|()| fleet.spawn(&kafka.bridge("--channel purge --messages --linger 0s")));
    for round in 0..6 {
        let records: Vec<_> =
            (round * 1500..(round + 1) * 1500).map(|it| json!([it % 2, null, it.to_string()])).collect();
        kafka.produce(records.into()).await;
        eventually("a part is read", async || read_so_far(&fleet, "purge").await > round * 1500).await;
        match round % 3 {
            2 => fleet.center.restart().await,
            _ => bridges.iter_mut().for_each(Process::respawn),
        }
    }
    has_read(&fleet, "purge", 9000).await;
    let content = content(&fleet, "purge").await;
    let messages = content.as_object().unwrap().iter().filter(|(key, _)| key.parse::<u64>().is_ok());
    let sent: Vec<u64> = messages.map(|(_, body)| body.as_str().unwrap().parse().unwrap()).collect();
    for partition in 0..2 {
        assert!(sent.iter().copied().filter(|it| it % 2 == partition).eq((partition..9000).step_by(2)));
    }
}

#[tokio::test]
async fn records_that_cannot_be_published_are_set_aside_and_the_rest_go_on() {
    let (fleet, mut kafka) =
        tokio::join!(Fleet::builder().center_flags(&["--max-value-size", "10"]).start(1), Kafka::start(1));
    kafka.ask(json!(["create", "aside", 1])).await;
    let records = json!([
        [0, "a", "1"],
        [0, null, "no key"],
        [0, "b", "2"],
        [0, "b", "far too large"],
        [0, "c\n", "3"],
        [0, "d", "4"]
    ]);
    kafka.produce(records).await;
    let mut bridge = fleet.spawn(&kafka.bridge("--channel prices --set-aside-topic aside"));
    has_read(&fleet, "prices", 6).await;
    assert_eq!(content(&fleet, "prices").await, json!({"a": "1", "b": "2", "d": "4"}));
    assert!(bridge.logs("it has no key").await.contains("offset=1"));

    let aside = kafka.ask(json!(["read", "aside"])).await;
    let copy = |it: &serde_json::Value| json!([it["headers"]["deltafan-source"], it["value"]]);
    let mut copies: Vec<_> = aside.as_array().unwrap().iter().map(copy).collect();
    copies.sort_by_key(ToString::to_string);
    assert_eq!(
        json!(copies),
        json!([["prices:0:1", "no key"], ["prices:0:3", "far too large"], ["prices:0:4", "3"]])
    );
}

#[tokio::test]
async fn a_guard_on_the_channel_makes_records_wait() {
    let (fleet, mut kafka) = tokio::join!(Fleet::start(1), Kafka::start(1));
    fleet.put("prices", "a", "1").await;
    fleet.cli(&["channels", "set", "prices", "--size-guard", "2"]).await.ok();
    kafka.produce(json!([[0, "a", "much larger"]])).await;
    let mut bridge = fleet.spawn(&kafka.bridge("--channel prices"));
    bridge.logs("records wait").await;
    fleet.cli(&["channels", "set", "prices", "--size-guard", "100"]).await.ok();
    has_read(&fleet, "prices", 1).await;
    assert_eq!(content(&fleet, "prices").await, json!({"a": "much larger"}));

    bridge.kill();
    kafka.produce(json!([[0, null, "a message"]])).await;
    fleet.cli(&kafka.bridge("--channel prices --messages")).await.exits(1).says("--messages decides");
}

#[tokio::test]
async fn offsets_that_retention_has_removed_stop_the_bridge_until_it_may_skip_them() {
    let (fleet, mut kafka) = tokio::join!(Fleet::start(1), Kafka::start(1));
    kafka.produce(json!([[0, "before", "1"]])).await;
    let mut bridge = fleet.spawn(&kafka.bridge("--channel prices --start-at now"));
    bridge.logs("bridging the topic").await;
    bridge.kill();
    // The mock cluster keeps 5 MiB of a partition.
    kafka.ask(json!(["flood", TOPIC, 1, 700, 1, 10_000])).await;
    let stopped = fleet.cli(&kafka.bridge("--channel prices --start-at now")).await;
    stopped.exits(1).says("the offsets 1 to").says("removed, as by retention");

    let _bridge = fleet.spawn(&kafka.bridge("--channel prices --skip-missing"));
    has_read(&fleet, "prices", 701).await;
    assert_eq!(content(&fleet, "prices").await, json!({"key-0": format!("{:.<10000}", 699)}));
}

#[tokio::test]
async fn a_topic_that_was_made_anew_stops_the_bridge_even_if_it_has_grown_past_the_bookmarks() {
    let (fleet, mut earlier, mut anew) = tokio::join!(Fleet::start(1), Kafka::start(2), Kafka::start(1));
    earlier.produce(json!([[0, "tea", "2"], [1, "jam", "4"]])).await;
    let mut bridge = fleet.spawn(&earlier.bridge("--channel prices"));
    has_read(&fleet, "prices", 2).await;
    bridge.kill();

    anew.produce(json!([[0, "tea", "3"], [0, "milk", "1"], [0, "jam", "5"]])).await;
    fleet.cli(&anew.bridge("--channel prices")).await.exits(1).says("was made anew");
    let mut bridge = fleet.spawn(&anew.bridge("--channel prices --skip-missing"));
    has_read(&fleet, "prices", 3).await;
    assert_eq!(content(&fleet, "prices").await, json!({"tea": "3", "milk": "1", "jam": "5"}));

    bridge.kill();
    fleet.spawn(&anew.bridge("--channel prices")).logs("bridging the topic").await;
}

#[tokio::test]
async fn the_bridge_signs_in_over_tls_with_each_mechanism() {
    let (fleet, mut kafka) = tokio::join!(Fleet::start(0), Kafka::start(1));
    kafka.produce(json!([[0, "a", "1"]])).await;
    let tls = Certificate::issue(&fleet.dir().join("tls"));
    let address = kafka.ask(json!(["guard", tls.cert_file, tls.key_file, "bridge", "hunter2"])).await;
    kafka.address = address.as_str().unwrap().to_owned();
    fleet.file("good", "hunter2\r\n");
    fleet.file("bad", "hunter3");
    for mechanism in ["plain", "scram-sha-256", "SCRAM-SHA-512"] {
        let flags = format!(
            "--channel {mechanism} --tls --tls-ca-file {} --sasl {mechanism} --sasl-user bridge --sasl-password-file",
            tls.ca_file
        );
        fleet.cli(&kafka.bridge(&format!("{flags} bad"))).await.exits(1).says("authentication");
        let _bridge = fleet.spawn(&kafka.bridge(&format!("{flags} good")));
        has_read(&fleet, mechanism, 1).await;
    }
    let mut untrusting = fleet.spawn(&kafka.bridge("--channel other --tls"));
    untrusting.logs("certificate").await;
}

#[tokio::test]
async fn a_deleted_channel_is_built_again_while_the_topic_is_quiet_whatever_the_bridge_started_at() {
    let (fleet, mut kafka) = tokio::join!(Fleet::start(1), Kafka::start(2));
    kafka.produce(json!([[0, "tea", "2"]])).await;
    let _bridge = fleet.spawn(&kafka.bridge("--channel prices --start-at now"));
    has_read(&fleet, "prices", 1).await;
    kafka.produce(json!([[1, "milk", "1"]])).await;
    has_read(&fleet, "prices", 2).await;
    assert_eq!(content(&fleet, "prices").await, json!({"milk": "1"}));

    fleet.api().delete("/v1/channels/prices").await.expect(201);
    has_read(&fleet, "prices", 2).await;
    assert_eq!(content(&fleet, "prices").await, json!({"tea": "2", "milk": "1"}));
}
