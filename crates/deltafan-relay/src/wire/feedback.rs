//! An edge's answer or audit report, within the relay's limits.

use deltafan_core::{
    ChannelName, Position,
    limits::cut,
    protocol::{Answer, FromEdge},
};

use crate::{config::Limits, fanout::EdgeError};

#[derive(Clone, Debug)]
pub(crate) enum Feedback {
    Answer(Answer),
    Report { audit: u64, position: Position },
    Receiving,
}

impl Feedback {
    /// `None` for any other kind of message.
    pub(crate) fn within(
        limits: &Limits,
        message: FromEdge,
    ) -> Result<Option<(ChannelName, Self)>, (ChannelName, EdgeError)> {
        Ok(Some(match message {
            FromEdge::Ack { channel, result: Some(result), .. } if result.len() > limits.max_result => {
                return Err((
                    channel,
                    EdgeError::ResultTooLarge { size_bytes: result.len(), limit_bytes: limits.max_result },
                ));
            }
            FromEdge::Ack { channel, version, result } => {
                (channel, Self::Answer(Answer::Ack { version, result }))
            }
            FromEdge::Nack { channel, version, reason } => (
                channel,
                Self::Answer(Answer::Nack { version, reason: cut(&reason, limits.max_reason).into() }),
            ),
            FromEdge::Report { channel, id, version, digest } => {
                (channel, Self::Report { audit: id, position: Position { version, digest } })
            }
            FromEdge::Receiving { channel } => (channel, Self::Receiving),
            _ => return Ok(None),
        }))
    }
}
