//! The WebSocket transport. The handshake goes through the HTTP client, for its TLS and proxies.

use std::pin::pin;

use deltafan_core::limits::MAX_PART_BYTES;
use deltafan_core::protocol::{Assembler, FromEdge};
use futures_util::{Sink, SinkExt, Stream, StreamExt};
use reqwest::header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use reqwest::{StatusCode, Upgraded};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{self, Message};

use super::silence::SilenceTimer;
use super::{Endpoint, Inbox, closed_by_relay};
use crate::error::Fault;
use crate::machine::{Incoming, Outgoing};

const READ_BUFFER_BYTES: usize = 16 * 1024;

pub(super) async fn run(
    endpoint: Endpoint,
    outbox: mpsc::Receiver<Outgoing>,
    inbox: Inbox,
) -> Result<(), Fault> {
    let socket = timeout(endpoint.connect_timeout, connect(&endpoint)).await??;
    let silence = SilenceTimer::new(&endpoint);
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .max_frame_size(Some(MAX_PART_BYTES))
        .max_message_size(Some(MAX_PART_BYTES));
    let (sink, stream) =
        WebSocketStream::from_raw_socket(silence.over(socket), Role::Client, Some(config)).await.split();
    let mut reading = pin!(read(silence, stream, inbox));
    tokio::select! {
        result = &mut reading => result,
        // The relay's last message or close frame explains the end better than a failed write does.
        _ = write(&endpoint, sink, outbox) => timeout(endpoint.connect_timeout, reading).await?,
    }
}

async fn connect(endpoint: &Endpoint) -> Result<Upgraded, Fault> {
    let request = endpoint
        .listen("ws")
        .header(CONNECTION, "Upgrade")
        .header(UPGRADE, "websocket")
        .header(SEC_WEBSOCKET_VERSION, "13")
        .header(SEC_WEBSOCKET_KEY, generate_key());
    let response = request.send().await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Err(endpoint.refusal(response).await);
    }
    Ok(response.upgrade().await?)
}

async fn read(
    mut silence: SilenceTimer,
    mut stream: impl Stream<Item = Result<Message, tungstenite::Error>> + Unpin,
    inbox: Inbox,
) -> Result<(), Fault> {
    let mut assembler = Assembler::default();
    loop {
        match silence.wait(stream.next()).await?.transpose().map_err(network_fault)? {
            Some(message @ (Message::Text(_) | Message::Binary(_))) => {
                inbox.deliver_message(&message.into_data(), &mut assembler).await?
            }
            Some(Message::Close(Some(close))) => {
                return Err(Fault::Network(format!("the relay closed the connection: {close}")));
            }
            Some(Message::Close(None)) | None => return Err(closed_by_relay()),
            Some(_) => inbox.deliver(Incoming::Heartbeat).await,
        }
    }
}

/// Sends the outgoing messages and the pings, until the client closes the connection.
async fn write(
    endpoint: &Endpoint,
    mut sink: impl Sink<Message, Error = tungstenite::Error> + Unpin,
    mut outbox: mpsc::Receiver<Outgoing>,
) -> Result<(), tungstenite::Error> {
    let pause = endpoint.heartbeat.unwrap_or(endpoint.silence_timeout / 2);
    // The first ping gets a reply even from a relay that is still fetching the channels.
    let mut message = FromEdge::Ping;
    let mut ping_due = pin!(sleep(pause));
    loop {
        sink.send(Message::text(message.to_json())).await?;
        message = tokio::select! {
            // A busy stream pings too, since only a pong shows that none of its channels lost an update.
            () = &mut ping_due => {
                ping_due.set(sleep(pause));
                FromEdge::Ping
            }
            outgoing = outbox.recv() => match outgoing {
                Some(Outgoing::Message(message)) => message,
                Some(Outgoing::Poll(from)) => FromEdge::Subscribe(from),
                None => return sink.close().await,
            },
        };
    }
}

fn network_fault(error: tungstenite::Error) -> Fault {
    Fault::Network(error.to_string())
}
