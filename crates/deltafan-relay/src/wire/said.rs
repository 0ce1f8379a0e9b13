//! An edge's answer or audit report, within the relay's limits.

use deltafan_core::{
    ChannelName, Position,
    limits::cut,
    protocol::{Answer, FromEdge},
};

use crate::Limits;

#[derive(Clone, Debug)]
pub(crate) enum Said {
    Answer(Answer),
    Report { audit: u64, position: Position },
}

#[derive(Debug, thiserror::Error)]
#[error("the result has {size_bytes} bytes and the limit is {limit_bytes}; the ack was not recorded")]
pub(crate) struct ResultTooLarge {
    pub(crate) channel: ChannelName,
    size_bytes: usize,
    limit_bytes: usize,
}

impl Said {
    /// `None` for any other kind of message.
    pub(crate) fn within(
        limits: &Limits,
        message: FromEdge,
    ) -> Result<Option<(ChannelName, Self)>, ResultTooLarge> {
        Ok(Some(match message {
            FromEdge::Ack { channel, result: Some(result), .. } if result.len() > limits.max_result => {
                return Err(ResultTooLarge {
                    channel,
                    size_bytes: result.len(),
                    limit_bytes: limits.max_result,
                });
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
            _ => return Ok(None),
        }))
    }
}
