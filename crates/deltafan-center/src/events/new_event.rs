//! An event before it is stored. This is all that the rest of the center needs to know of events.

use std::time::Duration;

use deltafan_api::{Event, Timestamp};
use deltafan_core::{ChannelName, Version};
use deltafan_server::token::Claims;
use serde::Serialize;
use serde_json::{Map, Value, json};

/// The actor of what no token asked for.
pub(crate) const CENTER: &str = "center";
/// An event's texts and lists are cut to these, so that none is large.
const MAX_TEXT_BYTES: usize = 1024;
const MAX_LISTED: usize = 20;

/// The token behind a call.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Actor {
    pub(crate) name: String,
    pub(crate) id: Option<String>,
}

impl Actor {
    pub(crate) fn of(token: &Claims) -> Self {
        let name = token.name.clone().unwrap_or_else(|| format!("{} {}", token.role, token.id));
        Self { name, id: Some(token.id.clone()) }
    }
}

/// How many events of one type, actor and channel are kept singly in each window. The rest become one event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pace {
    pub(super) singly: u32,
    pub(super) window: Duration,
}

impl Pace {
    /// For what a program may do all day long, such as sending messages.
    pub(crate) const STREAM: Self = Self { singly: 100, window: Duration::from_secs(10) };
    /// For the parts of one call that takes many commits.
    pub(crate) const BULK: Self = Self { singly: 1, window: Duration::from_secs(10) };
    /// For what happens once to each edge of a fleet.
    pub(crate) const FLEET: Self = Self { singly: 1, window: Duration::from_secs(10 * 60) };
}

/// Something that has happened. Never put a value or a token in it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NewEvent {
    pub(super) kind: &'static str,
    deed: String,
    pub(super) actor: Option<Actor>,
    pub(super) channel: Option<ChannelName>,
    version: Option<Version>,
    count: u64,
    details: Map<String, Value>,
    pub(super) pace: Option<Pace>,
}

impl NewEvent {
    /// `deed` completes a sentence that starts with the actor, as in "deleted waf".
    pub(crate) fn new(kind: &'static str, deed: impl Into<String>) -> Self {
        let (actor, channel, version, details, pace) = Default::default();
        Self { kind, deed: cut(deed.into()), actor, channel, version, count: 1, details, pace }
    }

    /// Without this, the actor is the center.
    pub(crate) fn by(self, actor: &Actor) -> Self {
        Self { actor: Some(actor.clone()), ..self }
    }

    /// Every token whose scope covers the channel may read the event.
    pub(crate) fn on(self, channel: &ChannelName) -> Self {
        Self { channel: Some(channel.clone()), ..self }
    }

    pub(crate) fn of_version(self, version: Version) -> Self {
        Self { version: Some(version), ..self }
    }

    pub(crate) fn times(self, count: u64) -> Self {
        Self { count, ..self }
    }

    pub(crate) fn paced(self, pace: Pace) -> Self {
        Self { pace: Some(pace), ..self }
    }

    pub(crate) fn unpaced(self) -> Self {
        Self { pace: None, ..self }
    }

    /// Adds a detail, unless it is `None`.
    pub(crate) fn with(mut self, name: &str, value: impl Serialize) -> Self {
        let value = match json!(value) {
            Value::Null => return self,
            Value::String(text) => cut(text).into(),
            Value::Array(items) => items.into_iter().take(MAX_LISTED).collect(),
            other => other,
        };
        self.details.insert(name.to_owned(), value);
        self
    }

    /// The event, still without a cursor.
    pub(super) fn happened(self, at: Timestamp) -> Event {
        let Self { kind, deed, actor, channel, version, count, details, .. } = self;
        let text = format!("{} {deed}", actor.as_ref().map_or("the center", |actor| &actor.name));
        let (actor, actor_id) = actor.map_or((CENTER.to_owned(), None), |actor| (actor.name, actor.id));
        Event {
            cursor: 0,
            at,
            kind: kind.to_owned(),
            actor,
            actor_id,
            channel,
            version,
            count,
            text,
            details,
        }
    }
}

/// "1 edge", or "2 edges".
pub(crate) fn counted(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn cut(mut text: String) -> String {
    if text.len() > MAX_TEXT_BYTES {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        text.push('…');
    }
    text
}
