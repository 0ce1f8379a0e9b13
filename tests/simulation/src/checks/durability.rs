//! What the center's answers promise.

use std::collections::BTreeMap;

use super::{Run, digest, require};
use crate::facts::{Channel, Fact, MARKER_KEY, Write};

pub(super) fn answers_are_final(run: &Run) -> Result<(), String> {
    let mut answered = BTreeMap::<Channel, BTreeMap<u64, (&String, usize)>>::new();
    let mut newest_at_submission = BTreeMap::new();
    for (place, fact) in run.facts().enumerate() {
        match fact {
            Fact::Restored => {
                for versions in answered.values_mut() {
                    versions.retain(|_, (_, answered_at)| *answered_at < run.backed_up_at);
                }
                newest_at_submission.clear();
            }
            Fact::Submitted { write, channel, .. } => {
                let newest = answered.get(channel).and_then(|versions| versions.keys().last().copied());
                newest_at_submission.insert(write, newest);
            }
            Fact::Answered { write, version, digest: given, created: true, .. } => {
                let (channel, what) = run.writes[write];
                if let Write::Publish { content, .. } = what {
                    require!(
                        *given == digest(content),
                        "write {write} was answered with another content's digest"
                    );
                }
                let stored = run.lineage.versions.get(&(channel, *version));
                require!(
                    stored.is_some_and(|stored| stored.stored_at < place && stored.digest == given),
                    "write {write} was answered with a version that is not in the store"
                );
                let earlier = newest_at_submission.get(write).copied().flatten();
                require!(
                    Some(*version) > earlier,
                    "write {write} got version {version}, after {earlier:?} was answered"
                );
                let taken = answered.entry(channel).or_default().insert(*version, (given, place));
                require!(taken.is_none(), "version {version} of {channel} was given to two writes");
            }
            Fact::History { channel, versions, asked_at } => {
                let oldest = versions.iter().map(|(version, _)| *version).min().unwrap_or(0);
                let promised = answered.get(channel).into_iter().flat_map(|all| all.range(oldest..));
                for (version, (given, _)) in promised.filter(|(_, (_, place))| place < asked_at) {
                    let kept = versions.iter().any(|(own, digest)| own == version && digest == *given);
                    require!(
                        kept,
                        "version {version} of {channel} was answered, and history has {versions:?}"
                    );
                }
            }
            Fact::Refused { write } => never_seen(run, *write)?,
            _ => {}
        }
    }
    Ok(())
}

fn never_seen(run: &Run, write: usize) -> Result<(), String> {
    let text = match run.writes[&write].1 {
        Write::Publish { content, .. } => &content[MARKER_KEY],
        Write::Messages { bodies, .. } => &bodies[0],
        Write::Cancel { .. } | Write::Rollback { .. } | Write::Delete => return Ok(()),
    };
    let holds_it = |fact: &Fact| matches!(fact, Fact::Holds { content, .. } if content.values().any(|value| value == text));
    require!(!run.facts().any(holds_it), "write {write} was refused, and an edge holds it");
    Ok(())
}
