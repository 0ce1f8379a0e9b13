//! Feedback is what an edge says about a channel, other than subscribing to it or leaving it.

use deltafan_core::{
    ChannelName, Position,
    limits::cut,
    protocol::{Answer, FromEdge},
};
use serde::de::DeserializeOwned;

use crate::{config::Limits, fanout::EdgeError};

/// The length of an escape such as `\u00e9`.
const ESCAPE_BYTES: usize = 6;

#[derive(Clone, Debug)]
pub(crate) enum Feedback {
    Answer(Answer),
    /// The position that the edge holds, in reply to an audit.
    Report {
        audit: u64,
        position: Position,
    },
    /// The edge is still downloading an update.
    Receiving,
    Goodbye,
}

pub(crate) struct ChannelFeedback {
    pub(crate) channel: ChannelName,
    pub(crate) feedback: Feedback,
}

impl ChannelFeedback {
    /// Returns `None` if the message is not feedback about one channel.
    pub(crate) fn of(message: FromEdge) -> Option<Self> {
        match message.into_answer().map_err(|other| *other) {
            Ok((channel, answer)) => Some(Self { channel, feedback: Feedback::Answer(answer) }),
            Err(FromEdge::Report { channel, id, version, digest }) => {
                let position = Position { version, digest };
                Some(Self { channel, feedback: Feedback::Report { audit: id, position } })
            }
            Err(FromEdge::Receiving { channel }) => Some(Self { channel, feedback: Feedback::Receiving }),
            Err(FromEdge::Goodbye { channel: Some(channel) }) => {
                Some(Self { channel, feedback: Feedback::Goodbye })
            }
            Err(_) => None,
        }
    }
}

impl Feedback {
    /// Cuts a nack's reason and the outputs of messages to the relay's limits. An ack whose own result is too
    /// large is refused instead.
    pub(crate) fn fit(&mut self, limits: &Limits) -> Result<(), EdgeError> {
        let Self::Answer(answer) = self else { return Ok(()) };
        match answer {
            Answer::Ack { result: Some(result), .. } if result.len() > limits.max_result => {
                return Err(EdgeError::ResultTooLarge {
                    size_bytes: result.len(),
                    limit_bytes: limits.max_result,
                });
            }
            Answer::Nack { reason, .. } => reason.truncate(cut(reason, limits.max_reason).len()),
            _ => {}
        }
        if let Some(results) = answer.results_mut() {
            *results = std::mem::take(results).within(limits.max_result);
        }
        Ok(())
    }
}

/// Parses what an edge sent.
///
/// JavaScript can cut a text in the middle of a surrogate pair, as its own error messages do. It then writes
/// the remaining half as an escape that no UTF-8 text can hold. A nack with such a reason must still count,
/// so the half is read as U+FFFD.
pub(crate) fn parse_json<T: DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(json).or_else(|_| serde_json::from_slice(&replace_lone_surrogates(json)))
}

fn replace_lone_surrogates(json: &[u8]) -> Vec<u8> {
    let escape_at = |at: usize| {
        let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut mended = json.to_vec();
    let mut at = 0;
    while at < json.len() {
        match (escape_at(at), escape_at(at + ESCAPE_BYTES)) {
            // A high surrogate and then a low one make a whole pair.
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at += 2 * ESCAPE_BYTES,
            (Some(0xd800..0xe000), _) => {
                mended[at..at + ESCAPE_BYTES].copy_from_slice(br"\ufffd");
                at += ESCAPE_BYTES;
            }
            // The escaped character is skipped too, since it may itself be a backslash.
            _ if json[at] == b'\\' => at += 2,
            _ => at += 1,
        }
    }
    mended
}
