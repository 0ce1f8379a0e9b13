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

pub(super) const PING: &[u8] = &[0x89, 0];
const MAX_CONTROL_BYTES: u64 = 125;

/// Why a WebSocket is closed. The number tells a client whether to come back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Close {
    /// It replies to the client's own close.
    Normal = 1000,
    /// The client broke the rules of WebSocket.
    Malformed = 1002,
    /// A message is over the limit.
    TooLarge = 1009,
    /// Come back, best to another relay.
    Draining = 1012,
    /// Come back with another token.
    Unauthorized = 4401,
}

/// The response that completes the handshake.
pub(crate) fn head(client_key: &[u8]) -> Bytes {
    let accept = derive_accept_key(client_key);
    format!(
        "HTTP/1.1 101 Switching Protocols\r\nupgrade: websocket\r\nconnection: upgrade\r\n\
         sec-websocket-accept: {accept}\r\n\r\n"
    )
    .into()
}

pub(super) fn text(json: &[u8]) -> Bytes {
    frame(OpCode::Data(Data::Text), json)
}

pub(crate) fn pong(payload: &[u8]) -> Bytes {
    frame(OpCode::Control(Control::Pong), payload)
}

pub(crate) fn close(code: Close, reason: &str) -> Bytes {
    frame(OpCode::Control(Control::Close), &[&(code as u16).to_be_bytes(), reason.as_bytes()].concat())
}

fn frame(opcode: OpCode, payload: &[u8]) -> Bytes {
    let (header, length) = (FrameHeader { opcode, ..FrameHeader::default() }, payload.len() as u64);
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

/// Reads a client's frames. Between whole messages it holds no memory.
#[derive(Debug, Default)]
pub struct Decoder(Option<Box<Unfinished>>);

#[derive(Debug, Default)]
struct Unfinished {
    frame: Vec<u8>,
    message: Option<Vec<u8>>,
}

impl Decoder {
    /// Takes bytes as they came, and unmasks them in place. After an error, drop the decoder.
    pub fn feed(
        &mut self,
        fresh: &mut [u8],
        max_message_bytes: usize,
        mut handle: impl FnMut(Inbound),
    ) -> Result<(), Close> {
        let Unfinished { frame: mut joined, mut message } =
            self.0.take().map(|kept| *kept).unwrap_or_default();
        let mut rest = if joined.is_empty() {
            fresh
        } else {
            joined.extend_from_slice(fresh);
            &mut joined[..]
        };
        while let Some((header, payload)) = split_frame(&mut rest, max_message_bytes, message.as_deref())? {
            match (header.opcode, &mut message) {
                (OpCode::Control(Control::Ping), _) => handle(Inbound::Ping(payload)),
                (OpCode::Control(Control::Close), _) => handle(Inbound::Close),
                (OpCode::Control(_), _) => handle(Inbound::Other),
                (OpCode::Data(Data::Text | Data::Binary), None) if header.is_final => {
                    handle(Inbound::Message(payload))
                }
                (OpCode::Data(Data::Text | Data::Binary), None) | (OpCode::Data(Data::Continue), Some(_)) => {
                    message.get_or_insert_default().extend_from_slice(payload);
                    let whole = message.take_if(|_| header.is_final);
                    handle(whole.as_deref().map_or(Inbound::Other, Inbound::Message));
                }
                (OpCode::Data(_), _) => return Err(Close::Malformed),
            }
        }
        if !rest.is_empty() || message.is_some() {
            self.0 = Some(Box::new(Unfinished { frame: rest.to_vec(), message }));
        }
        Ok(())
    }
}

/// Takes one whole frame off the front of `bytes`. A frame too large is refused by its header alone.
fn split_frame<'a>(
    bytes: &mut &'a mut [u8],
    max_message_bytes: usize,
    earlier_fragments: Option<&[u8]>,
) -> Result<Option<(FrameHeader, &'a [u8])>, Close> {
    let mut cursor = Cursor::new(&**bytes);
    let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(|_| Close::Malformed)? else {
        return Ok(None);
    };
    let mask =
        header.mask.filter(|_| !(header.rsv1 || header.rsv2 || header.rsv3)).ok_or(Close::Malformed)?;
    let room = max_message_bytes.saturating_sub(earlier_fragments.map_or(0, <[u8]>::len));
    match header.opcode {
        OpCode::Control(_) if length > MAX_CONTROL_BYTES || !header.is_final => return Err(Close::Malformed),
        OpCode::Data(_) if length > room as u64 => return Err(Close::TooLarge),
        _ => {}
    }
    let start = cursor.position() as usize;
    let Some(frame) = bytes.split_off_mut(..start.saturating_add(length as usize)) else { return Ok(None) };
    let payload = &mut frame[start..];
    let (words, tail) = payload.as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    tail.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
    Ok(Some((header, payload)))
}
