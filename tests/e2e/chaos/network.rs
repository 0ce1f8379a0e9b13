//! The link on paths that are blocked, narrow, slow and lossy.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::fleet::*;

/// A center, and one relay that reaches it through a proxy.
async fn fleet_behind(change: impl FnOnce(&mut Conditions)) -> (Fleet, UdpPath) {
    let mut fleet = Fleet::start(0).await;
    let path = UdpPath::new(Conditions::perfect(fleet.center.quic_address().parse().unwrap())).await;
    path.change(change);
    // On a bad path `auto` may begin on TCP and then move, which is not what these tests are about.
    let link = std::env::var("DELTAFAN_LINK").unwrap_or("quic".into());
    fleet.add_relay_via(&path.address, "far", &["--link", &link]).await;
    (fleet, path)
}

#[tokio::test]
async fn blocked_path_is_logged_as_such_and_retried_until_it_opens() {
    let mut fleet = Fleet::builder().relay_flags(&["--link", "auto"]).start(0).await;
    let path = UdpPath::new(Conditions::perfect(fleet.center.quic_address().parse().unwrap())).await;
    path.change(|path| path.loss = 1.0);
    fleet.add_relay_via(&path.address, "far", &[]).await;
    fleet.put("waf", "rule", "deny").await;
    fleet.relays[0].logs("UDP is blocked").await;
    fleet.relays[0].http().get("/readyz").await.expect(503);

    path.change(|path| path.loss = 0.0);
    fleet.relays[0].ready().await;
    assert_eq!(fleet.subscribed(0, "edge-1", "waf").await.update().await["version"], 1);
}

#[tokio::test]
async fn large_value_crosses_a_path_with_an_mtu_of_1280() {
    const IPV6_AND_UDP_HEADER_BYTES: usize = 48;
    let (fleet, _path) = fleet_behind(|path| path.max_payload_bytes = 1280 - IPV6_AND_UDP_HEADER_BYTES).await;
    let value: Vec<u8> = (0..1_000_000u32).map(|index| (index % 251) as u8).collect();
    fleet.api().put("/v1/channels/waf/keys/geo.db", value.clone()).await.expect(201);
    let _agent = fleet.agent(&[0], "edge-1", "waf", &[]);
    fleet.status_becomes("waf", json!({"acked": 1})).await;
    assert!(read_tree(fleet.path("edge-1"))["geo.db"] == value);
}

#[tokio::test]
async fn a_download_goes_on_where_it_was_after_the_relay_and_the_center_restart() {
    let (mut fleet, path) = fleet_behind(|path| path.bytes_left = 5_000_000).await;
    let (_agent, value) = (fleet.agent(&[0], "edge-1", "waf", &[]), random_bytes(8_000_000, 1));
    fleet.put_bytes("waf", "large", &value).await;
    fleet.relays[0].logs("a download stopped").await;
    fleet.center.restart().await;
    fleet.relays[0].restart().await;
    path.change(|path| path.bytes_left = 6_000_000);
    fleet.status_becomes("waf", json!({"acked": 1})).await;
    assert!(read_tree(fleet.path("edge-1"))["large"] == value);
}

#[tokio::test]
async fn relay_returns_to_a_restarted_center_without_waiting_for_its_timeout() {
    // The timeout is longer than this test's patience, so only the center's reset can end the old link.
    let link_timeout = format!("{}s", PATIENCE.as_secs() + 10);
    let mut fleet =
        Fleet::builder().relay_flags(&["--link-timeout", &link_timeout, "--link", "quic"]).start(1).await;
    let mut edge = fleet.subscribed(0, "edge-1", "waf").await;
    edge.next_of("current").await;

    fleet.center.restart().await;
    fleet.center.ready().await;
    let version = fleet.put("waf", "rule", "deny").await;
    edge.update_to(version).await;
    fleet.relays[0].logs("the peer has restarted").await;
}

/// Also prints the latency on that path. `LOSSY_PUBLISHES=300` makes it a measurement.
#[tokio::test]
async fn every_version_is_acked_over_ten_percent_loss_and_a_200_ms_round_trip() {
    let publishes = std::env::var("LOSSY_PUBLISHES").map_or(12, |count| count.parse().unwrap());
    let (fleet, _path) =
        fleet_behind(|path| (path.loss, path.one_way_delay) = (0.1, Duration::from_millis(100))).await;
    fleet.relays[0].ready().await;
    let mut edge = fleet.subscribed(0, "edge-1", "waf").await;
    edge.next_of("current").await;

    let (mut delivered, mut counted) = (Vec::new(), Vec::new());
    for number in 0..publishes {
        let (value, started) = (format!("{number:0256}"), Instant::now());
        let version = fleet.put("waf", "rule", &value).await;
        assert_eq!(edge.update_to(version).await["changes"], json!([{"key": "rule", "value": value}]));
        delivered.push(started.elapsed());
        edge.ack("waf", version).await;
        let status = fleet.api().get("/v1/channels/waf/status?wait=100&timeout=40").await.expect(200).json();
        assert_eq!((&status["reached"], &status["acked"]), (&json!(true), &json!(1)));
        counted.push(started.elapsed());
    }
    for (what, mut times) in [("at the edge", delivered), ("ack counted", counted)] {
        times.sort_unstable();
        let [p50, p90, p99, max] =
            [50, 90, 99, 100].map(|percent| times[(publishes - 1) * percent / 100].as_millis());
        eprintln!("{what}: p50 {p50} ms, p90 {p90} ms, p99 {p99} ms, max {max} ms");
    }
    eprintln!("the relay's log:\n{}", fleet.relays[0].log());
}
