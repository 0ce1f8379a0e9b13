//! The calls that a bridge is made of.

use serde_json::{Value, json};

use super::read_so_far;
use crate::fleet::*;

fn moving(from: Option<u64>, to: u64) -> Value {
    json!([{"name": "source", "from": from, "to": to}])
}

#[tokio::test]
async fn a_write_moves_its_bookmark_or_does_not_happen() {
    let mut fleet = Fleet::start(0).await;
    let api = fleet.api();
    let publish = async |changes: Value, bookmarks: Value| {
        api.post("/v1/channels/waf/versions", &json!({"changes": changes, "bookmarks": bookmarks})).await
    };
    publish(json!([]), moving(None, 3)).await.expect(200);
    fleet.center.restart().await;
    api.get("/v1/channels/waf").await.refused(404, "not_found");
    publish(json!([{"key": "a", "value": "1"}]), moving(Some(3), 4)).await.expect(201);
    let refusal = publish(json!([{"key": "a", "value": "2"}]), moving(Some(3), 4)).await;
    assert!(refusal.refused(409, "bookmark_moved").contains("is 4, not 3"));
    publish(json!([{"key": "a", "value": "1"}]), moving(Some(4), 5)).await.expect(200);
    assert_eq!((read_so_far(&fleet, "waf").await, &fleet.status("waf").await["version"]), (5, &json!(1)));

    api.delete("/v1/channels/waf").await.expect(201);
    assert_eq!(read_so_far(&fleet, "waf").await, 0, "the content must be read again");
}

#[tokio::test]
async fn each_message_of_a_batch_has_its_own_number_and_result() {
    let mut fleet = Fleet::builder().center_flags(&["--max-channel-messages", "4"]).start(1).await;
    let _agent = fleet.agent(&[0], "edge", "jobs", &["--max-attempts", "1", "--exec", "grep -v bad"]);
    let api = fleet.api();
    let send = async |batch: Value| api.post("/v1/channels/jobs/messages/batch", &batch).await;
    let batch = json!({"messages": [{"text": "one"}, {"text": "bad"}, {"base64": "dGhyZWU="}], "bookmarks": moving(None, 3)});
    let sent = send(batch).await.expect(201).json();
    assert_eq!((&sent["version"], &sent["number"]), (&json!(1), &json!(3)));
    fleet.center.restart().await;
    for (number, outcome) in [(1, "ran"), (2, "failed"), (3, "ran")] {
        let path = format!("/v1/channels/jobs/messages/{number}/results");
        let has_outcome = async || api.get(&path).await.json()["edges"][0]["outcome"] == outcome;
        eventually(&format!("message {number} has {outcome}"), has_outcome).await;
    }
    assert_eq!(fleet.event("message.sent").await["count"], 3);

    send(json!({"messages": vec![json!({"text": "x"}); 5]})).await.refused(413, "too_large");
    send(json!({"messages": vec![json!({"text": "x"}); 3]})).await.expect(201);
    let kept = super::content(&fleet, "jobs").await;
    let (expiries, rest): (Vec<_>, Vec<_>) =
        kept.as_object().unwrap().iter().partition(|(key, _)| key.starts_with("expires/"));
    assert_eq!(expiries.len(), 1);
    assert_eq!(rest.iter().map(|(_, value)| *value).collect::<Vec<_>>(), ["three", "x", "x", "x", "6"]);
    api.delete("/v1/channels/jobs").await.expect(201);
    assert_eq!(read_so_far(&fleet, "jobs").await, 3, "no message must be sent again");
}
