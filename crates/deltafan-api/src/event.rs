//! The record of who did what, and of what the center decided.

use deltafan_core::{ChannelName, Version};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::{IntoParams, ToSchema};

use crate::{Timestamp, schema};

/// The query of `GET /v1/events`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct EventsQuery {
    /// Only events after this cursor. Without it, or with 0, the page starts at the oldest that is kept.
    #[param(maximum = 9007199254740991_u64)]
    pub after: Option<u64>,
    /// Only events before this cursor.
    #[param(maximum = 9007199254740991_u64)]
    pub before: Option<u64>,
    /// Reads backward, from the newest event. `next` is then the `before` of the next page.
    #[serde(default)]
    #[param(required = false)]
    pub newest_first: bool,
    /// Only the events of this channel.
    #[param(value_type = Option<String>)]
    pub channel: Option<ChannelName>,
    /// Only these types, with commas between them. `*` stands for any text, as in `rollout.*`.
    #[serde(rename = "type")]
    #[param(rename = "type")]
    pub types: Option<String>,
    /// Rows in the page: 100 by default, at most 10,000.
    #[param(value_type = Option<u64>, maximum = 4294967295_u64)]
    pub limit: Option<u32>,
    /// If there is no event yet, hold the call for up to this many seconds until there is. At most 600.
    #[param(maximum = 600)]
    pub timeout: Option<u32>,
}

/// The response to `GET /v1/events`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EventList {
    /// One page. With a narrow query it may be empty although `more` is true.
    pub events: Vec<Event>,
    /// The `after` of the next call, which is good even when nothing follows yet.
    pub next: u64,
    /// Whether the center holds further events that it has not looked at.
    pub more: bool,
}

/// One thing that happened. It holds no value and no token.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Event {
    /// Its place in the order. Cursors rise, with gaps.
    pub cursor: u64,
    /// When it happened.
    pub at: Timestamp,
    /// What happened, such as `rollout.rolled_back`. A newer center may have more types.
    #[serde(rename = "type")]
    pub kind: String,
    /// The name of the token that did it, or failing that its role and id; or `center`.
    pub actor: String,
    /// That token's id.
    pub actor_id: Option<String>,
    /// The channel that it concerns.
    #[schema(value_type = Option<schema::Name>)]
    pub channel: Option<ChannelName>,
    /// The version that it concerns.
    #[schema(value_type = Option<u64>)]
    pub version: Option<Version>,
    /// How many times it happened. Above 1, the other fields tell of the last time.
    pub count: u64,
    /// One sentence, for people.
    pub text: String,
    /// What else there is to know, which depends on the type.
    #[schema(value_type = Object)]
    pub details: Map<String, Value>,
}
