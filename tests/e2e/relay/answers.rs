use serde_json::{Value, json};

use super::pulled;
use crate::fleet::*;

async fn only_edge(fleet: &Fleet, fields: Value) -> Value {
    fleet.api().get_until("/v1/channels/waf/edges", json!({"edges": [fields]})).await["edges"][0].take()
}

#[tokio::test]
async fn a_subscription_is_not_an_ack_and_an_observer_is_not_an_edge() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "a", "1").await;
    let mut observer = fleet.relay_api(0).websocket("").await;
    observer.subscribe("waf", 0).await;
    observer.update().await;
    observer.ack("waf", 1).await;
    observer.drain().await;

    let mut edge = fleet.relay_api(0).websocket("edge=e&labels=env=canary,rack=7").await;
    edge.subscribe("waf", 1).await;
    edge.next_of("current").await;
    only_edge(&fleet, json!({"state": "pending", "region": "r0", "labels": {"env": "canary", "rack": "7"}}))
        .await;
    edge.ack("waf", 1).await;
    fleet.status_becomes("waf", json!({"acked": 1, "total": 1})).await;
}

#[tokio::test]
async fn an_ack_can_be_taken_back_and_so_can_the_nack() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "a", "1").await;
    let mut edge = fleet.subscribed(0, "e", "waf").await;
    edge.update().await;
    edge.ack("waf", 1).await;
    only_edge(&fleet, json!({"state": "acked"})).await;
    edge.nack("waf", 1, "crashed").await;
    edge.ack("waf", 1).await;
    only_edge(&fleet, json!({"state": "failed", "reason": "crashed"})).await;
    edge.subscribe("waf", 0).await;
    only_edge(&fleet, json!({"state": "pending"})).await;
    edge.ack("waf", 1).await;
    only_edge(&fleet, json!({"state": "acked"})).await;
}

#[tokio::test]
async fn an_answer_to_an_unknown_version_is_dropped_and_masks_no_real_one() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "a", "1").await;
    let mut edge = fleet.subscribed(0, "e", "waf").await;
    edge.update().await;
    for version in [2, 900, 901] {
        edge.ack("waf", version).await;
    }
    edge.nack("waf", 1, "no").await;
    only_edge(&fleet, json!({"state": "failed"})).await;
    fleet.put("waf", "a", "2").await;
    only_edge(&fleet, json!({"state": "pending"})).await;
}

#[tokio::test]
async fn an_answer_over_http_counts_on_a_relay_that_the_edge_does_not_use() {
    let fleet = Fleet::start(2).await;
    fleet.put("waf", "a", "1").await;
    let mut events = fleet.relay_api(0).events("/v1/channels/waf/events?edge=e&labels=env=lab").await;
    events.next_of("update").await;
    let ack = json!({"type": "ack", "version": 1, "result": "done"});
    fleet.relay_api(1).post("/v1/channels/waf/acks?edge=e", &ack).await.expect(204);
    only_edge(&fleet, json!({"state": "acked", "result": "done", "region": "r0", "labels": {"env": "lab"}}))
        .await;
}

#[tokio::test]
async fn an_edge_that_reconnects_early_counts_once_and_outlives_its_old_connections() {
    let fleet = Fleet::start(2).await;
    fleet.put("waf", "a", "1").await;
    let mut first = fleet.subscribed(0, "e", "waf").await;
    first.update().await;
    let mut second = fleet.relay_api(0).events("/v1/channels/waf/events?edge=e&since=1").await;
    assert_eq!(first.next().await["code"], "superseded");
    let mut third = fleet.subscribed(0, "e", "waf").await;
    assert_eq!(second.next_of("error").await.data["code"], "superseded");
    assert!(second.block().await.unwrap().retry_ms >= Some(30_000), "a browser must back off");
    third.update().await;
    let mut moved = fleet.subscribed(1, "e", "waf").await;
    moved.update().await;

    drop((first, second, third));
    fleet.relays[0].metric_becomes("deltafan_relay_connections", 0.0).await;
    fleet.put("waf", "a", "2").await;
    only_edge(&fleet, json!({"state": "pending", "region": "r1"})).await;
    moved.update_to(2).await;
    moved.ack("waf", 2).await;
    fleet.status_becomes("waf", json!({"acked": 1, "total": 1})).await;
}

#[tokio::test]
async fn a_silent_edge_is_probed_on_a_stream_and_on_a_long_poll() {
    let fleet = Fleet::builder().center_flags(&["--redeliver-after", "300ms"]).start(1).await;
    fleet.put("waf", "a", "1").await;
    let mut edge = fleet.subscribed(0, "stream", "waf").await;
    let snapshot = edge.update().await;
    let mut probe = snapshot.clone();
    (probe["from"], probe["changes"]) = (json!(1), json!([]));
    assert_eq!(edge.update().await, probe);
    let polled = fleet.relay_api(0).get("/v1/channels/waf/updates?since=1&edge=poll&wait=40").await;
    assert_eq!(polled.expect(200).json(), probe);
}

#[tokio::test]
async fn answers_heard_while_the_center_is_away_reach_it_later() {
    let mut fleet = Fleet::start(1).await;
    fleet.put("waf", "a", "1").await;
    pulled(&fleet, 0, "waf", 0, 1).await;
    fleet.center.kill();
    let (mut stays, mut leaves) =
        (fleet.subscribed(0, "stays", "waf").await, fleet.subscribed(0, "leaves", "waf").await);
    stays.update().await;
    stays.ack("waf", 1).await;
    leaves.update().await;
    leaves.nack("waf", 1, "no").await;
    leaves.drain().await;
    drop(leaves);

    fleet.center.restart().await;
    fleet.center.ready().await;
    fleet.status_becomes("waf", json!({"acked": 1, "failed": 1, "total": 2})).await;
}

#[tokio::test]
async fn sigterm_closes_streams_with_a_code_and_counts_the_acks_that_crossed_it() {
    let mut fleet = Fleet::builder().relay_flags(&["--drain", "20s"]).start(1).await;
    fleet.put("waf", "a", "1").await;
    let mut edge = fleet.subscribed(0, "e", "waf").await;
    edge.update().await;
    let mut events = fleet.relay_api(0).events("/v1/channels/waf/events?edge=silent").await;
    events.next_of("update").await;

    edge.ack("waf", 1).await;
    fleet.relays[0].signal(rustix::process::Signal::TERM);
    assert_eq!(edge.next().await["code"], "draining");
    assert_eq!(edge.closed().await, Some(1012));
    assert_eq!(events.next().await.data["code"], "draining");
    assert!(fleet.relays[0].exit().await.success());
    eventually("both are away", async || fleet.center.metric("deltafan_center_edges_online").await == 0.0)
        .await;
    fleet.status_becomes("waf", json!({"acked": 1, "offline": 0, "pending": 1})).await;
}

#[tokio::test]
async fn a_dropped_answer_over_http_adds_no_edge() {
    let fleet = Fleet::builder().relay_flags(&["--threads", "1"]).start(1).await;
    fleet.put("waf", "a", "1").await;
    for (edge, version) in [("stray", 99), ("real", 1)] {
        let path = format!("/v1/channels/waf/acks?edge={edge}");
        fleet.relay_api(0).post(&path, &json!({"type": "ack", "version": version})).await.expect(204);
    }
    fleet.status_becomes("waf", json!({"acked": 1, "total": 1})).await;
}

#[tokio::test]
async fn a_field_that_is_null_or_empty_counts_as_left_out() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "a", "1").await;
    let mut edge = fleet.websocket(0, "e").await;
    edge.send(json!({"type": "subscribe", "channel": "waf", "version": 0, "digest": "", "sig": null, "snapshot": null})).await;
    edge.update_to(1).await;
    edge.send(json!({"type": "nack", "channel": "waf", "version": 1, "reason": null})).await;
    only_edge(&fleet, json!({"state": "failed"})).await;
}

#[tokio::test]
async fn a_nack_that_holds_half_a_surrogate_pair_counts() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "rule", "deny").await;
    let nack = r#"{"type":"nack","channel":"waf","version":1,"reason":"\ud83c \udf89 \ud83c\udf89 \\ud83c"}"#;
    let mut socket = fleet.subscribed(0, "over-websocket", "waf").await;
    socket.send_text(nack).await;
    fleet.relay_api(0).post_bytes("/v1/channels/waf/acks?edge=over-http", nack).await.expect(204);
    let status = fleet.status_becomes("waf", json!({"failed": 2})).await;
    assert_eq!(status["reasons"][0]["reason"], "\u{fffd} \u{fffd} 🎉 \\ud83c");
}

#[tokio::test]
async fn an_audit_neither_vouches_nor_waits_for_a_pulling_edge_that_it_cannot_ask() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "rule", "deny").await;
    let _agent = fleet.agent(&[0], "agent", "waf", &["--transport", "pull"]);
    fleet.status_becomes("waf", json!({"acked": 1})).await;
    let channel = fleet.api().get("/v1/channels/waf").await.json();
    let digest = channel["digest"].as_str().unwrap();
    fleet.relay_api(0).get(&format!("/v1/channels/waf/updates?edge=script&since=1&digest={digest}")).await;
    fleet.status_becomes("waf", json!({"total": 2})).await;

    let audit = fleet.cli(&["audit", "waf", "--timeout", "1h"]).await;
    audit.ok().says("1 matched, 0 drifted, 0 silent, 1 unchecked");
}
