//! What an outside observer could write down about a run, in plain values.

use std::collections::BTreeMap;

pub(crate) type Content = BTreeMap<String, String>;
pub(crate) type Channel = &'static str;
/// An index into the fleet's subscribers. Each follows one channel.
pub(crate) type Edge = usize;

/// Every publish sets this key to a text of its own, so that its values can be told wherever they go.
pub(crate) const MARKER_KEY: &str = "publish";

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub(crate) at_ms: u64,
    pub(crate) fact: Fact,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Write {
    /// Makes the channel hold exactly this.
    Publish {
        content: Content,
        waves: Vec<String>,
    },
    Message {
        body: String,
        expires_soon: bool,
    },
    Cancel {
        number: u64,
    },
    Rollback,
    Delete,
}

/// Whom the center told the relays to send a version that is rolling out.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rule {
    pub(crate) version: u64,
    pub(crate) digest: String,
    pub(crate) labels: Vec<String>,
    pub(crate) regions: Vec<String>,
    pub(crate) max_rank: Option<u64>,
    pub(crate) origin: u64,
}

/// The figures of a status, for the fleet or for one region.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Counts {
    pub(crate) total: u64,
    pub(crate) acked: u64,
    pub(crate) failed: u64,
    pub(crate) pending: u64,
    pub(crate) offline: u64,
    pub(crate) held: u64,
    pub(crate) expected: u64,
    pub(crate) ack_rate: Option<f64>,
}

/// The center's reply to a status call.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Status {
    pub(crate) channel: Channel,
    pub(crate) version: u64,
    pub(crate) counts: Counts,
    pub(crate) regions: Vec<Counts>,
    /// The percentage of acks that the call waited for.
    pub(crate) wait: Option<u64>,
    pub(crate) reached: Option<bool>,
    /// The message that it judges.
    pub(crate) number: Option<u64>,
    /// The length of the journal when the call was made.
    pub(crate) asked_at: usize,
}

/// How an edge is set up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Habits {
    pub(crate) presence: &'static str,
    /// It gives no results, as a client written for release 0.1 does.
    pub(crate) is_stock: bool,
    pub(crate) at_most_once: bool,
    pub(crate) max_attempts: Option<u32>,
    pub(crate) batch: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Fact {
    /// `id` is `None` for an observer.
    Exists {
        edge: Edge,
        id: Option<String>,
        label: String,
        channel: Channel,
        habits: Habits,
    },
    /// A fault, or an outcome that the seeds should reach.
    Happened(&'static str),
    /// Only for people who read a trace.
    Remark(String),

    Submitted {
        write: usize,
        channel: Channel,
        what: Write,
    },
    Answered {
        write: usize,
        version: u64,
        digest: String,
        created: bool,
        number: Option<u64>,
    },
    /// On every try the center said that nothing was changed.
    Refused {
        write: usize,
    },
    Promoted {
        channel: Channel,
    },
    /// It forgets what it had not yet written of its ledger.
    CenterCrashed,
    /// The store was replaced by a backup.
    Restored,
    /// What the center says, at a start and at the end, that its history holds.
    History {
        channel: Channel,
        versions: Vec<(u64, String)>,
        /// The length of the journal when the question was asked.
        asked_at: usize,
    },

    /// The center sent a relay a channel's record.
    Transferred {
        channel: Channel,
        relay: usize,
        stable: Option<String>,
        rule: Option<Rule>,
    },
    /// The center sent a relay anything else.
    Told {
        relay: usize,
        kind: &'static str,
    },
    /// A relay sent a subscriber an update with this marker.
    Sent {
        edge: Edge,
        marker: String,
        region: String,
        linked: bool,
    },

    Holds {
        edge: Edge,
        version: u64,
        content: Content,
    },
    /// The edge forgets what it has received since its last ack.
    Crashed {
        edge: Edge,
    },
    LostDisk {
        edge: Edge,
    },
    Ran {
        edge: Edge,
        number: u64,
        body: String,
    },
    /// It tried the message, or to make up for a gap that begins with it, and failed.
    Failed {
        edge: Edge,
        number: u64,
    },
    Missed {
        edge: Edge,
        count: u64,
        through: u64,
    },
    Acked {
        edge: Edge,
        version: u64,
    },
    Nacked {
        edge: Edge,
        version: u64,
    },
    /// The nack just before was of a version that the edge had acked.
    TookBack {
        edge: Edge,
        version: u64,
    },
    Status(Status),
    /// A row of the center's list of edges.
    Counted {
        edge: Edge,
        /// The version asked about, if that was not simply the newest.
        of: Option<u64>,
        applied: u64,
        state: String,
        reason: Option<String>,
    },
    /// A row of a message's results.
    Reported {
        edge: Edge,
        number: u64,
        outcome: String,
        output: Option<String>,
    },

    /// Faults stopped long ago. The facts just before say where the center stands.
    Settled {
        channel: Channel,
        version: u64,
        digest: String,
        drifted: Vec<Edge>,
    },
    /// From here on nothing breaks, and the center knows that every edge is online.
    Calm,
    /// Some stop reading, another channel takes a slow publish, and `write` is published.
    TrialBegan {
        write: usize,
        unaffected: Vec<Edge>,
        /// Those that hang from the center.
        relays: usize,
        tiers: u64,
        shards: usize,
    },
    TrialEnded,
}

impl Fact {
    pub(crate) fn landmark(&self) -> Option<&'static str> {
        match self {
            Self::Happened(kind) => Some(kind),
            Self::Missed { .. } => Some("missed messages"),
            Self::Reported { outcome, .. } => ["ran", "failed", "expired", "cancelled", "unknown"]
                .into_iter()
                .find(|known| known == outcome),
            Self::TookBack { .. } => Some("acks taken back"),
            Self::Status(Status { reached: Some(true), .. }) => Some("waits reached"),
            Self::Status(Status { reached: Some(false), .. }) => Some("waits not reached"),
            Self::Answered { .. } => Some("answered writes"),
            Self::Holds { .. } => Some("updates taken"),
            _ => None,
        }
    }
}
