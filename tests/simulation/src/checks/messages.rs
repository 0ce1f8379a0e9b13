//! Every edge runs every message.

use std::collections::BTreeMap;

use super::{Run, require};
use crate::facts::{Fact, Write};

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
    let (mut cursors, mut newest) = (BTreeMap::<_, u64>::new(), BTreeMap::new());
    for fact in run.facts() {
        match fact {
            Fact::LostDisk { edge } => _ = cursors.remove(edge),
            Fact::Holds { edge, version, content } => {
                let last = content.get("last").and_then(|last| last.parse::<u64>().ok());
                newest.insert((edge, version), last.unwrap_or(0));
            }
            Fact::Ran { edge, number, body } => {
                let cursor = cursors.insert(edge, *number).unwrap_or(0);
                require!(*number == cursor + 1, "edge {edge} ran message {number} after {cursor}");
                let own = sent.get(number).is_some_and(|(sent, _)| *sent == body);
                require!(own || !one_history, "edge {edge} ran {body:?} as message {number}");
            }
            Fact::Missed { edge, count } => {
                let cursor = cursors.entry(edge).or_default();
                let alive =
                    sent.range(*cursor + 1..=*cursor + count).find(|(_, (_, expires_soon))| !expires_soon);
                require!(
                    alive.is_none() || !one_history,
                    "edge {edge} missed {alive:?}, which has not expired"
                );
                *cursor += count;
            }
            Fact::Acked { edge, version } => {
                let (cursor, last) =
                    (cursors.get(edge).unwrap_or(&0), newest.get(&(edge, version)).unwrap_or(&0));
                require!(cursor >= last, "edge {edge} acked message {last}, having run only {cursor}");
            }
            _ => {}
        }
    }
    Ok(())
}
