use deltafan_core::{Position, UpdateKey};
use reqwest::Method;
use serde_json::json;

use super::pulled;
use crate::fleet::*;

const SNAPSHOT: &str = "/v1/channels/flags/snapshot";

async fn set_public(fleet: &Fleet, public: bool) {
    let settings = json!({"public": public}).to_string();
    fleet.api().send(Method::PATCH, "/v1/channels/flags/settings", settings).await.expect(200);
    let (app, status) = (fleet.relays[0].http(), if public { 200 } else { 404 });
    eventually("the relay follows suit", async || app.get(SNAPSHOT).await.status == status).await;
}

#[tokio::test]
async fn only_a_public_channel_has_a_snapshot_and_only_that_is_cacheable() {
    let fleet = Fleet::start(1).await;
    fleet.put("flags", "dark", "on").await;
    let (app, update) = (fleet.relays[0].http(), pulled(&fleet, 0, "flags", 0, 1).await);
    let private = app.get(SNAPSHOT).await;
    assert_eq!(private.header("cache-control"), Some("no-store"));
    private.refused(404, "not_public");

    set_public(&fleet, true).await;
    let public = app.get(SNAPSHOT).await.expect(200);
    assert_eq!(public.json(), update);
    assert_eq!(public.header("access-control-allow-origin"), Some("*"));
    let caching = public.header("cache-control").unwrap();
    assert!(caching.starts_with("public") && caching.contains("stale-if-error"), "{caching}");
    app.get("/v1/channels/flags/updates").await.refused(401, "unauthorized");
    set_public(&fleet, false).await;
}

#[tokio::test]
async fn a_snapshots_etag_changes_with_its_content_and_its_signature_fits_the_published_key() {
    let fleet = Fleet::start(1).await;
    fleet.put("flags", "dark", "on").await;
    set_public(&fleet, true).await;
    let app = fleet.relays[0].http();
    let tag = app.get(SNAPSHOT).await.header("etag").unwrap().to_owned();
    assert!(tag.starts_with('"'), "{tag} is not strong");
    assert_ne!(app.with_header("accept-encoding", "gzip").get(SNAPSHOT).await.header("etag"), Some(&*tag));

    let app = app.with_header("if-none-match", &format!("\"other\", W/{tag}"));
    let unchanged = app.get(SNAPSHOT).await.expect(304);
    assert_eq!(unchanged.header("etag"), Some(&*tag));
    assert!(unchanged.header("cache-control").unwrap().contains("max-age"));

    fleet.put("flags", "dark", "off").await;
    let changed = async || Some(app.get(SNAPSHOT).await).filter(|reply| reply.status == 200);
    let update = eventually_some("the snapshot changes", changed).await.json();
    let key: UpdateKey = serde_json::from_value(app.get("/v1/keys").await.json()["keys"][0].take()).unwrap();
    let position: Position = serde_json::from_value(update.clone()).unwrap();
    assert!(key.verifies(
        &"flags".parse().unwrap(),
        &position,
        &update["sig"].as_str().unwrap().parse().unwrap()
    ));
}

#[tokio::test]
async fn a_snapshot_has_the_compression_asked_for_and_a_304_has_that_ones_etag() {
    let fleet = Fleet::start(1).await;
    fleet.put("flags", "dark", "on").await;
    set_public(&fleet, true).await;
    let asking = |codings| fleet.relays[0].http().with_header("accept-encoding", codings);
    let gzip_tag = asking("gzip").get(SNAPSHOT).await.header("etag").unwrap().to_owned();
    for (codings, chosen) in [
        ("gzip, zstd", Some("zstd")),
        ("zstd;q=0.1, GZIP ; Q=0.9", Some("gzip")),
        ("gzip;q=0.5, identity", None),
        ("zstd;q=0, *", Some("gzip")),
        ("br", None),
        ("", None),
    ] {
        let whole = asking(codings).get(SNAPSHOT).await.expect(200);
        assert_eq!(whole.header("content-encoding"), chosen, "{codings}");
        let tag = whole.header("etag").unwrap();
        for (held, is_current) in
            [("*", true), (&format!("{gzip_tag}, {tag}"), true), (&gzip_tag, tag == gzip_tag)]
        {
            let again = asking(codings).with_header("if-none-match", held).get(SNAPSHOT).await;
            assert_eq!(
                (again.status == 304, again.header("etag")),
                (is_current, Some(tag)),
                "{codings}, {held}"
            );
        }
    }
    asking("*;q=0").get(SNAPSHOT).await.refused(406, "not_acceptable");

    // Now gzip is sent even to those who like zstd best.
    fleet.put("flags", "long", &"x".repeat(2 << 20)).await;
    let app = asking("gzip, zstd");
    let long = async || {
        Some(app.get(SNAPSHOT).await).filter(|reply| reply.header("content-encoding") == Some("gzip"))
    };
    let long = eventually_some("the snapshot is long", long).await;
    let again =
        app.with_header("if-none-match", long.header("etag").unwrap()).get(SNAPSHOT).await.expect(304);
    assert_eq!(again.header("etag"), long.header("etag"));
}

#[tokio::test]
async fn a_snapshot_never_shows_a_version_that_is_rolling_out() {
    let fleet = Fleet::start(1).await;
    fleet.put("flags", "dark", "on").await;
    set_public(&fleet, true).await;
    let mut canary = fleet.subscribed(0, "canary", "flags").await;
    fleet.status_becomes("flags", json!({"pending": 1})).await;
    let rollout = json!({"waves": ["50%", "100%"], "bake": "1h", "timeout": "2h"});
    fleet.publish("flags", json!({"changes": [{"key": "dark", "value": "risky"}], "rollout": rollout})).await;
    canary.update_to(2).await;
    assert_eq!(fleet.relays[0].http().get(SNAPSHOT).await.json()["version"], 1);
}

#[tokio::test]
async fn a_new_relay_never_denies_a_public_channel_that_it_has_yet_to_fetch() {
    let mut fleet = Fleet::start(1).await;
    fleet.put("flags", "big", &super::noise(4_000_000)).await;
    set_public(&fleet, true).await;
    let fresh = fleet.add_relay_via(&fleet.center.quic_address(), "r1", &[]).await;
    let app = fleet.relays[fresh].http();
    eventually("the new relay serves it", async || {
        let status = app.get(SNAPSHOT).await.status;
        assert!([200, 503].contains(&status), "a cache in front would take a {status} for the truth");
        status == 200
    })
    .await;
}
