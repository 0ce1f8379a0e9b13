//! Relays that share a parent.

use deltafan_link::quic::{Dialer, Receiver, Sender};
use deltafan_link::{Down, Hello, Joining, Proof, TurnedAway, Up};
use deltafan_server::token::Claims;
use serde_json::json;

use crate::fleet::*;

const HELD_BACK: &str = "deltafan_relay_children_held_back";

/// Joins relay 0 as a relay whose messages the test writes.
async fn join_as_child(fleet: &Fleet) -> (Dialer, Sender<Up>, Receiver<Down>) {
    let token = fleet.token(&["--role", "relay"]).await;
    let dialer = Dialer::new(&Claims::unverified(&token).unwrap().ca_der().unwrap(), PATIENCE).unwrap();
    let (up, mut down) = dialer.dial(&fleet.link_address(Some(0))).await.unwrap();
    let (token, proof) = Proof::conceal(&token, &up.parent_key().unwrap().unwrap());
    let hello = Hello {
        token,
        name: "busy".parse().unwrap(),
        region: "r0".parse().unwrap(),
        release: String::new(),
        shards: 1,
        warm: Vec::new(),
        features: Default::default(),
        joining: Joining { proof: Some(proof), ..Joining::default() },
    };
    up.try_send(Up::Hello(hello)).unwrap();
    let welcome = within("a welcome", down.recv()).await;
    assert!(matches!(welcome, Ok(Down::Welcome { .. })), "{welcome:?}");
    (dialer, up, down)
}

#[tokio::test]
async fn a_child_that_sends_more_than_the_center_takes_waits_alone() {
    let mut fleet = Fleet::start(0).await;
    let version = fleet.put("waf", "rule", "deny").await;
    fleet.add_below(&[None], &["--warm", "waf", "--link-timeout", "40s"]).await;
    fleet.relays[0].metric_becomes("deltafan_relay_channels", 1.0).await;
    let sibling = fleet.add_below(&[Some(0)], &[]).await;
    let (_dialer, busy, _down) = join_as_child(&fleet).await;

    // This is four times what the parent's link takes while the center reads nothing.
    fleet.center.pause();
    let refusal = TurnedAway {
        edge: "edge".parse().unwrap(),
        token: "token".parse().unwrap(),
        code: "x".repeat(32 << 10),
        channel: None,
    };
    for _ in 0..1024 {
        busy.try_send(Up::Refused(refusal.clone())).unwrap();
    }
    let parent = &fleet.relays[0];
    // The child may also wait for moments while the link still has room.
    let mut readings_in_a_row = 0;
    eventually("the parent's link is full, and the child stays held back", async || {
        let is_held_back = parent.metric(HELD_BACK).await == 1.0;
        readings_in_a_row = if is_held_back { readings_in_a_row + 1 } else { 0 };
        readings_in_a_row == 30
    })
    .await;

    let mut edge = fleet.subscribed(sibling, "edge-1", "waf").await;
    edge.update_to(version).await;
    edge.ack("waf", version).await;
    parent.metric_becomes(HELD_BACK, 1.0).await;

    fleet.center.resume();
    fleet.status_becomes("waf", json!({"acked": 1})).await;
    parent.metric_becomes(HELD_BACK, 0.0).await;
    assert_eq!(parent.metric("deltafan_relay_children").await, 2.0, "the busy child was not cut off");
}
