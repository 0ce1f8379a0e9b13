//! What the client takes, and what it says.

use std::time::Duration;

use deltafan_client::{Client, Error, Fault, Status, Subscription, TokenSource};
use deltafan_core::Position;
use serde_json::json;

use crate::relay::*;

/// A client that has acked version 1, in which `a` is `1`.
pub(crate) async fn at_version_one(relay: &Relay, client: &Client) -> (Subscription, Socket) {
    let mut subscription = client.subscribe(channel()).unwrap();
    let mut socket = relay.websocket().await;
    assert_eq!(socket.hear_briefly().await, "subscribe 0");
    socket.say(snapshot(1, &content(&[("a", "1")]))).await;
    let update = soon(subscription.next()).await.unwrap();
    subscription.ack(&update).await.unwrap();
    assert_eq!(socket.hear_briefly().await, "ack 1");
    (subscription, socket)
}

#[tokio::test]
async fn update_signed_by_another_key_is_dropped_and_its_relay_left() {
    let (relay, config) = Relay::start().await;
    let client = Client::start(config).unwrap();
    let (mut subscription, mut socket) = at_version_one(&relay, &client).await;

    let planted = content(&[("a", "planted")]);
    let mut forged = snapshot(9, &planted);
    forged["sig"] = json!(key(2).sign(&channel(), &Position { version: 9.into(), digest: planted.digest() }));
    socket.say(forged).await;
    let is_forged = |status: &Status| matches!(status, Status::Retrying { fault: Fault::Forged(_), .. });
    soon(client.status().wait_for(is_forged)).await.unwrap();

    let mut socket = relay.websocket().await;
    assert_eq!([socket.hear_briefly().await, socket.hear_briefly().await], ["subscribe 1", "ack 1"]);
    socket.say(emptying(2)).await;
    assert_eq!(soon(subscription.next()).await.unwrap().version.get(), 2);
}

#[tokio::test]
async fn delta_whose_digest_does_not_come_out_brings_a_snapshot() {
    let (relay, config) = Relay::start().await;
    let (mut subscription, mut socket) = at_version_one(&relay, &Client::start(config).unwrap()).await;
    let second = content(&[("b", "2")]);
    socket.say(json!({"type": "from a later release", "x": 1})).await;
    socket.say(update(1, &content(&[]), 2, &second)).await;
    assert_eq!(socket.hear().await["snapshot"], true);
    socket.say(snapshot(2, &second)).await;
    assert_eq!(soon(subscription.next()).await.unwrap().content, second);
}

#[tokio::test]
async fn slow_application_gets_the_newest_version_and_the_net_changes() {
    let (relay, config) = Relay::start().await;
    let (mut subscription, mut socket) = at_version_one(&relay, &Client::start(config).unwrap()).await;
    let at = |version: u32| content(&[("a", &version.to_string())]);
    for version in 2..=100 {
        socket.say(update(version - 1, &at(version - 1), version, &at(version))).await;
    }
    socket.say(update(100, &at(100), 100, &at(100))).await;
    assert_eq!(socket.hear_briefly().await, "ack 1", "a probe repeats the last answer");

    let newest = soon(subscription.next()).await.unwrap();
    assert_eq!(newest.version.get(), 100);
    assert_eq!(newest.transfer.keys, 99);
    assert_eq!(newest.changes(), at(100).snapshot());
}

#[tokio::test]
async fn changes_after_a_nack_count_from_the_last_ack() {
    let (relay, config) = Relay::start().await;
    let (mut subscription, mut socket) = at_version_one(&relay, &Client::start(config).unwrap()).await;
    let second = content(&[("a", "1"), ("b", "2")]);
    let third = content(&[("a", "1"), ("b", "2"), ("c", "3")]);
    socket.say(snapshot(2, &second)).await;
    let rejected = soon(subscription.next()).await.unwrap();
    subscription.nack(&rejected, &"é".repeat(20_000));
    assert_eq!(socket.hear().await["reason"], "é".repeat(512));

    socket.say(update(2, &second, 3, &third)).await;
    let next = soon(subscription.next()).await.unwrap();
    assert_eq!(next.changes(), content(&[("b", "2"), ("c", "3")]).snapshot());
    let oversized = subscription.ack_with_result(&next, &"x".repeat(1025)).await;
    assert!(matches!(oversized, Err(Error::ResultTooLarge(1025))));
    subscription.ack_with_result(&next, "fine").await.unwrap();
    assert_eq!(
        socket.hear().await,
        json!({"type": "ack", "channel": "conf", "version": 3, "digest": third.digest(), "result": "fine"})
    );
}

#[tokio::test]
async fn safety_pull_finds_what_the_stream_lost() {
    let (relay, mut config) = Relay::start().await;
    config.safety_pull_interval = Duration::from_millis(50);
    let mut subscription = Client::start(config).unwrap().subscribe(channel()).unwrap();
    let mut socket = relay.websocket().await;
    socket.hear().await;
    // The relay believes that it has sent version 2.
    socket.say(json!({"type": "pong", "versions": 2})).await;

    let request = relay.respond(&snapshot(2, &content(&[("a", "2")]))).await;
    let query = format!(
        "packs=true&stale_first=true&checks_expiry=true&release=rust%2F{}&since=0",
        env!("CARGO_PKG_VERSION")
    );
    assert_eq!(request, format!("GET /v1/channels/conf/updates?{query} HTTP/1.1"));
    let update = soon(subscription.next()).await.unwrap();
    subscription.ack(&update).await.unwrap();
    assert_eq!(socket.hear_briefly().await, "ack 2");
}

#[tokio::test]
async fn audit_is_answered_with_what_was_acknowledged() {
    let (relay, config) = Relay::start().await;
    let (mut subscription, mut socket) = at_version_one(&relay, &Client::start(config).unwrap()).await;
    socket.say(json!({"type": "audit", "channel": "conf", "id": 7})).await;
    socket.say(emptying(2)).await;
    soon(subscription.next()).await.unwrap();
    let digest = content(&[("a", "1")]).digest();
    assert_eq!(
        socket.hear().await,
        json!({"type": "report", "channel": "conf", "id": 7, "version": 1, "digest": digest})
    );
}

#[tokio::test]
async fn closing_sends_the_last_answer_and_a_goodbye_and_ends_subscriptions() {
    let (relay, config) = Relay::start().await;
    let client = Client::start(config).unwrap();
    let (mut subscription, socket) = at_version_one(&relay, &client).await;
    assert!(matches!(client.subscribe(channel()), Err(Error::AlreadySubscribed(_))));
    subscription.take_back("it leaks", None).await.unwrap();
    let ((), heard) = tokio::join!(client.close(), socket.hear_to_the_end());
    assert_eq!(
        heard,
        [
            json!({"type": "nack", "channel": "conf", "version": 1, "reason": "it leaks"}),
            json!({"type": "goodbye", "channel": "conf"}),
        ]
    );
    assert!(matches!(soon(subscription.next()).await, Err(Error::Closed)));
}

#[tokio::test]
async fn closing_without_a_goodbye_sends_none() {
    let (relay, config) = Relay::start().await;
    let client = Client::start(config).unwrap();
    let (_subscription, socket) = at_version_one(&relay, &client).await;
    let ((), heard) = tokio::join!(client.close_without_goodbye(), socket.hear_to_the_end());
    assert!(heard.is_empty(), "{heard:?}");
}

#[tokio::test]
async fn renewal_may_change_the_key_only_if_the_old_key_endorses_it() {
    let (relay, mut config) = Relay::start().await;
    config.token = TokenSource::Text(token(&json!({"iat": 1, "exp": 2, "update_key": key(1).update_key()})));
    let _subscription = Client::start(config).unwrap().subscribe(channel()).unwrap();
    let mut socket = relay.websocket().await;
    socket.hear().await;

    let next = key(2).update_key();
    let endorsed_by = |seed| token(&json!({"update_key": next, "endorsement": key(seed).endorse(&next)}));
    let forged = endorsed_by(2);
    let genuine = endorsed_by(1);
    for token in [&forged, &genuine] {
        assert_eq!(relay.respond(&json!({"token": token})).await, "POST /v1/token HTTP/1.1");
    }
    assert_eq!(relay.websocket().await.token, genuine);
}

#[tokio::test]
async fn token_that_only_a_stale_relay_still_takes_is_traded_through_another_relay() {
    let (stale, mut config) = Relay::start().await;
    let (fresh, fresh_config) = Relay::start().await;
    config.relays.extend(fresh_config.relays);
    let _subscription = Client::start(config).unwrap().subscribe(channel()).unwrap();
    let mut socket = stale.websocket().await;
    socket.say(json!({"type": "error", "code": "stale"})).await;

    let revoked = json!({"error": {"code": "token_revoked", "message": "no"}});
    stale.respond_with("200 OK\r\ndeltafan-stale: 1", &json!({})).await;
    fresh.respond_with("401 Unauthorized", &revoked).await;
    // On a slow machine the next search may come before the trade, and it is refused in the same way.
    let mut request = String::new();
    while !request.starts_with("POST") {
        request = fresh.respond_with("401 Unauthorized", &revoked).await;
    }
    assert_eq!(request, "POST /v1/token?edge=edge HTTP/1.1");
}

#[tokio::test]
async fn channel_that_is_unavailable_does_not_disconnect_the_others() {
    let (relay, config) = Relay::start().await;
    let client = Client::start(config).unwrap();
    let (mut subscription, mut socket) = at_version_one(&relay, &client).await;
    let _other = client.subscribe("other".parse().unwrap()).unwrap();
    assert_eq!(socket.hear().await["channel"], "other");
    socket.say(json!({"type": "error", "channel": "other", "code": "unavailable"})).await;
    socket.say(emptying(2)).await;
    assert_eq!(soon(subscription.next()).await.unwrap().version.get(), 2);
}

#[tokio::test]
async fn patch_of_a_wrong_or_missing_value_changes_nothing_and_brings_a_snapshot() {
    let text = "rule 1\n".repeat(99);
    let other = "rule 2\n".repeat(99);
    let base = content(&[("a", &text)]);
    let target = content(&[("a", &format!("{text}more"))]);
    let pack = deltafan_core::pack::Packing::new(&base, &target).pack(&[], usize::MAX).unwrap();
    let mut header = update(1, &base, 2, &target);
    header.as_object_mut().unwrap().remove("changes");
    header["pack_bytes"] = pack.len().into();
    let packed = [format!("{header}\n").as_bytes(), &pack].concat();

    for held in [base.clone(), content(&[("a", &other)]), content(&[("b", &text)])] {
        let (relay, config) = Relay::start().await;
        let client = Client::start(config).unwrap();
        let mut subscription = client.subscribe(channel()).unwrap();
        let mut socket = relay.websocket().await;
        socket.hear().await;
        socket.say(snapshot(1, &held)).await;
        soon(subscription.next()).await.unwrap();

        socket.say_binary(packed.clone()).await;
        if held != base {
            assert_eq!(socket.hear().await["snapshot"], true);
            socket.say(snapshot(2, &target)).await;
        }
        assert_eq!(soon(subscription.next()).await.unwrap().content, target);
    }
}

#[tokio::test]
async fn standing_nack_is_repeated_unasked() {
    let (relay, mut config) = Relay::start().await;
    config.safety_pull_interval = Duration::from_millis(50);
    let mut subscription = Client::start(config).unwrap().subscribe(channel()).unwrap();
    let mut socket = relay.websocket().await;
    socket.hear().await;
    socket.say(snapshot(1, &content(&[("a", "1")]))).await;
    let update = soon(subscription.next()).await.unwrap();
    subscription.nack(&update, "it leaks");
    for _ in 0..3 {
        assert_eq!(socket.hear().await["reason"], "it leaks");
    }
}
