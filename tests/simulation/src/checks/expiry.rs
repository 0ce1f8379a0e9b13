//! A message's time: no edge begins it afterwards, and no wait gives up on it before.

use std::collections::BTreeMap;

use super::{Run, require};
use crate::facts::{Edge, Fact, News, Status, WAIT_MS};

/// For this long, a linked relay may take a version for the center's newest.
const FRESH_MS: u64 = 3000;

/// Messages expire by the center's clock. When that jumps, an edge goes by the time that it was last told.
pub(super) fn none_begins_too_late(run: &Run) -> Result<(), String> {
    let mut center_ahead_ms = 0;
    let mut told_ahead_ms = BTreeMap::<Edge, i64>::new();
    for entry in run.journal {
        match entry.fact {
            Fact::ClockJumped { by_ms } => center_ahead_ms += by_ms,
            Fact::ToldTime { edge, ahead_ms } => _ = told_ahead_ms.insert(edge, ahead_ms),
            Fact::Began { edge, number } if !run.edges[&edge].habits.is_stock => {
                let ahead_ms =
                    told_ahead_ms.get(&edge).map_or(center_ahead_ms, |told| center_ahead_ms.min(*told));
                let late_ms = entry.at_ms as i64 + ahead_ms - latest_expiry_ms(run, number)?;
                require!(
                    late_ms <= 0,
                    "edge {edge} began message {number} {late_ms} ms after it had expired"
                );
            }
            _ => {}
        }
    }
    Ok(())
}

/// A stock client does not read a message's expiry, so a relay that is not hearing of deletions must hold the message back.
pub(super) fn none_is_offered_too_late(run: &Run) -> Result<(), String> {
    // What each edge's present process was sent, with whether some relay knew it to be in time.
    let mut offered = BTreeMap::<(Edge, u64), bool>::new();
    for entry in run.journal {
        match entry.fact {
            Fact::Started { edge } => offered.retain(|(own, _), _| *own != edge),
            Fact::Offered { edge, ref numbers, age_ms, ahead_ms } => {
                for &number in numbers {
                    let expiry_ms = latest_expiry_ms(run, number)?;
                    let is_in_time =
                        ahead_ms.is_some_and(|ahead_ms| entry.at_ms as i64 + ahead_ms <= expiry_ms);
                    *offered.entry((edge, number)).or_default() |=
                        is_in_time || age_ms.is_some_and(|ms| ms <= FRESH_MS);
                }
            }
            Fact::Began { edge, number } => {
                require!(
                    offered.get(&(edge, number)) != Some(&false),
                    "edge {edge} got message {number} from a relay that could not tell that it was still in time"
                );
            }
            _ => {}
        }
    }
    Ok(())
}

/// The center read its clock at some moment between the call and the commit.
fn latest_expiry_ms(run: &Run, number: u64) -> Result<i64, String> {
    let message = run.lineage.messages.get(&number).ok_or(format!("nobody sent message {number}"))?;
    let stored_at = run.lineage.versions[&(message.channel, message.version)].stored_at;
    let mut ahead_ms = 0;
    let mut most_ahead_ms = 0;
    for &(place, by_ms) in run.clock_jumps.iter().filter(|(place, _)| *place < stored_at) {
        ahead_ms += by_ms;
        let is_during_the_call = place > run.submitted_at[&message.write];
        most_ahead_ms = if is_during_the_call { most_ahead_ms.max(ahead_ms) } else { ahead_ms };
    }
    Ok((run.journal[stored_at].at_ms + message.ttl_ms) as i64 + most_ahead_ms)
}

pub(super) fn waits_give_up_only_on_their_own_messages(run: &Run) -> Result<(), String> {
    let mut passed_over = Vec::new();
    run.replay(|lists, place, fact| {
        match fact {
            Fact::Heard { news: News::PassedOver { first, last }, .. } => passed_over.push(*first..=*last),
            Fact::Status(status @ Status { wait: Some(_), reached: Some(false), .. })
                if status.took_ms < WAIT_MS =>
            {
                let Status { channel, version, .. } = *status;
                let batch = run.lineage.versions.get(&(channel, version)).and_then(|made| made.sent.clone());
                let Some(mut numbers) = status.number.map(|number| number..=number).or(batch) else {
                    return Ok(());
                };
                let is_hopeless = numbers.any(|number| {
                    run.may_have_expired(number, place)
                        || run.may_be_cancelled(number)
                        || run.is_missing_from(lists.newest_stored(channel), number)
                        || run.tracked(channel).any(|edge| run.cannot_tell_of(edge, number, place))
                        || passed_over.iter().any(|numbers| numbers.contains(&number))
                });
                require!(is_hopeless, "every edge could still run the messages of {status:?}");
            }
            _ => {}
        }
        Ok(())
    })
}
