use std::{fs, path::PathBuf};

use serde_json::json;

use super::{delete_key, noise, pulled};
use crate::fleet::*;

fn cache_file(fleet: &Fleet) -> PathBuf {
    fleet.relays[0].data_dir().join("cache.db")
}

#[tokio::test]
async fn a_restarted_relay_serves_from_its_disk_while_the_center_is_away() {
    let mut fleet = Fleet::start(1).await;
    fleet.put("waf", "gone", "1").await;
    pulled(&fleet, 0, "waf", 0, 1).await;
    fleet
        .publish(
            "waf",
            json!({"changes": [{"key": "binary", "base64": "AP8="}, {"key": "empty", "value": ""}]}),
        )
        .await;
    delete_key(&fleet, "waf", "gone").await;
    let head = pulled(&fleet, 0, "waf", 0, 3).await;
    fleet.center.kill();
    assert!(fleet.relays[0].terminate().await.success());
    fleet.relays[0].restart().await;

    fleet.relays[0].http().get("/readyz").await.expect(200);
    let mut edge = fleet.subscribed(0, "e", "waf").await;
    assert_eq!(edge.update().await, head);
    assert_eq!(edge.next().await["code"], "stale");
    assert_eq!(
        fleet.relay_api(0).get("/v1/channels/waf/updates?since=3").await.header("deltafan-stale"),
        Some("true")
    );
    fleet.relay_api(0).get("/v1/channels/unheard-of/updates").await.refused(503, "unavailable");

    fleet.center.restart().await;
    fleet.center.ready().await;
    fleet.put("waf", "new", "4").await;
    assert_eq!(edge.update().await["from"], 3);
}

#[tokio::test]
async fn a_warm_channel_is_held_before_any_edge_asks() {
    let mut fleet = Fleet::builder().relay_flags(&["--warm", "waf.*"]).start(1).await;
    fleet.put("other", "a", "1").await;
    fleet.put("waf.eu", "a", "1").await;
    fleet.relays[0].metric_becomes("deltafan_relay_channels", 1.0).await;
    fleet.center.kill();
    pulled(&fleet, 0, "waf.eu", 0, 1).await;
}

#[tokio::test]
async fn a_relay_with_an_empty_disk_and_no_center_is_not_ready() {
    let mut fleet = Fleet::start(0).await;
    fleet.put("waf", "a", "1").await;
    fleet.center.kill();
    fleet.add_relay_via(&fleet.center.quic_address(), "r0", &[]).await;

    let relay = fleet.relay_api(0);
    relay.get("/healthz").await.expect(200);
    relay.get("/readyz").await.refused(503, "not_ready");
    relay.get("/v1/channels/waf/updates").await.refused(503, "not_ready");
    assert_eq!(relay.try_websocket("edge=e").await.err(), Some(503));
    let mut events = relay.events("/v1/channels/waf/events").await;
    assert!(events.block().await.unwrap().retry_ms.is_some());
    assert!(events.block().await.is_none());
}

#[tokio::test]
async fn a_damaged_cache_is_reported_and_fetched_afresh() {
    let mut fleet = Fleet::start(1).await;
    fleet.put("waf", "a", &format!("the real value {}", noise(50_000))).await;
    let head = pulled(&fleet, 0, "waf", 0, 1).await;
    let damages: [fn(&mut Vec<u8>); 4] = [
        |file| file.clear(),
        |file| file.truncate(file.len() / 2),
        |file| file.fill(0),
        |file| {
            let value = file.windows(10).position(|bytes| bytes == b"real value").unwrap();
            file[value] = b'h';
        },
    ];
    for damage in damages {
        assert!(fleet.relays[0].terminate().await.success());
        let mut bytes = fs::read(cache_file(&fleet)).unwrap();
        damage(&mut bytes);
        fs::write(cache_file(&fleet), bytes).unwrap();
        fleet.relays[0].restart().await;
        fleet.relays[0].logs("fetching afresh").await;
        assert!(pulled(&fleet, 0, "waf", 0, 1).await == head);
    }
}

#[tokio::test]
async fn a_cache_from_a_newer_release_is_refused_and_left_alone() {
    let mut fleet = Fleet::start(1).await;
    assert!(fleet.relays[0].terminate().await.success());
    rusqlite::Connection::open(cache_file(&fleet)).unwrap().pragma_update(None, "user_version", 99).unwrap();
    let before = fs::read(cache_file(&fleet)).unwrap();
    Run::of(fleet.relays[0].command()).await.exits(1).says("has format 99");
    assert!(fs::read(cache_file(&fleet)).unwrap() == before);
}
