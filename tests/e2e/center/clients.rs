//! Clients that are slow, silent or too many.

use futures_util::future::join_all;

use super::raw::RawCall;
use super::{VERSIONS, newest_version};
use crate::fleet::{Fleet, eventually};

const PUT: &str = "PUT /v1/channels/waf/keys/big";
const WAIT: &str = "/v1/channels/waf/status?wait=100&timeout=";

#[tokio::test]
async fn clients_that_fall_silent_are_dropped_and_change_nothing() {
    let fleet = Fleet::builder().center_flags(&["--request-timeout", "1s"]).start(0).await;
    let mut silent = RawCall::connect(&fleet).await;
    let mut half_a_head = RawCall::connect(&fleet).await;
    half_a_head.send("GET /healthz HT").await;
    let mut half_a_body = RawCall::begin(&fleet, PUT, "Content-Length: 10").await;
    half_a_body.send("12345").await;

    half_a_body.hears("request_timeout").await;
    silent.is_closed().await;
    half_a_head.is_closed().await;
    fleet.api().get("/v1/channels/waf").await.refused(404, "not_found");
}

#[tokio::test]
async fn a_body_that_breaks_off_publishes_nothing() {
    let fleet = Fleet::start(0).await;
    let mut call = RawCall::begin(&fleet, PUT, "Expect: 100-continue\r\nContent-Length: 10").await;
    call.hears("100 Continue").await;
    call.send("12345").await;
    drop(call);
    assert_eq!(fleet.put("waf", "k", "1").await, 1);
    fleet.api().get("/v1/channels/waf/keys/big").await.refused(404, "not_found");
}

#[tokio::test]
async fn stalled_and_flooding_clients_keep_no_publish_out() {
    let fleet = Fleet::builder().center_flags(&["--request-timeout", "1h"]).start(0).await;
    let mut stalled = Vec::new();
    for _ in 0..100 {
        stalled.push(RawCall::connect(&fleet).await);
        stalled.push(RawCall::begin(&fleet, PUT, "Content-Length: 60000000").await);
    }
    let stranger = fleet.center.http().with_token("not.a.token");
    let flood = join_all((0..200).map(|_| stranger.post_bytes(VERSIONS, vec![b' '; 100_000])));
    let api = fleet.api();
    let (refusals, published) = tokio::join!(flood, api.put("/v1/channels/waf/keys/k", vec![1; 1 << 20]));
    published.expect(201);
    assert!(refusals.iter().all(|reply| reply.status == 401));
}

#[tokio::test]
async fn uploads_share_a_bounded_memory_that_small_calls_do_not_need() {
    let flags = ["--max-publish-size", "1MiB", "--max-upload-memory", "1MiB"];
    let fleet = Fleet::builder().center_flags(&flags).start(0).await;
    let large = async || fleet.api().put("/v1/channels/other/keys/k", vec![1; 1_000_000]).await.status;
    let mut hog = None;
    // Of two uploads that meet, either may be the one refused.
    eventually("the memory is taken", async || {
        hog.insert(RawCall::begin(&fleet, PUT, "Content-Length: 1048576").await)
            .send(vec![0; 1_000_000])
            .await;
        large().await == 429
    })
    .await;
    fleet.put("waf", "k", "small").await;
    drop(hog);
    eventually("the memory is free", async || large().await < 300).await;
}

#[tokio::test]
async fn a_client_that_sends_its_whole_body_first_still_hears_the_refusal() {
    let fleet = Fleet::builder().center_flags(&["--max-value-size", "1KiB"]).start(0).await;
    let mut call = RawCall::begin(&fleet, PUT, "Content-Length: 20000000").await;
    call.send(vec![0; 20_000_000]).await;
    call.hears("too_large").await;
}

#[tokio::test]
async fn waits_are_bounded_apart_from_publishes_and_end_with_their_callers() {
    let fleet = Fleet::builder().center_flags(&["--max-waits", "1"]).start(0).await;
    fleet.put("waf", "k", "1").await;
    let short_wait = async || fleet.api().get(&format!("{WAIT}0")).await.status;
    let mut waiter = None;
    eventually("the one place is taken", async || {
        waiter = Some(RawCall::begin(&fleet, &format!("GET {WAIT}3600"), "Accept: */*").await);
        newest_version(&fleet).await;
        short_wait().await == 429
    })
    .await;
    fleet.put("waf", "k", "2").await;
    drop(waiter);
    eventually("the place is free", async || short_wait().await == 200).await;
}

#[tokio::test]
async fn a_relay_that_stops_reading_delays_no_other() {
    let fleet = Fleet::start(2).await;
    let mut edges = [fleet.subscribed(0, "a", "waf").await, fleet.subscribed(1, "b", "waf").await];
    for edge in &mut edges {
        edge.next_of("current").await;
    }
    fleet.relays[0].pause();
    for n in 1..=20 {
        fleet.put("waf", "k", &n.to_string().repeat(20_000)).await;
        edges[1].update_to(n).await;
        edges[1].ack("waf", n).await;
    }
    fleet.relays[0].resume();
    edges[0].update_to(20).await;
}
