//! The invariants, judged from the journal alone. Nothing here may use a deltafan crate.

mod acks;
mod content;
mod durability;
mod holdings;
mod isolation;
mod messages;
mod rollouts;
mod status;

use std::{collections::BTreeMap, fmt};

use sha2::{Digest, Sha256};

use crate::facts::{Channel, Content, Edge, Entry, Fact, Habits, Write};

type Check = fn(&Run) -> Result<(), String>;

const CHECKS: [(&str, Check); 16] = [
    ("an edge holds a published version, and never goes back", content::edges_hold_what_was_published),
    ("an answered publish survives, and a refused one never happened", durability::answers_are_final),
    ("only an edge's own ack is counted", acks::only_real_acks_count),
    ("once faults stop, all converge and the center knows", acks::all_converge),
    ("no status counts more acks than were given", status::no_status_counts_too_many),
    ("the sums of a status add up", status::sums_add_up),
    ("a wait is reached only when enough edges have acked", status::waits_follow_the_truth),
    ("a wait for everyone waits for every steady edge", status::steady_edges_are_waited_for),
    ("an edge never reads as having applied what it rejected", acks::rejections_are_remembered),
    ("once faults stop, the counts are exact", status::calm_counts_are_exact),
    ("the slow delay nobody else", isolation::the_slow_delay_nobody),
    ("the center's messages grow with relays, not edges", isolation::messages_grow_with_relays),
    ("a value that is rolling out stays inside its waves", rollouts::values_stay_inside_their_waves),
    ("no message is skipped unless reported as missed", messages::none_is_skipped),
    ("no message runs more often than its edge allows", messages::none_runs_too_often),
    ("a message's results say what happened", messages::results_are_true),
];

#[derive(Debug)]
pub(crate) struct Violation {
    invariant: &'static str,
    evidence: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "broke \"{}\": {}", self.invariant, self.evidence)
    }
}

struct Subscriber<'a> {
    id: Option<&'a str>,
    label: &'a str,
    channel: Channel,
    habits: Habits,
}

/// A journal, with the tables that several checks need.
struct Run<'a> {
    journal: &'a [Entry],
    edges: BTreeMap<Edge, Subscriber<'a>>,
    writes: BTreeMap<usize, (Channel, &'a Write)>,
    restores: usize,
}

impl<'a> Run<'a> {
    fn facts(&self) -> impl Iterator<Item = &'a Fact> + use<'a> {
        self.journal.iter().map(|entry| &entry.fact)
    }

    /// The subscribers of `channel` that are edges, not observers.
    fn tracked(&self, channel: Channel) -> impl Iterator<Item = Edge> {
        self.edges
            .iter()
            .filter(move |(_, own)| own.channel == channel && own.id.is_some())
            .map(|(edge, _)| *edge)
    }

    /// Each message that was answered, by number, with whether it expires soon. After a restore, the latest.
    fn messages(&self) -> BTreeMap<u64, (&'a String, bool)> {
        let message = |fact: &'a Fact| match fact {
            Fact::Answered { write, number: Some(number), .. } => match self.writes[write].1 {
                Write::Message { body, expires_soon } => Some((*number, (body, *expires_soon))),
                _ => None,
            },
            _ => None,
        };
        self.facts().filter_map(message).collect()
    }

    /// Whether the center may take the edge's ack of a lost version for one of a new version with that number. An
    /// edge that gives no results then reads as having run that version's message.
    fn may_mistake_acks_of(&self, edge: Edge) -> bool {
        self.restores > 0 && self.edges[&edge].habits.is_stock
    }

    /// Whether someone has tried to cancel the message.
    fn may_be_cancelled(&self, number: u64) -> bool {
        self.writes.values().any(|(_, write)| **write == Write::Cancel { number })
    }

    /// The content of each publish to `channel`, with its write and its waves.
    fn publishes(&self, channel: Channel) -> impl Iterator<Item = (usize, &'a Content, &'a [String])> {
        self.writes.iter().filter_map(move |(write, (own, what))| match what {
            Write::Publish { content, waves } if *own == channel => Some((*write, content, &waves[..])),
            _ => None,
        })
    }
}

pub(crate) fn violations(journal: &[Entry]) -> impl Iterator<Item = Violation> {
    let mut run = Run { journal, edges: BTreeMap::new(), writes: BTreeMap::new(), restores: 0 };
    for fact in run.facts() {
        match fact {
            Fact::Exists { edge, id, label, channel, habits } => {
                run.edges.insert(*edge, Subscriber { id: id.as_deref(), label, channel, habits: *habits });
            }
            Fact::Submitted { write, channel, what } => _ = run.writes.insert(*write, (channel, what)),
            Fact::Restored => run.restores += 1,
            _ => {}
        }
    }
    CHECKS
        .iter()
        .filter_map(move |(invariant, check)| Some(Violation { invariant, evidence: check(&run).err()? }))
}

/// Fails the check with this evidence unless the condition holds.
macro_rules! require {
    ($condition:expr, $($evidence:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($evidence)+));
        }
    };
}
use require;

/// The digest, written again from the protocol's description.
fn digest(content: &Content) -> String {
    let mut leaves: Vec<_> =
        content.iter().map(|(key, value)| [Sha256::digest(key), Sha256::digest(value)].concat()).collect();
    leaves.sort();
    let mut root = Sha256::new();
    for group in leaves.chunk_by(|left, right| left[0] == right[0]) {
        root.update([group[0][0]]);
        root.update(Sha256::digest(group.concat()));
    }
    root.finalize()
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}
