use serde_json::{Value, json};

use super::raw::RawCall;
use super::{VERSIONS, newest_version, setting};
use crate::fleet::Fleet;

const MIB: usize = 1 << 20;
const KEY: &str = "/v1/channels/waf/keys/k";

#[tokio::test]
async fn a_key_may_take_one_kib_unless_a_flag_allows_more() {
    for (flags, limit) in [(&[][..], 1024), (&["--max-key-size", "8KiB"], 8 << 10)] {
        let fleet = Fleet::builder().center_flags(flags).start(0).await;
        fleet.put("waf", &"k".repeat(limit), "1").await;
        let too_long = "k".repeat(limit + 1);
        let message =
            fleet.api().post(VERSIONS, &setting(&[(&too_long, "1")])).await.refused(413, "too_large");
        assert!(message.contains("key"), "{message}");
        fleet.api().put(&format!("/v1/channels/waf/keys/{too_long}"), "1").await.refused(413, "too_large");
        assert_eq!(newest_version(&fleet).await, 1);
    }
}

#[tokio::test]
async fn a_value_past_4_gib_is_refused_before_it_is_sent() {
    let fleet = Fleet::start(0).await;
    for call in [&format!("PUT {KEY}"), "POST /v1/channels/waf/blobs"] {
        let announce = async |bytes: usize| {
            RawCall::begin(&fleet, call, &format!("Expect: 100-continue\r\nContent-Length: {bytes}")).await
        };
        announce(4096 * MIB).await.hears("100 Continue").await;
        announce(4096 * MIB + 1).await.hears("--max-value-size").await;
    }
}

#[tokio::test]
async fn the_limit_on_a_value_holds_in_json_and_for_messages() {
    let fleet = Fleet::builder().center_flags(&["--max-value-size", "100"]).start(0).await;
    let (fits, too_large) = ("v".repeat(100), "v".repeat(101));
    fleet.put("waf", "k", &fits).await;
    fleet.api().post(VERSIONS, &setting(&[("a", "1"), ("k", &too_large)])).await.refused(413, "too_large");
    fleet.api().post_bytes("/v1/channels/purge/messages", fits).await.expect(201);
    fleet.api().post_bytes("/v1/channels/purge/messages", too_large).await.refused(413, "too_large");
    assert_eq!(newest_version(&fleet).await, 1);
}

#[tokio::test]
async fn a_publish_past_256_mib_is_refused_before_its_body_is_sent() {
    let fleet = Fleet::start(0).await;
    let announce = async |bytes: usize| {
        let headers = format!("Expect: 100-continue\r\nContent-Length: {bytes}");
        RawCall::begin(&fleet, &format!("POST {VERSIONS}"), &headers).await
    };
    announce(256 * MIB).await.hears("100 Continue").await;
    announce(256 * MIB + 1).await.hears("--max-publish-size").await;
}

#[tokio::test]
async fn a_body_of_unannounced_length_is_refused_once_it_passes_the_limit() {
    let fleet = Fleet::builder().center_flags(&["--max-publish-size", "1KiB"]).start(0).await;
    let body = setting(&[("k", "1")]).to_string();
    for (size, status) in [(1024, "201 Created"), (1025, "413 Payload")] {
        let mut call =
            RawCall::begin(&fleet, &format!("POST {VERSIONS}"), "Transfer-Encoding: chunked").await;
        call.send(format!("{size:x}\r\n{body:size$}\r\n0\r\n\r\n")).await;
        call.hears(status).await;
    }
}

#[tokio::test]
async fn a_full_channel_refuses_more_but_takes_a_swap() {
    let fleet = Fleet::builder()
        .center_flags(&["--max-channel-keys", "3", "--max-channel-size", "20"])
        .start(0)
        .await;
    fleet.publish("waf", setting(&[("a", "1"), ("b", "1"), ("c", "1")])).await;
    fleet.api().put("/v1/channels/waf/keys/d", "1").await.refused(413, "channel_full");
    fleet
        .publish("waf", json!({"changes": [{"key": "c", "deleted": true}, {"key": "k", "value": "1"}]}))
        .await;

    fleet.api().put(KEY, "v".repeat(15)).await.expect(201);
    fleet.api().put(KEY, "v".repeat(16)).await.refused(413, "channel_full");
    assert_eq!(newest_version(&fleet).await, 3);
}

#[tokio::test]
async fn history_keeps_only_its_limit_of_versions() {
    let fleet = Fleet::builder().center_flags(&["--history-versions", "3"]).start(0).await;
    for n in 1..=10 {
        fleet.put("waf", "k", &n.to_string()).await;
    }
    assert_eq!(fleet.api().get(&format!("{KEY}?version=8")).await.expect(200).text(), "8");
    fleet.api().post("/v1/channels/waf/rollback", &json!({"to": 2})).await.refused(410, "version_gone");
}

#[tokio::test]
async fn a_name_may_have_200_characters() {
    let fleet = Fleet::start(0).await;
    fleet.put(&"c".repeat(200), "k", "1").await;
    fleet
        .api()
        .put(&format!("/v1/channels/{}/keys/k", "c".repeat(201)), "1")
        .await
        .refused(400, "bad_request");
}

#[tokio::test]
async fn one_call_makes_at_most_100_000_tokens() {
    let fleet = Fleet::start(0).await;
    let tokens: Value = vec![json!({"role": "viewer"}); 100_001].into();
    fleet.api().post("/v1/tokens/bulk", &json!({"tokens": tokens})).await.refused(413, "too_large");
}

#[tokio::test]
async fn a_publish_may_swap_every_key_of_a_full_channel_and_has_no_more_changes() {
    let fleet = Fleet::builder().center_flags(&["--max-channel-keys", "2000"]).start(0).await;
    let set = |number| json!({"key": format!("k{number}"), "value": ""});
    let delete = |number| json!({"key": format!("k{number}"), "deleted": true});
    fleet.publish("waf", json!({"changes": (0..2000).map(set).collect::<Value>()})).await;
    let swap = |end| json!({"changes": (0..2000).map(delete).chain((2000..end).map(set)).collect::<Value>()});
    let message = fleet.api().post(VERSIONS, &swap(4001)).await.refused(413, "too_large");
    assert!(message.contains("4001 changes") && message.contains("--max-channel-keys"), "{message}");
    fleet.api().post(VERSIONS, &swap(4000)).await.expect(201);
}
