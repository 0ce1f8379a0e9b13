//! What an edge says of a channel, within the relay's limits.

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
