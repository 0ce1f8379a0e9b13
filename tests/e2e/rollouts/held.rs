//! Whoever is outside the admitted waves never sees the new value, however they ask.

use serde_json::{Value, json};

use super::{CHANNEL, Stage};
use crate::fleet::eventually;

/// What a relay gives a newcomer, by each transport, as an edge and as an observer.
async fn first_updates(stage: &Stage, relay: usize) -> Vec<Value> {
    let api = stage.fleet.relay_api(relay);
    let mut updates = Vec::new();
    for is_edge in [true, false] {
        let who = |transport: &str| if is_edge { format!("edge={transport}-{relay}") } else { String::new() };
        let mut socket = api.websocket(&who("socket")).await;
        socket.subscribe(CHANNEL, 0).await;
        updates.push(socket.update().await);
        socket.send(json!({"type": "subscribe", "channel": CHANNEL, "version": 1, "snapshot": true})).await;
        updates.push(socket.update().await);
        let mut events = api.events(&format!("/v1/channels/waf/events?{}", who("events"))).await;
        updates.push(events.next_of("update").await.data);
        let pull = format!("/v1/channels/waf/updates?{}&wait=30&since=0", who("pull"));
        updates.push(api.get(&pull).await.expect(200).json());
    }
    let anyone = stage.fleet.relays[relay].http();
    updates.push(anyone.get_until("/v1/channels/waf/snapshot", json!({"from": 0})).await);
    updates
}

#[tokio::test]
async fn held_edges_and_observers_get_the_version_before_on_every_transport_and_relay() {
    let mut stage = Stage::start(1, 2).await;
    stage.fleet.cli(&["channels", "set", CHANNEL, "--public"]).await.ok();
    let api = stage.fleet.relay_api(0);
    let mut listener = api.events("/v1/channels/waf/events?edge=listener&since=1").await;
    stage.put("new", "--rollout env=canary,100% --bake 1h --detach").await.ok();
    eventually("the canary has it", async || stage.exposed_to("new") == ["edge-0"]).await;

    stage.fleet.add_relay("r1", &[]).await;
    for relay in [0, 1] {
        for update in first_updates(&stage, relay).await {
            assert_eq!((&update["version"], &update["changes"][0]["value"]), (&json!(1), &json!("old")));
        }
    }
    api.get("/v1/channels/waf/updates?edge=poller&since=1&wait=1").await.expect(304);

    stage.rollout("abort", "").await.ok();
    let catch_up = listener.next_of("update").await.data;
    assert_eq!((&catch_up["version"], &catch_up["changes"]), (&json!(3), &json!([])));
    let pulled = api.get("/v1/channels/waf/updates?edge=poller&since=1&wait=30").await.expect(200).json();
    assert_eq!((&pulled["version"], &pulled["changes"]), (&json!(3), &json!([])));
    assert_eq!(stage.exposed_to("new"), ["edge-0"]);
}

#[tokio::test]
async fn held_long_poll_and_observer_are_woken_when_the_rollout_reaches_them() {
    let stage = Stage::start(1, 1).await;
    let api = stage.fleet.relay_api(0);
    stage.put("new", "--rollout env=canary,100% --bake 1h --detach").await.ok();
    let mut observer = api.events("/v1/channels/waf/events?since=1").await;
    let (polled, ()) = tokio::join!(api.get("/v1/channels/waf/updates?edge=poller&since=1&wait=40"), async {
        stage.fleet.status_becomes(CHANNEL, json!({"held": 1})).await;
        stage.rollout("promote", "").await.ok();
    });
    assert_eq!(polled.expect(200).json()["changes"][0]["value"], "new");
    stage.rollout("promote", "").await.ok().says("is done");
    assert_eq!(observer.next_of("update").await.data["version"], 2);
}
