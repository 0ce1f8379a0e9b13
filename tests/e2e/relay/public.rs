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
