//! Reading what streams send.

use std::io::ErrorKind;

use deltafan_core::{ChannelName, protocol::FromEdge};

use deltafan_core::protocol::code;

use super::{Worker, closing::Ending, stream::Phase};
use crate::{
    fanout::{EdgeError, Notice, SubscriberId},
    wire::{
        Feedback, Framing, Shrinking, parse_json,
        websocket::{self, Inbound},
    },
};

/// The last answer that was parsed. A fleet acks a version with the very same bytes, so comparing
/// with these spares all but the first from being parsed.
pub(super) struct Parsed {
    json: Vec<u8>,
    channel: ChannelName,
    feedback: Feedback,
}

impl Worker {
    /// Reads once, so that no stream keeps the others waiting.
    pub(super) fn read(&mut self, id: SubscriberId) {
        let Some(stream) = self.peers.stream(id) else { return };
        stream.read_deferred = !stream.allowance.allows_more(self.now);
        if stream.read_deferred {
            return self.throttled.push(id);
        }
        let arrived = match stream.socket.read(&mut self.read_buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && !stream.hung_up => return,
            Ok(arrived) if arrived.size_bytes > 0 => arrived,
            _ => return self.remove(id, "by_edge"),
        };
        stream.heard_at = self.now;
        stream.read_deferred = !arrived.drained || stream.hung_up;
        if stream.read_deferred {
            self.unread.push(id);
        }
        let mut buffer = std::mem::take(&mut self.read_buffer);
        self.decode(id, &mut buffer[..arrived.size_bytes]);
        self.read_buffer = buffer;
    }

    pub(super) fn read_deferred(&mut self) {
        std::mem::take(&mut self.unread).into_iter().for_each(|id| self.read(id));
    }

    pub(super) fn decode(&mut self, id: SubscriberId, bytes: &mut [u8]) {
        let Some(stream) = self.peers.stream(id) else { return };
        let (mut frames, mut message_bytes) = (0, 0);
        if stream.framing == Framing::WebSocket
            && !matches!(stream.phase, Phase::Closing { listening: false, .. })
        {
            let mut decoder = std::mem::take(&mut stream.decoder);
            let allows_deflate = stream.shrinking == Shrinking::Deflate;
            let decoded =
                decoder.feed(bytes, self.state.config.limits.max_edge_message, allows_deflate, |frame| {
                    frames += 1;
                    // A compressed message is charged for what it costs to parse.
                    message_bytes += if let Inbound::Message(json) = frame { json.len() } else { 0 };
                    self.handle_frame(id, frame);
                });
            match (decoded, self.peers.stream(id)) {
                (Ok(()), Some(stream)) => stream.decoder = decoder,
                (Err(websocket::Close::TooLarge), _) => self.close(id, Ending::TooLarge),
                (Err(websocket::Close::NotUtf8), _) => self.close(id, Ending::NotUtf8),
                _ => self.close(id, Ending::Malformed),
            }
        }
        if let Some(stream) = self.peers.stream(id) {
            stream.allowance.spend(frames, bytes.len().max(message_bytes));
        }
    }

    fn handle_frame(&mut self, id: SubscriberId, frame: Inbound) {
        match frame {
            Inbound::Message(json) => self.handle_message(id, json),
            Inbound::Ping(payload) => {
                self.send(id, |stream, now| stream.send_if_room(&websocket::pong(payload), now))
            }
            Inbound::Close => self.close(id, Ending::ByEdge),
            Inbound::Other => {}
        }
    }

    fn handle_message(&mut self, id: SubscriberId, json: &[u8]) {
        let parsed =
            self.last_message.take().filter(|last| last.json == json).or_else(|| self.parse(id, json));
        if let Some(Parsed { channel, feedback, .. }) = &parsed {
            self.handle_feedback(id, channel, feedback.clone());
        }
        self.last_message = parsed;
    }

    /// Deals with any message but an answer or a report, which it returns.
    fn parse(&mut self, id: SubscriberId, json: &[u8]) -> Option<Parsed> {
        match parse_json(json) {
            Err(cause) => {
                // The parser quotes what it could not read, which may be as long as a message.
                let message = deltafan_core::limits::cut(&cause.to_string(), 512).to_owned();
                self.refuse(id, None, EdgeError::BadMessage(message));
            }
            Ok(FromEdge::Ping) => self.shard.notify(id, Notice::Pong(Default::default())),
            Ok(FromEdge::Goodbye { channel: None }) => _ = self.shard.goodbye_on(id, None, self.now),
            Ok(FromEdge::Unsubscribe { channel }) => self.shard.unsubscribe(id, &channel, self.now),
            Ok(FromEdge::Subscribe(subscribe)) => {
                let takes_packs = self.peers.stream(id).is_some_and(|it| it.shrinking == Shrinking::Packs);
                if takes_packs && let Err(cause) = subscribe.check_for_packs() {
                    self.refuse(id, Some(&subscribe.channel), EdgeError::BadMessage(cause.to_owned()));
                } else if self.is_in_scope(id, &subscribe.channel) {
                    self.shard.subscribe(id, subscribe, self.now);
                } else if let Some((stream, who)) = self.peers.stream(id).zip(self.shard.identity_of(id)) {
                    self.state.refusals.report(
                        &stream.claims,
                        who.edge.as_ref(),
                        code::FORBIDDEN,
                        Some(&subscribe.channel),
                    );
                }
            }
            Ok(message) => match Feedback::within(&self.state.config.limits, message) {
                Ok(feedback) => {
                    return feedback.map(|(channel, feedback)| Parsed {
                        json: json.to_vec(),
                        channel,
                        feedback,
                    });
                }
                Err((channel, error)) => self.refuse(id, Some(&channel), error),
            },
        }
        None
    }

    fn handle_feedback(&mut self, id: SubscriberId, channel: &ChannelName, feedback: Feedback) {
        self.count(&feedback);
        let feedback = match feedback {
            Feedback::Answer(answer) => match self.shard.answer_on(id, channel, answer, self.now) {
                Ok(()) => return,
                Err(unsubscribed) => Feedback::Answer(unsubscribed),
            },
            Feedback::Goodbye if self.shard.goodbye_on(id, Some(channel), self.now) => return,
            other => other,
        };
        if self.is_in_scope(id, channel)
            && let Some(who) = self.shard.identity_of(id).cloned()
            && let Err(error) = self.hear(&who, channel, feedback)
        {
            self.refuse(id, Some(channel), error);
        }
    }

    /// Whether the stream's token covers the channel. If not, the stream is sent an error.
    fn is_in_scope(&mut self, id: SubscriberId, channel: &ChannelName) -> bool {
        let Some(stream) = self.peers.stream(id) else { return false };
        let allowed = stream.claims.require_channel(channel);
        allowed
            .map_err(|refusal| self.refuse(id, Some(channel), EdgeError::Forbidden(refusal.to_string())))
            .is_ok()
    }

    fn refuse(&mut self, id: SubscriberId, channel: Option<&ChannelName>, error: EdgeError) {
        self.state.metrics.refusals.with_label_values(&[error.code()]).inc();
        self.shard.notify(id, Notice::Error(channel.cloned(), error));
    }
}
