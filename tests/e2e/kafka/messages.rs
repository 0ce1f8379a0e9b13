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
    let minutes_left = |number: usize| {
        let mut times = content["expires/000000000000000"].as_str().unwrap().split(',');
        let expires_ms: u128 = times.nth(number).unwrap().parse().unwrap();
        (expires_ms - now_ms).div_ceil(10 * 60_000) * 10
    };
    assert_eq!([4, 5, 6].map(minutes_left), [10, 60, 60]);
}

#[tokio::test]
async fn after_a_restore_the_bridge_sends_no_command_again_unless_it_is_told_to() {
    let (mut fleet, mut kafka) = tokio::join!(Fleet::start(1), Kafka::start(1));
    let _agent = start_agent(&fleet);
    kafka.produce(json!([[0, null, "before the backup"]])).await;
    let mut bridge = fleet.spawn(&kafka.bridge("--channel commands --messages"));
    has_run(&fleet, &["before the backup"]).await;
    fleet.cli(&["backup", "copy"]).await.ok();
    kafka.produce(json!([[0, null, "reboot"]])).await;
    has_run(&fleet, &["before the backup", "reboot"]).await;

    fleet.restore_center("copy").await;
    bridge.logs("--after-restore skip").await;
    fleet.api().get_until("/v1/channels/commands", json!({"diverged": true})).await;
    fleet.cli(&["recover", "commands", "--keep", "fleet"]).await.ok();
    fleet.cli(&kafka.bridge("--channel commands --messages")).await.exits(1).says("the last 1 record of");
    // A writer that knows nothing of restores is stopped by the center.
    let replay = json!({"messages": [{"text": "reboot"}], "bookmarks": [{"name": "kafka:prices:0", "from": 1, "to": 2}]});
    fleet.api().post("/v1/channels/commands/messages/batch", &replay).await.refused(409, "bookmark_moved");

    let mut bridge = fleet.spawn(&kafka.bridge("--channel commands --messages --after-restore skip"));
    bridge.logs("bridging the topic").await;
    kafka.produce(json!([[0, null, "onward"]])).await;
    let ran = || std::fs::read_to_string(fleet.path("ran")).unwrap();
    eventually("the next command has run", async || ran().contains("onward")).await;
    assert_eq!(ran().matches("reboot").count(), 1);
}

#[tokio::test]
async fn after_a_restore_each_topic_of_a_channel_needs_a_choice_only_if_it_has_records_in_doubt() {
    let (mut fleet, mut kafka) = tokio::join!(Fleet::start(0), Kafka::start(1));
    kafka.ask(json!(["create", "quiet", 1])).await;
    let address = kafka.address.clone();
    let quiet =
        ["bridge", "kafka", "--brokers", &address, "--topic", "quiet", "--channel", "commands", "--messages"];
    kafka.produce(json!([[0, null, "before the backup"]])).await;
    fleet.spawn(&quiet).logs("bridging the topic").await;
    let mut bridge = fleet.spawn(&kafka.bridge("--channel commands --messages"));
    has_read(&fleet, "commands", 1).await;
    bridge.kill();
    fleet.cli(&["backup", "copy"]).await.ok();
    kafka.produce(json!([[0, null, "purge"]])).await;
    fleet.restore_center("copy").await;

    fleet.spawn(&quiet).logs("bridging the topic").await;
    fleet.cli(&kafka.bridge("--channel commands --messages")).await.exits(1).says("--after-restore");
    let _bridge = fleet.spawn(&kafka.bridge("--channel commands --messages --after-restore repeat"));
    has_read(&fleet, "commands", 2).await;
    let newest = fleet.api().get("/v1/channels/commands/keys/last").await.expect(200).text();
    assert_eq!(fleet.api().get(&format!("/v1/channels/commands/keys/{newest:0>16}")).await.text(), "purge");
}
