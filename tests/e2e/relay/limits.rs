use futures_util::SinkExt;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_tungstenite::tungstenite::Message;

use crate::fleet::*;

/// A nack of exactly `size_bytes`.
fn nack_of(size_bytes: usize) -> Value {
    let nack = |reason: String| json!({"type": "nack", "channel": "waf", "version": 1, "reason": reason});
    let room = size_bytes - nack(String::new()).to_string().len();
    nack("é".repeat(room / 2) + &"x".repeat(room % 2))
}

#[tokio::test]
async fn a_message_of_16_kib_is_taken_with_its_reason_cut_and_a_larger_one_refused() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "a", "1").await;
    let mut edge = fleet.subscribed(0, "e", "waf").await;
    edge.update().await;
    edge.send(nack_of(16 * 1024)).await;
    fleet.api().get_until("/v1/channels/waf/edges", json!({"edges": [{"reason": "é".repeat(512)}]})).await;
    edge.send(nack_of(16 * 1024 + 1)).await;
    assert!(edge.next().await["message"].as_str().unwrap().contains("16384"));
    assert_eq!(edge.closed().await, Some(1009));

    let (relay, path) = (fleet.relay_api(0), "/v1/channels/waf/acks?edge=e");
    relay.post(path, &nack_of(16 * 1024)).await.expect(204);
    assert!(
        relay.post(path, &nack_of(16 * 1024 + 1)).await.refused(413, "message_too_large").contains("16384")
    );
}

#[tokio::test]
async fn a_frame_that_announces_a_huge_size_is_refused_by_its_header_alone() {
    let fleet = Fleet::start(1).await;
    let mut edge = fleet.websocket(0, "e").await;
    let header = [[0x81, 0xff].as_slice(), &(1u64 << 40).to_be_bytes(), &[0; 4]].concat();
    edge.stream.get_mut().write_all(&header).await.unwrap();
    assert_eq!(edge.closed().await, Some(1009));
}

#[tokio::test]
async fn a_result_over_1_kib_is_refused_and_its_ack_not_counted() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "a", "1").await;
    let ack = |size| json!({"type": "ack", "channel": "waf", "version": 1, "result": "r".repeat(size)});
    let mut edge = fleet.subscribed(0, "e", "waf").await;
    edge.update().await;
    edge.send(ack(1025)).await;
    assert_eq!(edge.next().await["code"], "result_too_large");
    fleet
        .relay_api(0)
        .post("/v1/channels/waf/acks?edge=e", &ack(1025))
        .await
        .refused(413, "result_too_large");
    fleet.relay_api(0).post("/v1/channels/waf/acks?edge=other", &ack(1024)).await.expect(204);
    fleet.status_becomes("waf", json!({"acked": 1, "pending": 1})).await;
}

#[tokio::test]
async fn a_connection_holds_64_subscriptions_and_an_edge_16_labels() {
    let fleet = Fleet::start(1).await;
    let labels = |count| (0..count).map(|number| format!("k{number}=v")).collect::<Vec<_>>().join(",");
    assert_eq!(
        fleet.relay_api(0).try_websocket(&format!("edge=e&labels={}", labels(17))).await.err(),
        Some(400)
    );
    let mut edge = fleet.relay_api(0).websocket(&format!("edge=e&labels={}", labels(16))).await;
    for number in (0..64).chain([0]) {
        edge.subscribe(&format!("c{number}"), 0).await;
        assert_eq!(edge.next().await["type"], "current");
    }
    edge.subscribe("c64", 0).await;
    assert_eq!(edge.next().await["code"], "too_many_subscriptions");
}

#[tokio::test]
async fn a_flooding_edge_is_slowed_down_and_the_others_are_served() {
    let fleet = Fleet::builder().relay_flags(&["--threads", "1"]).start(1).await;
    fleet.put("waf", "a", "1").await;
    let mut flooder = fleet.subscribed(0, "flooder", "waf").await;
    let (ack, flood) = (Message::text(r#"{"type":"ack","channel":"waf","version":1}"#), 200_000);
    let flooding = tokio::spawn(async move {
        for _ in 0..flood {
            flooder.stream.feed(ack.clone()).await.unwrap();
        }
        flooder
    });
    let heard = async || fleet.relays[0].metric("deltafan_relay_answers_total").await;
    eventually("the flood is under way", async || heard().await > 1000.0).await;

    let mut edge = fleet.subscribed(0, "e", "waf").await;
    fleet.put("waf", "a", "2").await;
    edge.update_to(2).await;
    assert!(heard().await < f64::from(flood) / 2.0);
    flooding.abort();
}

#[tokio::test]
async fn connections_without_a_token_make_way_for_edges_when_the_relay_is_full() {
    let fleet = Fleet::builder().relay_flags(&["--max-connections", "8"]).start(1).await;
    let mut tokenless = Vec::new();
    for _ in 0..8 {
        tokenless.push(TcpStream::connect(fleet.relays[0].address()).await.unwrap());
    }
    let mut edges = Vec::new();
    for number in 0..8 {
        edges.push(fleet.subscribed(0, &format!("e{number}"), "waf").await);
    }
    for mut connection in tokenless {
        assert_eq!(within("the connection's end", connection.read(&mut [0])).await.unwrap_or(0), 0);
    }
    fleet.relay_api(0).get("/v1/channels/waf/updates").await.refused(503, "too_many_connections");

    fleet.put("waf", "a", "1").await;
    for edge in &mut edges {
        edge.update_to(1).await;
    }
}

#[tokio::test]
async fn an_edge_that_waits_at_a_full_relay_takes_the_place_of_a_connection_that_ends_by_itself() {
    let fleet = Fleet::builder()
        .relay_flags(&["--max-connections", "2", "--max-connections-per-token", "9"])
        .start(1)
        .await;
    let _first = fleet.subscribed(0, "first", "waf").await;
    let center = fleet.center.http();
    let relay = fleet.relay_api(0);
    let tokenless = TcpStream::connect(fleet.relays[0].address()).await.unwrap();
    let end_it = async {
        // A few calls elsewhere let the edge arrive first.
        for _ in 0..5 {
            center.get("/healthz").await.expect(200);
        }
        drop(tokenless);
    };
    let (mut edge, ()) = tokio::join!(relay.websocket("edge=e"), end_it);

    fleet.put("waf", "a", "1").await;
    edge.subscribe("waf", 0).await;
    edge.update_to(1).await;
}

#[tokio::test]
async fn a_full_relay_answers_probes_and_tells_browsers_to_come_back_even_behind_idle_connections() {
    let flags = ["--max-connections", "2", "--max-connections-per-token", "9"];
    for builder in [Fleet::builder(), Fleet::builder().tls()] {
        let fleet = builder.relay_flags(&flags).start(1).await;
        let (mut edges, mut idle) =
            (vec![fleet.websocket(0, "a").await, fleet.websocket(0, "b").await], Vec::new());
        for _ in 0..200 {
            idle.push(TcpStream::connect(fleet.relays[0].address()).await.unwrap());
        }
        let relay = fleet.relay_api(0);
        relay.get("/healthz").await.expect(200);
        relay.get("/readyz").await.refused(503, "too_many_connections");
        let events = relay.get("/v1/channels/waf/events?edge=browser").await.expect(200);
        assert_eq!(events.header("content-type"), Some("text/event-stream"));
        assert_eq!(events.header("access-control-allow-origin"), Some("*"));
        assert!(events.text().contains("retry:"));
        assert!(
            fleet.relays[0].metric(r#"deltafan_relay_refusals_total{code="too_many_connections"}"#).await
                >= 2.0
        );

        edges.pop();
        eventually("there is room again", async || relay.try_websocket("edge=c").await.is_ok()).await;
    }
}

#[tokio::test]
async fn a_relay_out_of_descriptors_serves_its_edges_and_accepts_again_later() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    let mut fleet = Fleet::start(1).await;
    let mut edge = fleet.subscribed(0, "e", "waf").await;
    let few = Rlimit { current: Some(64), maximum: Some(64) };
    prlimit(Pid::from_raw(fleet.relays[0].pid() as i32), Resource::Nofile, few).unwrap();
    let mut crowd = Vec::new();
    for _ in 0..100 {
        crowd.push(TcpStream::connect(fleet.relays[0].address()).await.unwrap());
    }
    fleet.relays[0].logs("open-file limit").await;
    fleet.put("waf", "a", "1").await;
    edge.update_to(1).await;

    drop(crowd);
    fleet.subscribed(0, "later", "waf").await.update_to(1).await;
}

#[tokio::test]
async fn a_websocket_that_answers_no_ping_is_closed_and_one_that_does_lives() {
    let fleet = Fleet::builder().relay_flags(&["--heartbeat", "750ms"]).start(1).await;
    fleet.put("waf", "a", "1").await;
    let mut alive = fleet.subscribed(0, "alive", "waf").await;
    alive.update().await;
    let _dead = fleet.subscribed(0, "dead", "waf").await;
    let (_, update) = tokio::join!(
        async {
            fleet.status_becomes("waf", json!({"offline": 1, "pending": 1})).await;
            fleet.put("waf", "a", "2").await
        },
        alive.update()
    );
    assert_eq!(update["version"], 2);
}
