//! One token at its share of the center, while another is served.

use serde_json::json;

use super::issue;
use super::raw::RawCall;
use crate::fleet::{Fleet, Http, Postgres, Reply, eventually, eventually_some};

const KEY: &str = "/v1/channels/waf/keys/k";
const WAIT: &str = "/v1/channels/waf/status?wait=100&timeout=";

/// A center with one channel, and a publisher's token that will take all that it may.
async fn start(flags: &[&str]) -> (Fleet, String, Http) {
    let fleet = Fleet::builder().center_flags(flags).start(0).await;
    fleet.put("waf", "k", "1").await;
    let (_, token) = issue(&fleet, json!({"role": "publisher"})).await;
    let greedy = fleet.api().with_token(&token);
    (fleet, token, greedy)
}

/// Begins the call `hold` until `probe` is refused, since of two calls that meet either may be the one refused.
async fn hold_until_refused(
    flag: &str,
    hold: impl AsyncFn() -> RawCall,
    probe: impl AsyncFn() -> Reply,
) -> RawCall {
    eventually_some(flag, async || {
        let held = hold().await;
        let reply = probe().await;
        (reply.status == 429).then(|| {
            let message = reply.refused(429, "busy");
            assert!(message.contains(flag), "{message}");
            held
        })
    })
    .await
}

#[tokio::test]
async fn a_token_at_its_share_of_waits_still_reads_and_writes_and_another_still_waits() {
    let (fleet, token, greedy) = start(&["--max-waits", "2"]).await;
    let short_wait = async |api: &Http| api.get(&format!("{WAIT}0")).await;
    let long_wait =
        async || RawCall::begin_as(&fleet, &token, &format!("GET {WAIT}3600"), "Accept: */*").await;
    let waiter =
        hold_until_refused("--max-waits-per-token", long_wait, async || short_wait(&greedy).await).await;

    short_wait(&fleet.api()).await.expect(200);
    greedy.get(KEY).await.expect(200);
    greedy.put(KEY, "2").await.expect(201);
    drop(waiter);
    eventually("its share is free", async || short_wait(&greedy).await.status == 200).await;
}

#[tokio::test]
async fn a_token_at_its_share_of_upload_memory_leaves_room_for_a_large_publish_of_another() {
    let (fleet, token, greedy) = start(&["--max-publish-size", "1MiB", "--max-upload-memory", "2MiB"]).await;
    let large = async |api: &Http| api.put(KEY, vec![1; 1_040_000]).await;
    let stalled = async || {
        let mut call =
            RawCall::begin_as(&fleet, &token, &format!("PUT {KEY}"), "Content-Length: 1048576").await;
        call.send(vec![0; 1_000_000]).await;
        call
    };
    let upload =
        hold_until_refused("--max-upload-memory-per-token", stalled, async || large(&greedy).await).await;

    assert!(large(&fleet.api()).await.status < 300);
    drop(upload);
    eventually("its share is free", async || large(&greedy).await.status < 300).await;
}

#[tokio::test]
async fn a_token_whose_stalled_calls_fill_its_share_of_connections_keeps_no_other_out() {
    let (fleet, token, greedy) =
        start(&["--max-connections-per-token", "1", "--request-timeout", "1h"]).await;
    let headers = "Expect: 100-continue\r\nContent-Length: 1";
    let mut stalled = RawCall::begin_as(&fleet, &token, &format!("PUT {KEY}"), headers).await;
    stalled.hears("100 Continue").await;

    assert!(greedy.get(KEY).await.refused(429, "busy").contains("--max-connections-per-token"));
    fleet.put("waf", "k", "2").await;
    drop(stalled);
    eventually("its share is free", async || greedy.get(KEY).await.status == 200).await;
}

#[tokio::test]
async fn a_token_at_its_share_of_writes_or_of_reads_keeps_out_neither_the_other_kind_nor_another_token() {
    let postgres = Postgres::start().await;
    let (fleet, token, greedy) = start(&["--max-calls", "2", "--store", &postgres.url()]).await;
    fleet.put("waf", "k", "2").await;
    // While the table is locked, writes and reads of history stay in progress.
    let database = postgres.client().await;
    database.batch_execute("BEGIN; LOCK TABLE deltafan_rows").await.unwrap();
    let stuck = async |call: &str| RawCall::begin_as(&fleet, &token, call, "Content-Length: 0").await;
    // It is refused without the store, but only after it has been given a permit.
    let hopeless_write = async |api: &Http| api.put("/v1/channels/other/keys/k?if_version=9", "").await;

    let old_value = async || stuck(&format!("GET {KEY}?version=1")).await;
    let reader = hold_until_refused("--max-calls-per-token", old_value, async || greedy.get(KEY).await).await;
    fleet.api().get(KEY).await.expect(200);
    hopeless_write(&greedy).await.refused(409, "version_conflict");
    drop(reader);
    eventually("the read ends with its caller", async || greedy.get(KEY).await.status == 200).await;

    let write = async || stuck(&format!("PUT {KEY}")).await;
    let _writer =
        hold_until_refused("--max-calls-per-token", write, async || hopeless_write(&greedy).await).await;
    hopeless_write(&fleet.api()).await.refused(409, "version_conflict");
    greedy.get(KEY).await.expect(200);
    database.batch_execute("COMMIT").await.unwrap();
    eventually("the write ends", async || hopeless_write(&greedy).await.status == 409).await;
}
