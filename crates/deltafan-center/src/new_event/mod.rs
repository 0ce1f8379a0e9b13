//! An event before it is stored. This is all that the rest of the center needs to know of events.

mod size;

use std::time::Duration;

use deltafan_api::{Event, Timestamp};
use deltafan_core::{ChannelName, Version};
use deltafan_server::token::Claims;
use serde::Serialize;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

pub(crate) use self::size::shorten_details;
use self::size::shorten_text;

/// The actor of what no token asked for.
pub(crate) const CENTER: &str = "center";

/// A hash of what an event is about.
pub(crate) type Subject = [u8; 32];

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

/// How many events of one type, actor, channel and subject are kept singly in each window. The rest become one event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pace {
    pub(crate) singly: u32,
    pub(crate) window: Duration,
}

impl Pace {
    /// For what a program may do all day long, such as sending messages.
    pub(crate) const STREAM: Self = Self { singly: 100, window: Duration::from_secs(10) };
    /// For doing the very same again, as a program does that reads its secrets in a loop.
    pub(crate) const REPEATS: Self = Self { singly: 100, window: Duration::from_secs(10 * 60) };
    /// For the parts of one call that takes many commits.
    pub(crate) const BULK: Self = Self { singly: 1, window: Duration::from_secs(10) };
    /// For what happens once to each edge of a fleet.
    pub(crate) const FLEET: Self = Self { singly: 1, window: Duration::from_secs(10 * 60) };
}

/// Something that has happened. Never put a value or a token in it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NewEvent {
    pub(crate) kind: &'static str,
    deed: String,
    pub(crate) actor: Option<Actor>,
    pub(crate) channel: Option<ChannelName>,
    version: Option<Version>,
    count: u64,
    details: Map<String, Value>,
    pub(crate) pace: Option<Pace>,
    pub(crate) subject: Option<Subject>,
    /// The key of the open row that stood for this event while its call was under way.
    pub(crate) replaces: Option<Vec<u8>>,
}

impl NewEvent {
    /// `deed` completes a sentence that starts with the actor, as in "deleted waf".
    pub(crate) fn new(kind: &'static str, deed: impl Into<String>) -> Self {
        Self {
            kind,
            deed: shorten_text(deed.into()),
            actor: None,
            channel: None,
            version: None,
            count: 1,
            details: Map::new(),
            pace: None,
            subject: None,
            replaces: None,
        }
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

    /// Only events with the same subject are folded into one, so a flood hides none of its subjects.
    pub(crate) fn about(self, subject: &impl Serialize) -> Self {
        let encoded = rmp_serde::to_vec(subject).expect("a subject is plain data");
        Self { subject: Some(Sha256::digest(encoded).into()), ..self }
    }

    pub(crate) fn unpaced(self) -> Self {
        Self { pace: None, ..self }
    }

    /// Adds a detail, unless it is `None`.
    pub(crate) fn with(mut self, name: &str, value: impl Serialize) -> Self {
        let value = json!(value);
        if !value.is_null() {
            self.details.insert(name.to_owned(), value);
            shorten_details(&mut self.details);
        }
        self
    }

    /// The event, still without a cursor.
    pub(crate) fn happened(self, at: Timestamp) -> Event {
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
