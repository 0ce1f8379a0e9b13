//! A restore opens nothing, uses no number again, and undoes no decision that the fleet has acted on.

use std::fs;

use serde_json::{Value, json};

use crate::fleet::*;

const WARM: [&str; 2] = ["--warm", "*"];

async fn relay_holds(fleet: &Fleet, channel: &str, version: u64) {
    fleet.subscribed(0, "witness", channel).await.update_to(version).await;
}

async fn send(fleet: &Fleet, channel: &str, body: &str) -> Value {
    fleet.api().post_bytes(&format!("/v1/channels/{channel}/messages"), body).await.expect(201).json()
}

/// Waits until the center has dealt with all that the edge has said, by having it answer on another channel.
async fn await_earlier_answers(fleet: &Fleet, edge: &mut WebSocket) {
    let version = fleet.put("other", "key", "1").await;
    edge.subscribe("other", 0).await;
    edge.update_to(version).await;
    edge.ack("other", version).await;
    fleet.status_becomes("other", json!({"acked": 1})).await;
}

async fn status_without_token(fleet: &Fleet, channel: &str) -> u16 {
    fleet.relays[0].http().get(&format!("/v1/channels/{channel}/snapshot")).await.status
}

#[tokio::test]
async fn channels_are_as_public_and_as_secret_as_they_were_before_the_restore() {
    let mut fleet = Fleet::builder().relay_flags(&WARM).relay_flags(&["--drain", "20s"]).start(1).await;
    for channel in ["flags", "open"] {
        fleet.put(channel, "dark", "on").await;
        fleet.cli(&["channels", "set", channel, "--public"]).await.ok();
    }
    fleet.cli(&["backup", "copy"]).await.ok();
    fleet.cli(&["channels", "set", "flags", "--private", "--secret"]).await.ok();
    fleet.cli(&["channels", "set", "db", "--secret"]).await.ok();
    for channel in ["flags", "db"] {
        let version = fleet.put(channel, "password", "hunter2").await;
        relay_holds(&fleet, channel, version).await;
    }
    // What the relay knows must outlast its own restart.
    assert!(fleet.relays[0].terminate().await.success());
    fleet.center.kill();
    fleet.relays[0].restart().await;

    fleet.restore_center("copy").await;
    let recovered = fleet.cli(&["recover", "--all", "--keep", "fleet", "--json"]).await.ok().json();
    for (index, channel) in ["db", "flags"].into_iter().enumerate() {
        relay_holds(&fleet, channel, recovered["channels"][index]["version"].as_u64().unwrap()).await;
        assert_eq!(status_without_token(&fleet, channel).await, 404);
        let info = fleet.api().get(&format!("/v1/channels/{channel}")).await.json();
        assert_eq!([&info["secret"], &info["public"], &info["locked"]], [true, false, false], "{info}");
    }
    assert_eq!(status_without_token(&fleet, "open").await, 200);
}

#[tokio::test]
async fn channel_that_no_relay_holds_is_locked_until_an_admin_unlocks_it() {
    let mut fleet = Fleet::start(0).await;
    let publisher = fleet.token(&["--role", "publisher"]).await;
    fleet.put("waf", "rule", "1").await;
    fleet.cli(&["backup", "copy"]).await.ok();
    fleet.restore_center("copy").await;

    let publisher = fleet.api().with_token(&publisher);
    let refusal = publisher.put("/v1/channels/waf/keys/rule", "2").await.refused(403, "forbidden");
    assert!(refusal.contains("deltafan recover waf --keep settings"), "{refusal}");
    fleet.cli(&["channels"]).await.ok().says("locked");
    fleet.cli(&["recover", "--all", "--keep", "settings"]).await.ok().says("waf: unlocked");
    publisher.put("/v1/channels/waf/keys/rule", "2").await.expect(201);
}

#[tokio::test]
async fn ack_of_a_lost_message_does_not_count_for_a_new_one() {
    let mut fleet = Fleet::start(1).await;
    send(&fleet, "cmd", "in the backup").await;
    fleet.cli(&["backup", "copy"]).await.ok();
    let lost = send(&fleet, "cmd", "lost").await;
    fleet.relays[0].kill();
    fs::remove_dir_all(fleet.relays[0].data_dir()).unwrap();
    fleet.restore_center("copy").await;
    fleet.relays[0].restart().await;

    let new = send(&fleet, "cmd", "new").await;
    assert!(new["number"].as_u64() > lost["number"].as_u64());
    let mut edge = fleet.subscribed(0, "edge-1", "cmd").await;
    let version = new["version"].as_u64().unwrap();
    edge.update_to(version).await;
    edge.ack("cmd", lost["version"].as_u64().unwrap()).await;
    await_earlier_answers(&fleet, &mut edge).await;
    assert_eq!(fleet.status("cmd").await["acked"], 0);

    edge.ack("cmd", version).await;
    fleet.status_becomes("cmd", json!({"acked": 1})).await;
}

#[tokio::test]
async fn revoked_token_is_refused_from_the_first_call() {
    let mut fleet = Fleet::builder().relay_flags(&["--drain", "20s"]).start(1).await;
    let issued = fleet.api().post("/v1/tokens", &json!({"role": "admin"})).await.expect(201).json();
    let token = issued["token"].as_str().unwrap();
    let edge = fleet.api().post("/v1/tokens", &json!({"role": "edge", "channels": ["waf"]})).await.json();
    fleet.cli(&["backup", "copy"]).await.ok();
    fleet.api().post("/v1/revocations", &json!({"ids": [issued["id"], edge["id"]]})).await.expect(204);
    let edge = fleet.relays[0].http().with_token(edge["token"].as_str().unwrap());
    eventually("the relay knows", async || edge.get("/v1/channels/waf/updates?since=0").await.status == 401)
        .await;
    assert!(fleet.relays[0].terminate().await.success());

    fleet.restore_center("copy").await;
    let revoked = fleet.center.http().with_token(token);
    let (reply, ()) = tokio::join!(revoked.get("/v1/whoami"), fleet.relays[0].restart());
    reply.refused(401, "token_revoked");
}

#[tokio::test]
async fn key_that_was_added_after_the_backup_comes_back_and_one_that_was_retired_does_not() {
    let mut fleet = Fleet::start(0).await;
    fleet.put("waf", "rule", "1").await;
    fleet.cli(&["backup", "copy"]).await.ok();
    fleet.cli(&["keys", "rotate"]).await.ok();
    let retired = fleet.api();
    let admin = fleet.token(&["--role", "admin"]).await;
    let admin_file = fleet.file("new-admin.token", &admin);
    // This relay has its token from the new key, which the backup lacks.
    let relay_file = fleet.file("new-relay.token", fleet.token(&["--role", "relay"]).await);
    fleet.cli(&["keys", "retire", "--force", "--token-file", &admin_file]).await.ok();
    let flags = ["--center", &fleet.center.quic_address(), "--token-file", &relay_file, "--region", "eu"];
    let relay = Server::relay(&fleet.dir().join("relay"), &flags, None).await;
    relay.ready().await;
    let admin = fleet.api().with_token(&admin);
    let keys = admin.get("/v1/keys").await.json();

    fleet.restore_center("copy").await;
    retired.get("/v1/whoami").await.refused(401, "unauthorized");
    admin.get_until("/v1/relays", json!({"relays": [{"connected": true}]})).await;
    assert_eq!(admin.get("/v1/keys").await.json(), keys);
}

#[tokio::test]
async fn store_that_other_tools_have_restored_is_marked_by_a_command() {
    let postgres = Postgres::start().await;
    let url = postgres.url();
    for flags in [&[][..], &["--store", &url]] {
        let mut fleet = Fleet::builder().center_flags(flags).start(0).await;
        fleet.put("waf", "rule", "1").await;
        let mark = [&["store", "mark-restored", "--data", "center"], flags].concat();
        fleet.cli(&mark).await.exits(1).says("in use");
        assert!(fleet.center.terminate().await.success());
        fleet.cli(&["store", "mark-restored", "--data", "elsewhere"]).await.exits(1).says("no store");
        fleet.cli(&mark).await.ok();

        fleet.center.restart().await;
        fleet.center.ready().await;
        assert!(fleet.put("waf", "rule", "2").await > 1_000_000_000);
    }
}

#[tokio::test]
async fn agent_does_not_take_the_skipped_numbers_for_missed_messages() {
    let mut fleet = Fleet::start(1).await;
    let exec = ["--exec", r#"echo "$(cat)${DELTAFAN_MISSED:+missed}" >> ran"#];
    let _agent = fleet.agent(&[0], "edge-1", "cmd", &exec);
    send(&fleet, "cmd", "before").await;
    fleet.status_becomes("cmd", json!({"acked": 1})).await;
    fleet.cli(&["backup", "copy"]).await.ok();

    fleet.restore_center("copy").await;
    fleet.cli(&["send", "cmd", "after", "--wait", "100"]).await.ok();
    assert_eq!(fs::read_to_string(fleet.path("ran")).unwrap(), "before\nafter\n");
    fleet.cli(&["results", "cmd", "2"]).await.exits(1).says("no message 2");
}

#[tokio::test]
async fn ack_with_another_digest_does_not_count() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "rule", "1").await;
    let mut wrong = fleet.subscribed(0, "wrong", "waf").await;
    let mut right = fleet.subscribed(0, "right", "waf").await;
    wrong.update_to(1).await;
    let digest = right.update_to(1).await["digest"].clone();

    wrong.send(json!({"type": "ack", "channel": "waf", "version": 1, "digest": "0".repeat(64)})).await;
    await_earlier_answers(&fleet, &mut wrong).await;
    assert_eq!(fleet.status("waf").await["acked"], 0);

    right.send(json!({"type": "ack", "channel": "waf", "version": 1, "digest": digest})).await;
    fleet.status_becomes("waf", json!({"acked": 1, "pending": 1})).await;
}
