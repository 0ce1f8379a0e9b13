//! What an edge writes, for each transport and dialect.

use std::io::{self, Write};

use deltafan_core::protocol::{FromEdge, Subscribe};
use deltafan_core::{ChannelName, Version};

use super::orders::{Assignment, Dialect, Endpoint};
use crate::wire::websocket;

const LONG_POLL_SECONDS: u32 = 55;
/// Only caching proxies care that the key is random.
const UPGRADE_HEADERS: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
                               Sec-WebSocket-Key: ZGVsdGFmYW4tbG9hZGdlbg==\r\n";

#[derive(Clone, Copy)]
pub(super) enum Answer {
    Ack(Version),
    /// With a number for the reason.
    Nack(Version, u32),
}

/// Reused for every write of a generator.
#[derive(Default)]
pub(super) struct WriteBuffers {
    pub(super) wire: Vec<u8>,
    payload: Vec<u8>,
}

/// Appends one edge's requests and frames to `buffers.wire`.
pub(super) struct Encoder<'a> {
    pub(super) assignment: &'a Assignment,
    pub(super) server: &'a Endpoint,
    pub(super) edge: u32,
    pub(super) buffers: &'a mut WriteBuffers,
}

impl Encoder<'_> {
    pub(super) fn upgrade(&mut self) -> io::Result<()> {
        write!(self.buffers.wire, "GET {}/v1/ws", self.server.base_path)?;
        self.edge_query()?;
        self.headers()?;
        write!(self.buffers.wire, "{UPGRADE_HEADERS}\r\n")
    }

    pub(super) fn subscribe(&mut self, subscription: Subscribe) {
        match self.assignment.dialect {
            Dialect::Relay => {
                self.frame(websocket::TEXT, FromEdge::Subscribe(subscription).to_json().as_bytes())
            }
            Dialect::Bare => {}
            Dialect::Nats => {
                self.frame(websocket::BINARY, b"CONNECT {\"verbose\":false}\r\nSUB updates 1\r\nPING\r\n");
            }
        }
    }

    pub(super) fn frame(&mut self, opcode: u8, payload: &[u8]) {
        websocket::write_as_client(&mut self.buffers.wire, opcode, payload);
    }

    pub(super) fn answer_frame(&mut self, channel: &ChannelName, answer: Answer) -> io::Result<()> {
        let WriteBuffers { wire, payload } = &mut *self.buffers;
        write_answer(payload, channel, answer)?;
        if self.assignment.dialect == Dialect::Nats {
            let command = [format!("PUB acks {}\r\n", payload.len()).as_bytes(), payload, b"\r\n"].concat();
            websocket::write_as_client(wire, websocket::BINARY, &command);
        } else {
            websocket::write_as_client(wire, websocket::TEXT, payload);
        }
        Ok(())
    }

    pub(super) fn answer_request(&mut self, channel: &ChannelName, answer: Answer) -> io::Result<()> {
        write!(self.buffers.wire, "POST {}/v1/channels/{channel}/acks", self.server.base_path)?;
        self.edge_query()?;
        self.headers()?;
        let WriteBuffers { wire, payload } = &mut *self.buffers;
        write_answer(payload, channel, answer)?;
        write!(wire, "Content-Length: {}\r\n\r\n", payload.len())?;
        wire.write_all(payload)
    }

    pub(super) fn event_stream(&mut self, subscription: &Subscribe) -> io::Result<()> {
        self.resume("events", subscription)?;
        self.headers()?;
        write!(self.buffers.wire, "\r\n")
    }

    pub(super) fn poll(
        &mut self,
        subscription: &Subscribe,
        acked: Option<Version>,
        wait: bool,
    ) -> io::Result<()> {
        self.resume("updates", subscription)?;
        if let Some(version) = acked {
            write!(self.buffers.wire, "&acked={version}")?;
        }
        if wait {
            write!(self.buffers.wire, "&wait={LONG_POLL_SECONDS}")?;
        }
        self.headers()?;
        write!(self.buffers.wire, "\r\n")
    }

    fn resume(&mut self, resource: &str, subscription: &Subscribe) -> io::Result<()> {
        let Subscribe { channel, version, digest, sig, .. } = subscription;
        write!(self.buffers.wire, "GET {}/v1/channels/{channel}/{resource}", self.server.base_path)?;
        self.edge_query()?;
        write!(self.buffers.wire, "&since={version}")?;
        if let Some((digest, sig)) = digest.zip(*sig) {
            write!(self.buffers.wire, "&digest={digest}&sig={sig}")?;
        }
        Ok(())
    }

    fn edge_query(&mut self) -> io::Result<()> {
        let packs = if self.assignment.takes_packs { "&packs=true" } else { "" };
        write!(self.buffers.wire, "?edge={}{packs}", self.assignment.names.edge(self.edge))
    }

    /// Ends the request line, and writes the headers that every request has.
    fn headers(&mut self) -> io::Result<()> {
        let (host, token) = (&self.server.host_header, &self.assignment.token);
        write!(self.buffers.wire, " HTTP/1.1\r\nHost: {host}\r\nAuthorization: Bearer {token}\r\n")
    }
}

fn write_answer(json: &mut Vec<u8>, channel: &ChannelName, answer: Answer) -> io::Result<()> {
    json.clear();
    match answer {
        Answer::Ack(version) => write!(json, r#"{{"type":"ack","channel":"{channel}","version":{version}}}"#),
        Answer::Nack(version, reason) => {
            write!(
                json,
                r#"{{"type":"nack","channel":"{channel}","version":{version},"reason":"poison {reason}"}}"#
            )
        }
    }
}
