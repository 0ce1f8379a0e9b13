use futures_util::future::join_all;
use serde_json::json;

use super::{noise, pulled};
use crate::fleet::*;

#[tokio::test]
async fn a_storm_of_edges_that_all_need_a_snapshot_shares_one() {
    let fleet = &Fleet::start(1).await;
    fleet.put("waf", "rules", &noise(100_000)).await;
    let storm =
        (0..300).map(async |number| fleet.subscribed(0, &format!("e{number}"), "waf").await.update().await);
    assert!(join_all(storm).await.iter().all(|update| update["version"] == 1));
    assert_eq!(fleet.relays[0].metric("deltafan_relay_snapshots_encoded_total").await, 1.0);
}

#[tokio::test]
async fn an_edge_that_stops_reading_holds_up_nobody_and_catches_up_in_one_step() {
    let fleet = Fleet::builder().relay_flags(&["--threads", "1", "--stall-timeout", "5m"]).start(1).await;
    let (mut stuck, mut quick) =
        (fleet.subscribed(0, "stuck", "waf").await, fleet.subscribed(0, "quick", "waf").await);
    stuck.next_of("current").await;
    let blob = noise(500_000);
    for version in 1..=30 {
        fleet.put("waf", "blob", &format!("{version}{blob}")).await;
        quick.update_to(version).await;
    }
    let mut updates = 1;
    while stuck.update().await["version"] != 30 {
        updates += 1;
    }
    assert!(updates < 20, "{updates} updates were queued for it");
}

#[tokio::test]
async fn an_edge_that_never_reads_again_is_closed() {
    let fleet = Fleet::builder().relay_flags(&["--stall-timeout", "500ms"]).start(1).await;
    let _stuck = fleet.subscribed(0, "stuck", "waf").await;
    fleet.put("waf", "blob", &"x".repeat(10_000_000)).await;
    fleet.relays[0].metric_becomes(r#"deltafan_relay_closed_total{reason="stalled"}"#, 1.0).await;
    fleet.status_becomes("waf", json!({"offline": 1, "acked": 0})).await;
}

#[tokio::test]
async fn a_relay_that_stops_reading_holds_up_no_other_and_catches_up() {
    let fleet = Fleet::start(2).await;
    let (mut behind, mut ahead) =
        (fleet.subscribed(0, "a", "waf").await, fleet.subscribed(1, "b", "waf").await);
    behind.next_of("current").await;
    fleet.relays[0].pause();
    for version in 1..=20 {
        fleet.put("waf", "blob", &format!("{version}{}", noise(50_000))).await;
        ahead.update_to(version).await;
    }
    fleet.relays[0].resume();
    behind.update_to(20).await;
}

#[tokio::test]
async fn metrics_do_not_grow_with_channels_or_edges() {
    let fleet = Fleet::start(1).await;
    let series = async || fleet.relays[0].http().get("/metrics").await.text().lines().count();
    fleet.put("waf", "a", "1").await;
    pulled(&fleet, 0, "waf", 0, 1).await;
    let before = series().await;
    for number in 0..100 {
        fleet.relay_api(0).get(&format!("/v1/channels/c{number}/updates?edge=e{number}")).await.expect(304);
    }
    assert_eq!(series().await, before);
}
