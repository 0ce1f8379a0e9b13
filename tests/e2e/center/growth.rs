//! What tokens can add to the center's memory, and what they are told at its limits.

use serde_json::json;

use crate::fleet::{Fleet, eventually};

#[tokio::test]
async fn an_edge_past_its_tokens_limit_is_told_the_flag_while_another_token_joins() {
    let fleet = Fleet::builder().center_flags(&["--max-edges-per-token", "2"]).start(1).await;
    fleet.put("waf", "rule", "1").await;
    let _within = [fleet.subscribed(0, "edge-1", "waf").await, fleet.subscribed(0, "edge-2", "waf").await];
    fleet.status_becomes("waf", json!({"total": 2})).await;

    let error = fleet.subscribed(0, "edge-3", "waf").await.next_of("error").await;
    assert_eq!((&error["code"], &error["channel"]), (&json!("too_many_edges"), &json!("waf")));
    assert!(error["message"].as_str().unwrap().contains("--max-edges-per-token"), "{error}");
    fleet.center.metric_becomes("deltafan_center_edges_refused_total", 1.0).await;

    let token = fleet.token(&["--role", "edge", "--channel", "waf"]).await;
    let mut other = fleet.relay_api(0).with_token(&token).websocket("edge=edge-4").await;
    other.subscribe("waf", 0).await;
    other.update_to(1).await;
    other.ack("waf", 1).await;
    fleet.status_becomes("waf", json!({"total": 3, "acked": 1})).await;
}

#[tokio::test]
async fn a_server_that_subscribed_only_to_names_that_are_no_channel_stays_until_it_is_forgotten() {
    let mut fleet = Fleet::start(1).await;
    let mut socket = fleet.websocket(0, "wanderer").await;
    for number in 0..20 {
        socket.subscribe(&format!("nothing-{number}"), 0).await;
    }
    let channels = async |fleet: &Fleet| {
        let detail = fleet.api().get("/v1/edges/wanderer").await.json();
        detail["channels"].as_array().map_or(0, Vec::len)
    };
    eventually("the center lists the subscriptions", async || channels(&fleet).await == 20).await;

    drop(socket);
    let is_offline = async || fleet.api().get("/v1/fleet").await.json()["edges_online"] == 0;
    eventually("the center knows that it has left", is_offline).await;
    assert_eq!(channels(&fleet).await, 20, "a first version under any of these names must list it");

    fleet.cli(&["forget", "wanderer"]).await.ok();
    fleet.center.terminate().await;
    fleet.center.restart().await;
    fleet.api().get("/v1/edges/wanderer").await.refused(404, "not_found");
}

#[tokio::test]
async fn a_publisher_at_its_limit_of_channels_is_told_the_flag_while_another_creates_one() {
    let fleet = Fleet::builder().center_flags(&["--max-channels-per-token", "1"]).start(0).await;
    let greedy = fleet.api().with_token(&fleet.token(&["--role", "publisher"]).await);
    greedy.put("/v1/channels/one/keys/k", "1").await.expect(201);
    let message = greedy.put("/v1/channels/two/keys/k", "1").await.refused(409, "limit_reached");
    assert!(message.contains("--max-channels-per-token"), "{message}");
    fleet.put("two", "k", "1").await;
    greedy.put("/v1/channels/two/keys/k", "2").await.expect(201);
}
