use futures_util::future::join_all;
use serde_json::{Value, json};

use super::text_of;
use crate::fleet::*;

#[tokio::test]
async fn each_write_to_a_channel_is_an_event_with_its_actor_and_without_its_value() {
    let fleet = Fleet::start(0).await;
    let token = fleet.token(&["--role", "publisher", "--channel", "*", "--name", "alice"]).await;
    let token_file = fleet.file("alice.token", &token);
    for (command, status) in [
        ("put waf rule hunter2 -m tighten", 0),
        ("put waf rule hunter2", 0),
        ("put waf rule hunter3 --if-version 7", 1),
        ("put waf rule hunter3", 0),
        ("rollback waf", 0),
        ("channels set waf --size-guard 3", 0),
        ("retry waf", 0),
        ("audit waf", 0),
        ("send jobs hunter4", 0),
        ("cancel jobs 1", 0),
        ("channels delete waf --yes", 0),
    ] {
        let args: Vec<_> = command.split(' ').chain(["--token-file", &token_file]).collect();
        fleet.cli(&args).await.exits(status);
    }
    let mut events = fleet.events("*").await;
    assert!(!json!(events).to_string().contains("hunter") && !json!(events).to_string().contains(&token));
    events.retain(|event| event["actor"] == "alice");
    assert_eq!(
        text_of(&events, "text"),
        [
            "alice published version 1 of waf (1 key): tighten",
            "alice published version 2 of waf (1 key)",
            "alice published version 3 of waf, with the content of version 1, undoing version 2 by alice",
            "alice changed the settings of waf: size_guard=3.0",
            "alice asked 0 edges to try version 3 of waf again",
            "alice started an audit of waf",
            "alice sent message 1 to jobs",
            "alice cancelled message 1 of jobs",
            "alice deleted waf",
        ]
    );
    let id = &fleet.api().with_token(&token).get("/v1/whoami").await.json()["id"];
    assert!(events.iter().all(|event| event["actor_id"] == *id && event["channel"].is_string()));
}

#[tokio::test]
async fn relays_that_come_and_go_are_events() {
    let mut fleet = Fleet::start(1).await;
    fleet.event("relay.joined").await;
    fleet.relays[0].terminate().await;
    assert_eq!(fleet.event("relay.lost").await["details"], json!({"relay": "relay-0", "region": "r0"}));
}

/// Kills the center while it commits, so that some messages have no response.
async fn check_a_crash_under_a_flood(mut fleet: Fleet) {
    let api = fleet.api();
    let send = async || {
        while api.try_send(reqwest::Method::POST, "/v1/channels/purge/messages", "x").await.is_ok() {}
    };
    let crash = async {
        let version = async || api.get("/v1/channels/purge").await.json()["version"].as_u64();
        eventually("a flood is under way", async || version().await > Some(400)).await;
        fleet.center.kill();
    };
    tokio::join!(join_all((0..16).map(|_| send())), crash);
    fleet.center.restart().await;
    fleet.center.ready().await;

    let newest =
        fleet.api().get_until("/v1/channels/purge", json!({"channel": "purge"})).await["version"].clone();
    let (events, mut version) = (fleet.events("message.sent").await, 0);
    for event in &events {
        version += event["count"].as_u64().unwrap();
        assert_eq!(event["version"], version);
    }
    assert_eq!(Value::from(version), newest);
}

#[tokio::test]
async fn after_a_crash_the_events_count_exactly_the_messages_on_sqlite() {
    check_a_crash_under_a_flood(Fleet::start(0).await).await;
}

#[tokio::test]
async fn after_a_crash_the_events_count_exactly_the_messages_on_postgresql() {
    let postgres = Postgres::start().await;
    check_a_crash_under_a_flood(Fleet::builder().center_flags(&["--store", &postgres.url()]).start(0).await)
        .await;
}

#[tokio::test]
async fn each_administrative_call_is_an_event_with_its_actor_and_without_a_token() {
    let fleet = Fleet::start(0).await;
    let admin = fleet.token(&["--role", "admin", "--name", "root"]).await;
    let api = fleet.api().with_token(&admin);
    let till =
        api.post("/v1/tokens", &json!({"role": "edge", "edge": "till", "channels": ["*"]})).await.json();
    api.post("/v1/edges/till/labels", &json!({"set": {"site": "oslo"}})).await.expect(200);
    api.delete("/v1/edges/till/tokens").await.expect(200);
    api.post("/v1/edges/till/readmit", &json!({"token": till["id"]})).await.expect(200);
    api.post("/v1/forget", &json!({"edges": ["till"]})).await.expect(200);
    let bulk =
        api.post("/v1/tokens/bulk", &json!({"tokens": vec![json!({"role": "viewer"}); 300]})).await.json();
    api.delete(&format!("/v1/tokens/{}", bulk["tokens"][0]["id"].as_str().unwrap())).await.expect(200);
    api.post("/v1/keys/rotate", &json!({})).await.expect(200);
    let newer = api.post("/v1/tokens", &json!({"role": "admin", "name": "root"})).await.json();
    let api = api.with_token(newer["token"].as_str().unwrap());
    api.post("/v1/keys/retire", &json!({"force": true})).await.expect(200);

    let page = api.get("/v1/events").await;
    assert!(![&admin, till["token"].as_str().unwrap()].iter().any(|token| page.text().contains(token)));
    let mut events = page.json()["events"].as_array().unwrap().clone();
    events.retain(|event| event["actor"] == "root");
    assert_eq!(
        text_of(&events, "type").join(" "),
        "token.created edges.labelled token.revoked edges.readmitted edges.forgotten token.created token.revoked \
         keys.rotated token.created keys.retired"
    );
    assert_eq!((&events[0]["details"]["ids"][0], &events[5]["count"]), (&till["id"], &json!(300)));
}

#[tokio::test]
async fn a_fleet_that_enrols_makes_two_events() {
    let mut fleet = Fleet::start(1).await;
    let image = fleet.token(&["--role", "enroll", "--channel", "*", "--name", "image"]).await;
    let relay = fleet.relay_api(0).with_token(&image);
    for number in 0..10 {
        relay
            .post(&format!("/v1/token?edge=till-{number}"), &json!({"secret": "s".repeat(16)}))
            .await
            .expect(200);
    }
    // A restart ends the fold, which would otherwise stay open for ten minutes.
    fleet.center.restart().await;
    let events = fleet.events("edges.enrolled").await;
    assert_eq!(text_of(&events, "actor"), ["image", "image"]);
    assert_eq!((&events[0]["count"], &events[1]["count"]), (&json!(1), &json!(9)));
}
