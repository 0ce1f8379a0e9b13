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
        without(deletion(2), "deleted"),
        without(emptying(2), "empty_sig"),
        without(without(deletion(2), "deleted"), "empty_sig"),
        with(emptying(2), "deleted", json!(true)),
        with(without(emptying(2), "empty_sig"), "deleted", json!(true)),
        with(emptying(2), "empty_sig", emptying(1)["empty_sig"].clone()),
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
    for sent in [emptying(2), deletion(3)] {
        socket.say(sent.clone()).await;
        let update = soon(subscription.next()).await.unwrap();
        assert_eq!(json!(update.version), sent["version"]);
        assert_eq!(update.deleted, sent["deleted"]);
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
    socket.say(with(with(deletion(1), "from", json!(1)), "digest", json!(digest))).await;
    assert_eq!(socket.hear_briefly().await, "ack 1");

    let first = content(&[("a", "1")]);
    let second = content(&[("a", "1"), ("b", "2")]);
    socket.say(update(1, &first, 2, &second)).await;
    assert_eq!(soon(subscription.next()).await.unwrap().changes(), content(&[("b", "2")]).snapshot());
}
