//! Relays and the center behind a real nginx.

use std::time::Duration;

use serde_json::json;

use crate::fleet::*;

/// `deploy/nginx/deltafan.conf` with this fleet's addresses. The relay is `localhost`, the center `127.0.0.1`.
async fn shipped_front(fleet: &Fleet) -> (Nginx, Http, Http) {
    let certificate = Certificate::issue(&fleet.dir().join("front"));
    let configuration = project_text("deploy/nginx/deltafan.conf")
        .replace("listen 443", "listen {listen}")
        .replace("relay.example.com", "localhost")
        .replace("center.example.com", "127.0.0.1")
        .replace("127.0.0.1:7410", &fleet.relays[0].address())
        .replace("127.0.0.1:7400", &fleet.center.address())
        .replace("/etc/deltafan/tls/cert.pem", &certificate.cert_file)
        .replace("/etc/deltafan/tls/key.pem", &certificate.key_file)
        .replace("/var/log/nginx", "{dir}");
    let nginx = Nginx::start(&configuration).await;
    let client = |host| Http::trusting(&format!("https://{host}:{}", nginx.port), Some(&certificate));
    let (relay, center) = (client("localhost"), client("127.0.0.1"));
    (nginx, relay, center)
}

#[tokio::test]
async fn shipped_front_carries_publishes_every_transport_and_acks() {
    let fleet = Fleet::start(1).await;
    let (_nginx, relay, center) = shipped_front(&fleet).await;
    let (relay, center) = (relay.with_token(&fleet.edge_token), center.with_token(&fleet.admin_token));
    let mut socket = relay.websocket("edge=ws").await;
    socket.subscribe("waf", 0).await;
    socket.next_of("current").await;
    let mut events = relay.events("/v1/channels/waf/events?edge=sse").await;
    events.next_of("current").await;

    // Larger than nginx lets a body be by default.
    let (polled, published) = tokio::join!(
        relay.get("/v1/channels/waf/updates?since=0&wait=40&edge=poll"),
        center.put("/v1/channels/waf/keys/rules", vec![b'x'; 1_100_000]),
    );
    published.expect(201);
    assert_eq!(polled.expect(200).json()["version"], 1);
    assert_eq!(socket.update().await["version"], 1);
    while events.next_of("update").await.id.is_none() {}

    socket.ack("waf", 1).await;
    for edge in ["sse", "poll"] {
        let ack = json!({"type": "ack", "version": 1});
        relay.post(&format!("/v1/channels/waf/acks?edge={edge}"), &ack).await.expect(204);
    }
    center.get_until("/v1/channels/waf/status", json!({"acked": 3})).await;
}

#[tokio::test]
async fn shipped_front_shows_no_metrics_and_logs_no_token() {
    let fleet = Fleet::start(1).await;
    fleet.put("waf", "rule", "deny").await;
    let (nginx, relay, center) = shipped_front(&fleet).await;
    relay.get("/metrics").await.refused(401, "unauthorized");
    center.get("/metrics").await.refused(401, "unauthorized");

    relay.get(&format!("/v1/channels/waf/updates?since=0&token={}", fleet.edge_token)).await.expect(200);
    let log = || std::fs::read_to_string(nginx.dir().join("deltafan-relay.log")).unwrap();
    eventually("the pull is logged", async || log().contains("/v1/channels/waf/updates")).await;
    assert!(!log().contains(&fleet.edge_token));
}

#[tokio::test]
async fn metrics_of_a_loopback_listener_need_a_token_through_a_proxy() {
    let fleet = Fleet::start(1).await;
    let viewer = fleet.token(&["--role", "viewer"]).await;
    let ways = [
        "proxy_http_version 1.0;",
        "proxy_http_version 1.1; proxy_set_header Host deltafan.example;",
        "proxy_http_version 1.1; proxy_set_header X-Real-IP $remote_addr;",
    ];
    for server in [&fleet.center, &fleet.relays[0]] {
        let location = |(index, way)| format!("location /{index}/ {{ proxy_pass {}/; {way} }}", server.url());
        let locations: String = ways.iter().enumerate().map(location).collect();
        let nginx = Nginx::start(&format!("server {{ listen {{listen}}; {locations} }}")).await;
        for path in (0..ways.len()).map(|index| format!("/{index}/metrics")) {
            nginx.http().get(&path).await.refused(401, "unauthorized");
            nginx.http().with_token(&viewer).get(&path).await.expect(200);
        }
        server.http().get("/metrics").await.expect(200);
    }
    let warned = Server::center(&fleet.dir().join("warned"), &["--behind-proxy"], None).await;
    warned.http().get("/metrics").await.refused(401, "unauthorized");
}

/// nginx's defaults buffer answers and cut a silent upstream. Only the time scale differs here.
#[tokio::test]
async fn streams_through_an_ordinary_proxy_are_prompt_and_outlive_its_idle_limit() {
    const IDLE_LIMIT: Duration = Duration::from_secs(3);
    let fleet = Fleet::builder().relay_flags(&["--heartbeat", "1s"]).start(1).await;
    let nginx = Nginx::start(&format!(
        "server {{ listen {{listen}}; location / {{
             proxy_pass {};
             proxy_http_version 1.1;
             proxy_set_header Upgrade $http_upgrade;
             proxy_set_header Connection upgrade;
             proxy_read_timeout {}s;
         }} }}",
        fleet.relays[0].url(),
        IDLE_LIMIT.as_secs(),
    ))
    .await;
    let relay = nginx.http().with_token(&fleet.edge_token);
    let mut socket = relay.websocket("edge=ws").await;
    socket.subscribe("waf", 0).await;
    socket.next_of("current").await;
    let mut events = relay.events("/v1/channels/waf/events?edge=sse").await;
    events.next_of("current").await;

    let idle = tokio::time::timeout(IDLE_LIMIT * 3 / 2, socket.receive()).await;
    assert!(idle.is_err(), "the idle WebSocket gave {idle:?}");

    fleet.put("waf", "rule", "deny").await;
    assert_eq!(socket.update().await["version"], 1);
    assert_eq!(events.next_of("update").await.data["version"], 1);
}
