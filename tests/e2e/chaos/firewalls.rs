//! The link where UDP is blocked, and where only a proxy leads out.

use std::time::Instant;

use serde_json::json;

use crate::fleet::*;

/// Publishes a small and a large value, and waits until the edge has acked them.
async fn assert_delivers(fleet: &Fleet, seed: u64) {
    let value = random_bytes(300_000, seed);
    fleet.put("waf", "rule", &seed.to_string()).await;
    let version = fleet.put_bytes("waf", "large", &value).await;
    fleet.status_becomes("waf", json!({"version": version, "acked": 1})).await;
    assert!(read_tree(fleet.path("edge-1"))["large"] == value);
}

async fn is_linked_over(relay: &Server, kind: &str) {
    eventually(&format!("the relay's newest link is on {kind}"), async || {
        let log = relay.log();
        log.lines()
            .rfind(|line| line.contains("linked to"))
            .is_some_and(|line| line.contains(&format!("link={kind}")))
    })
    .await;
}

async fn fleet_behind_firewall(udp_packets_per_flow: usize) -> (Fleet, UdpPath) {
    let mut fleet = Fleet::start(0).await;
    let perfect = Conditions::perfect(fleet.center.quic_address().parse().unwrap());
    let path = UdpPath::new(Conditions { udp_packets_per_flow, ..perfect }).await;
    fleet.add_relay_via(&path.address, "shop", &["--link", "auto"]).await;
    (fleet, path)
}

#[tokio::test]
async fn relay_without_udp_joins_over_tcp_and_returns_to_quic_unnoticed_by_its_edges() {
    let (fleet, path) = fleet_behind_firewall(0).await;
    let started = Instant::now();
    is_linked_over(&fleet.relays[0], "tcp").await;
    eprintln!("on TCP after {:?}", started.elapsed());
    let _agent = fleet.agent(&[0], "edge-1", "waf", &[]);
    assert_delivers(&fleet, 1).await;
    let mut stream = fleet.subscribed(0, "edge-2", "flags").await;
    stream.next_of("current").await;

    path.change(|path| path.udp_packets_per_flow = usize::MAX);
    is_linked_over(&fleet.relays[0], "quic").await;
    assert_delivers(&fleet, 2).await;
    stream.update_to(fleet.put("flags", "new", "on").await).await;
}

#[tokio::test]
async fn running_link_moves_to_tcp_when_udp_becomes_blocked() {
    let (fleet, path) = fleet_behind_firewall(usize::MAX).await;
    is_linked_over(&fleet.relays[0], "quic").await;
    let _agent = fleet.agent(&[0], "edge-1", "waf", &[]);
    assert_delivers(&fleet, 1).await;

    path.change(|path| path.udp_packets_per_flow = 0);
    let started = Instant::now();
    is_linked_over(&fleet.relays[0], "tcp").await;
    eprintln!("on TCP after {:?}", started.elapsed());
    assert_delivers(&fleet, 2).await;
}

#[tokio::test]
async fn link_crosses_a_real_proxy_and_comes_back_after_it_and_the_center_restart() {
    let (mut fleet, path) = fleet_behind_firewall(0).await;
    fleet.relays[0].kill();
    let mut proxy = Tinyproxy::start(&[&path.address]).await;
    fleet.relays[0].environment.push(("HTTPS_PROXY".into(), proxy.url()));
    fleet.relays[0].restart().await;
    let _agent = fleet.agent(&[0], "edge-1", "waf", &[]);
    assert_delivers(&fleet, 1).await;
    assert!(proxy.requests_for(&path.address) > 0);

    proxy.process.respawn();
    assert_delivers(&fleet, 2).await;
    fleet.center.restart().await;
    fleet.center.ready().await;
    assert_delivers(&fleet, 3).await;
    assert!(!fleet.relays[0].log().contains("s3cret"));
}

#[tokio::test]
async fn wrong_password_for_the_proxy_is_explained_and_no_proxy_goes_around_it() {
    let mut fleet = Fleet::start(0).await;
    let center = fleet.center.quic_address();
    let proxy = Tinyproxy::start(&[&center]).await;
    let url = proxy.url().replace("s3cret", "mistyped");
    fleet.add_relay_in(&[("https_proxy", &url)], &center, "shop", &["--link", "tcp"]).await;
    let line = fleet.relays[0].logs("through the proxy 127.0.0.1:").await;
    assert!(line.contains("check the credentials") && !line.contains("mistyped"), "{line}");

    fleet.relays[0].environment.push(("NO_PROXY".into(), "example.com,127.0.0.0/8".into()));
    fleet.relays[0].restart().await;
    is_linked_over(&fleet.relays[0], "tcp").await;
}

#[tokio::test]
async fn center_whose_api_has_the_number_of_its_link_starts_warns_and_takes_relays() {
    let mut fleet = Fleet::start(0).await;
    let address = fleet.center.quic_address();
    let http = fleet.center.flags.iter().position(|flag| flag == "--http").unwrap();
    fleet.center.flags[http + 1] = address;
    fleet.center.restart().await;
    fleet.center.logs("only relays with UDP can join").await;
    fleet.add_relay("r0", &["--link", "auto"]).await;
    fleet.add_relay_via(&fleet.center.quic_address(), "r1", &["--link", "tcp"]).await;
    fleet.relays[1].logs("it does not speak the link").await;
}
