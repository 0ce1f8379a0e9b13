//! Records as commands, which must run neither late nor twice.

use std::time::SystemTime;

use serde_json::json;

use super::{Kafka, TOPIC, content, has_read};
use crate::fleet::*;

/// An agent that writes a line for each command, and one for each gap.
fn start_agent(fleet: &Fleet) -> Process {
    let command = r#"echo "$(cat)${DELTAFAN_MISSED:+missed $DELTAFAN_MISSED}" >> ran"#;
    fleet.agent(&[0], "till", "commands", &["--exec", command])
}

async fn has_run(fleet: &Fleet, expected: &[&str]) {
    let ran = || std::fs::read_to_string(fleet.path("ran")).unwrap_or_default();
    eventually("the last command has run", async || ran().lines().last() == expected.last().copied()).await;
    assert_eq!(ran().lines().collect::<Vec<_>>(), expected);
}

#[tokio::test]
async fn a_message_has_only_what_is_left_of_its_records_life_and_edges_hear_of_one_that_came_too_late() {
    let (fleet, mut kafka) = tokio::join!(Fleet::start(1), Kafka::start(1));
    let _agent = start_agent(&fleet);
    kafka.produce(json!([[0, null, "first"]])).await;
    let _bridge = fleet.spawn(&kafka.bridge("--channel commands --messages --ttl 1h"));
    has_run(&fleet, &["first"]).await;

    let aged =
        json!([["days old", 9000], ["too old", 61], ["old", 50], ["new", 0], ["from a fast clock", -600]]);
    kafka.ask(json!(["produce_aged", TOPIC, aged])).await;
    has_read(&fleet, "commands", 6).await;
    has_run(&fleet, &["first", "missed 2", "old", "new", "from a fast clock"]).await;

    let content = content(&fleet, "commands").await;
    let now_ms = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap().as_millis();
    let minutes_left = |number: u64| {
        let expires_ms: u128 = content[format!("expires/{number:016}")].as_str().unwrap().parse().unwrap();
        (expires_ms - now_ms).div_ceil(10 * 60_000) * 10
    };
    assert_eq!([4, 5, 6].map(minutes_left), [10, 60, 60]);
}
