//! Describes how edges stand, and why some failed.

use deltafan_api::{Counts, MessageCounts, Reason, Status};
use deltafan_core::EdgeId;
use indicatif::HumanCount;

use crate::terminal::text::{count, indented, percent};

/// The words for edges that are no longer counted. A bare "3 left" would read as "3 remaining".
pub(super) const LEFT: &str = "left the list";

/// The counts in one line, such as `98 of 100 edges acked (98.0%), 2 failed`.
pub(super) fn summary(counts: &Counts) -> String {
    let acked = match counts.expected {
        0 => "no edge is expected to ack".to_owned(),
        expected => {
            format!(
                "{} of {} acked ({})",
                HumanCount(counts.acked),
                count(expected, "edge"),
                percent(counts.ack_rate)
            )
        }
    };
    let received = match counts.received {
        0 => String::new(),
        edges => format!("; {} of the acks show only that it was received", HumanCount(edges)),
    };
    acked + &unacked(counts) + &received
}

/// The summary of a status, with the outcomes of its message.
pub(super) fn summary_of(status: &Status) -> String {
    summary(&status.counts) + &of_its_message(status)
}

/// What became of the version's message, such as `; message 7: 98 ran, 2 expired`. Empty if it has none.
pub(super) fn of_its_message(status: &Status) -> String {
    let Some((number, counts)) = status.number.zip(status.outcomes) else { return String::new() };
    let unrun = counts.failed + counts.expired + counts.cancelled + counts.unknown;
    // An edge that counts as failed, with this message still pending, must be stuck on an earlier one.
    let held_up = match status.counts.failed.saturating_sub(unrun).min(counts.pending) {
        0 => String::new(),
        edges => format!(" ({} stuck on an earlier message)", HumanCount(edges)),
    };
    format!("; message {number}: {}{held_up}", outcomes(&counts))
}

/// A message's outcomes, such as `98 ran, 2 expired`.
pub(super) fn outcomes(counts: &MessageCounts) -> String {
    let MessageCounts { ran, failed, expired, cancelled, unknown, pending } = *counts;
    let others = [
        (failed, "failed"),
        (expired, "expired"),
        (cancelled, "cancelled"),
        (unknown, "unknown"),
        (pending, "pending"),
    ];
    format!("{} ran{}", HumanCount(ran), those_with_edges(&others))
}

/// The edges that have not acked, and those that are no longer counted, such as `, 2 failed, 5 offline`.
pub(super) fn unacked(counts: &Counts) -> String {
    let Counts { failed, pending, offline, held, left, .. } = *counts;
    those_with_edges(&[
        (failed, "failed"),
        (pending, "pending"),
        (offline, "offline"),
        (held, "held"),
        (left, LEFT),
    ])
}

/// The ack rate, such as `98.0%` or `98.0%, 3 left the list`.
pub(super) fn rate(counts: &Counts) -> String {
    percent(counts.ack_rate) + &those_that_left(counts.left)
}

/// A clause such as `, 3 left the list`. Empty if no edge has left.
pub(super) fn those_that_left(edges: u64) -> String {
    those_with_edges(&[(edges, LEFT)])
}

/// A clause such as `, 2 failed` for each pair of number and word whose number is not zero.
pub(super) fn those_with_edges(counts: &[(u64, &str)]) -> String {
    counts
        .iter()
        .filter(|(edges, _)| *edges > 0)
        .map(|(edges, word)| format!(", {} {word}", HumanCount(*edges)))
        .collect()
}

/// A few edges out of `total`, such as `a, b, …`.
pub(super) fn examples(edges: &[EdgeId], total: u64) -> String {
    let more = (total > edges.len() as u64).then_some("…");
    edges.iter().map(EdgeId::as_str).chain(more).collect::<Vec<_>>().join(", ")
}

/// One paragraph for each reason, each starting on a new line.
pub(super) fn paragraphs(reasons: &[Reason]) -> String {
    let paragraph = |group: &Reason| {
        let edges = count(group.count, "edge");
        let examples = examples(&group.examples, group.count);
        let reason = if group.reason.trim().is_empty() { "(no reason given)" } else { &group.reason };
        format!("\n  {edges} failed ({examples}):\n{}", indented(reason, "    "))
    };
    reasons.iter().map(paragraph).collect()
}
