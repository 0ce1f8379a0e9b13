//! Turns the bytes of one connection into messages, for each transport and dialect.

use std::mem;

use anyhow::{Result, anyhow, bail};

use super::orders::Dialect;
use crate::mix::Transport;
use crate::wire::http::{self, Framing};
use crate::wire::websocket;

pub(super) enum Decoded<'a> {
    /// The WebSocket or event stream is open.
    Opened,
    /// NATS has dealt with the subscription.
    NatsPong,
    NatsPing,
    Ping(&'a [u8]),
    Message(&'a [u8]),
    /// A long poll has ended, with the message before this or with none.
    PollEnded,
}

#[derive(Clone, Copy)]
enum Stage {
    Upgrade,
    Frames,
    StreamHead,
    Stream(Framing),
    PollAnswers,
}

pub(super) struct Decoder {
    stage: Stage,
    dialect: Dialect,
    /// The start of a line or of a fragmented message whose end is in a later chunk or frame.
    carried: Vec<u8>,
}

impl Decoder {
    pub(super) fn new(transport: Transport, dialect: Dialect) -> Self {
        let stage = match transport {
            Transport::WebSocket => Stage::Upgrade,
            Transport::Sse => Stage::StreamHead,
            Transport::LongPoll => Stage::PollAnswers,
        };
        Self { stage, dialect, carried: Vec::new() }
    }

    /// Decodes what is complete of `input`, and says how many bytes that was.
    pub(super) fn decode(&mut self, input: &[u8], sink: &mut impl FnMut(Decoded<'_>)) -> Result<usize> {
        let mut parsed_bytes = 0;
        while parsed_bytes < input.len()
            && let Some(size_bytes) = self.decode_one(&input[parsed_bytes..], sink)?
        {
            parsed_bytes += size_bytes;
        }
        Ok(parsed_bytes)
    }

    fn decode_one(&mut self, input: &[u8], sink: &mut impl FnMut(Decoded<'_>)) -> Result<Option<usize>> {
        match self.stage {
            Stage::Upgrade | Stage::StreamHead => {
                let Some(head) = http::parse_head(input)? else { return Ok(None) };
                self.stage = match (self.stage, head.status) {
                    (Stage::Upgrade, 101) => Stage::Frames,
                    (Stage::StreamHead, 200) => Stage::Stream(head.framing),
                    _ => return Err(refusal(head.status, &input[head.size_bytes..])),
                };
                sink(Decoded::Opened);
                Ok(Some(head.size_bytes))
            }
            Stage::Frames => {
                let Some(frame) = websocket::parse(input)? else { return Ok(None) };
                self.decode_frame(&frame, sink)?;
                Ok(Some(frame.size_bytes))
            }
            Stage::Stream(framing) => {
                let piece = if framing == Framing::Chunked {
                    http::parse_chunk(input)?
                } else {
                    Some((input, input.len()))
                };
                let Some((text, size_bytes)) = piece else { return Ok(None) };
                if text.is_empty() {
                    bail!("the server ended the event stream");
                }
                self.split_lines(text, |line| {
                    if let Some(data) = line.strip_prefix(b"data:") {
                        sink(Decoded::Message(data.trim_ascii_start()));
                    }
                });
                Ok(Some(size_bytes))
            }
            Stage::PollAnswers => {
                let Some(response) = http::parse_response(input)? else { return Ok(None) };
                match response.status {
                    200 => sink(Decoded::Message(&response.body)),
                    304 => {}
                    status => return Err(refusal(status, &response.body)),
                }
                sink(Decoded::PollEnded);
                Ok(Some(response.size_bytes))
            }
        }
    }

    fn decode_frame(
        &mut self,
        frame: &websocket::Frame<'_>,
        sink: &mut impl FnMut(Decoded<'_>),
    ) -> Result<()> {
        match frame.opcode {
            websocket::CLOSE => {
                let code = frame.payload.first_chunk().map_or(1005, |code| u16::from_be_bytes(*code));
                bail!("the server closed the WebSocket with code {code}");
            }
            websocket::PING => sink(Decoded::Ping(frame.payload)),
            websocket::PONG => {}
            _ if self.dialect == Dialect::Nats => self.split_lines(frame.payload, |line| match line {
                [b'{', ..] => sink(Decoded::Message(line)),
                b"PING" => sink(Decoded::NatsPing),
                b"PONG" => sink(Decoded::NatsPong),
                _ => {}
            }),
            _ if frame.is_final && self.carried.is_empty() => sink(Decoded::Message(frame.payload)),
            _ => {
                self.carried.extend_from_slice(frame.payload);
                if frame.is_final {
                    sink(Decoded::Message(&mem::take(&mut self.carried)));
                }
            }
        }
        Ok(())
    }

    fn split_lines(&mut self, mut text: &[u8], mut each: impl FnMut(&[u8])) {
        while let Some(end) = memchr::memchr(b'\n', text) {
            if self.carried.is_empty() {
                each(text[..end].trim_ascii_end());
            } else {
                self.carried.extend_from_slice(&text[..end]);
                each(mem::take(&mut self.carried).trim_ascii_end());
            }
            text = &text[end + 1..];
        }
        self.carried.extend_from_slice(text);
    }
}

pub(super) fn refusal(status: u16, body: &[u8]) -> anyhow::Error {
    anyhow!("HTTP {status} {}", String::from_utf8_lossy(&body[..body.len().min(300)]))
}
