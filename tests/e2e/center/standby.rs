//! A standby answers as the active center would.

use serde_json::json;

use super::raw::RawCall;
use super::{VERSIONS, issue};
use crate::fleet::{Certificate, Fleet, Http, Postgres, Server, eventually, free_port};

/// A fleet whose center is the active one, and a standby with these flags.
async fn pair(postgres: &Postgres, flags: &[&str]) -> (Fleet, Server) {
    // Long enough that a busy machine does not swap their places.
    let store = ["--store", &postgres.url(), "--lease", "10s"];
    let fleet = Fleet::builder().center_flags(&store).start(0).await;
    let keys = ["--keys", &fleet.path("center/keys")];
    let standby =
        Server::center(&fleet.dir().join("standby"), &[&store, &keys[..], flags].concat(), None).await;
    (fleet, standby)
}

#[tokio::test]
async fn calls_pass_through_a_standby_unchanged() {
    let postgres = Postgres::start().await;
    let (mut fleet, mut standby) = pair(&postgres, &[]).await;
    standby.ready().await;
    assert_eq!(standby.http().get("/readyz").await.text(), "standby\n");
    let (active, api) = (fleet.api(), standby.http().with_token(&fleet.admin_token));

    let (path, value) = ("/v1/channels/waf/keys/dir/规则?message=it's", vec![0xfe; 3 << 20]);
    let first = active.with_header("idempotency-key", "once").put(path, value.clone()).await.expect(201);
    let retry = api.with_header("idempotency-key", "once").put(path, value.clone()).await.expect(201);
    assert_eq!(retry.json(), first.json());
    assert!(api.get("/v1/channels/waf/keys/dir/规则").await.expect(200).body == value);
    api.post(VERSIONS, &json!({"change": []})).await.refused(400, "bad_request");
    standby.http().get("/v1/channels").await.refused(401, "unauthorized");
    assert!(api.get("/v1/backup").await.expect(200).body.len() > 100);

    // Only a raw client sends these as they are, and it calls the fleet's center.
    std::mem::swap(&mut fleet.center, &mut standby);
    let mut dotted = RawCall::begin(&fleet, r"PUT /v1/channels/odd/keys/a/../b\c", "Content-Length: 0").await;
    dotted.hears("201 Created").await;
    active.get_until("/v1/channels/odd/keys", json!({"keys": [{"key": r"a/../b\c"}]})).await;
    RawCall::begin(&fleet, "DELETE /v1/channels/odd/keys/..", "Accept: */*").await.hears("400 Bad").await;
    let mut huge = RawCall::begin(&fleet, &format!("POST {VERSIONS}"), "Content-Length: 9000000000").await;
    huge.send("{").await;
    huge.hears("too_large").await;
}

#[tokio::test]
async fn a_standby_beyond_loopback_keeps_serving_its_scraper_while_the_database_is_down() {
    let mut postgres = Postgres::start().await;
    let port = free_port();
    let (address, url) = (format!("0.0.0.0:{port}"), format!("http://127.0.0.1:{port}"));
    let link = format!("127.0.0.1:{}", free_port());
    let flags = ["--http", &address, "--behind-proxy", "--quic", &link, "--advertise", &link];
    let (fleet, _standby) = pair(&postgres, &flags).await;
    let http = Http::new(&url);
    let scraper = http.with_token(&issue(&fleet, json!({"role": "viewer"})).await.1);
    let stranger = http.with_token(&issue(&fleet, json!({"role": "viewer"})).await.1);
    eventually("the standby knows the active center", async || scraper.get("/metrics").await.status == 200)
        .await;

    postgres.crash();
    let is_down = async || scraper.get("/metrics").await.text().contains("deltafan_center_store_up 0");
    eventually("the metrics show the outage", is_down).await;
    stranger.get("/metrics").await.refused(503, "unavailable");
    http.get("/readyz").await.refused(503, "unavailable");
}

#[tokio::test]
async fn a_standby_forwards_over_the_link_whatever_the_apis_certificate_and_nobody_else_may() {
    let postgres = Postgres::start().await;
    let store = ["--store", &postgres.url(), "--lease", "10s"];
    let fleet = Fleet::builder().tls().center_flags(&store).start(0).await;
    // It has no reason to trust the active center's certificate.
    let (keys, own) = (["--keys", &fleet.path("center/keys")], Certificate::issue(&fleet.dir().join("own")));
    let standby =
        Server::center(&fleet.dir().join("standby"), &[&store, &keys[..]].concat(), Some(&own)).await;
    standby.ready().await;
    standby.http().with_token(&fleet.admin_token).put("/v1/channels/waf/keys/rule", "deny").await.expect(201);

    let url = format!("https://{}/healthz", fleet.center.quic_address());
    let stranger = deltafan_link::quic::Identity::from_secret(&[7; 32]).unwrap().standby_tls().unwrap();
    let trusting = || deltafan_tls::Verifier::new(Vec::new(), deltafan_tls::Checks::None).into_builder();
    for mut tls in [
        trusting().with_no_client_auth(),
        trusting().with_client_cert_resolver(stranger.client_auth_cert_resolver.clone()),
    ] {
        tls.alpn_protocols.clone_from(&stranger.alpn_protocols);
        let client = reqwest::Client::builder().no_proxy().tls_backend_preconfigured(tls).build().unwrap();
        assert!(client.get(&url).send().await.is_err());
    }
}
