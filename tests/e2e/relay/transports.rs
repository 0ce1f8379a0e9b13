use std::io::Read;

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio_tungstenite::tungstenite::{
    Message,
    protocol::frame::{
        Frame,
        coding::{Data, OpCode},
    },
};

use super::pulled;
use crate::fleet::*;

#[tokio::test]
async fn the_last_event_id_wins_over_the_query() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "a", "1").await;
    let path = "/v1/channels/waf/events?edge=e&since=0&snapshot=true";
    let id = fleet.relay_api(0).events(path).await.next().await.id.unwrap();
    fleet.put("waf", "b", "2").await;

    let resumed =
        fleet.relay_api(0).with_header("last-event-id", &id).events(path).await.next_of("update").await;
    assert_eq!((&resumed.data["from"], &resumed.data["version"]), (&json!(1), &json!(2)));
    let garbled = fleet.relay_api(0).with_header("last-event-id", "7").events(path).await.next().await;
    assert_eq!(garbled.data["from"], 0);
}

#[tokio::test]
async fn an_event_stream_to_an_http_1_0_proxy_is_not_chunked() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "a", "1").await;
    let mut proxy = tokio::net::TcpStream::connect(fleet.relays[0].address()).await.unwrap();
    let request = format!("GET /v1/channels/waf/events?token={} HTTP/1.0\r\n\r\n", fleet.edge_token);
    proxy.write_all(request.as_bytes()).await.unwrap();

    let (mut lines, mut seen) = (BufReader::new(proxy).lines(), Vec::<String>::new());
    while seen.last().is_none_or(|line| !line.starts_with("data: ")) {
        seen.push(within("a line", lines.next_line()).await.unwrap().unwrap());
    }
    assert!(seen[1..].iter().all(|line| line.is_empty() || line.contains(": ")), "{seen:?}");
    assert!(!fleet.relays[0].log().contains(&fleet.edge_token));
}

#[tokio::test]
async fn a_long_poll_ends_with_the_next_version_and_carries_an_ack() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "a", "1").await;
    let relay = fleet.relay_api(0);
    relay.get("/v1/channels/waf/updates?since=1&edge=e&wait=0.05").await.expect(304);
    fleet.status_becomes("waf", json!({"pending": 1, "acked": 0})).await;

    let (answer, _) =
        tokio::join!(relay.get("/v1/channels/waf/updates?since=1&acked=1&edge=e&wait=999"), async {
            fleet.status_becomes("waf", json!({"acked": 1})).await;
            fleet.put("waf", "b", "2").await
        });
    assert_eq!(answer.header("cache-control"), Some("no-store"));
    assert_eq!(answer.expect(200).json()["changes"], json!([{"key": "b", "value": "2"}]));
    fleet.relays[0].metric_becomes("deltafan_relay_connections", 0.0).await;
}

#[tokio::test]
async fn a_pull_is_compressed_once_per_update() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "a", &"rule ".repeat(20_000)).await;
    let plain = pulled(&fleet, 0, "waf", 0, 1).await;
    let pull = async |accepted| {
        let relay = fleet.relay_api(0).with_header("accept-encoding", accepted);
        relay.get("/v1/channels/waf/updates").await.expect(200)
    };
    for _ in 0..5 {
        let (gzip, mut json) = (pull("gzip, zstd;q=0").await, Vec::new());
        assert_eq!(gzip.header("content-encoding"), Some("gzip"));
        flate2::read::GzDecoder::new(&gzip.body[..]).read_to_end(&mut json).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&json).unwrap(), plain);

        let zstd = pull("br, GZIP, zstd").await;
        assert_eq!(zstd.header("content-encoding"), Some("zstd"));
        assert_eq!(zstd::decode_all(&zstd.body[..]).unwrap(), json);
    }
    assert_eq!(fleet.relays[0].metric("deltafan_relay_updates_encoded_total").await, 3.0);
}

#[tokio::test]
async fn a_websocket_may_fragment_its_messages_and_ping_between_the_fragments() {
    let fleet = Fleet::start(1).await;
    let mut edge = fleet.websocket(0, "e").await;
    let fragment =
        |text: &'static str, opcode, last| Message::Frame(Frame::message(text, OpCode::Data(opcode), last));
    edge.stream.send(fragment(r#"{"type":"subscribe","#, Data::Text, false)).await.unwrap();
    edge.stream.send(Message::Ping("here".into())).await.unwrap();
    assert_eq!(within("a pong", edge.stream.next()).await.unwrap().unwrap(), Message::Pong("here".into()));
    edge.stream.send(fragment(r#""channel":"waf","later":1}"#, Data::Continue, true)).await.unwrap();
    assert_eq!(edge.next().await["type"], "current");
}

#[tokio::test]
async fn a_bad_message_is_named_and_the_connection_lives() {
    let fleet = Fleet::start(1).await;
    let mut edge = fleet.websocket(0, "e").await;
    edge.send(json!({"type": "from-a-later-release"})).await;
    for (text, cause) in [
        ("hello", "expected value"),
        (r#"{"type":"ack","channel":"waf"}"#, "version"),
        (r#"{"type":"subscribe","channel":"a/b"}"#, "channel name"),
        (r#"{"type":"ack","channel":"waf","version":9007199254740992}"#, "2^53"),
        (&format!(r#"{{"type":"ack","x":{}"#, "[".repeat(10_000)), "recursion"),
    ] {
        edge.send_text(text).await;
        let error = edge.next().await;
        assert_eq!(error["code"], "bad_message");
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
}

#[tokio::test]
async fn an_unsubscribed_channel_sends_nothing_more() {
    let fleet = Fleet::start(1).await;
    let mut edge = fleet.subscribed(0, "e", "waf").await;
    edge.next_of("current").await;
    edge.send(json!({"type": "unsubscribe", "channel": "waf"})).await;
    edge.drain().await;
    fleet.put("waf", "a", "1").await;
    pulled(&fleet, 0, "waf", 0, 1).await;
    assert_eq!(edge.drain().await, [] as [Value; 0]);
}

#[tokio::test]
async fn every_data_call_needs_an_edge_token_that_covers_the_channel_and_the_id() {
    let fleet = Fleet::start(1).await;
    fleet.put("secret", "a", "1").await;
    let stranger = fleet.relays[0].http();
    let device = stranger
        .with_token(&fleet.token(&["--role", "edge", "--edge", "d1", "--channel", "device.{edge}"]).await);
    let ack = json!({"type": "ack", "version": 1});
    for (client, status, code) in [
        (&stranger, 401, "unauthorized"),
        (&stranger.with_token(&fleet.edge_token.replace('.', ".A")), 401, "unauthorized"),
        (&stranger.with_token(&fleet.token(&["--role", "viewer"]).await), 403, "forbidden"),
        (&device, 403, "forbidden"),
    ] {
        client.get("/v1/channels/secret/updates").await.refused(status, code);
        client.get("/v1/channels/secret/events").await.refused(status, code);
        client.post("/v1/channels/secret/acks?edge=d1", &ack).await.refused(status, code);
        assert_eq!(client.try_websocket("edge=d2").await.err(), Some(status));
    }
    device.post("/v1/channels/device.d1/acks?edge=d2", &ack).await.refused(403, "forbidden");

    let mut edge = device.websocket("edge=d1").await;
    edge.subscribe("secret", 0).await;
    assert_eq!(edge.next().await["code"], "forbidden");
    edge.ack("secret", 1).await;
    assert_eq!(edge.next().await["code"], "forbidden");
    edge.subscribe("device.d1", 0).await;
    assert_eq!(edge.next().await["type"], "current");
}

#[tokio::test]
async fn a_bad_request_names_its_cause() {
    let fleet = Fleet::start(1).await;
    let relay = fleet.relay_api(0);
    for parameter in [
        "since=x",
        "since=-1",
        "digest=00",
        "wait=-1",
        "wait=NaN",
        "edge=",
        "labels=a",
        "snapshot=2",
        "acked=x",
    ] {
        let message =
            relay.get(&format!("/v1/channels/waf/updates?{parameter}")).await.refused(400, "bad_query");
        assert!(message.starts_with(parameter.split('=').next().unwrap()), "{message}");
    }
    relay.get("/v1/channels/.waf/updates").await.refused(400, "bad_channel");
    relay.get("/v1/channels/waf/acks").await.refused(405, "method_not_allowed");
    relay.get("/v1/channels/waf/versions").await.refused(404, "not_found");
    relay.get("/v1/ws").await.refused(426, "upgrade_required");
    relay
        .post("/v1/channels/waf/acks", &json!({"type": "ack", "version": 1}))
        .await
        .refused(400, "bad_query");
    relay
        .post("/v1/channels/waf/acks?edge=e", &json!({"type": "akc", "version": 1}))
        .await
        .refused(400, "bad_message");
}

#[tokio::test]
async fn a_renewed_certificate_reaches_new_connections_and_drops_no_old_one() {
    let fleet = Fleet::builder().tls().start(1).await;
    let mut edge = fleet.subscribed(0, "e", "waf").await;
    edge.next_of("current").await;

    let renewed = Http::trusting(&fleet.relays[0].url(), Some(&Certificate::issue(&fleet.dir().join("tls"))));
    eventually("the relay shows the new certificate", async || renewed.try_get("/healthz").await.is_some())
        .await;
    edge.subscribe("other", 0).await;
    assert_eq!(edge.next().await["channel"], "other");
}

#[tokio::test]
async fn a_relay_beyond_loopback_without_tls_refuses_to_start() {
    let mut fleet = Fleet::start(1).await;
    let relay = &mut fleet.relays[0];
    relay.kill();
    let listen = relay.flags.iter().position(|flag| flag == "--listen").unwrap();
    relay.flags[listen + 1] = "0.0.0.0:0".into();
    Run::of(relay.command()).await.exits(1).says("--behind-proxy");
}

#[tokio::test]
async fn a_websocket_that_asks_for_a_long_heartbeat_is_left_in_peace_up_to_the_relays_limit() {
    let fleet =
        Fleet::builder().relay_flags(&["--heartbeat", "250ms", "--max-heartbeat", "3s"]).start(1).await;
    let started = std::time::Instant::now();
    let mut quiet = fleet.relay_api(0).websocket("edge=quiet&heartbeat=86400").await;
    assert!(within("a ping", quiet.stream.next()).await.unwrap().unwrap().is_ping());
    assert!(started.elapsed().as_secs_f64() >= 3.0);
    assert_eq!(fleet.relay_api(0).try_websocket("edge=e&heartbeat=5m").await.err(), Some(400));
}

#[tokio::test]
async fn a_pong_has_the_sum_of_the_versions_that_were_sent() {
    let fleet = Fleet::start(1).await;
    for (channel, value) in [("waf", "1"), ("waf", "2"), ("flags", "1")] {
        fleet.put(channel, "a", value).await;
    }
    let mut edge = fleet.websocket(0, "e").await;
    for channel in ["waf", "flags"] {
        edge.subscribe(channel, 0).await;
        edge.update().await;
    }
    edge.send(json!({"type": "ping"})).await;
    assert_eq!(edge.next().await, json!({"type": "pong", "versions": 3}));
}

#[tokio::test]
async fn packs_are_refused_to_a_subscriber_that_does_not_show_its_versions_digest() {
    let fleet = Fleet::start(1).await;
    for value in ["taken back", "stable"] {
        fleet.put("waf", "a", &value.repeat(500)).await;
    }
    let relay = fleet.relay_api(0);
    for transport in ["updates", "events"] {
        let reply = relay.get(&format!("/v1/channels/waf/{transport}?since=1&packs=true")).await;
        assert!(reply.expect(400).text().contains("needs its digest"));
    }
    let mut edge = relay.websocket("edge=e&packs=true").await;
    edge.send(json!({"type": "subscribe", "channel": "waf", "version": 1})).await;
    assert_eq!(edge.next().await["code"], "bad_message");
}
