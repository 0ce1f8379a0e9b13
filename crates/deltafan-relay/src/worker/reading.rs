//! Reading what streams send.

use std::io::ErrorKind;

use deltafan_core::{
    ChannelName,
    limits::cut,
    protocol::{FromEdge, Subscribe, code},
};

use super::{Worker, closing::CloseCause};
use crate::{
    fanout::{EdgeError, Notice, SubscriberId},
    wire::{
        ChannelFeedback, Feedback, Framing, Shrinking, parse_json,
        websocket::{self, Inbound},
    },
};

const READ_BUFFER_BYTES: usize = 16 << 10;
/// The parser's error quotes what it could not read, which may be as long as a whole message.
const MAX_PARSE_ERROR_BYTES: usize = 512;

/// What a worker keeps from one read to the next.
pub(super) struct Reads {
    /// The one buffer into which all of the worker's streams are read.
    buffer: Vec<u8>,
    last_feedback: Option<ParsedFeedback>,
    /// Streams to read in the next turn, because one read did not take all that they had.
    deferred: Vec<SubscriberId>,
    /// Streams to read after the next tick, because they have used up their allowance.
    throttled: Vec<SubscriberId>,
}

/// Feedback with the bytes that it was parsed from. All edges ack a version with the very same bytes, so only
/// the first of those acks has to be parsed.
struct ParsedFeedback {
    json: Vec<u8>,
    channel: ChannelName,
    feedback: Feedback,
}

impl Reads {
    pub(super) fn new() -> Self {
        Self {
            buffer: vec![0; READ_BUFFER_BYTES],
            last_feedback: None,
            deferred: Vec::new(),
            throttled: Vec::new(),
        }
    }

    pub(super) fn defer(&mut self, id: SubscriberId) {
        self.deferred.push(id);
    }

    pub(super) fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    pub(super) fn retry_throttled(&mut self) {
        self.deferred.append(&mut self.throttled);
    }
}

impl Worker {
    /// Reads once, so that no stream keeps the others waiting.
    pub(super) fn read(&mut self, id: SubscriberId) {
        let Some(stream) = self.peers.stream(id) else { return };
        stream.read_deferred = !stream.allowance.allows_more(self.now);
        if stream.read_deferred {
            self.reads.throttled.push(id);
            return;
        }
        let arrived = match stream.socket.read(&mut self.reads.buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock && !stream.hung_up => return,
            Ok(arrived) if arrived.size_bytes > 0 => arrived,
            _ => return self.remove(id, "by_edge"),
        };
        stream.heard_at = self.now;
        stream.read_deferred = !arrived.drained || stream.hung_up;
        if stream.read_deferred {
            self.reads.defer(id);
        }
        let mut buffer = std::mem::take(&mut self.reads.buffer);
        self.decode(id, &mut buffer[..arrived.size_bytes]);
        self.reads.buffer = buffer;
    }

    pub(super) fn read_deferred(&mut self) {
        for id in std::mem::take(&mut self.reads.deferred) {
            self.read(id);
        }
    }

    /// Handles the frames in `bytes`, and charges them to the stream's allowance. Only a WebSocket carries
    /// frames; what any other stream sends is charged and dropped.
    pub(super) fn decode(&mut self, id: SubscriberId, bytes: &mut [u8]) {
        let Some(stream) = self.peers.stream(id) else { return };
        let mut frames = 0;
        let mut message_bytes = 0;
        if stream.style.framing == Framing::WebSocket && stream.is_listening() {
            // Handling a frame needs the whole worker, so the decoder leaves the stream meanwhile.
            let mut decoder = std::mem::take(&mut stream.decoder);
            let rules = websocket::Rules {
                max_message_bytes: self.state.config.limits.max_edge_message,
                allows_deflate: stream.style.shrinking == Shrinking::Deflate,
            };
            let decoded = decoder.feed(bytes, rules, |frame| {
                frames += 1;
                // A compressed message is charged at its expanded size, since that is what must be parsed.
                if let Inbound::Message(json) = frame {
                    message_bytes += json.len();
                }
                self.handle_frame(id, frame);
            });
            match (decoded, self.peers.stream(id)) {
                (Ok(()), Some(stream)) => stream.decoder = decoder,
                (Err(websocket::Close::TooLarge), _) => self.close(id, CloseCause::TooLarge),
                (Err(websocket::Close::NotUtf8), _) => self.close(id, CloseCause::NotUtf8),
                _ => self.close(id, CloseCause::Malformed),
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
            Inbound::Close => self.close(id, CloseCause::ByEdge),
            Inbound::Other => {}
        }
    }

    fn handle_message(&mut self, id: SubscriberId, json: &[u8]) {
        let repeated = self.reads.last_feedback.take().filter(|last| last.json == json);
        let parsed = repeated.or_else(|| self.handle_unless_feedback(id, json));
        if let Some(ParsedFeedback { channel, feedback, .. }) = &parsed {
            self.handle_feedback(id, channel, feedback.clone());
        }
        self.reads.last_feedback = parsed;
    }

    /// Parses a message. Feedback is returned, and any other message is handled here.
    fn handle_unless_feedback(&mut self, id: SubscriberId, json: &[u8]) -> Option<ParsedFeedback> {
        match parse_json(json) {
            Err(cause) => {
                let message = cut(&cause.to_string(), MAX_PARSE_ERROR_BYTES).to_owned();
                self.refuse(id, None, EdgeError::BadMessage(message));
            }
            Ok(FromEdge::Ping) => self.shard.notify(id, Notice::Pong(Default::default())),
            Ok(FromEdge::Goodbye { channel: None }) => _ = self.shard.goodbye_on(id, None, self.now),
            Ok(FromEdge::Unsubscribe { channel }) => self.shard.unsubscribe(id, &channel, self.now),
            Ok(FromEdge::Subscribe(subscribe)) => self.handle_subscribe(id, subscribe),
            Ok(message) => {
                let ChannelFeedback { channel, mut feedback } = ChannelFeedback::of(message)?;
                match feedback.fit(&self.state.config.limits) {
                    Ok(()) => return Some(ParsedFeedback { json: json.to_vec(), channel, feedback }),
                    Err(error) => self.refuse(id, Some(&channel), error),
                }
            }
        }
        None
    }

    fn handle_subscribe(&mut self, id: SubscriberId, subscribe: Subscribe) {
        let channel = &subscribe.channel;
        let takes_packs =
            self.peers.stream(id).is_some_and(|stream| stream.style.shrinking == Shrinking::Packs);
        if takes_packs && let Err(cause) = subscribe.check_for_packs() {
            self.refuse(id, Some(channel), EdgeError::BadMessage(cause.to_owned()));
        } else if self.check_scope(id, channel) {
            self.shard.subscribe(id, subscribe, self.now);
        } else if let Some(stream) = self.peers.stream(id)
            && let Some(who) = self.shard.identity_of(id)
        {
            self.state.refusals.report(&stream.claims, who.edge.as_ref(), code::FORBIDDEN, Some(channel));
        }
    }

    fn handle_feedback(&mut self, id: SubscriberId, channel: &ChannelName, feedback: Feedback) {
        self.counters.count_feedback(&feedback);
        // An answer or a goodbye nearly always belongs to one of the stream's subscriptions, whose scope has
        // been checked already.
        let feedback = match feedback {
            Feedback::Answer(answer) => match self.shard.answer_on(id, channel, answer, self.now) {
                Ok(()) => return,
                Err(unsubscribed) => Feedback::Answer(unsubscribed),
            },
            Feedback::Goodbye if self.shard.goodbye_on(id, Some(channel), self.now) => return,
            other => other,
        };
        if self.check_scope(id, channel)
            && let Some(who) = self.shard.identity_of(id).cloned()
            && let Err(error) = self.take_unsubscribed_feedback(&who, channel, feedback)
        {
            self.refuse(id, Some(channel), error);
        }
    }

    /// Whether the stream's token covers the channel. If not, the stream is sent an error.
    fn check_scope(&mut self, id: SubscriberId, channel: &ChannelName) -> bool {
        let Some(stream) = self.peers.stream(id) else { return false };
        let Err(refusal) = stream.claims.require_channel(channel) else { return true };
        self.refuse(id, Some(channel), EdgeError::Forbidden(refusal.to_string()));
        false
    }

    fn refuse(&mut self, id: SubscriberId, channel: Option<&ChannelName>, error: EdgeError) {
        self.state.metrics.refusals.with_label_values(&[error.code()]).inc();
        self.shard.notify(id, Notice::Error(channel.cloned(), error));
    }
}
