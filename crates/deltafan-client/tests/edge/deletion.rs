//! Only the center can say that a channel was deleted, or emptied.

use deltafan_client::Client;
use serde_json::{Value, json};

use crate::relay::*;
use crate::rule::at_version_one;

fn with(mut update: Value, field: &str, value: Value) -> Value {
    update[field] = value;
    update
}

fn without(mut update: Value, field: &str) -> Value {
    update.as_object_mut().unwrap().remove(field).unwrap();
    update
}

#[tokio::test]
async fn update_whose_deletion_mark_was_altered_never_reaches_the_application() {
    let altered = [
        without(empty_version(2, true), "deleted"),
        without(without(empty_version(2, true), "deleted"), "empty_sig"),
        with(empty_version(2, false), "deleted", json!(true)),
        with(without(empty_version(2, false), "empty_sig"), "deleted", json!(true)),
        with(empty_version(2, false), "empty_sig", empty_version(1, false)["empty_sig"].clone()),
        with(snapshot(2, &content(&[("a", "2")])), "deleted", json!(true)),
    ];
    for update in altered {
        let (relay, config) = Relay::start().await;
        let (mut subscription, mut socket) = at_version_one(&relay, &Client::start(config).unwrap()).await;
        socket.say(update.clone()).await;
        let mut next_socket = tokio::select! {
            taken = subscription.next() => panic!("{update} was taken as {taken:?}"),
            socket = relay.websocket() => socket,
        };
        assert_eq!(next_socket.hear_briefly().await, "subscribe 1");
    }
}

#[tokio::test]
async fn deleted_and_emptied_channels_are_told_apart() {
    let (relay, config) = Relay::start().await;
    let (mut subscription, mut socket) = at_version_one(&relay, &Client::start(config).unwrap()).await;
    for (version, deleted) in [(2, false), (3, true)] {
        socket.say(empty_version(version, deleted)).await;
        let update = soon(subscription.next()).await.unwrap();
        assert_eq!((update.version, update.deleted), (version.into(), deleted));
    }
}

#[tokio::test]
async fn unsigned_messages_change_no_content() {
    let (relay, config) = Relay::start().await;
    let (mut subscription, mut socket) = at_version_one(&relay, &Client::start(config).unwrap()).await;
    for code in ["deleted", "diverged", "ahead"] {
        socket.say(json!({"type": "error", "channel": "conf", "code": code})).await;
    }
    let digest = content(&[]).digest();
    socket.say(json!({"type": "current", "channel": "conf", "version": 0, "digest": digest})).await;
    socket.say(with(with(empty_version(1, true), "from", json!(1)), "digest", json!(digest))).await;
    assert_eq!(socket.hear_briefly().await, "ack 1");

    let (first, second) = (content(&[("a", "1")]), content(&[("a", "1"), ("b", "2")]));
    socket.say(update((1, &first), (2, &second))).await;
    assert_eq!(soon(subscription.next()).await.unwrap().changes(), content(&[("b", "2")]).snapshot());
}

#[tokio::test]
async fn empty_version_from_an_older_relay_holds_up_no_other_channel() {
    let (relay, config) = Relay::start().await;
    let client = Client::start(config).unwrap();
    let (mut subscription, mut socket) = at_version_one(&relay, &client).await;
    let _other = client.subscribe("other".parse().unwrap()).unwrap();
    assert_eq!(socket.hear().await["channel"], "other");

    socket.say(without(empty_version(2, false), "empty_sig")).await;
    socket.say(update((2, &content(&[])), (3, &content(&[("a", "3")])))).await;
    assert_eq!(
        socket.hear_briefly().await,
        "subscribe 1",
        "the connection stays, and version 2 was not taken"
    );
    socket.say(snapshot(3, &content(&[("a", "3")]))).await;
    assert_eq!(soon(subscription.next()).await.unwrap().version.get(), 3);
}
