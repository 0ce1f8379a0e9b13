//! An edge made of a stock WebSocket client and JSON.

use std::sync::Arc;

use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{Connector, MaybeTlsStream, WebSocketStream, connect_async_tls_with_config};

use super::{Http, within};

/// The protocol promises that no message is larger, so every test checks it.
const MESSAGE_LIMIT_BYTES: usize = 256 * 1024;

impl Http {
    /// Opens `/v1/ws?QUERY`.
    pub(crate) async fn websocket(&self, query: &str) -> WebSocket {
        self.try_websocket(query).await.unwrap_or_else(|status| panic!("the handshake got a {status}"))
    }

    /// Opens `/v1/ws?QUERY`, or gives the HTTP status of the refusal.
    pub(crate) async fn try_websocket(&self, query: &str) -> Result<WebSocket, u16> {
        let url = format!("{}/v1/ws?{query}", self.base.replacen("http", "ws", 1));
        let mut request = url.into_client_request().unwrap();
        request.headers_mut().extend(self.headers.clone());
        let connector = self.certificate.as_ref().map(|certificate| {
            let mut roots = rustls::RootCertStore::empty();
            roots.add(certificate.ca.clone()).unwrap();
            let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
            let builder =
                rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
            let tls = builder.unwrap().with_root_certificates(roots).with_no_client_auth();
            Connector::Rustls(Arc::new(tls))
        });
        let config =
            WebSocketConfig::default().read_buffer_size(4096).max_message_size(Some(MESSAGE_LIMIT_BYTES));
        let handshake = connect_async_tls_with_config(request, Some(config), true, connector);
        match within("the WebSocket handshake", handshake).await {
            Ok((stream, _)) => Ok(WebSocket { stream, close_code: None }),
            Err(Error::Http(response)) => Err(response.status().as_u16()),
            Err(error) => panic!("cannot connect to {}: {error}", self.base),
        }
    }
}

/// Does nothing by itself: the test sends every subscription and answer. Dropping it is a crash.
pub(crate) struct WebSocket {
    pub(crate) stream: WebSocketStream<MaybeTlsStream<TcpStream>>,
    close_code: Option<u16>,
}

impl WebSocket {
    pub(crate) async fn send(&mut self, message: Value) {
        self.send_text(&message.to_string()).await;
    }

    pub(crate) async fn send_text(&mut self, text: &str) {
        self.stream.send(Message::text(text)).await.unwrap();
    }

    pub(crate) async fn subscribe(&mut self, channel: &str, version: u64) {
        self.send(json!({"type": "subscribe", "channel": channel, "version": version})).await;
    }

    pub(crate) async fn ack(&mut self, channel: &str, version: u64) {
        self.send(json!({"type": "ack", "channel": channel, "version": version})).await;
    }

    pub(crate) async fn nack(&mut self, channel: &str, version: u64, reason: &str) {
        self.send(json!({"type": "nack", "channel": channel, "version": version, "reason": reason})).await;
    }

    /// The next message, or `None` once the connection has ended. It waits without limit.
    pub(crate) async fn receive(&mut self) -> Option<Value> {
        loop {
            match self.stream.next().await? {
                Ok(Message::Text(text)) => return Some(serde_json::from_str(&text).unwrap()),
                Ok(Message::Close(frame)) => self.close_code = frame.map(|frame| frame.code.into()),
                Ok(Message::Binary(_)) => panic!("the relay sent a binary frame"),
                Ok(_) => {}
                Err(Error::Capacity(error)) => panic!("the relay sent too large a message: {error}"),
                Err(_) => return None,
            }
        }
    }

    pub(crate) async fn next(&mut self) -> Value {
        let message = within("a WebSocket message", self.receive()).await;
        message.unwrap_or_else(|| panic!("the connection ended, with code {:?}", self.close_code))
    }

    /// Skips to the next message of this `type`.
    pub(crate) async fn next_of(&mut self, kind: &str) -> Value {
        loop {
            let message = self.next().await;
            if message["type"] == kind {
                return message;
            }
            eprintln!("while waiting for {kind}: {:.300}", message.to_string());
        }
    }

    /// Skips to the next update, which may be a probe. The changes of its parts are put in one list.
    pub(crate) async fn update(&mut self) -> Value {
        let mut changes = Vec::new();
        loop {
            let mut part = self.next_of("update").await;
            changes.append(part["changes"].as_array_mut().unwrap());
            if part["more"] != true {
                part["changes"] = changes.into();
                return part;
            }
        }
    }

    /// Skips to the first update that reaches `version` or a later one.
    pub(crate) async fn update_to(&mut self, version: u64) -> Value {
        loop {
            let update = self.update().await;
            if update["version"].as_u64().unwrap() >= version {
                return update;
            }
        }
    }

    /// Everything that the relay sends before its answer to a ping: the way to show that nothing came.
    pub(crate) async fn drain(&mut self) -> Vec<Value> {
        self.send(json!({"type": "ping"})).await;
        let mut messages = Vec::new();
        loop {
            match self.next().await {
                message if message["type"] == "pong" => return messages,
                message => messages.push(message),
            }
        }
    }

    /// Reads to the end of the connection, and returns the close code if there was one.
    pub(crate) async fn closed(&mut self) -> Option<u16> {
        within("the connection's end", async { while self.receive().await.is_some() {} }).await;
        self.close_code
    }
}
