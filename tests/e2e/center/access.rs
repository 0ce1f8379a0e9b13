use std::collections::BTreeSet;

use reqwest::Method;
use serde_json::json;

use super::{VERSIONS, issue, setting};
use crate::fleet::{Fleet, Http};

const OPEN: &[&str] = &["healthz", "readyz", "metrics", "public_keys"];
const FOR_VIEWERS: &[&str] = &[
    "list_channels",
    "get_channel",
    "get_settings",
    "get_bookmarks",
    "list_versions",
    "list_events",
    "diff",
    "get_status",
    "list_edges",
    "why",
    "results",
    "convergence",
    "prefix_status",
    "last_audit",
    "get_rollout",
    "get_fleet",
    "list_relays",
    "search_edges",
    "get_edge",
];
const FOR_PUBLISHERS: &[&str] = &[
    "publish",
    "dry_run",
    "put_key",
    "upload_blob",
    "find_blob",
    "delete_key",
    "roll_back",
    "send_message",
    "send_batch",
    "cancel_message",
    "retry",
    "delete_channel",
    "erase",
    "change_settings",
    "list_keys",
    "get_key",
    "run_audit",
    "promote",
    "abort",
];

/// Every call that the center describes, so that none escapes the test. One that no list above names is for admins alone.
async fn described_calls(fleet: &Fleet) -> Vec<(String, Method, String)> {
    let description = fleet.center.http().get("/openapi.json").await.expect(200).json();
    let mut calls = Vec::new();
    for (path, methods) in description["paths"].as_object().unwrap() {
        let path = ["channel", "key", "edge", "id", "sha256"]
            .iter()
            .fold(path.clone(), |path, name| path.replace(&format!("{{{name}}}"), "waf"));
        for (method, call) in methods.as_object().unwrap() {
            let name = call["operationId"].as_str().unwrap().to_owned();
            calls.push((name, method.to_uppercase().parse().unwrap(), path.clone()));
        }
    }
    calls
}

/// The calls on which `client` does not get `refusal`.
async fn admitted(fleet: &Fleet, client: &Http, refusal: u16) -> BTreeSet<String> {
    let mut admitted = BTreeSet::new();
    for (name, method, path) in described_calls(fleet).await {
        if client.send(method, &path, "").await.status != refusal {
            admitted.insert(name);
        }
    }
    admitted
}

fn names(groups: &[&[&str]]) -> BTreeSet<String> {
    groups.concat().into_iter().map(str::to_owned).collect()
}

#[tokio::test]
async fn every_data_call_needs_a_token_of_this_center() {
    let (fleet, other) = tokio::join!(Fleet::start(0), Fleet::start(0));
    let (_, viewer) = issue(&fleet, json!({"role": "viewer"})).await;
    // An admin's claims under a viewer's signature.
    let altered =
        format!("{}.{}", fleet.admin_token.rsplit_once('.').unwrap().0, viewer.rsplit('.').next().unwrap());
    let anonymous = fleet.center.http();
    assert_eq!(admitted(&fleet, &anonymous, 401).await, names(&[OPEN]));
    for token in ["nonsense", &other.admin_token, &altered] {
        assert_eq!(admitted(&fleet, &anonymous.with_token(token), 401).await, names(&[OPEN]));
    }
    let reply = anonymous.get(&format!("/v1/channels?token={}", fleet.admin_token)).await;
    assert_eq!(reply.header("www-authenticate"), Some("Bearer"));
    reply.refused(401, "unauthorized");
}

#[tokio::test]
async fn each_role_reaches_its_own_calls_and_no_others() {
    let fleet = Fleet::start(0).await;
    for (role, calls) in [
        ("edge", names(&[OPEN, &["whoami"]])),
        ("relay", names(&[OPEN, &["whoami"]])),
        ("viewer", names(&[OPEN, &["whoami"], FOR_VIEWERS])),
        ("publisher", names(&[OPEN, &["whoami"], FOR_VIEWERS, FOR_PUBLISHERS])),
    ] {
        let (_, token) = issue(&fleet, json!({"role": role, "channels": ["*"]})).await;
        assert_eq!(admitted(&fleet, &fleet.api().with_token(&token), 403).await, calls, "{role}");
    }
}

#[tokio::test]
async fn a_scoped_token_neither_touches_nor_sees_other_channels() {
    let fleet = Fleet::start(1).await;
    let _edge = fleet.subscribed(0, "waf-edge", "waf").await;
    fleet.put("waf", "k", "secret").await;
    fleet.status_becomes("waf", json!({"total": 1})).await;
    let (_, token) = issue(&fleet, json!({"role": "publisher", "channels": ["team.*"]})).await;
    let api = fleet.api().with_token(&token);

    for (_, method, path) in described_calls(&fleet).await {
        if path.starts_with("/v1/channels/") {
            api.send(method, &path, "").await.refused(403, "forbidden");
        }
    }
    api.put("/v1/channels/team.a/keys/k", "1").await.expect(201);
    api.get_until("/v1/channels", json!({"channels": [{"channel": "team.a"}]})).await;
    api.get_until("/v1/status", json!({"channels": 1, "total": 0})).await;
    api.get_until("/v1/edges", json!({"edges": []})).await;
    api.get("/v1/edges/waf-edge").await.refused(404, "not_found");
}

#[tokio::test]
async fn a_viewer_sees_that_a_key_changed_but_not_to_what() {
    let fleet = Fleet::start(0).await;
    fleet.api().post(VERSIONS, &setting(&[("password", "hunter2")])).await.expect(201);
    let (_, token) = issue(&fleet, json!({"role": "viewer"})).await;
    let diff = fleet.api().with_token(&token).get("/v1/channels/waf/diff").await.expect(200).text();
    assert!(diff.contains("password") && !diff.contains("hunter2"), "{diff}");
}

#[tokio::test]
async fn only_an_admin_makes_a_channel_public() {
    let fleet = Fleet::start(0).await;
    fleet.put("waf", "k", "1").await;
    let (_, token) = issue(&fleet, json!({"role": "publisher"})).await;
    let (publisher, settings) = (fleet.api().with_token(&token), "/v1/channels/waf/settings");
    publisher.send(Method::PATCH, settings, r#"{"public":true}"#).await.refused(403, "forbidden");
    publisher.send(Method::PATCH, settings, r#"{"size_guard":2}"#).await.expect(200);
    let changed = fleet.api().send(Method::PATCH, settings, r#"{"public":true}"#).await.json();
    assert_eq!(
        changed,
        json!({"public": true, "size_guard": 2.0, "rollout_policy": null, "enforce_policy": false, "validate": false, "secret": false})
    );
    let cleared = publisher.send(Method::PATCH, settings, r#"{"size_guard":null}"#).await.json();
    assert_eq!(json!([cleared["public"], cleared["size_guard"]]), json!([true, null]));
}

#[tokio::test]
async fn only_a_relay_token_joins_the_link() {
    let fleet = Fleet::start(0).await;
    let claims =
        deltafan_server::token::Claims::unverified(&fleet.token(&["--role", "relay"]).await).unwrap();
    let dialer = deltafan_link::quic::Dialer::new(&claims.ca_der().unwrap(), crate::fleet::PATIENCE).unwrap();
    for (token, fault) in [(fleet.edge_token.as_str(), "role relay"), ("nonsense", "malformed")] {
        let (sender, mut receiver) = dialer.dial(&fleet.center.quic_address()).await.unwrap();
        let hello = deltafan_link::Hello {
            joining: Default::default(),
            token: token.to_owned(),
            name: "impostor".parse().unwrap(),
            region: "r0".parse().unwrap(),
            release: String::new(),
            shards: 1,
            warm: Vec::new(),
            features: Default::default(),
        };
        sender.send(deltafan_link::Up::Hello(hello)).await.unwrap();
        let refusal = receiver.recv().await.unwrap_err().to_string();
        assert!(refusal.contains(fault), "{refusal}");
    }
    assert_eq!(fleet.api().get("/v1/relays").await.json()["relays"], json!([]));
}
