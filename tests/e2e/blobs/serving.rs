use std::collections::BTreeMap;
use std::io::Read;

use base64::Engine;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

const ON_THE_LINK: &str = "deltafan_relay_link_received_bytes_total";

fn values_of(update: &Value) -> BTreeMap<String, Vec<u8>> {
    let mut values = BTreeMap::<_, Vec<u8>>::new();
    for change in update["changes"].as_array().unwrap() {
        let binary = |text| base64::engine::general_purpose::STANDARD.decode::<&str>(text).unwrap();
        let bytes =
            change["value"].as_str().map_or_else(|| binary(change["base64"].as_str().unwrap()), Vec::from);
        values.entry(change["key"].as_str().unwrap().into()).or_default().extend(bytes);
    }
    values
}

#[tokio::test]
async fn a_stock_client_gets_whole_values_at_most_a_third_larger_than_they_are() {
    let fleet = Fleet::start(1).await;
    let values = BTreeMap::from([
        ("binary".to_owned(), random_bytes(2_500_001, 1)),
        ("text".to_owned(), "规则 \"one\" of many\n".repeat(100_000).into_bytes()),
        ("zeros".to_owned(), vec![0; 1_500_000]),
    ]);
    for (key, value) in &values {
        fleet.put_bytes("geo", key, value).await;
    }
    assert!(values_of(&fleet.subscribed(0, "e", "geo").await.update_to(3).await) == values);

    let pull = async |coding| {
        let reply =
            fleet.relay_api(0).with_header("accept-encoding", coding).get("/v1/channels/geo/updates").await;
        reply.expect(200).body
    };
    let plain = pull("identity").await;
    assert!(values_of(&serde_json::from_slice(&plain).unwrap()) == values);
    assert!(plain.len() < values.values().map(Vec::len).sum::<usize>() * 4 / 3 + 1000);
    // This decoder stops after the first member, as many do.
    let mut unzipped = Vec::new();
    flate2::read::GzDecoder::new(&*pull("zstd, gzip").await).read_to_end(&mut unzipped).unwrap();
    assert!(unzipped == plain && zstd::decode_all(&*pull("zstd").await).unwrap() == plain);
}

#[tokio::test]
async fn a_document_full_of_quotes_comes_as_text() {
    let (fleet, document) = (Fleet::start(1).await, json!(vec![json!({"a": "1"}); 20_000]).to_string());
    fleet.put("geo", "a", &document).await;
    assert!(
        fleet.relay_api(0).get("/v1/channels/geo/updates?wait=30").await.json()["changes"][0]["value"]
            == document
    );
}

#[tokio::test]
async fn readers_that_stand_still_keep_nobody_waiting() {
    let fleet = Fleet::builder().relay_flags(&["--stall-timeout", "5m"]).start(1).await;
    let (mut readers, value) = (Vec::new(), random_bytes(3_000_000, 1));
    fleet.put_bytes("geo", "a", &value).await;
    // Each is sent another version, so they share nothing, and together pass the relay's budget.
    for number in 0..140 {
        let mut reader = tokio::net::TcpStream::connect(fleet.relays[0].address()).await.unwrap();
        let request = format!(
            "GET /v1/channels/geo/updates?wait=30&token={} HTTP/1.1\r\nHost: r\r\n\r\n",
            fleet.edge_token
        );
        reader.write_all(request.as_bytes()).await.unwrap();
        within("the first byte", reader.read_u8()).await.unwrap();
        readers.push(reader);
        let version = fleet.put("geo", "b", &number.to_string()).await;
        fleet
            .relay_api(0)
            .get(&format!("/v1/channels/geo/updates?since={}&wait=30", version - 1))
            .await
            .expect(200);
    }
    let _agent = fleet.agent(&[0], "edge", "geo", &[]);
    fleet.status_becomes("geo", json!({"acked": 1})).await;
    assert!(values_of(&fleet.relay_api(0).get("/v1/channels/geo/updates").await.json())["a"] == value);
}

#[tokio::test]
async fn a_token_whose_streams_fill_its_limit_can_still_fetch() {
    let fleet = Fleet::builder().relay_flags(&["--max-connections-per-token", "3"]).start(1).await;
    let agents = ["a", "b", "c"].map(|edge| fleet.agent(&[0], edge, "geo", &[]));
    fleet.put("geo", "small", "1").await;
    fleet.status_becomes("geo", json!({"acked": 3})).await;
    fleet.put_bytes("geo", "large", &random_bytes(3_000_000, 1)).await;
    fleet.status_becomes("geo", json!({"version": 2, "acked": 3})).await;
    assert!(agents.iter().all(|agent| !agent.log().contains("retrying")));
}

#[tokio::test]
async fn a_running_relay_never_serves_a_damaged_blob_and_fetches_it_again() {
    let (fleet, value) = (Fleet::start(1).await, random_bytes(300_000, 1));
    fleet.put_bytes("geo", "a", &value).await;
    fleet.relay_api(0).get("/v1/channels/geo/updates?packs=true&wait=30").await.expect(200);
    fleet.file(&format!("relay-0/blobs/geo/{}", sha256(&value)), random_bytes(300_000, 2));
    let served = eventually_some("it is served", async || {
        Some(fleet.relay_api(0).get("/v1/channels/geo/updates").await).filter(|reply| reply.status == 200)
    });
    assert!(values_of(&served.await.json())["a"] == value);
}

#[tokio::test]
async fn a_blob_is_read_only_through_a_channel_that_holds_it() {
    let (fleet, value) = (Fleet::start(1).await, random_bytes(100_000, 1));
    fleet.put_bytes("secret", "a", &value).await;
    fleet.put("open", "a", "1").await;
    let path = |channel| format!("/v1/channels/{channel}/blobs/{}", sha256(&value));
    let block = fleet.relay_api(0).get(&format!("{}?offset=99990", path("secret"))).await.expect(200).body;
    assert_eq!(zstd::decode_all(&*block).unwrap(), [&[10 * 4], &value[99_990..]].concat());

    let limited =
        fleet.relays[0].http().with_token(&fleet.token(&["--role", "edge", "--channel", "open"]).await);
    limited.get(&path("open")).await.refused(404, "no_blob");
    limited.get(&path("secret")).await.refused(403, "forbidden");
    fleet.relays[0].http().get(&path("secret")).await.expect(401);
    for query in ["offset=100000", "offset=18446744073709551615"] {
        fleet.relay_api(0).get(&format!("{}?{query}", path("secret"))).await.refused(404, "no_blob");
    }
}

#[tokio::test]
async fn edges_that_return_from_many_versions_bring_no_old_value_across_the_link() {
    for value_bytes in [40_000, 200_000] {
        let mut fleet = Fleet::start(0).await;
        for version in 1..=30 {
            fleet
                .put_bytes("geo", &format!("key-{}", version % 10), &random_bytes(value_bytes, version))
                .await;
        }
        fleet.add_relay("r0", &[]).await;
        fleet.subscribed(0, "first", "geo").await.update_to(30).await;
        let before = fleet.relays[0].metric(ON_THE_LINK).await;
        for since in 10..30 {
            let update = fleet
                .relay_api(0)
                .get(&format!("/v1/channels/geo/updates?since={since}&wait=30"))
                .await
                .json();
            assert!(update["from"] == since || since <= 20, "from {} for {since}", update["from"]);
            assert_eq!(values_of(&update).len(), (30 - since).min(10));
        }
        let crossed = fleet.relays[0].metric(ON_THE_LINK).await - before;
        assert!(crossed < 100_000.0, "{crossed} bytes for values of {value_bytes}");
    }
}

#[tokio::test]
async fn a_restarted_relay_serves_its_blobs_without_the_center_and_fetches_a_damaged_one_again() {
    let (mut fleet, value) = (Fleet::start(1).await, random_bytes(300_000, 1));
    fleet.put_bytes("geo", "a", &value).await;
    let served = async |fleet: &Fleet| {
        values_of(&fleet.subscribed(0, "e", "geo").await.update_to(1).await)["a"] == value
    };
    assert!(served(&fleet).await);
    fleet.center.kill();
    assert!(fleet.relays[0].terminate().await.success());
    fleet.relays[0].restart().await;
    assert!(served(&fleet).await);

    assert!(fleet.relays[0].terminate().await.success());
    fleet.file(&format!("relay-0/blobs/geo/{}", sha256(&value)), random_bytes(300_000, 2));
    fleet.center.restart().await;
    fleet.relays[0].restart().await;
    fleet.relays[0].metric_becomes("deltafan_relay_center_up", 1.0).await;
    assert!(served(&fleet).await);
}
