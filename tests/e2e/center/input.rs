use reqwest::Method;
use serde_json::json;

use super::{VERSIONS, newest_version, setting};
use crate::fleet::Fleet;

#[tokio::test]
async fn json_is_read_as_people_save_and_send_it() {
    let fleet = Fleet::start(0).await;
    let types = ["application/x-www-form-urlencoded", "text/plain", "application/json; charset=utf-8"];
    for (n, content_type) in types.into_iter().enumerate() {
        let body =
            format!("\u{feff}\r\n{{\r\n\r\n\"changes\": [{{\"key\": \"k\", \"value\": \"{n}\"}}]}}\r\n\r\n");
        fleet.api().with_header("content-type", content_type).post_bytes(VERSIONS, body).await.expect(201);
    }
}

#[tokio::test]
async fn a_bad_publish_names_its_fault_and_changes_nothing() {
    let fleet = Fleet::start(0).await;
    fleet.put("waf", "k", "good").await;
    let nested = format!(r#"{{"changes":{}}}"#, "[".repeat(100_000));
    for (body, fault) in [
        ("", "changes"),
        ("k=v", "JSON"),
        ("[[]]", "object"),
        (r#"{"changes":[{"key":"a","value":"1"}"#, "not JSON"),
        (r#"{"changes":[]} {}"#, "trailing"),
        (r#"{"changes":[],"replce":true}"#, "replce"),
        (r#"{"changes":[{"key":"a","valeu":"1"}]}"#, "valeu"),
        (r#"{"changes":[{"key":"a","value":"1"},{"key":"b"}]}"#, "exactly one"),
        (r#"{"changes":[{"key":"a","value":1}]}"#, "string"),
        (r#"{"changes":[{"key":"a","base64":"!"}]}"#, "base64"),
        (r#"{"changes":[{"key":"","value":"1"}]}"#, "empty"),
        (r#"{"changes":[{"key":"a\nb","value":"1"}]}"#, "control"),
        (r#"{"changes":[],"if_version":-1}"#, "-1"),
        (r#"{"changes":[],"rollout":{"waves":["ten"]}}"#, "ten"),
        (&nested, "body"),
    ] {
        let message = fleet.api().post_bytes(VERSIONS, body).await.refused(400, "bad_request");
        assert!(message.contains(fault), "{body:.80} got {message:?}");
    }
    assert_eq!(newest_version(&fleet).await, 1);
}

#[tokio::test]
async fn a_bad_path_query_or_header_names_its_fault() {
    let fleet = Fleet::start(0).await;
    fleet.put("waf", "k", "good").await;
    for (path, fault) in [
        ("/v1/channels/-waf", "channel name"),
        ("/v1/channels/waf/keys/a%00b", "control"),
        ("/v1/channels/waf/keys/%ff", "UTF-8"),
        ("/v1/channels/waf/status?wiat=100", "wiat"),
        ("/v1/channels/waf/status?wait=all", "wait"),
        ("/v1/channels/waf/status?wait=101", "wait"),
        ("/v1/channels/waf/status?wait=NaN", "wait"),
        ("/v1/channels/waf/status?wait=50&timeout=-1", "timeout"),
        ("/v1/channels/waf/edges?state=late", "late"),
        ("/v1/edges/a%20b", "edge id"),
    ] {
        let message = fleet.api().get(path).await.refused(400, "bad_request");
        assert!(message.contains(fault), "{path} got {message:?}");
    }
    let body = setting(&[("k", "bad")]);
    fleet.api().post(&format!("{VERSIONS}?if_version=9"), &body).await.refused(400, "bad_request");
    let long_key = fleet.api().with_header("idempotency-key", &"k".repeat(256));
    long_key.post(VERSIONS, &body).await.refused(400, "bad_request");
    fleet.api().post_bytes("/v1/channels/purge/messages?ttl=soon", "x").await.refused(400, "bad_request");
    assert_eq!(newest_version(&fleet).await, 1);
}

#[tokio::test]
async fn unknown_routes_and_methods_are_refused_in_the_same_shape() {
    let fleet = Fleet::start(0).await;
    fleet.api().get("/v2/channels").await.refused(404, "not_found");
    let reply = fleet.api().send(Method::PUT, VERSIONS, "{}").await;
    assert!(reply.header("allow").unwrap().contains("POST"));
    reply.refused(405, "method_not_allowed");
    for path in ["/healthz", "/"] {
        fleet.api().post(path, &json!({})).await.refused(405, "method_not_allowed");
    }
}
