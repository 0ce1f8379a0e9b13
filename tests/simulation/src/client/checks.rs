//! What must hold for a client, judged from the journal alone. Nothing here may use a deltafan crate.
//!
//! The bounds follow from what the manual promises of the Rust client, and not from the client's own constants.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::facts::{Entry, Fact, Refusal, TokenId};
use crate::checks::{Violation, require};

const SECOND_MS: u64 = 1000;
const MINUTE_MS: u64 = 60 * SECOND_MS;

/// The longest pauses between attempts: after an ordinary fault, after losing the edge id, and after a refused token.
const LONGEST_PAUSE_MS: u64 = 5 * SECOND_MS;
const LONGEST_SUPERSEDED_PAUSE_MS: u64 = 2 * MINUTE_MS;
const LONGEST_REFUSED_PAUSE_MS: u64 = 40 * MINUTE_MS;
/// No attempt begins while a trade is under way, and a trade may take as long as the client bears silence.
const LONGEST_TRADE_MS: u64 = 41 * SECOND_MS;
/// A connection that lasts this long shows that its token is good, so the pauses after refusals start small again.
const STEADY_MS: u64 = 10 * SECOND_MS;
/// Enough to sit out the pause after a lost edge id, notice a silent relay, try every relay with every transport, and
/// make a safety pull.
const RECOVERY_MS: u64 = 5 * MINUTE_MS;
/// The pauses between rounds of all relays double from 0.1 s to 2.5 s at the least, which allows 28 rounds in a minute.
/// The rest is for the connections that follow new tokens and moves.
const MOST_ROUNDS_A_MINUTE: usize = 35;
/// In a minute there are at most eight safety rounds of four requests each, and a dozen searches and renewals.
const MOST_REQUESTS_A_MINUTE: usize = 45;

type Check = fn(&[Entry]) -> Result<(), String>;

const CHECKS: [(&str, Check); 11] = [
    ("a client applies only published versions, and never goes back", applies_only_what_was_published),
    ("a client never stops trying", never_stops_trying),
    ("a client never hammers the relays", never_hammers),
    ("a client whose token is refused tries ever more seldom", refused_tries_grow_rare),
    ("a client never shows a token after its trade or renewal", never_shows_a_replaced_token),
    ("a client never loses a token that it has stored", never_loses_a_token),
    ("a new token in a client's source takes precedence", source_takes_precedence),
    ("a client shows one secret in all its trades", keeps_its_secret),
    ("once faults stop, a client's acks reach the center in time", recovers_in_time),
    ("once faults stop, a client's token never expires", renews_in_time),
    ("once faults stop, a client returns to its best relay and transport", returns_to_the_best_route),
];

pub(crate) fn violations(journal: &[Entry]) -> impl Iterator<Item = Violation> {
    CHECKS
        .iter()
        .filter_map(|(invariant, check)| Some(Violation { invariant, evidence: check(journal).err()? }))
}

fn relay_count(journal: &[Entry]) -> usize {
    match journal[0].fact {
        Fact::Configured { relays, .. } => relays,
        _ => panic!("a journal begins with the configuration"),
    }
}

/// The part of the journal that begins with the calm.
fn calm_part(journal: &[Entry]) -> &[Entry] {
    let start = journal.iter().position(|entry| matches!(entry.fact, Fact::Calm { .. }));
    &journal[start.expect("every run has a calm")..]
}

/// The token that the client shows to a relay with this fact, if it shows one.
fn shown_token(fact: &Fact) -> Option<TokenId> {
    match fact {
        Fact::Connecting { token, .. } | Fact::Requested { token, .. } | Fact::Trading { token, .. } => {
            Some(*token)
        }
        _ => None,
    }
}

fn applies_only_what_was_published(journal: &[Entry]) -> Result<(), String> {
    let mut published = BTreeMap::new();
    let mut applied = BTreeMap::new();
    for Entry { at_ms, fact } in journal {
        match *fact {
            Fact::Published { channel, version } => _ = published.insert(channel, version),
            Fact::Started => applied.clear(),
            Fact::Applied { channel, version } => {
                let before = applied.insert(channel, version);
                require!(
                    Some(&version) <= published.get(&channel) && before <= Some(version),
                    "at {at_ms} ms it applied version {version} of channel {channel} after {before:?}"
                );
            }
            _ => {}
        }
    }
    Ok(())
}

fn never_stops_trying(journal: &[Entry]) -> Result<(), String> {
    // While the client runs without a connection: since when it has done nothing, and for how long it may.
    let mut idle_since_ms = None;
    let mut allowed_ms = LONGEST_PAUSE_MS;
    for Entry { at_ms, fact } in journal {
        if let Some(since_ms) = idle_since_ms {
            require!(
                at_ms - since_ms <= allowed_ms + LONGEST_TRADE_MS,
                "it did nothing from {since_ms} to {at_ms} ms"
            );
        }
        match fact {
            Fact::Started => {
                idle_since_ms = Some(*at_ms);
                allowed_ms = LONGEST_PAUSE_MS;
            }
            Fact::Disconnected => idle_since_ms = Some(*at_ms),
            Fact::Trading { .. } | Fact::SecretNotStored => idle_since_ms = idle_since_ms.map(|_| *at_ms),
            Fact::Crashed => idle_since_ms = None,
            Fact::Connecting { .. } => {
                idle_since_ms = None;
                allowed_ms = LONGEST_PAUSE_MS;
            }
            Fact::Superseded => allowed_ms = LONGEST_SUPERSEDED_PAUSE_MS,
            Fact::TokenRefused(_) => allowed_ms = LONGEST_REFUSED_PAUSE_MS,
            Fact::TokenReceived { .. } | Fact::ReadFromSource(_) => {
                idle_since_ms = idle_since_ms.map(|_| *at_ms);
                allowed_ms = LONGEST_PAUSE_MS;
            }
            _ => {}
        }
    }
    Ok(())
}

fn never_hammers(journal: &[Entry]) -> Result<(), String> {
    let most_attempts = MOST_ROUNDS_A_MINUTE * relay_count(journal);
    limit_per_minute(journal, "attempts to connect", most_attempts, |fact| {
        matches!(fact, Fact::Connecting { .. })
    })?;
    limit_per_minute(journal, "trades", most_attempts, |fact| matches!(fact, Fact::Trading { .. }))?;
    limit_per_minute(journal, "side requests", MOST_REQUESTS_A_MINUTE, |fact| {
        matches!(fact, Fact::Requested { .. })
    })
}

/// Requires that no process has more than `most` of the facts that `counts` picks within any minute.
fn limit_per_minute(
    journal: &[Entry],
    what: &str,
    most: usize,
    counts: fn(&Fact) -> bool,
) -> Result<(), String> {
    let mut recent_ms = VecDeque::new();
    for Entry { at_ms, fact } in journal {
        if matches!(fact, Fact::Started) {
            recent_ms.clear();
        } else if counts(fact) {
            recent_ms.push_back(*at_ms);
            while recent_ms[0] + MINUTE_MS <= *at_ms {
                recent_ms.pop_front();
            }
            require!(recent_ms.len() <= most, "it made over {most} {what} in the minute before {at_ms} ms");
        }
    }
    Ok(())
}

/// Once each relay could have refused the token, the pause after a refusal doubles from half a second at the least.
fn refused_tries_grow_rare(journal: &[Entry]) -> Result<(), String> {
    let relays = relay_count(journal);
    let mut refusals = 0;
    let mut connected_at_ms = None;
    let mut quiet_until_ms = 0;
    for Entry { at_ms, fact } in journal {
        if connected_at_ms.is_some_and(|connected_at_ms| at_ms - connected_at_ms >= STEADY_MS) {
            refusals = 0;
        }
        match fact {
            Fact::Started | Fact::TokenReceived { .. } | Fact::ReadFromSource(_) => {
                refusals = 0;
                quiet_until_ms = 0;
            }
            Fact::Connected => connected_at_ms = Some(*at_ms),
            Fact::Disconnected | Fact::Crashed => connected_at_ms = None,
            // A relay that turns an open connection away may close it before the client has acted on the reason.
            Fact::TokenRefused(_) if connected_at_ms.is_none() => {
                refusals += 1;
                if refusals >= relays {
                    let doublings = (refusals - relays).min(11);
                    quiet_until_ms = at_ms + ((SECOND_MS / 2) << doublings);
                }
            }
            Fact::Connecting { .. } => {
                require!(*at_ms >= quiet_until_ms, "after {refusals} refusals it tried again at {at_ms} ms");
            }
            _ => {}
        }
    }
    Ok(())
}

fn never_shows_a_replaced_token(journal: &[Entry]) -> Result<(), String> {
    let mut replaced = BTreeSet::new();
    let mut may_enrol_again = false;
    for Entry { at_ms, fact } in journal {
        match fact {
            // What a new process must remember is the subject of `never_loses_a_token`.
            Fact::Started => replaced.clear(),
            Fact::TokenReceived { in_place_of, .. } => _ = replaced.insert(*in_place_of),
            Fact::TokenRefused(refusal) => may_enrol_again = *refusal == Refusal::Unauthorized,
            _ => {}
        }
        if let Some(token) = shown_token(fact) {
            let is_excused =
                token.is_for_enrolment && may_enrol_again && matches!(fact, Fact::Trading { .. });
            require!(is_excused || !replaced.contains(&token), "at {at_ms} ms it showed {token:?}");
            may_enrol_again = false;
        }
    }
    Ok(())
}

/// A token that came while the disk worked is stored before it is first shown. So from then on, no process starts with
/// an earlier one of its family.
fn never_loses_a_token(journal: &[Entry]) -> Result<(), String> {
    let mut is_disk_full = false;
    let mut storable = None;
    let mut stored: Option<TokenId> = None;
    let mut has_just_started = false;
    for Entry { at_ms, fact } in journal {
        match fact {
            Fact::DiskFilled => is_disk_full = true,
            Fact::DiskFreed => is_disk_full = false,
            Fact::TokenReceived { token, .. } if !is_disk_full => storable = Some(*token),
            Fact::Started => has_just_started = true,
            _ => {}
        }
        let Some(token) = shown_token(fact) else { continue };
        if let Some(stored) = stored.filter(|stored| has_just_started && stored.family == token.family) {
            require!(
                token.serial >= stored.serial,
                "at {at_ms} ms it started with {token:?}, and had used {stored:?}"
            );
        }
        has_just_started = false;
        if storable == Some(token) {
            stored = storable;
        }
    }
    Ok(())
}

fn source_takes_precedence(journal: &[Entry]) -> Result<(), String> {
    let mut family = 0;
    for Entry { at_ms, fact } in journal {
        if let Fact::ReadFromSource(token) = fact {
            family = token.family;
        } else if let Some(token) = shown_token(fact) {
            require!(
                token.family == family,
                "at {at_ms} ms it showed {token:?}, after reading family {family}"
            );
        }
    }
    Ok(())
}

fn keeps_its_secret(journal: &[Entry]) -> Result<(), String> {
    let mut first_secret = None;
    for Entry { at_ms, fact } in journal {
        if let Fact::Trading { secret, .. } = fact {
            let first = *first_secret.get_or_insert(secret);
            require!(secret == first, "at {at_ms} ms it showed {secret:?}, and earlier {first:?}");
        }
    }
    Ok(())
}

/// The time at which the center had heard of the newest version of every channel, if it ever had.
fn recovered_at_ms(journal: &[Entry]) -> Option<u64> {
    let calm_at_ms = calm_part(journal)[0].at_ms;
    let mut unconfirmed = BTreeMap::new();
    for Entry { at_ms, fact } in journal {
        match *fact {
            Fact::Published { channel, version } => _ = unconfirmed.insert(channel, version),
            Fact::AckCounted { channel, version } if unconfirmed.get(&channel) == Some(&version) => {
                unconfirmed.remove(&channel);
                if unconfirmed.is_empty() && *at_ms > calm_at_ms {
                    return Some(*at_ms);
                }
            }
            _ => {}
        }
    }
    None
}

/// The pauses after a refused token and after a failed trade do not count, since they are meant to be long.
fn recovers_in_time(journal: &[Entry]) -> Result<(), String> {
    let calm_at_ms = calm_part(journal)[0].at_ms;
    let recovered_at_ms = recovered_at_ms(journal).ok_or("the newest versions were never confirmed")?;
    let mut excused_ms = 0;
    let mut paused_at_ms: Option<u64> = None;
    for Entry { at_ms, fact } in journal.iter().take_while(|entry| entry.at_ms <= recovered_at_ms) {
        match fact {
            Fact::TokenRefused(_) | Fact::SuccessorMissed => _ = paused_at_ms.get_or_insert(*at_ms),
            // The trade that follows a refusal at once is part of the same try.
            Fact::Connecting { .. } | Fact::Trading { .. } => {
                if let Some(since_ms) = paused_at_ms.take_if(|since_ms| *since_ms < *at_ms) {
                    let pause_ms = at_ms.saturating_sub(since_ms.max(calm_at_ms));
                    excused_ms += pause_ms.min(LONGEST_REFUSED_PAUSE_MS);
                }
            }
            _ => {}
        }
    }
    let took_ms = recovered_at_ms - calm_at_ms - excused_ms;
    require!(took_ms <= RECOVERY_MS, "it took {took_ms} ms, and {excused_ms} ms more after refusals");
    Ok(())
}

/// A token that the client got in the storm may be about to expire, so only those that came after its recovery count.
fn renews_in_time(journal: &[Entry]) -> Result<(), String> {
    let Some(recovered_at_ms) = recovered_at_ms(journal) else { return Ok(()) };
    let after_recovery = journal.iter().skip_while(|entry| entry.at_ms < recovered_at_ms);
    for Entry { at_ms, fact } in
        after_recovery.skip_while(|entry| !matches!(entry.fact, Fact::TokenReceived { .. }))
    {
        require!(
            !matches!(fact, Fact::TokenRefused(Refusal::Expired)),
            "its token had expired at {at_ms} ms"
        );
    }
    Ok(())
}

fn returns_to_the_best_route(journal: &[Entry]) -> Result<(), String> {
    let Fact::Calm { relay: best_relay, rank: best_rank } = calm_part(journal)[0].fact else {
        unreachable!("the calm begins with its own fact");
    };
    let last_attempt = journal.iter().rev().find(|entry| matches!(entry.fact, Fact::Connecting { .. }));
    let Some(Entry { fact: Fact::Connecting { relay, rank, .. }, .. }) = last_attempt else {
        return Err("it never tried to connect".into());
    };
    require!(
        *relay == best_relay && *rank == best_rank,
        "it ended on relay {relay} with transport {rank}, and not on relay {best_relay} with transport {best_rank}"
    );
    Ok(())
}
