//! Every edge runs every message.

use std::collections::BTreeMap;

use super::{Run, require};
use crate::facts::{Fact, Write};

#[derive(Default)]
struct Cursor {
    /// The number of the last message that the edge ran or missed.
    done: u64,
    /// Where its last step began. A crash may come before that step is stored.
    before: u64,
    has_crashed: bool,
}

impl Cursor {
    /// Returns whether the edge may go on from `from`. After a restore it may go back, but never skip.
    fn step(&mut self, from: u64, through: u64, one_history: bool) -> bool {
        let is_in_turn = from == self.done
            || (self.has_crashed && from == self.before)
            || (!one_history && from < self.done);
        *self = Self { done: through, before: from, has_crashed: false };
        is_in_turn
    }
}

pub(super) fn none_is_skipped(run: &Run) -> Result<(), String> {
    // After a restore one number may stand for two messages, and a recovery jumps over many.
    let one_history = run.restores == 0;
    let mut sent = BTreeMap::new();
    for fact in run.facts() {
        if let Fact::Answered { write, number: Some(number), .. } = fact
            && let Write::Message { body, expires_soon } = run.writes[write].1
        {
            let taken = sent.insert(*number, (body, *expires_soon));
            require!(taken.is_none() || !one_history, "two messages have the number {number}");
        }
    }
    let (mut cursors, mut newest) = (BTreeMap::<_, Cursor>::new(), BTreeMap::new());
    for fact in run.facts() {
        match fact {
            Fact::LostDisk { edge } => _ = cursors.remove(edge),
            Fact::Crashed { edge } => cursors.entry(edge).or_default().has_crashed = true,
            Fact::Holds { edge, version, content } => {
                let last = content.get("last").and_then(|last| last.parse::<u64>().ok());
                newest.insert((edge, version), last.unwrap_or(0));
            }
            Fact::Ran { edge, number, body } => {
                let cursor = cursors.entry(edge).or_default();
                require!(
                    cursor.step(number - 1, *number, one_history),
                    "edge {edge} ran message {number} out of turn"
                );
                let own = sent.get(number).is_some_and(|(sent, _)| *sent == body);
                require!(own || !one_history, "edge {edge} ran {body:?} as message {number}");
            }
            Fact::Missed { edge, count, through } => {
                let (cursor, from) = (cursors.entry(edge).or_default(), through.saturating_sub(*count));
                require!(
                    cursor.step(from, *through, one_history),
                    "edge {edge} missed {count} up to {through} out of turn"
                );
                let alive = sent.range(from + 1..=*through).find(|(_, (_, expires_soon))| !expires_soon);
                require!(
                    alive.is_none() || !one_history,
                    "edge {edge} missed {alive:?}, which has not expired"
                );
            }
            Fact::Acked { edge, version } => {
                let (cursor, last) = (
                    cursors.get(edge).map_or(0, |cursor| cursor.done),
                    *newest.get(&(edge, version)).unwrap_or(&0),
                );
                require!(cursor >= last, "edge {edge} acked message {last}, having run only {cursor}");
            }
            _ => {}
        }
    }
    Ok(())
}
