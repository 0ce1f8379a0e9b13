//! What an outside observer could write down about a run, in plain values.

use std::collections::BTreeMap;

pub(crate) type Content = BTreeMap<String, String>;
pub(crate) type Channel = &'static str;
/// An index into the fleet's subscribers. Each follows one channel.
pub(crate) type Edge = usize;
pub(crate) type Relay = usize;
/// An index into the journal. It orders facts that have the same time.
pub(crate) type Place = usize;

/// The channel of keys, and that of messages.
pub(crate) const STATE: Channel = "waf";
pub(crate) const MESSAGES: Channel = "purges";

/// Every publish sets this key to a text of its own, so that its values can be told wherever they go.
pub(crate) const MARKER_KEY: &str = "publish";

pub(crate) fn region_of(relay: Relay) -> String {
    format!("r{}", relay % 2)
}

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
        plan: Option<Plan>,
    },
    /// Sends these as one version.
    Messages {
        bodies: Vec<String>,
        ttl_ms: u64,
    },
    Cancel {
        number: u64,
    },
    /// Without `to`, the center picks the version.
    Rollback {
        to: Option<u64>,
    },
    Delete,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Plan {
    pub(crate) waves: Vec<String>,
    pub(crate) gate_percent: usize,
    pub(crate) bake_ms: u64,
}

/// What made a version.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cause {
    Publish,
    /// The messages of `write`, of which the last got the number `last`.
    Messages {
        write: usize,
        last: u64,
    },
    Rollback {
        to: u64,
    },
    /// A recovery, with the content of this version of the fleet's.
    KeptFleet {
        version: u64,
    },
    KeptCenter,
    Deletion,
    /// An expiry, a cancellation or an erasure.
    Upkeep,
}

/// A rollout, as the center's store has it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rollout {
    pub(crate) version: u64,
    pub(crate) stage: Stage,
    /// The waves that it has reached.
    pub(crate) waves: Vec<Wave>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    Running,
    Paused,
    Done,
    RolledBack,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Wave {
    /// Whom it and the waves before it admit.
    pub(crate) rule: Rule,
    /// By its gate, and not because a person promoted it.
    pub(crate) has_passed_gate: bool,
}

/// What a relay's report says of one edge.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum News {
    /// `is_current` if the relay had by then been told of every forget.
    Online {
        is_current: bool,
    },
    /// It has been at the relay, or has sent it an answer, and is not connected there.
    Passing,
    Acked(u64),
    Rejected(u64),
    /// It has gone on without running the messages from `first` to `last`.
    PassedOver {
        first: u64,
        last: u64,
    },
    Goodbye,
    Left,
}

/// Whom the center told the relays to send a version that is rolling out.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rule {
    pub(crate) version: u64,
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
    pub(crate) left: u64,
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
    pub(crate) is_rolled_back: bool,
    /// The one message that the call asked about.
    pub(crate) number: Option<u64>,
    pub(crate) asked_at: Place,
    pub(crate) took_ms: u64,
}

/// How long the center holds a wait that is neither reached nor hopeless.
pub(crate) const WAIT_MS: u64 = 8000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Presence {
    Steady,
    Intermittent,
    Ephemeral,
}

/// How a call to forget an edge ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Forgetting {
    /// Also if the center said that it knew no such edge.
    Done,
    /// The center said that the edge is online.
    Refused,
    Unknown,
}

/// How an edge is set up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Habits {
    pub(crate) presence: Presence,
    /// It gives no results, as a client written for release 0.1 does.
    pub(crate) is_stock: bool,
    pub(crate) at_most_once: bool,
    pub(crate) max_attempts: Option<u32>,
    pub(crate) batch: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Fact {
    /// How long the center remembers an edge that is away, and how many versions its history keeps.
    Retention {
        history_versions: usize,
        forget_after_ms: u64,
        forget_ephemeral_after_ms: u64,
    },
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
    },
    /// On every try the center said that nothing was changed.
    Refused {
        write: usize,
    },
    Promoted {
        channel: Channel,
    },
    /// An admin asks for the channel to be public.
    Opening,
    /// The operator has asked for the backup's settings on the channels that a restore has locked.
    Unlocking,
    /// The center has answered a call to make the channel private.
    Closed {
        asked_at: Place,
        /// The center's time as it was asked, in Unix milliseconds.
        asked_ms: u64,
    },
    ForgetAsked {
        edge: Edge,
    },
    ForgetEnded {
        edge: Edge,
        outcome: Forgetting,
        asked_at: Place,
    },
    /// Another machine has asked for the edge's id.
    Enrolment {
        edge: Edge,
        is_granted: bool,
        asked_at: Place,
    },

    /// The center's store has taken a version.
    Stored {
        channel: Channel,
        version: u64,
        digest: String,
        cause: Cause,
    },
    /// The center's store has taken a step of a rollout.
    RolloutStored(Rollout),
    /// The center has learnt that its store has all of the above for this channel.
    TookEffect {
        channel: Channel,
    },
    /// A report has reached the center.
    Heard {
        edge: Edge,
        relay: Relay,
        news: News,
    },
    /// The center has been told of every edge that the relay has.
    RelayReported {
        relay: Relay,
    },
    /// The center has noticed that the relay's link has ended.
    /// A relay that has the edge has heard from it, and the center can tell that this was after it last lost a relay.
    HeardAfterLosses {
        edge: Edge,
    },
    RelayLost {
        relay: Relay,
    },
    /// The center has told a relay that what it heard before this place is durable.
    Durable {
        before: Place,
    },
    /// The center has learnt how a write of its ledger went.
    LedgerWritten {
        has_failed: bool,
    },
    CenterStarted,
    /// It forgets what it had not yet written of its ledger.
    CenterCrashed,
    ClockJumped {
        by_ms: i64,
    },
    BackedUp,
    /// The store was replaced by the backup. The center is down.
    Restored,
    /// What the center says, at a start and at the end, that its history holds.
    History {
        channel: Channel,
        versions: Vec<(u64, String)>,
        asked_at: Place,
    },

    /// The center sent a relay a channel's record.
    Transferred {
        channel: Channel,
        relay: Relay,
        stable: Option<u64>,
        rule: Option<Rule>,
        is_public: bool,
    },
    /// A relay has changed its mind on whether the channel needs a token.
    RelayChanged {
        relay: Relay,
        is_public: bool,
        /// When the center made those settings, in Unix milliseconds. A lock, or a parent that is cut off, leaves it as it was.
        settings_at: u64,
    },
    /// The center has told a relay that it holds another history, and takes none of its answers.
    Diverged {
        channel: Channel,
    },
    /// The center has decided on a change of the channel, and handed it to the store.
    Committing {
        channel: Channel,
    },
    RelayCrashed {
        relay: Relay,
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

    /// A relay sent a stock client a version that has these messages.
    Offered {
        edge: Edge,
        numbers: Vec<u64>,
        /// How long the relay has had that version, if it is linked.
        age_ms: Option<u64>,
        /// As in `ToldTime`, for the relay's own time.
        ahead_ms: Option<i64>,
    },
    /// An edge's process has started.
    Started {
        edge: Edge,
    },
    /// A relay has taken a subscription or a poll.
    Subscribed {
        edge: Edge,
    },
    SaidGoodbye {
        edge: Edge,
    },
    /// The time that the edge was told is this far ahead of a clock that has never jumped.
    ToldTime {
        edge: Edge,
        ahead_ms: i64,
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
    /// It has begun a message, which may then run or fail.
    Began {
        edge: Edge,
        number: u64,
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
        asked_at: Place,
    },
    /// The counts of a message's results.
    Results {
        number: u64,
        ran: u64,
        /// All other outcomes together.
        not_run: u64,
        left: u64,
        /// The center says that it no longer knows the message's list.
        is_partial: bool,
        asked_at: Place,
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
        /// The channel's subscribers, less those that are gone for good.
        running: Vec<Edge>,
        drifted: Vec<Edge>,
    },
    /// From here on nothing breaks, and the center knows that every edge that runs is online.
    Calm {
        running: Vec<Edge>,
    },
    /// `write` rolls out a version that harms no edge, and nothing breaks.
    GoodRollout {
        write: usize,
    },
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
            Self::ForgetEnded { outcome: Forgetting::Done, .. } => Some("forgotten"),
            Self::ForgetEnded { outcome: Forgetting::Refused, .. } => Some("forget refused"),
            Self::Enrolment { is_granted: true, .. } => Some("enrolled"),
            Self::Enrolment { is_granted: false, .. } => Some("enrolment refused"),
            Self::Answered { .. } => Some("answered writes"),
            Self::Holds { .. } => Some("updates taken"),
            _ => None,
        }
    }
}
