//! WebSocket frames, without the buffers that a library's connection type would keep per edge.

use std::io::Cursor;

use bytes::Bytes;
use tokio_tungstenite::tungstenite::{
    handshake::derive_accept_key,
    protocol::frame::{
        FrameHeader,
        coding::{Control, Data, OpCode},
    },
};

use super::deflate;

/// A whole ping frame, with no payload.
pub(super) const PING: &[u8] = &[0x89, 0];
const MAX_CONTROL_BYTES: u64 = 125;
/// A shorter message is not compressed. It fits in one packet anyway, and expanding it would cost each edge
/// time.
const MIN_DEFLATED_BYTES: usize = 1024;

/// Why a WebSocket is closed. The number tells a client whether to come back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Close {
    /// The client closed first, or an error that it was just sent gives the reason.
    Normal = 1000,
    /// The client broke the rules of WebSocket.
    Malformed = 1002,
    /// A text is not UTF-8.
    NotUtf8 = 1007,
    /// A message is over the limit.
    TooLarge = 1009,
    /// The relay is stopping. The client should come back, preferably to another relay.
    Draining = 1012,
    /// The client should come back with another token.
    Unauthorized = 4401,
}

/// The response that completes the handshake. `deflate` is what [`deflate::accept`] gave.
pub(crate) fn head(client_key: &[u8], deflate: Option<&str>) -> Bytes {
    let accept = derive_accept_key(client_key);
    let extension = deflate.map(|added| format!("{}{added}\r\n", deflate::ACCEPTANCE)).unwrap_or_default();
    format!(
        "HTTP/1.1 101 Switching Protocols\r\nupgrade: websocket\r\nconnection: upgrade\r\n\
         sec-websocket-accept: {accept}\r\n{extension}\r\n"
    )
    .into()
}

pub(super) fn text(json: &[u8]) -> Bytes {
    frame(OpCode::Data(Data::Text), json)
}

/// A text message, compressed if that pays.
pub(super) fn deflated(json: &[u8]) -> Bytes {
    if json.len() >= MIN_DEFLATED_BYTES
        && let Ok(payload) = deflate::compress(json)
        && payload.len() < json.len()
    {
        // The first reserved bit marks a message as compressed.
        let header = FrameHeader { opcode: OpCode::Data(Data::Text), rsv1: true, ..FrameHeader::default() };
        return framed(header, &payload);
    }
    text(json)
}

pub(super) fn binary(message: &[u8]) -> Bytes {
    frame(OpCode::Data(Data::Binary), message)
}

pub(crate) fn pong(payload: &[u8]) -> Bytes {
    frame(OpCode::Control(Control::Pong), payload)
}

pub(crate) fn close(code: Close, reason: &str) -> Bytes {
    frame(OpCode::Control(Control::Close), &[&(code as u16).to_be_bytes(), reason.as_bytes()].concat())
}

fn frame(opcode: OpCode, payload: &[u8]) -> Bytes {
    framed(FrameHeader { opcode, ..FrameHeader::default() }, payload)
}

fn framed(header: FrameHeader, payload: &[u8]) -> Bytes {
    let length = payload.len() as u64;
    let mut frame = Vec::with_capacity(header.len(length) + payload.len());
    header.format(length, &mut frame).expect("writing to memory cannot fail");
    frame.extend_from_slice(payload);
    frame.into()
}

/// One frame from a client.
#[derive(Debug, PartialEq, Eq)]
pub enum Inbound<'a> {
    /// A whole message.
    Message(&'a [u8]),
    Ping(&'a [u8]),
    Close,
    /// A pong, or a fragment that does not end its message.
    Other,
}

/// What a client may send.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub max_message_bytes: usize,
    /// The handshake agreed on `permessage-deflate`.
    pub allows_deflate: bool,
}

/// Reads a client's frames. Between whole messages it holds no memory.
#[derive(Debug, Default)]
pub struct Decoder(Option<Box<Unfinished>>);

#[derive(Debug, Default)]
struct Unfinished {
    /// The start of a frame whose end has not yet arrived.
    frame: Vec<u8>,
    /// The fragments so far of a message whose last fragment has not yet arrived.
    message: Option<Vec<u8>>,
    is_deflated: bool,
    is_text: bool,
}

impl Decoder {
    /// Takes the bytes of one read, unmasks them in place, and calls `handle` for each whole frame. After an
    /// error, drop the decoder.
    pub fn feed(
        &mut self,
        fresh: &mut [u8],
        rules: Rules,
        mut handle: impl FnMut(Inbound),
    ) -> Result<(), Close> {
        let Rules { max_message_bytes, allows_deflate } = rules;
        let Unfinished { frame: mut joined, mut message, mut is_deflated, mut is_text } =
            self.0.take().map(|kept| *kept).unwrap_or_default();
        let mut rest = if joined.is_empty() {
            fresh
        } else {
            joined.extend_from_slice(fresh);
            &mut joined[..]
        };
        while let Some((header, payload)) = split_frame(&mut rest, max_message_bytes, message.as_deref())? {
            let starts_message = matches!(header.opcode, OpCode::Data(Data::Text | Data::Binary));
            if header.rsv1 && !(allows_deflate && starts_message) {
                return Err(Close::Malformed);
            }
            if starts_message {
                is_deflated = header.rsv1;
                is_text = header.opcode == OpCode::Data(Data::Text);
            }
            match (header.opcode, &mut message) {
                (OpCode::Control(Control::Ping), _) => handle(Inbound::Ping(payload)),
                (OpCode::Control(Control::Close), _) => handle(checked_close(payload)?),
                (OpCode::Control(_), _) => handle(Inbound::Other),
                // The usual message is one plain frame, which is handled without a copy.
                (_, None) if starts_message && header.is_final && !header.rsv1 => {
                    handle(checked_message(payload, is_text)?)
                }
                (OpCode::Data(Data::Text | Data::Binary), None) | (OpCode::Data(Data::Continue), Some(_)) => {
                    message.get_or_insert_default().extend_from_slice(payload);
                    match message.take_if(|_| header.is_final) {
                        None => handle(Inbound::Other),
                        Some(whole) if is_deflated => {
                            handle(checked_message(&expand(&whole, max_message_bytes)?, is_text)?)
                        }
                        Some(whole) => handle(checked_message(&whole, is_text)?),
                    }
                }
                (OpCode::Data(_), _) => return Err(Close::Malformed),
            }
        }
        if !rest.is_empty() || message.is_some() {
            self.0 = Some(Box::new(Unfinished { frame: rest.to_vec(), message, is_deflated, is_text }));
        }
        Ok(())
    }
}

fn checked_message(payload: &[u8], is_text: bool) -> Result<Inbound<'_>, Close> {
    if is_text {
        require_utf8(payload)?;
    }
    Ok(Inbound::Message(payload))
}

fn require_utf8(text: &[u8]) -> Result<(), Close> {
    str::from_utf8(text).map(|_| ()).map_err(|_| Close::NotUtf8)
}

/// A close frame is either empty, or holds a code that RFC 6455 allows on the wire and then a text.
fn checked_close(payload: &[u8]) -> Result<Inbound<'_>, Close> {
    match payload.split_first_chunk().map(|(code, reason)| (u16::from_be_bytes(*code), reason)) {
        None if payload.is_empty() => Ok(Inbound::Close),
        Some((1000..=1003 | 1007..=1014 | 3000..=4999, reason)) => {
            require_utf8(reason).map(|()| Inbound::Close)
        }
        _ => Err(Close::Malformed),
    }
}

fn expand(payload: &[u8], max_bytes: usize) -> Result<Vec<u8>, Close> {
    let message = deflate::expand(payload, max_bytes).map_err(|_| Close::Malformed)?;
    if message.len() > max_bytes { Err(Close::TooLarge) } else { Ok(message) }
}

/// Takes one whole frame off the front of `bytes`. A frame too large is refused by its header alone.
fn split_frame<'a>(
    bytes: &mut &'a mut [u8],
    max_message_bytes: usize,
    earlier_fragments: Option<&[u8]>,
) -> Result<Option<(FrameHeader, &'a [u8])>, Close> {
    let mut reader = Cursor::new(&**bytes);
    let Some((header, length)) = FrameHeader::parse(&mut reader).map_err(|_| Close::Malformed)? else {
        return Ok(None);
    };
    // A client must mask every frame, and no extension here uses the other two reserved bits.
    let mask = header.mask.filter(|_| !(header.rsv2 || header.rsv3)).ok_or(Close::Malformed)?;
    let room = max_message_bytes.saturating_sub(earlier_fragments.map_or(0, <[u8]>::len));
    match header.opcode {
        OpCode::Control(_) if length > MAX_CONTROL_BYTES || !header.is_final => return Err(Close::Malformed),
        OpCode::Data(_) if length > room as u64 => return Err(Close::TooLarge),
        _ => {}
    }
    let start = reader.position() as usize;
    let Some(frame) = bytes.split_off_mut(..start.saturating_add(length as usize)) else { return Ok(None) };
    let payload = &mut frame[start..];
    unmask(payload, mask);
    Ok(Some((header, payload)))
}

fn unmask(payload: &mut [u8], mask: [u8; 4]) {
    let (words, tail) = payload.as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    for (byte, mask) in tail.iter_mut().zip(mask) {
        *byte ^= mask;
    }
}
