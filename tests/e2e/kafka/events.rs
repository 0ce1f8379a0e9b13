//! From the center's events to a topic.

use serde_json::{Value, json};

use super::{Kafka, TOPIC};
use crate::fleet::*;

/// The topic's events, once it has the publish of `version`.
async fn events_through(kafka: &mut Kafka, version: u64) -> Vec<Value> {
    eventually_some("the topic has the event", async || {
        let records = kafka.ask(json!(["read", TOPIC])).await;
        let event = |record: &Value| serde_json::from_str(record["value"].as_str().unwrap()).unwrap();
        let events: Vec<Value> = records.as_array().unwrap().iter().map(event).collect();
        events.iter().any(|event| event["version"] == version).then_some(events)
    })
    .await
}

#[tokio::test]
async fn each_event_reaches_the_topic_once_and_in_order_across_crashes() {
    let (mut fleet, mut kafka) = tokio::join!(Fleet::start(0), Kafka::start(2));
    fleet.put("waf", "rule", "1").await;
    let mut bridge = fleet.spawn(&kafka.bridge("--events"));
    events_through(&mut kafka, 1).await;
    bridge.kill();
    fleet.put("waf", "rule", "2").await;
    bridge.respawn();
    events_through(&mut kafka, 2).await;
    fleet.center.restart().await;
    fleet.put("waf", "rule", "3").await;
    assert_eq!(events_through(&mut kafka, 3).await, fleet.events("*").await);

    bridge.kill();
    kafka.produce(json!([[0, "someone", "else's"]])).await;
    fleet.cli(&kafka.bridge("--events")).await.exits(1).says("a topic of its own");
}

#[tokio::test]
async fn events_that_the_center_has_dropped_stop_the_bridge_until_it_may_skip_them() {
    let (fleet, mut kafka) =
        tokio::join!(Fleet::builder().center_flags(&["--events-size", "2KiB"]).start(0), Kafka::start(1));
    let mut bridge = fleet.spawn(&kafka.bridge("--events --start-at now"));
    bridge.logs("bridging the events").await;
    fleet.put("waf", "rule", "1").await;
    assert_eq!(events_through(&mut kafka, 1).await.len(), 1);
    bridge.kill();
    for number in 2..=30 {
        fleet.put("waf", "rule", &number.to_string()).await;
    }
    eventually("old events are gone", async || fleet.events("*").await.len() < 15).await;
    fleet.cli(&kafka.bridge("--events")).await.exits(1).says("no longer kept");
    let _bridge = fleet.spawn(&kafka.bridge("--events --skip-missing"));
    events_through(&mut kafka, 30).await;
}
