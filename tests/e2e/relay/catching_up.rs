use std::collections::BTreeMap;

use futures_util::future::join_all;
use serde_json::json;

use super::{delete_key, noise, pulled};
use crate::fleet::*;

#[tokio::test]
async fn publishes_that_race_hundreds_of_subscriptions_reach_every_edge_without_a_gap() {
    let fleet = &Fleet::start(2).await;
    let publishes = async {
        for version in 1..=40 {
            fleet.put("waf", &format!("k{}", version % 7), &version.to_string()).await;
        }
    };
    let edges = (0..200).map(|number| async move {
        let mut edge = fleet.subscribed(number % 2, &format!("e{number}"), "waf").await;
        let (mut version, mut content) = (0, BTreeMap::new());
        while version < 40 {
            let update = edge.update().await;
            assert_eq!(update["from"], version);
            version = update["version"].as_u64().unwrap();
            for change in update["changes"].as_array().unwrap() {
                content.insert(
                    change["key"].to_string(),
                    change["value"].as_str().unwrap().parse::<u64>().unwrap(),
                );
            }
            edge.ack("waf", version).await;
        }
        assert_eq!(content.into_values().collect::<Vec<_>>(), [35, 36, 37, 38, 39, 40, 34]);
        edge
    });
    let (_, _edges) = tokio::join!(publishes, join_all(edges));
    fleet.status_becomes("waf", json!({"version": 40, "acked": 200, "total": 200})).await;
}

#[tokio::test]
async fn a_relay_that_never_saw_an_edges_version_still_sends_only_the_difference() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "kept", "1").await;
    fleet.put("waf", "gone", "1").await;
    delete_key(&fleet, "waf", "gone").await;
    fleet.put("waf", "new", "1").await;

    let update = fleet.relay_api(0).get("/v1/channels/waf/updates?since=2").await.expect(200).json();
    assert_eq!((&update["from"], &update["version"]), (&json!(2), &json!(4)));
    assert_eq!(update["changes"], json!([{"key": "gone", "deleted": true}, {"key": "new", "value": "1"}]));
}

#[tokio::test]
async fn a_version_that_history_has_dropped_gets_a_snapshot_without_the_deleted_key() {
    let builder =
        Fleet::builder().center_flags(&["--history-versions", "2"]).relay_flags(&["--history", "1"]);
    let fleet = builder.start(1).await;
    fleet.put("waf", "gone", "1").await;
    pulled(&fleet, 0, "waf", 0, 1).await;
    delete_key(&fleet, "waf", "gone").await;
    for value in 3..=8 {
        fleet.put("waf", "kept", &value.to_string()).await;
        pulled(&fleet, 0, "waf", 0, value).await;
    }
    let update = pulled(&fleet, 0, "waf", 1, 8).await;
    assert_eq!((&update["from"], &update["changes"]), (&json!(0), &json!([{"key": "kept", "value": "8"}])));
}

#[tokio::test]
async fn a_wrong_digest_or_a_wish_for_one_gets_a_snapshot() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "a", "1").await;
    fleet.put("waf", "b", "2").await;
    let head = pulled(&fleet, 0, "waf", 0, 2).await;
    let mut edge = fleet.websocket(0, "e").await;
    for subscribe in [
        json!({"type": "subscribe", "channel": "waf", "version": 1, "digest": head["digest"]}),
        json!({"type": "subscribe", "channel": "waf", "version": 2, "digest": "0".repeat(64), "sig": head["sig"]}),
        json!({"type": "subscribe", "channel": "waf", "version": 2, "digest": head["digest"], "snapshot": true}),
    ] {
        edge.send(subscribe).await;
        assert_eq!(edge.next().await, head);
    }
    edge.send(json!({"type": "subscribe", "channel": "waf", "version": 2, "digest": head["digest"]})).await;
    assert_eq!(
        edge.next().await,
        json!({"type": "current", "channel": "waf", "version": 2, "digest": head["digest"]})
    );
}

#[tokio::test]
async fn an_edge_that_is_ahead_keeps_its_place_and_resumes_when_the_relay_passes_it() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "a", "1").await;
    let mut edge = fleet.websocket(0, "e").await;
    edge.subscribe("waf", 2).await;
    assert_eq!(edge.next().await["code"], "ahead");
    fleet.relay_api(0).get("/v1/channels/waf/updates?since=2&wait=30").await.refused(409, "ahead");

    fleet.put("waf", "b", "2").await;
    assert_eq!(edge.next().await["type"], "current");
    fleet.put("waf", "c", "3").await;
    let update = edge.next().await;
    assert_eq!((&update["from"], &update["changes"]), (&json!(2), &json!([{"key": "c", "value": "3"}])));
}

#[tokio::test]
async fn a_subscription_before_the_first_publish_is_current_at_version_zero() {
    let fleet = Fleet::start(1).await;
    let mut edge = fleet.subscribed(0, "e", "later").await;
    assert_eq!(edge.next().await["version"], 0);
    fleet.relay_api(0).get("/v1/channels/later/updates").await.expect(304);
    fleet.put("later", "a", "1").await;
    assert_eq!(edge.next().await["version"], 1);
}

#[tokio::test]
async fn a_value_larger_than_a_message_comes_in_parts_on_both_streams_also_over_tls() {
    let fleet = Fleet::builder().tls().start(1).await;
    let value = noise(1_500_000);
    fleet.put("big", "blob", &value).await;

    let update = fleet.subscribed(0, "e", "big").await.update().await;
    let pieces = update["changes"].as_array().unwrap();
    assert!(pieces.len() > 5 && pieces[1..].iter().all(|piece| piece["append"] == true));
    assert!(pieces.iter().map(|piece| piece["value"].as_str().unwrap()).collect::<String>() == value);

    let (mut events, mut joined) =
        (fleet.relay_api(0).events("/v1/channels/big/events").await, String::new());
    loop {
        let event = events.next().await;
        joined += event.data["changes"][0]["value"].as_str().unwrap();
        assert_eq!(event.id.is_none(), event.data["more"] == true, "only the last part has an id");
        if event.id.is_some() {
            break;
        }
    }
    assert!(joined == value);
}

#[tokio::test]
async fn an_edge_that_answers_late_gets_one_net_update_instead_of_each() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "a", "1").await;
    let mut edge = fleet.subscribed(0, "e", "waf").await;
    edge.update().await;
    edge.ack("waf", 1).await;
    fleet.status_becomes("waf", json!({"acked": 1})).await;
    join_all((2..=60).map(async |value: u32| fleet.put("waf", &format!("k{value}"), "x").await)).await;

    // It never answers again, and must get there all the same.
    let (mut updates, mut keys, mut version) = (0, 0, 1);
    while version < 60 {
        let update = edge.update().await;
        assert_eq!(update["from"], version);
        version = update["version"].as_u64().unwrap();
        (updates, keys) = (updates + 1, keys + update["changes"].as_array().unwrap().len());
    }
    assert_eq!(keys, 59);
    assert!(updates < 59, "no update was conflated");
}
