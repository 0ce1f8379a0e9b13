//! Files written in format 1 must keep opening. Never regenerate the fixtures.

use std::fs;
use std::path::Path;

use deltafan_client::{Change, Client, Content, Due, Error, LocalCopy, TokenSource};
use serde_json::json;

use crate::relay::*;

const KINDS: [&str; 3] = ["copy", "cursor", "token"];

fn fixtures() -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for kind in KINDS {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/fixtures/{kind}-format-1"));
        fs::copy(fixture, dir.path().join(kind)).unwrap();
    }
    dir
}

fn original_token() -> String {
    token(&json!({"exp": 2, "iat": 1, "update_key": key(1).update_key()}))
}

fn renewed_token() -> String {
    token(&json!({"jti": "renewed", "update_key": key(1).update_key()}))
}

/// The content of a message channel that holds the messages from 1 to `last`.
fn messages(last: u32) -> Content {
    let mut changes = vec![Change::put("last".parse().unwrap(), last.to_string())];
    for number in 1..=last {
        changes.push(Change::put(format!("{number:016}").parse().unwrap(), format!("body {number}")));
    }
    Content::from_changes(changes)
}

#[tokio::test]
async fn format_1_resumes_position_result_cursor_and_token() {
    let dir = fixtures();
    let copy = LocalCopy::open(channel(), dir.path().join("copy")).unwrap();
    assert_eq!(copy.applied().unwrap().content, messages(2));

    let (relay, mut config) = Relay::start().await;
    config.token = TokenSource::Text(original_token());
    config.renewed_token_file = Some(dir.path().join("token"));
    let mut inbox = Client::start(config).unwrap().messages(channel(), dir.path()).unwrap();
    let mut socket = relay.websocket().await;
    assert_eq!(socket.token, renewed_token());
    assert_eq!(socket.hear().await["sig"], snapshot(2, &messages(2))["sig"]);
    assert_eq!(socket.hear().await["result"], "ran 2");

    socket.say(update(2, &messages(2), 4, &messages(4))).await;
    assert_eq!(soon(inbox.next()).await.unwrap(), Due::Message { number: 4, body: "body 4".into() });
}

#[tokio::test]
async fn later_format_of_each_file_is_refused() {
    for kind in KINDS {
        let dir = fixtures();
        fs::write(dir.path().join(kind), format!("deltafan {kind} 3\n")).unwrap();
        let (_relay, mut config) = Relay::start().await;
        config.renewed_token_file = Some(dir.path().join("token"));
        let opened = Client::start(config).and_then(|client| client.messages(channel(), dir.path()));
        assert!(matches!(opened, Err(Error::NewerFormat { format: 3, .. })), "{kind}");
    }
}

#[tokio::test]
async fn message_numbers_that_a_restored_center_uses_again_are_not_skipped() {
    let dir = fixtures();
    let (relay, config) = Relay::start().await;
    let mut inbox = Client::start(config).unwrap().messages(channel(), dir.path()).unwrap();
    let mut socket = relay.websocket().await;
    let center = async {
        socket.say(snapshot(1_000_000_001, &messages(1))).await;
        while socket.hear_briefly().await != "ack 1000000001" {}
        socket.say(snapshot(1_000_000_002, &messages(2))).await;
    };
    let (due, ()) = tokio::join!(soon(inbox.next()), center);
    assert_eq!(due.unwrap(), Due::Message { number: 2, body: "body 2".into() });
}

#[tokio::test]
async fn message_that_expires_in_a_backlog_is_missed_and_the_others_still_run() {
    let dir = tempfile::tempdir().unwrap();
    let (relay, config) = Relay::start().await;
    let mut inbox = Client::start(config).unwrap().messages(channel(), dir.path()).unwrap();
    let mut socket = relay.websocket().await;
    socket.say(snapshot(3, &messages(3))).await;
    let unknown_edge = json!({"cursor": 0, "joined": 3});
    let (due, _) = tokio::join!(soon(inbox.next()), relay.respond(&unknown_edge));
    assert!(matches!(due, Ok(Due::Message { number: 1, .. })));

    let expired = messages(3).apply([Change::delete("0000000000000003".parse().unwrap())]);
    socket.say(update(3, &messages(3), 4, &expired)).await;
    // An update that does not fit is answered, which shows that the one before it has arrived.
    socket.say(update(8, &expired, 9, &expired)).await;
    while socket.hear_briefly().await != "subscribe 4" {}

    inbox.done(None).await.unwrap();
    assert!(matches!(soon(inbox.next()).await, Ok(Due::Message { number: 2, .. })));
    inbox.done(None).await.unwrap();
    assert_eq!(soon(inbox.next()).await.unwrap(), Due::Missed { count: 1, through: 3 });
    inbox.done(None).await.unwrap();
    while socket.hear_briefly().await != "ack 4" {}
}
