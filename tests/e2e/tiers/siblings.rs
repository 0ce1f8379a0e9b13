//! Relays that share a parent.

use std::sync::Arc;
use std::time::Duration;

use deltafan_link::quic::{Dialer, Receiver, Sender};
use deltafan_link::{Down, Hello, Joining, Proof, TurnedAway, Up};
use deltafan_server::token::Claims;
use serde_json::json;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use crate::fleet::*;

const HELD_BACK: &str = "deltafan_relay_children_held_back";
const MESSAGE_BYTES: usize = 32 << 10;
/// As much as the whole queue of the parent's link takes. A parent that gives each child a share reads far less.
const MAX_FLOOD_BYTES: usize = 512 << 20;
const STANDSTILL: Duration = Duration::from_secs(1);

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

/// Sends messages for the center as fast as the parent reads them, and counts them in `sent`.
async fn flood(child: Sender<Up>, sent: watch::Sender<usize>) {
    let refusal = TurnedAway {
        edge: "edge".parse().unwrap(),
        token: "token".parse().unwrap(),
        code: "x".repeat(MESSAGE_BYTES),
        channel: None,
    };
    let unwritten = Arc::new(Semaphore::new(16));
    for number in 1..=MAX_FLOOD_BYTES / MESSAGE_BYTES {
        let place = Arc::clone(&unwritten).acquire_owned().await.unwrap();
        child.try_send_holding(Up::Refused(refusal.clone()), Some(Arc::new(place))).unwrap();
        sent.send_replace(number);
    }
}

#[tokio::test]
async fn a_child_that_sends_more_than_the_center_takes_waits_alone() {
    let mut fleet = Fleet::start(0).await;
    let version = fleet.put("waf", "rule", "deny").await;
    fleet.add_below(&[None], &["--warm", "waf", "--link-timeout", "40s"]).await;
    fleet.relays[0].metric_becomes("deltafan_relay_channels", 1.0).await;
    let sibling = fleet.add_below(&[Some(0)], &["--link-timeout", "40s"]).await;
    let (_dialer, busy, _down) = join_as_child(&fleet).await;

    fleet.center.pause();
    let (sent, mut progress) = watch::channel(0);
    let flooding = tokio::spawn(flood(busy.clone(), sent));
    // The child also waits for moments while the parent still reads from it.
    while let Ok(outcome) = timeout(STANDSTILL, progress.changed()).await {
        outcome.expect("the parent never stopped reading from the busy child");
    }

    let parent = &fleet.relays[0];
    let mut edge = fleet.subscribed(sibling, "edge-1", "waf").await;
    edge.update_to(version).await;
    let is_linked = parent.metric("deltafan_relay_center_up").await == 1.0;
    assert!(is_linked, "the sibling was served only after the parent had given up its link");
    edge.ack("waf", version).await;
    parent.metric_becomes(HELD_BACK, 1.0).await;

    flooding.abort();
    fleet.center.resume();
    fleet.status_becomes("waf", json!({"acked": 1})).await;
    parent.metric_becomes(HELD_BACK, 0.0).await;
    assert_eq!(parent.metric("deltafan_relay_children").await, 2.0, "the busy child was not cut off");
}
