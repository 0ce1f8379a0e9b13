//! What became of a message on each edge.

use deltafan_core::results::MessageOutcome;
use deltafan_core::{ChannelName, EdgeId, Labels};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{List, schema};

/// How many edges have each outcome for one message.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct MessageCounts {
    /// It ran.
    pub ran: u64,
    /// It failed, for good or so far.
    pub failed: u64,
    /// It was gone before its turn came.
    pub expired: u64,
    /// It was cancelled before it had run.
    pub cancelled: u64,
    /// It was begun, and its end never seen.
    pub unknown: u64,
    /// It has yet to run.
    pub pending: u64,
}

impl MessageCounts {
    /// The count of `outcome`.
    pub fn of_mut(&mut self, outcome: MessageOutcome) -> &mut u64 {
        match outcome {
            MessageOutcome::Ran => &mut self.ran,
            MessageOutcome::Failed => &mut self.failed,
            MessageOutcome::Expired => &mut self.expired,
            MessageOutcome::Cancelled => &mut self.cancelled,
            MessageOutcome::Unknown => &mut self.unknown,
            MessageOutcome::Pending => &mut self.pending,
        }
    }
}

/// The query of `GET /v1/channels/{channel}/messages/{number}/results`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ResultsQuery {
    /// Lists only the edges with this outcome. All are counted.
    #[param(value_type = Option<schema::MessageOutcome>, inline)]
    pub outcome: Option<MessageOutcome>,
    /// Only edges that have all these labels: `NAME=VALUE`, joined by commas.
    #[serde(default)]
    #[param(value_type = Option<String>)]
    pub label: List<Labels>,
    /// Only these edge ids, joined by commas.
    #[serde(default)]
    #[param(value_type = Option<String>)]
    pub edge: List<EdgeId>,
    /// Rows in the page: 100 by default, at most 10,000.
    #[param(value_type = Option<u64>, maximum = 4294967295_u64)]
    pub limit: Option<u32>,
    /// The `next` of the page before.
    #[param(value_type = Option<String>)]
    pub after: Option<EdgeId>,
}

/// The response to `GET /v1/channels/{channel}/messages/{number}/results`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct MessageResults {
    /// The channel.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// The message's number.
    pub number: u64,
    /// The edges of all pages.
    #[serde(flatten)]
    pub counts: MessageCounts,
    /// Edges that were to run it and have left, as by a goodbye or by being forgotten. Their results went with them.
    #[serde(default)]
    pub left: u64,
    /// True if the center cannot tell which of the edges that are gone had to run it, because the message is old or a
    /// restore has lost its version. The counts are then only of the edges that it still has.
    #[serde(default)]
    pub partial: bool,
    /// One page, by id.
    pub edges: Vec<EdgeResult>,
    /// The `after` of the next page, if there is one.
    #[schema(value_type = Option<String>)]
    pub next: Option<EdgeId>,
}

/// What became of a message on one edge.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EdgeResult {
    /// The edge's id.
    #[schema(value_type = schema::Name)]
    pub edge: EdgeId,
    /// How the message ended there, if it has.
    #[schema(value_type = schema::MessageOutcome)]
    pub outcome: MessageOutcome,
    /// What it printed, or why it failed, if the center still has that.
    pub output: Option<String>,
}
