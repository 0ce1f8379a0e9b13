//! What an edge says of a channel, within the relay's limits.

use deltafan_core::{
    ChannelName, Position,
    limits::cut,
    protocol::{Answer, FromEdge},
};
use serde::de::DeserializeOwned;

use crate::{config::Limits, fanout::EdgeError};

#[derive(Clone, Debug)]
pub(crate) enum Feedback {
    Answer(Answer),
    Report { audit: u64, position: Position },
    Receiving,
    Goodbye,
}

impl Feedback {
    /// `None` for any other kind of message.
    pub(crate) fn within(
        limits: &Limits,
        message: FromEdge,
    ) -> Result<Option<(ChannelName, Self)>, (ChannelName, EdgeError)> {
        let (channel, mut answer) = match message.into_answer().map_err(|other| *other) {
            Ok(answer) => answer,
            Err(FromEdge::Report { channel, id, version, digest }) => {
                return Ok(Some((
                    channel,
                    Self::Report { audit: id, position: Position { version, digest } },
                )));
            }
            Err(FromEdge::Receiving { channel }) => return Ok(Some((channel, Self::Receiving))),
            Err(FromEdge::Goodbye { channel }) => return Ok(channel.map(|channel| (channel, Self::Goodbye))),
            Err(_) => return Ok(None),
        };
        match &mut answer {
            Answer::Ack { result: Some(result), .. } if result.len() > limits.max_result => {
                let (size_bytes, limit_bytes) = (result.len(), limits.max_result);
                return Err((channel, EdgeError::ResultTooLarge { size_bytes, limit_bytes }));
            }
            Answer::Nack { reason, .. } => reason.truncate(cut(reason, limits.max_reason).len()),
            _ => {}
        }
        if let Some(results) = answer.results_mut() {
            *results = std::mem::take(results).within(limits.max_result);
        }
        Ok(Some((channel, Self::Answer(answer))))
    }
}

/// Parses what an edge sent. JavaScript writes half a surrogate pair as an escape that no UTF-8 text can hold, and
/// its own errors cut text that way. A nack must count all the same, so such a half reads as U+FFFD.
pub(crate) fn parse_json<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(json).or_else(|_| {
        let (mut mended, mut at) = (json.to_vec(), 0);
        let unit_at = |at: usize| {
            let digits = json.get(at..at + 6)?.strip_prefix(br"\u")?;
            u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
        };
        while at < json.len() {
            at += match (unit_at(at), unit_at(at + 6)) {
                (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 12,
                (Some(0xd800..0xe000), _) => {
                    mended[at + 2..at + 6].copy_from_slice(b"fffd");
                    6
                }
                _ if json[at] == b'\\' => 2,
                _ => 1,
            };
        }
        serde_json::from_slice(&mended)
    })
}
