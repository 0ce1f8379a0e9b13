use serde_json::json;

use super::{VERSIONS, newest_version, setting};
use crate::fleet::{Fleet, eventually};

#[tokio::test]
async fn a_repeated_key_gets_the_first_answer_even_after_a_crash() {
    let mut fleet = Fleet::start(0).await;
    let (api, body) = (fleet.api().with_header("idempotency-key", "deploy-17"), setting(&[("k", "one")]));
    let first = api.post(VERSIONS, &body).await.expect(201).json();
    fleet.put("waf", "k", "two").await;
    fleet.center.restart().await;

    assert_eq!(api.post(VERSIONS, &body).await.expect(201).json(), first);
    api.post(VERSIONS, &setting(&[("k", "other")])).await.refused(422, "idempotency_mismatch");
    assert_eq!(fleet.api().get("/v1/channels/waf/keys/k").await.text(), "two");
}

#[tokio::test]
async fn the_same_body_for_another_key_is_another_request() {
    let fleet = Fleet::start(0).await;
    let api = fleet.api().with_header("idempotency-key", "once");
    api.put("/v1/channels/waf/keys/a", "1").await.expect(201);
    api.put("/v1/channels/waf/keys/b", "1").await.refused(422, "idempotency_mismatch");
}

#[tokio::test]
async fn copies_of_a_message_that_race_under_one_key_are_sent_once() {
    let fleet = Fleet::start(0).await;
    let api = fleet.api().with_header("idempotency-key", "purge-1");
    let copies = (0..20).map(|_| api.post_bytes("/v1/channels/waf/messages", "/logo.png"));
    for reply in futures_util::future::join_all(copies).await {
        assert_eq!(reply.expect(201).json()["number"], json!(1));
    }
    assert_eq!(newest_version(&fleet).await, 1);
}

#[tokio::test]
async fn a_key_is_free_again_after_its_ttl() {
    let fleet = Fleet::builder().center_flags(&["--idempotency-ttl", "200ms"]).start(0).await;
    let api = fleet.api().with_header("idempotency-key", "reused");
    api.put("/v1/channels/waf/keys/k", "one").await.expect(201);
    eventually("the key is forgotten", async || {
        api.put("/v1/channels/waf/keys/k", "two").await.status == 201
    })
    .await;
}
