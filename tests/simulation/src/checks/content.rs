//! What edges hold.

use std::collections::{BTreeMap, BTreeSet};

use super::{Run, digest, holdings::Holdings, require};
use crate::facts::{Fact, Write};

pub(super) fn edges_hold_what_was_published(run: &Run) -> Result<(), String> {
    let mut holdings = Holdings::default();
    let mut digests = BTreeMap::<_, BTreeSet<String>>::new();
    for fact in run.facts() {
        let held = if let Fact::Holds { edge, .. } = fact { holdings.of(*edge) } else { None };
        holdings.follow(fact);
        let (channel, version, digest) = match fact {
            Fact::Answered { write, version, digest, .. } => (run.writes[write].0, version, digest.clone()),
            Fact::Holds { edge, version, content } => {
                if let Some((before, old)) = held {
                    require!(*version >= before, "edge {edge} went from version {before} to {version}");
                    require!(
                        *version > before || old == content,
                        "edge {edge} had version {version} replaced"
                    );
                }
                let channel = run.edges[edge].channel;
                let writes = || run.writes.values().filter(|(own, _)| *own == channel).map(|(_, what)| what);
                let was_sent = |value: &String| {
                    writes().any(|what| matches!(what, Write::Message { body, .. } if body == value))
                };
                let is_cancelled = |key: &str| {
                    let number = key.strip_prefix("cancelled/").and_then(|number| number.parse().ok());
                    number.is_some_and(|number| run.may_be_cancelled(number))
                };
                let is_expiry = |key: &str| {
                    key.strip_prefix("expires/").is_some_and(|message| {
                        content.contains_key(message) || content.contains_key(&format!("cancelled/{message}"))
                    })
                };
                let explained = run.publishes(channel).any(|(_, published, _)| published == content)
                    || (content.contains_key("last")
                        && content.iter().all(|(key, value)| {
                            key == "last"
                                || key == "skipped"
                                || is_cancelled(key)
                                || is_expiry(key)
                                || was_sent(value)
                        }))
                    || (content.is_empty()
                        && (run.restores > 0 || writes().any(|what| **what == Write::Delete)));
                require!(
                    explained,
                    "edge {edge} holds {content:?} as version {version}, which nobody published"
                );
                (channel, version, digest(content))
            }
            _ => continue,
        };
        // Each restore starts another history, which may use the same numbers.
        let seen = digests.entry((channel, version)).or_default();
        seen.insert(digest);
        require!(seen.len() <= run.restores + 1, "version {version} of {channel} has the digests {seen:?}");
    }
    Ok(())
}
