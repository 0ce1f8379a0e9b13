//! An event before it is stored. This is all that the machine, the tokens and the store need to know of events.
//!
//! `crate::events` says where to hand one, and does the storing.

mod size;

use std::time::Duration;

use deltafan_api::{Event, Timestamp};
use deltafan_core::{ChannelName, Version};
use deltafan_server::token::Claims;
use serde::Serialize;
use serde_json::json;
use sha2::{Digest, Sha256};

pub(crate) use self::size::shorten_details;
use self::size::{Details, shorten_text};

/// The actor's name in an event that no token caused.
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

/// How fast events may come that have the same type, actor, channel and subject. In each window of time, the first
/// ones are stored singly, and the rest are *folded*: they are stored as one event with a count.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pace {
    pub(crate) singly: u32,
    pub(crate) window: Duration,
}

impl Pace {
    /// This suits what a program may do all day long, such as sending messages.
    pub(crate) const STREAM: Self = Self { singly: 100, window: Duration::from_secs(10) };
    /// This suits doing the very same thing again, as a program does that reads its secrets in a loop.
    pub(crate) const REPEATS: Self = Self { singly: 100, window: Duration::from_secs(10 * 60) };
    /// This suits the parts of one call that takes many commits.
    pub(crate) const BULK: Self = Self { singly: 1, window: Duration::from_secs(10) };
    /// This suits what happens once to each edge of a fleet.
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
    details: Details,
    pub(crate) pace: Option<Pace>,
    pub(crate) subject: Option<Subject>,
    /// The key of the row that stood in for this event while its call was under way. Storing the event deletes it.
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
            details: Details::default(),
            pace: None,
            subject: None,
            replaces: None,
        }
    }

    /// Names who did it. Without this call, the actor is the center.
    pub(crate) fn by(self, actor: &Actor) -> Self {
        Self { actor: Some(actor.clone()), ..self }
    }

    /// Names the channel. Every token whose scope covers that channel may then read the event.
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

    /// Names the subject. Only events with the same subject are folded together, so a flood hides none of its subjects.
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
            self.details.insert(name, value);
        }
        self
    }

    /// The event as readers will see it, except that it has no cursor yet.
    pub(crate) fn happened(self, at: Timestamp) -> Event {
        let doer = self.actor.as_ref().map_or("the center", |actor| &actor.name);
        let text = format!("{doer} {}", self.deed);
        let actor = self.actor.unwrap_or_else(|| Actor { name: CENTER.to_owned(), id: None });
        Event {
            cursor: 0,
            at,
            kind: self.kind.to_owned(),
            actor: actor.name,
            actor_id: actor.id,
            channel: self.channel,
            version: self.version,
            count: self.count,
            text,
            details: self.details.into_fields(),
        }
    }
}

/// A number with its noun, such as "1 edge" or "2 edges".
pub(crate) fn counted(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
