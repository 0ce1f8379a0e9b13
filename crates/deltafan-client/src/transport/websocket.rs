//! The WebSocket transport. The handshake goes through the HTTP client, for its TLS and proxies.

use deltafan_core::limits::MAX_PART_BYTES;
use deltafan_core::protocol::{Assembler, FromEdge};
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use reqwest::header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use reqwest::{Method, StatusCode, Upgraded};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{self, Message};

use super::{Endpoint, Inbox, Incoming, Outgoing, closed_by_relay};
use crate::Fault;

const READ_BUFFER_BYTES: usize = 16 * 1024;

type Socket = WebSocketStream<Upgraded>;

pub(super) async fn run(
    endpoint: Endpoint,
    outbox: mpsc::Receiver<Outgoing>,
    inbox: Inbox,
) -> Result<(), Fault> {
    let (sink, stream) = timeout(endpoint.connect_timeout, connect(&endpoint)).await??.split();
    let reading = read(&endpoint, stream, inbox);
    tokio::pin!(reading);
    tokio::select! {
        result = &mut reading => result,
        // The relay's last message or close frame explains the end better than a failed write does.
        _ = write(&endpoint, sink, outbox) => timeout(endpoint.connect_timeout, reading).await?,
    }
}

async fn connect(endpoint: &Endpoint) -> Result<Socket, Fault> {
    let request = endpoint
        .request(Method::GET, "ws")
        .header(CONNECTION, "Upgrade")
        .header(UPGRADE, "websocket")
        .header(SEC_WEBSOCKET_VERSION, "13")
        .header(SEC_WEBSOCKET_KEY, generate_key());
    let response = request.send().await?;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Err(endpoint.refusal(response).await);
    }
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BUFFER_BYTES)
        .max_frame_size(Some(MAX_PART_BYTES))
        .max_message_size(Some(MAX_PART_BYTES));
    Ok(WebSocketStream::from_raw_socket(response.upgrade().await?, Role::Client, Some(config)).await)
}

async fn read(endpoint: &Endpoint, mut stream: SplitStream<Socket>, inbox: Inbox) -> Result<(), Fault> {
    let mut assembler = Assembler::default();
    let mut patience = endpoint.connect_timeout;
    loop {
        match timeout(patience, stream.next()).await?.transpose().map_err(broke)? {
            Some(Message::Text(json)) => inbox.deliver_json(json.as_bytes(), &mut assembler).await?,
            Some(Message::Close(Some(close))) => {
                return Err(Fault::Network(format!("the relay closed the connection: {close}")));
            }
            Some(Message::Close(None)) | None => return Err(closed_by_relay()),
            Some(_) => inbox.deliver(Incoming::Heartbeat).await,
        }
        patience = endpoint.silence_timeout;
    }
}

async fn write(
    endpoint: &Endpoint,
    mut sink: SplitSink<Socket, Message>,
    mut outbox: mpsc::Receiver<Outgoing>,
) -> Result<(), tungstenite::Error> {
    // The first ping gets a reply even from a relay that is still fetching the channels.
    let mut message = FromEdge::Ping;
    loop {
        sink.send(Message::text(message.to_json())).await?;
        message = match timeout(endpoint.silence_timeout / 2, outbox.recv()).await {
            Ok(Some(Outgoing::Message(message))) => message,
            Ok(Some(Outgoing::Poll(from))) => FromEdge::Subscribe(from),
            Ok(None) => return sink.close().await,
            Err(_quiet) => FromEdge::Ping,
        };
    }
}

fn broke(error: tungstenite::Error) -> Fault {
    Fault::Network(error.to_string())
}
