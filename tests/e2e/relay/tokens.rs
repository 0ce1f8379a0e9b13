//! What one token can take of a relay, and what stays when it has gone.

use serde_json::json;

use crate::fleet::*;

async fn with_another_token(fleet: &Fleet, flags: &[&str]) -> Http {
    let token = fleet.token(&[&["--role", "edge", "--channel", "*"], flags].concat()).await;
    fleet.relays[0].http().with_token(&token)
}

#[tokio::test]
async fn superseded_sockets_count_against_their_token_and_leave_room_for_others() {
    let fleet = Fleet::builder().relay_flags(&["--max-connections", "100"]).start(1).await;
    fleet.put("waf", "a", "1").await;
    let mut sockets = Vec::new();
    for _ in 0..98 {
        let mut socket = fleet.subscribed(0, "twin", "waf").await;
        socket.update().await;
        sockets.push(socket);
    }
    let refusal =
        fleet.relay_api(0).get("/v1/channels/waf/updates").await.refused(429, "too_many_connections");
    assert!(
        refusal.contains("98 connections") && refusal.contains("--max-connections-per-token"),
        "{refusal}"
    );

    let mut other = with_another_token(&fleet, &[]).await.websocket("edge=other").await;
    other.subscribe("waf", 0).await;
    other.update_to(1).await;

    sockets.pop();
    eventually("the token has room again", async || {
        fleet.relay_api(0).try_websocket("edge=twin").await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn a_token_that_is_bound_to_one_edge_has_a_lower_limit_of_connections() {
    let fleet = Fleet::builder().relay_flags(&["--max-connections-per-bound-token", "1"]).start(1).await;
    let bound = with_another_token(&fleet, &["--edge", "e"]).await;
    let _open =
        (bound.websocket("edge=e").await, fleet.websocket(0, "a").await, fleet.websocket(0, "b").await);
    let refusal = bound.get("/v1/channels/waf/updates?edge=e").await.refused(429, "too_many_connections");
    assert!(refusal.contains("--max-connections-per-bound-token"), "{refusal}");
    // A browser retries an event stream only after a 200.
    assert!(bound.get("/v1/channels/waf/events?edge=e").await.expect(200).text().contains("retry:"));
}

#[tokio::test]
async fn a_token_at_its_limit_of_slots_or_channels_is_told_the_flag_and_others_are_served() {
    let flags = ["--threads", "1", "--max-slots-per-token", "2", "--max-channels-per-token", "2"];
    let fleet = Fleet::builder().relay_flags(&flags).start(1).await;
    let (own, other) = (fleet.relay_api(0), with_another_token(&fleet, &[]).await);
    for channel in ["a", "b"] {
        own.get(&format!("/v1/channels/{channel}/updates?edge=e")).await.expect(304);
    }
    for (path, flag) in [
        ("/v1/channels/a/updates?edge=third", "--max-slots-per-token"),
        ("/v1/channels/c/updates", "--max-channels-per-token"),
    ] {
        assert!(own.get(path).await.refused(503, "unavailable").contains(flag), "{path}");
        other.get(path).await.expect(304);
    }
    let ack = json!({"type": "ack", "version": 1});
    let refusal = own.post("/v1/channels/a/acks?edge=fourth", &ack).await.refused(503, "unavailable");
    assert!(refusal.contains("--max-slots-per-token"), "{refusal}");
}

#[tokio::test]
async fn names_that_are_no_channel_leave_nothing_in_memory_or_on_disk() {
    let mut fleet = Fleet::start(1).await;
    fleet.put("waf", "a", "1").await;
    fleet.subscribed(0, "e", "waf").await.update().await;
    let mut edge = fleet.websocket(0, "e").await;
    for number in 0..50 {
        edge.subscribe(&format!("nothing-{number}"), 0).await;
        assert_eq!(edge.next().await["type"], "current");
    }
    fleet.relays[0].metric_becomes("deltafan_relay_channels", 51.0).await;
    drop(edge);
    fleet.relays[0].metric_becomes("deltafan_relay_channels", 1.0).await;

    assert!(fleet.relays[0].terminate().await.success());
    let files = std::fs::read_dir(fleet.relays[0].data_dir()).unwrap();
    let disk: Vec<u8> = files.flat_map(|file| std::fs::read(file.unwrap().path()).unwrap()).collect();
    let disk = String::from_utf8_lossy(&disk);
    assert!(disk.contains("waf") && !disk.contains("nothing-"));
}

#[tokio::test]
async fn a_debug_log_names_the_connection_of_each_event() {
    let mut fleet = Fleet::builder().relay_flags(&["--log", "debug"]).start(1).await;
    drop(fleet.websocket(0, "lamp-7").await);
    fleet.relays[0].logs("the stream ended").await;
    let log = fleet.relays[0].log();
    let line = log.lines().find(|line| line.contains("the stream ended")).unwrap();
    assert!(line.contains("peer=127.0.0.1:") && line.contains("lamp-7"), "{line}");
}
