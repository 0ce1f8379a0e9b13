//! What a restart and a restore must not do.

use std::collections::{BTreeMap, BTreeSet};

use super::{Run, require};
use crate::facts::{Cause, Fact, Place, Relay, STATE, Status, Write};

/// How long a center that has started waits for its relays.
const RETURN_MS: u64 = 15_000;

pub(super) fn no_number_is_used_twice(run: &Run) -> Result<(), String> {
    let mut versions = BTreeSet::new();
    let mut numbers = BTreeSet::new();
    for fact in run.facts() {
        let Fact::Stored { channel, version, cause, .. } = fact else { continue };
        require!(versions.insert((channel, version)), "{channel} has a second version {version}");
        if let Cause::Messages { write, last } = cause
            && let Write::Messages { bodies, .. } = run.writes[write].1
        {
            for number in last + 1 - bodies.len() as u64..=*last {
                require!(numbers.insert(number), "{channel} has a second message {number}");
            }
        }
    }
    Ok(())
}

pub(super) fn no_channel_is_opened(run: &Run) -> Result<(), String> {
    let channel = STATE;
    let mut last_opening = None;
    let mut private_since: Option<Place> = None;
    // The relays that have stopped serving the channel without a token since then.
    let mut closed_relays = BTreeSet::new();
    // True from a restore until one of those relays has told the center so.
    let mut center_cannot_know = false;
    // When the operator closed it, since the last opening or restore. Settings from before that are not this decision.
    let mut closed_ms: Option<u64> = None;
    for (place, fact) in run.facts().enumerate() {
        match fact {
            Fact::Restored => {
                center_cannot_know = true;
                closed_ms = None;
            }
            Fact::RelayReported { relay } if closed_relays.contains(relay) => center_cannot_know = false,
            Fact::Unlocking if !center_cannot_know => {}
            Fact::Opening | Fact::Unlocking => {
                last_opening = Some(place);
                private_since = None;
                closed_ms = None;
                closed_relays.clear();
            }
            Fact::Closed { asked_at, asked_ms } if last_opening < Some(*asked_at) => {
                private_since.get_or_insert(place);
                closed_ms.get_or_insert(*asked_ms);
            }
            Fact::RelayCrashed { relay } => _ = closed_relays.remove(relay),
            Fact::RelayChanged { relay, is_public: false, settings_at }
                if closed_ms.is_some_and(|ms| ms <= *settings_at) =>
            {
                closed_relays.insert(relay);
            }
            Fact::RelayChanged { relay, is_public: true, .. } => {
                require!(!closed_relays.contains(relay), "relay {relay} has opened {channel} again");
            }
            Fact::Transferred { channel: own, stable: Some(stable), is_public: true, .. }
                if *own == channel =>
            {
                let Some(since) = private_since else { continue };
                let secret = run.lineage.later(channel, 0, place).find(|(version, made)| {
                    made.cause == Cause::Publish
                        && made.stored_at > since
                        && run.lineage.includes(channel, *stable, *version)
                        && !is_restored_between(run, since, made.stored_at)
                });
                let secret = secret.map(|(version, _)| version);
                require!(
                    secret.is_none(),
                    "version {secret:?} was private, and is public in version {stable}"
                );
            }
            _ => {}
        }
    }
    Ok(())
}

fn is_restored_between(run: &Run, from: Place, until: Place) -> bool {
    run.journal[from..until].iter().any(|entry| entry.fact == Fact::Restored)
}

/// Relays may have edges that the store lacks. After a restore, there may also be relays that it lacks.
pub(super) fn waits_give_relays_their_turn(run: &Run) -> Result<(), String> {
    let all_relays = run.facts().filter_map(|fact| match fact {
        Fact::RelayReported { relay } => Some(*relay),
        _ => None,
    });
    let all_relays: BTreeSet<Relay> = all_relays.collect();
    let mut reported_at = BTreeMap::<Relay, Place>::new();
    let mut awaited = BTreeSet::new();
    let mut started_ms: Option<u64> = None;
    run.replay(|lists, place, fact| {
        let now_ms = run.journal[place].at_ms;
        if started_ms.is_some_and(|started_ms| now_ms >= started_ms + RETURN_MS) {
            awaited.clear();
        }
        match fact {
            Fact::RelayReported { relay } => {
                reported_at.insert(*relay, place);
                awaited.remove(relay);
            }
            Fact::RelayLost { relay } => {
                reported_at.remove(relay);
                awaited.remove(relay);
            }
            Fact::CenterStarted => started_ms = Some(now_ms),
            Fact::CenterCrashed => {
                started_ms = None;
                let linked = std::mem::take(&mut reported_at).into_iter();
                awaited.extend(linked.filter(|(_, at)| *at < lists.durable()).map(|(relay, _)| relay));
            }
            Fact::Restored => awaited.clone_from(&all_relays),
            Fact::Status(status @ Status { reached: Some(true), .. }) => {
                require!(awaited.is_empty(), "the relays {awaited:?} have yet to report: {status:?}");
            }
            _ => {}
        }
        Ok(())
    })
}
