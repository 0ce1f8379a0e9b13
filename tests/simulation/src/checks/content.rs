//! What edges hold.

use super::{Run, digest, holdings::Holdings, require};
use crate::facts::{Content, Edge, Fact, MESSAGES};

pub(super) fn edges_hold_what_was_published(run: &Run) -> Result<(), String> {
    let mut holdings = Holdings::default();
    for (place, fact) in run.facts().enumerate() {
        if let Fact::Holds { edge, version, content } = fact {
            if let Some((before, old)) = holdings.of(*edge) {
                require!(*version >= before, "edge {edge} went from version {before} to {version}");
                require!(*version > before || old == content, "edge {edge} had version {version} replaced");
            }
            let stored = run.lineage.versions.get(&(run.edges[edge].channel, *version));
            require!(
                stored.is_some_and(|stored| stored.stored_at < place && stored.digest == digest(content)),
                "edge {edge} holds a version {version} that the center has not stored"
            );
            require!(
                is_explained(run, *edge, *version, content),
                "edge {edge} holds {content:?} as version {version}, which nobody published"
            );
        }
        holdings.follow(fact);
    }
    Ok(())
}

/// Whether callers have asked for all that the content has.
fn is_explained(run: &Run, edge: Edge, version: u64, content: &Content) -> bool {
    let channel = run.edges[&edge].channel;
    if content.is_empty() {
        return run.lineage.is_empty(channel, version);
    }
    if channel != MESSAGES {
        return run.publishes().any(|(_, published, _)| published == content);
    }
    let is_part_of_a_message = |key: &str, value: &str| {
        let (kind, digits) = key.split_once('/').unwrap_or(("body", key));
        let Ok(number) = digits.parse() else { return false };
        match kind {
            "body" => run.lineage.messages.get(&number).is_some_and(|message| message.body == value),
            "cancelled" => run.may_be_cancelled(number),
            "expires" => content.keys().any(|key| key.trim_start_matches("cancelled/").starts_with(digits)),
            _ => false,
        }
    };
    let has_its_expiry = |key: &String| {
        let Some((tens, last_digit)) = key.split_at_checked(15).filter(|_| key.parse::<u64>().is_ok()) else {
            return true;
        };
        let mut times =
            content.get(&format!("expires/{tens}")).into_iter().flat_map(|times| times.split(','));
        last_digit.parse().ok().and_then(|place| times.nth(place)).is_some_and(|time| !time.is_empty())
    };
    content.contains_key("last")
        && content.keys().all(has_its_expiry)
        && content
            .iter()
            .all(|(key, value)| key == "last" || key == "skipped" || is_part_of_a_message(key, value))
}
