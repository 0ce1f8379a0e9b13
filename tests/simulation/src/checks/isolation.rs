//! One publish in a calm fleet, beside an edge and a relay that have stopped reading.

use super::{Run, require};
use crate::facts::{Entry, Fact};

/// A commit, a job and three hops, each at its slowest. What is stuck in the trial stays so for seconds.
const SLOWEST_DELIVERY_MS: u64 = 600;
/// A hop, three jobs and the blocks of a list.
const SLOWEST_TIER_MS: u64 = 300;
/// The ledger is written every two seconds, and the trial lasts less than three.
const SETTLEMENTS_PER_SHARD: usize = 2;

fn trial<'a>(run: &Run<'a>) -> Result<(&'a Entry, &'a [Entry]), String> {
    let began = run.journal.iter().position(|entry| matches!(entry.fact, Fact::TrialBegan { .. }));
    let ended = run.journal.iter().position(|entry| entry.fact == Fact::TrialEnded);
    let (began, ended) = began.zip(ended).ok_or("the trial did not run")?;
    Ok((&run.journal[began], &run.journal[began..ended]))
}

pub(super) fn the_slow_delay_nobody(run: &Run) -> Result<(), String> {
    let (Entry { at_ms: began_ms, fact: Fact::TrialBegan { write, unaffected, tiers, .. } }, during) =
        trial(run)?
    else {
        return Ok(());
    };
    let published = run.publishes().find(|(own, ..)| own == write).map(|(_, content, _)| content);
    for wanted in unaffected {
        let arrival = during.iter().find(|entry| {
            matches!(&entry.fact, Fact::Holds { edge, content, .. } if edge == wanted && Some(content) == published)
        });
        let took_ms = arrival.map(|entry| entry.at_ms - began_ms);
        require!(
            took_ms.is_some_and(|ms| ms <= SLOWEST_DELIVERY_MS + (tiers - 1) * SLOWEST_TIER_MS),
            "edge {wanted} got it after {took_ms:?} ms"
        );
    }
    Ok(())
}

pub(super) fn messages_grow_with_relays(run: &Run) -> Result<(), String> {
    let (Entry { fact: Fact::TrialBegan { write, relays, shards, .. }, .. }, during) = trial(run)? else {
        return Ok(());
    };
    let count = |wanted: &dyn Fn(&Fact) -> bool| during.iter().filter(|entry| wanted(&entry.fact)).count();
    let transfers =
        count(&|fact| matches!(fact, Fact::Transferred { channel, .. } if *channel == run.writes[write].0));
    require!(transfers <= *relays, "{transfers} transfers went to {relays} relays");
    let others = count(&|fact| matches!(fact, Fact::Told { .. }));
    require!(others <= shards * SETTLEMENTS_PER_SHARD, "{others} other messages went to {shards} shards");
    Ok(())
}
