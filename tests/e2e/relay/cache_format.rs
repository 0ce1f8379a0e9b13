//! Caches written by earlier releases must keep opening, or an upgrade during an outage would empty
//! the relays.
//!
//! `tests/fixtures/relay-format-N` is never edited once format N is released. To add the next, raise
//! [`FORMAT`] and run these tests with `WRITE_FIXTURE=1`.

use std::{collections::BTreeMap, net::UdpSocket};

use reqwest::Method;
use serde_json::json;

use super::pulled;
use crate::fleet::*;

const FORMAT: u32 = 2;

/// `cache.db`, and tokens of the center that it is from.
type Files = BTreeMap<String, Vec<u8>>;

fn fixture_dir(format: u32) -> String {
    project_path(&format!("tests/fixtures/relay-format-{format}"))
}

fn write_files(dir: impl AsRef<std::path::Path>, files: &Files) {
    write_tree(dir, &files.iter().map(|(name, bytes)| (name.as_str(), bytes)).collect::<Vec<_>>());
}

/// Gives every column of the cache something to hold.
async fn write_cache() -> Files {
    let mut fleet = Fleet::builder().relay_flags(&["--warm", "*"]).start(1).await;
    let api = fleet.api();
    let changes = json!([{"key": "规则/b", "base64": "AP8="}, {"key": "empty", "value": ""}]);
    fleet.publish("waf", json!({ "changes": changes })).await;
    fleet.put("waf", "a", "1").await;
    fleet.put("gone", "key", "value").await;
    api.delete("/v1/channels/gone").await.expect(201);
    fleet.put("flags", "dark", "on").await;
    api.send(Method::PATCH, "/v1/channels/flags/settings", r#"{"public":true}"#).await.expect(200);
    let request = json!({"role": "edge", "channels": ["*"], "ttl": "never"});
    let edge = api.post("/v1/tokens", &request).await.expect(201).json();
    let revoked = api.post("/v1/tokens", &request).await.expect(201).json();
    api.delete(&format!("/v1/tokens/{}", revoked["id"].as_str().unwrap())).await.expect(200);
    let [edge, revoked] = [&edge, &revoked].map(|made| made["token"].as_str().unwrap());

    pulled(&fleet, 0, "waf", 0, 2).await;
    pulled(&fleet, 0, "gone", 0, 2).await;
    let relay = fleet.relays[0].http();
    eventually("the relay has heard it all", async || {
        relay.get("/v1/channels/flags/snapshot").await.status == 200
            && relay.with_token(revoked).get("/v1/channels/waf/updates").await.status == 401
    })
    .await;
    assert!(fleet.relays[0].terminate().await.success());
    Files::from([
        ("cache.db".into(), std::fs::read(fleet.relays[0].data_dir().join("cache.db")).unwrap()),
        ("relay.token".into(), std::fs::read(fleet.path("relay.token")).unwrap()),
        ("edge.token".into(), edge.into()),
        ("revoked.token".into(), revoked.into()),
    ])
}

/// Starts a relay that has no center, and finds there everything that [`write_cache`] made.
async fn assert_opens_whole(files: &Files) {
    let (dir, silent_center) = (tempfile::tempdir().unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let data = dir.path().join("relay");
    write_files(&data, files);
    let (center, token_file) = (silent_center.local_addr().unwrap().to_string(), data.join("relay.token"));
    let flags = [
        "--center",
        &center,
        "--token-file",
        token_file.to_str().unwrap(),
        "--region",
        "eu",
        "--link",
        "quic",
    ];
    let relay = Server::relay(&data, &flags, None).await;
    relay.ready().await;
    let holder_of = |file: &str| relay.http().with_token(str::from_utf8(&files[file]).unwrap());
    let edge = holder_of("edge.token");

    let waf = edge.get("/v1/channels/waf/updates").await.expect(200).json();
    assert_eq!(waf["version"], 2);
    assert_eq!(waf["digest"], "2055be18d0cab5618e030be8a4e9f20fb2a7eaca25b6594a8a73dd176a68f7bb");
    assert!(waf["changes"].as_array().unwrap().contains(&json!({"key": "规则/b", "base64": "AP8="})));
    assert_eq!(edge.get("/v1/channels/gone/updates").await.expect(200).json()["deleted"], true);
    let flags = relay.http().get("/v1/channels/flags/snapshot").await.expect(200).json();
    assert_eq!(flags["changes"], json!([{"key": "dark", "value": "on"}]));
    assert_ne!(relay.http().get("/v1/channels/waf/snapshot").await.status, 200);
    holder_of("revoked.token").get("/v1/channels/waf/updates").await.refused(401, "token_revoked");
}

#[tokio::test]
async fn a_cache_of_every_released_format_opens_whole() {
    for format in 1..=FORMAT {
        assert_opens_whole(&read_tree(fixture_dir(format))).await;
    }
}

#[tokio::test]
async fn a_cache_written_now_has_the_newest_fixtures_format_and_opens_as_it_does() {
    let files = write_cache().await;
    // Where a SQLite file's header keeps its `user_version`.
    assert_eq!(files["cache.db"][60..64], FORMAT.to_be_bytes(), "a new format needs a new fixture");
    assert_opens_whole(&files).await;
    if std::env::var_os("WRITE_FIXTURE").is_some() {
        write_files(fixture_dir(FORMAT), &files);
    }
}
