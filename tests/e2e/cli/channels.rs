//! `channels set` and `channels delete`.

use std::path::Path;

use serde_json::json;

use crate::fleet::{Fleet, eventually, read_tree};

fn holds(dir: &Path, text: &str) -> bool {
    read_tree(dir).values().any(|bytes| bytes.windows(text.len()).any(|window| window == text.as_bytes()))
}

#[tokio::test]
async fn size_guard_refuses_growth_until_the_flag_allows_it() {
    let fleet = Fleet::start(0).await;
    fleet.put("c", "k", &"x".repeat(100)).await;
    fleet.cli(&["channels", "set", "c", "--size-guard", "2"]).await.ok();
    fleet.cli(&["put", "c", "k", &"x".repeat(150)]).await.ok();
    fleet.file("src/k", "x".repeat(1_000));
    fleet.cli(&["push", "c", "src"]).await.exits(1).says("--allow-growth");
    fleet.cli(&["push", "c", "src", "--allow-growth"]).await.ok().says("version 3");

    fleet.cli(&["channels", "set", "c", "--no-size-guard"]).await.ok();
    fleet.cli(&["put", "c", "k", &"x".repeat(10_000)]).await.ok();
}

#[tokio::test]
async fn channel_is_readable_without_a_token_only_while_public() {
    let fleet = Fleet::start(1).await;
    fleet.put("flags", "k", "v").await;
    let anyone = fleet.relays[0].http();
    let is_served = async || anyone.get("/v1/channels/flags/snapshot").await.status == 200;
    assert!(!is_served().await);
    fleet.cli(&["channels", "set", "flags", "--public"]).await.ok();
    eventually("the snapshot is served", is_served).await;
    fleet.cli(&["channels"]).await.ok().says("public");
    fleet.cli(&["channels", "set", "flags", "--private"]).await.ok();
    eventually("the snapshot is refused", async || !is_served().await).await;
}

#[tokio::test]
async fn deleted_channel_tells_its_edges_and_leaves_no_value_behind() {
    let fleet = Fleet::start(1).await;
    let secret = "the-owner's-address";
    let mut edge = fleet.subscribed(0, "pump-1", "device").await;
    let mut events = fleet.relay_api(0).events("/v1/channels/device/events").await;
    fleet.put("device", "owner", secret).await;
    edge.update_to(1).await;
    eventually("the relay has cached it", async || holds(fleet.relays[0].data_dir(), secret)).await;

    fleet.cli(&["channels", "delete", "device"]).await.ok().says("version 2");
    assert_eq!(edge.update_to(2).await["deleted"], true);
    assert_eq!(edge.next_of("error").await["code"], "deleted");
    assert_eq!(events.next_of("error").await.data["code"], "deleted");
    for args in [&["get", "device", "owner", "--version", "1"][..], &["rollback", "device", "--to", "1"]] {
        fleet.cli(args).await.exits(1);
    }
    assert_eq!(fleet.cli(&["channels", "--json"]).await.ok().json()["channels"], json!([]));
    eventually("the relay's disk is clean", async || !holds(fleet.relays[0].data_dir(), secret)).await;
    fleet.cli(&["channels", "delete", "device"]).await.exits(1);
}

#[tokio::test]
async fn deleted_name_never_reuses_a_version_or_a_message_number() {
    let mut fleet = Fleet::start(0).await;
    fleet.put("state", "old", "1").await;
    fleet.cli(&["send", "purges", "/a"]).await.ok();
    for channel in ["state", "purges"] {
        fleet.cli(&["channels", "delete", channel]).await.ok();
    }
    fleet.center.restart().await;

    fleet.file("src/new", "1");
    fleet.cli(&["push", "state", "src"]).await.ok().says("version 3");
    fleet.cli(&["send", "purges", "/b"]).await.ok().says("message 2 as version 3");
    fleet.cli(&["rollback", "state", "--to", "1"]).await.exits(1);
}

#[tokio::test]
async fn relay_that_was_away_drops_a_deleted_channel_from_its_disk() {
    let mut fleet = Fleet::start(1).await;
    let secret = "the-owner's-address";
    fleet.put("device", "owner", secret).await;
    fleet.subscribed(0, "pump-1", "device").await.update_to(1).await;
    eventually("the relay has cached it", async || holds(fleet.relays[0].data_dir(), secret)).await;
    fleet.relays[0].kill();

    fleet.cli(&["channels", "delete", "device"]).await.ok();
    fleet.relays[0].restart().await;
    eventually("the relay's disk is clean", async || !holds(fleet.relays[0].data_dir(), secret)).await;
}

#[tokio::test]
async fn what_edges_said_of_a_channel_leaves_the_centers_disk_with_it() {
    const SAID: [&str; 4] =
        ["quoted-by-an-old-nack", "quoted-by-a-nack", "quoted-by-an-ack", "printed-by-a-message"];
    let mut fleet = Fleet::start(1).await;
    let relay = fleet.relay_api(0);
    let answer = async |fleet: &Fleet, channel: &str, edge: &str, answer: serde_json::Value| {
        let version = answer["version"].clone();
        let path = format!("/v1/channels/{channel}/status?version={version}&edge={edge}");
        let state = if answer["type"] == "ack" { "acked" } else { "failed" };
        eventually("the answer counts", async || {
            relay.post(&format!("/v1/channels/{channel}/acks?edge={edge}"), &answer).await;
            let status = fleet.api().get(&path).await;
            status.status == 200 && status.json()[state] == 1
        })
        .await;
    };
    for (version, reason) in [(1, SAID[0]), (2, SAID[1])] {
        fleet.put("keys", "k", &version.to_string()).await;
        answer(&fleet, "keys", "a", json!({"type": "nack", "version": version, "reason": reason})).await;
    }
    answer(&fleet, "keys", "b", json!({"type": "ack", "version": 2, "result": SAID[2]})).await;
    fleet.cli(&["send", "commands", "whoami"]).await.ok();
    answer(&fleet, "commands", "a", json!({"type": "ack", "version": 1, "result": SAID[3]})).await;
    let dir = fleet.center.data_dir().to_owned();
    eventually("the center has stored it all", async || SAID.iter().all(|text| holds(&dir, text))).await;

    fleet.cli(&["channels", "delete", "keys", "--yes"]).await.ok();
    eventually("the reasons are gone", async || !SAID[..3].iter().any(|text| holds(&dir, text))).await;
    // Killed before the ledger is next saved.
    fleet.cli(&["channels", "delete", "commands", "--yes"]).await.ok();
    fleet.center.restart().await;
    eventually("the output is gone", async || !holds(&dir, SAID[3])).await;

    let late = json!({"type": "nack", "version": 2, "reason": SAID[1]});
    eventually("a late nack is entered", async || {
        relay.post("/v1/channels/keys/acks?edge=late", &late).await;
        fleet.api().get("/v1/edges/late").await.status == 200
    })
    .await;
    assert!(fleet.center.terminate().await.success());
    assert_eq!(SAID.map(|text| holds(&dir, text)), [false; 4]);
}
