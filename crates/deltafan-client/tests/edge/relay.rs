//! A relay that says what the test tells it to.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use deltafan_client::{Change, ChannelName, Config, Content, TokenSource};
use deltafan_core::{Position, SigningKey};
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::Request;

pub(crate) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(30), future).await.expect("gave up waiting")
}

pub(crate) fn channel() -> ChannelName {
    "conf".parse().unwrap()
}

pub(crate) fn key(seed: u8) -> SigningKey {
    SigningKey::from_seed(&[seed; 32])
}

/// Only servers check a token's signature, so this has none.
pub(crate) fn token(claims: &Value) -> String {
    format!("e30.{}.x", URL_SAFE_NO_PAD.encode(claims.to_string()))
}

pub(crate) fn content(pairs: &[(&str, &str)]) -> Content {
    Content::from_changes(
        pairs.iter().map(|(key, value)| Change::put(key.parse().unwrap(), value.to_string())),
    )
}

/// The update from one version and content to another, signed by key 1.
pub(crate) fn update(from: u32, before: &Content, version: u32, after: &Content) -> Value {
    let sig = key(1).sign(&channel(), &Position { version: version.into(), digest: after.digest() });
    json!({"type": "update", "channel": "conf", "from": from, "version": version,
        "digest": after.digest(), "sig": sig, "changes": before.diff(after)})
}

pub(crate) fn snapshot(version: u32, content: &Content) -> Value {
    update(0, &Content::default(), version, content)
}

/// A version without keys that only emptied the channel, as the center signs it.
pub(crate) fn emptying(version: u32) -> Value {
    empty_version(version, false)
}

/// A version without keys that deleted the channel, as the center signs it.
pub(crate) fn deletion(version: u32) -> Value {
    empty_version(version, true)
}

fn empty_version(version: u32, deleted: bool) -> Value {
    let mut update = snapshot(version, &Content::default());
    update["deleted"] = json!(deleted);
    update["empty_sig"] = json!(key(1).sign_empty(&channel(), version.into(), deleted));
    update
}

pub(crate) struct Relay {
    listener: TcpListener,
}

pub(crate) struct Socket {
    stream: WebSocketStream<TcpStream>,
    /// The token that the client connected with.
    pub(crate) token: String,
}

impl Relay {
    /// Gives the relay, and the settings of an edge that uses it.
    pub(crate) async fn start() -> (Self, Config) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let token = TokenSource::Text(token(&json!({"update_key": key(1).update_key()})));
        let mut config = Config::new([format!("http://{}", listener.local_addr().unwrap())], token);
        config.edge = Some("edge".parse().unwrap());
        config.connect_timeout = Duration::from_secs(30);
        (Self { listener }, config)
    }

    /// Waits for the client's next WebSocket.
    pub(crate) async fn websocket(&self) -> Socket {
        let (stream, _) = soon(self.listener.accept()).await.unwrap();
        let mut token = String::new();
        let note_token = |request: &Request, response| {
            token = request.headers()["authorization"].to_str().unwrap().replace("Bearer ", "");
            Ok(response)
        };
        let stream = tokio_tungstenite::accept_hdr_async(stream, note_token).await.unwrap();
        Socket { stream, token }
    }

    /// Responds to the next request with `body`, and gives its first line. Questions for the time do not count.
    pub(crate) async fn respond(&self, body: &Value) -> String {
        self.respond_with("200 OK", body).await
    }

    /// As [`Self::respond`], with this status and any headers that follow it.
    pub(crate) async fn respond_with(&self, status: &str, body: &Value) -> String {
        loop {
            let (mut stream, _) = soon(self.listener.accept()).await.unwrap();
            let mut head = Vec::new();
            while !head.ends_with(b"\r\n\r\n") {
                head.push(stream.read_u8().await.unwrap());
            }
            if head.starts_with(b"GET /v1/time") {
                continue;
            }
            stream
                .write_all(format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{body}").as_bytes())
                .await
                .unwrap();
            return String::from_utf8(head).unwrap().lines().next().unwrap().to_owned();
        }
    }
}

impl Socket {
    pub(crate) async fn say(&mut self, message: Value) {
        self.stream.send(Message::text(message.to_string())).await.unwrap();
    }

    pub(crate) async fn say_binary(&mut self, message: Vec<u8>) {
        self.stream.send(Message::binary(message)).await.unwrap();
    }

    /// The next message that is not a ping.
    pub(crate) async fn hear(&mut self) -> Value {
        loop {
            let frame = soon(self.stream.next()).await.unwrap().unwrap();
            let message: Value = serde_json::from_str(frame.to_text().unwrap()).unwrap();
            if message["type"] != "ping" {
                return message;
            }
            self.say(json!({"type": "pong", "versions": 0})).await;
        }
    }

    /// Every message that is not a ping, until the client closes the connection.
    pub(crate) async fn hear_to_the_end(mut self) -> Vec<Value> {
        let mut messages = Vec::new();
        while let Some(Ok(Message::Text(text))) = soon(self.stream.next()).await {
            messages.push(serde_json::from_str::<Value>(&text).unwrap());
        }
        messages.retain(|message| message["type"] != "ping");
        messages
    }

    /// The next message as its type and version, such as `ack 3`.
    pub(crate) async fn hear_briefly(&mut self) -> String {
        let message = self.hear().await;
        format!("{} {}", message["type"].as_str().unwrap(), message["version"])
    }
}
