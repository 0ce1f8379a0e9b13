//! The invariants, judged from the journal alone. Nothing here may use a deltafan crate.

mod acks;
mod content;
mod counting;
mod durability;
mod expiry;
mod gates;
mod holdings;
mod identity;
mod isolation;
mod lineage;
mod lists;
mod messages;
mod restores;
mod rollouts;
mod run;
mod status;

use sha2::{Digest, Sha256};

use self::run::{Run, Subscriber};
use crate::facts::{Content, Entry};

type Check = fn(&Run) -> Result<(), String>;

const CHECKS: [(&str, Check); 27] = [
    ("no number is used twice", restores::no_number_is_used_twice),
    ("an edge holds a published version, and never goes back", content::edges_hold_what_was_published),
    ("an answered publish survives, and a refused one never happened", durability::answers_are_final),
    ("only an edge's own ack is counted", acks::only_real_acks_count),
    ("an edge counts only for what it has applied or run", counting::only_confirmations_count),
    ("an edge stays on the list until it confirms or leaves", counting::nobody_drops_off_a_list),
    ("a wait is reached only by its share of the list", counting::waits_need_their_share_of_the_list),
    ("a version that was undone reads as rolled back", counting::undone_versions_read_as_rolled_back),
    ("no wait passes before the relays have had their turn", restores::waits_give_relays_their_turn),
    ("the sums of a status add up", status::sums_add_up),
    (
        "a wave passes only when enough of its list have confirmed twice",
        gates::waves_pass_only_by_their_gates,
    ),
    ("a wave is sized by all edges, awake or not", gates::waves_count_sleeping_edges),
    ("a value that is rolling out stays inside its waves", rollouts::values_stay_inside_their_waves),
    ("no message begins after its expiry", expiry::none_begins_too_late),
    ("no relay gives a stock client an expired message", expiry::none_is_offered_too_late),
    ("a wait gives up only on its own messages", expiry::waits_give_up_only_on_their_own_messages),
    ("no message is skipped unless reported as missed", messages::none_is_skipped),
    ("no message runs more often than its edge allows", messages::none_runs_too_often),
    ("a message's results say what happened", messages::results_are_true),
    ("one forget holds, and frees the id", identity::one_forget_holds),
    ("an id that is held is not enrolled again", identity::held_ids_are_not_enrolled),
    ("a restore opens no channel", restores::no_channel_is_opened),
    ("once faults stop, all converge and the center knows", acks::all_converge),
    ("once faults stop, the counts are exact and waits are reached", status::calm_counts_are_exact),
    ("once faults stop, a good rollout finishes", gates::good_rollouts_finish),
    ("the slow delay nobody else", isolation::the_slow_delay_nobody),
    ("the center's messages grow with relays, not edges", isolation::messages_grow_with_relays),
];

#[derive(Debug)]
pub(crate) struct Violation {
    pub(crate) invariant: &'static str,
    pub(crate) evidence: String,
}

pub(crate) fn violations(journal: &[Entry]) -> impl Iterator<Item = Violation> {
    let run = Run::of(journal);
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
pub(crate) use require;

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
