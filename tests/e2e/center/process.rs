//! Starting, listening, stopping, and what the process says of itself.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use tempfile::TempDir;

use super::newest_version;
use super::raw::RawCall;
use crate::fleet::{CENTER, Fleet, Http, Run, Server, command};

#[tokio::test]
async fn flags_that_are_unsafe_or_cannot_work_are_refused_before_anything_is_written() {
    let dir = TempDir::new().unwrap();
    let data = dir.path().join("data");
    for (flags, status, advice) in [
        (&["--http", "0.0.0.0:0"][..], 1, "--behind-proxy"),
        (&["--tls-cert", "absent.pem", "--tls-key", "absent.key"], 1, "absent"),
        (&["--redeliver-after", "30"], 2, "unit"),
        (&["--max-value-size", "0"], 2, "zero"),
        (&["--max-key-size", "1MiB"], 2, "32"),
        (&["--max-upload-memory", "1MiB"], 2, "--max-publish-size"),
        (&["--max-upload-memory-per-token", "1MiB"], 2, "--max-publish-size"),
        (&["--advertise", "center-1"], 2, ":7401"),
        (&["--advertise", "https://center-1:7400"], 2, ":7401"),
    ] {
        let mut center = command(CENTER, flags);
        center.arg("--data").arg(&data).args(["--quic", "127.0.0.1:0"]).current_dir(&dir);
        Run::of(center).await.exits(status).says(advice);
        assert!(!data.exists(), "{flags:?}");
    }
}

#[tokio::test]
async fn the_first_start_leaves_a_private_admin_token_that_outlasts_a_restart() {
    let mut fleet = Fleet::start(0).await;
    assert_eq!(fleet.admin_token_file().metadata().unwrap().permissions().mode() & 0o777, 0o600);
    fleet.center.restart().await;
    fleet.api().get_until("/v1/whoami", json!({"role": "admin", "expires_at": null})).await;
    assert!(!fleet.center.log().contains(&fleet.admin_token));
}

#[tokio::test]
async fn with_a_certificate_the_api_speaks_only_https() {
    let fleet = Fleet::builder().tls().start(0).await;
    fleet.put("waf", "k", "1").await;
    assert!(Http::new(&format!("http://{}", fleet.center.address())).try_get("/healthz").await.is_none());
}

#[tokio::test]
async fn beyond_loopback_the_metrics_need_a_viewers_token() {
    let dir = TempDir::new().unwrap();
    let center = Server::center(dir.path(), &["--http", "0.0.0.0:0", "--behind-proxy"], None).await;
    let anonymous = Http::new(&center.url().replace("0.0.0.0", "127.0.0.1"));
    let admin = anonymous.with_token(std::fs::read_to_string(dir.path().join("admin.token")).unwrap().trim());
    anonymous.get("/healthz").await.expect(200);
    anonymous.get("/readyz").await.expect(200);
    anonymous.get("/metrics").await.refused(401, "unauthorized");

    for (role, status) in [("viewer", 200), ("relay", 403)] {
        let issued = admin.post("/v1/tokens", &json!({"role": role})).await.json();
        let scraper = anonymous.with_token(issued["token"].as_str().unwrap());
        scraper.get("/metrics").await.expect(status);
        admin.delete(&format!("/v1/tokens/{}", issued["id"].as_str().unwrap())).await.expect(200);
        scraper.get("/metrics").await.refused(401, "token_revoked");
    }
}

#[tokio::test]
async fn the_metrics_count_channels_and_edges_without_growing_with_them() {
    let fleet = Fleet::start(1).await;
    let lines = async || fleet.center.http().get("/metrics").await.text().lines().count();
    let before = lines().await;
    let mut edges = Vec::new();
    for n in 0..50 {
        let channel = format!("device.{n}");
        fleet.put(&channel, "k", "1").await;
        let mut edge = fleet.subscribed(0, &format!("edge-{n}"), &channel).await;
        edge.update().await;
        edge.ack(&channel, 1).await;
        edges.push(edge);
    }
    for name in
        ["channels", "edges_online", "publishes_total", "publish_seconds_count", "acks_total", "relay_edges"]
    {
        fleet.center.metric_becomes(&format!("deltafan_center_{name}"), 50.0).await;
    }
    assert!(fleet.center.metric("deltafan_center_link_received_bytes_total").await > 0.0);
    assert_eq!(lines().await, before);
}

#[tokio::test]
async fn sigterm_finishes_a_publish_ends_a_wait_and_exits_cleanly() {
    let mut fleet = Fleet::builder().center_flags(&["--drain", "1h"]).start(0).await;
    fleet.put("waf", "k", "1").await;
    let _idle = RawCall::connect(&fleet).await;
    let mut waiter =
        RawCall::begin(&fleet, "GET /v1/channels/waf/status?wait=100&timeout=3600", "Accept: */*").await;
    let headers = "Expect: 100-continue\r\nContent-Length: 1";
    let mut upload = RawCall::begin(&fleet, "PUT /v1/channels/waf/keys/k", headers).await;
    upload.hears("100 Continue").await;
    newest_version(&fleet).await;

    fleet.center.signal(rustix::process::Signal::TERM);
    waiter.hears("shutting down").await;
    upload.send("2").await;
    upload.hears("201 Created").await;
    assert!(fleet.center.exit().await.success());
    fleet.center.restart().await;
    assert_eq!(newest_version(&fleet).await, 2);
}

#[tokio::test]
async fn sigterm_does_not_wait_for_a_stalled_client_past_the_drain() {
    let mut fleet = Fleet::builder().center_flags(&["--request-timeout", "1h"]).start(0).await;
    let mut upload =
        RawCall::begin(&fleet, "PUT /v1/channels/waf/keys/k", "Expect: 100-continue\r\nContent-Length: 1")
            .await;
    upload.hears("100 Continue").await;
    assert!(fleet.center.terminate().await.success());
}

#[tokio::test]
async fn sigterm_saves_the_acks_that_were_counted() {
    let mut fleet = Fleet::builder().center_flags(&["--drain", "40s"]).start(1).await;
    fleet.put("waf", "k", "1").await;
    let mut edge = fleet.subscribed(0, "edge-1", "waf").await;
    edge.update().await;
    edge.ack("waf", 1).await;
    fleet.status_becomes("waf", json!({"acked": 1})).await;
    // So that nobody can repeat the ack.
    fleet.relays[0].kill();
    assert!(fleet.center.terminate().await.success());
    fleet.center.restart().await;
    assert_eq!(fleet.status("waf").await["acked"], 1);
}
