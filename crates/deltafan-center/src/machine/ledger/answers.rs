//! What each kind of answer does to entries.

use std::ops::RangeInclusive;
use std::sync::Arc;

use deltafan_core::Version;
use deltafan_core::results::{MessageOutcome, Span, Spans};

use super::entries::Entries;
use super::entry::EntryId;
use super::failures::{GAVE_UP, Text};
use super::progress::Progress;
use super::standing::{Cursor, Standing};
use super::target::Target;
use crate::machine::time::Now;

const DOUBTED: &str =
    "the center was restored, so this number may have stood for another message on this edge";

/// What acks and nacks are taken in.
pub(super) struct AnswerTerms<'a> {
    /// The report's mark if the version is rolling out, and else 0.
    pub(super) mark: u64,
    /// On a message channel, pasts hold the outcomes of messages and not those of versions.
    pub(super) of_messages: bool,
    /// The newest few versions that were rolled back.
    pub(super) rolled_back: &'a [Target],
}

pub(super) fn ack(
    entries: &mut Entries,
    ids: &[EntryId],
    version: Version,
    result: &Text,
    terms: &AnswerTerms,
    now: Now,
) {
    let change = |standing: &mut Standing| {
        let before = standing.answers.applied();
        standing.note_sign_of_life();
        if standing.answers.ack(version) && standing.answers.applied() == version {
            // Dropping what is left of an earlier rollout lets the cohorts merge again.
            standing.wave = standing.wave.filter(|(rollout, _)| *rollout >= version);
            standing.ack_mark = terms.mark.max(if before == version { standing.ack_mark } else { 0 });
            if before != version {
                (standing.said_goodbye, standing.arrival) = (false, 0);
            }
        }
    };
    let has_exceptions = entries.has_exceptions(Target { version, is_superseded: true, ..Target::default() });
    // A later ack no longer shows what the edge made of a rolled-back version, so its past must. An ack of
    // a version that its past calls rejected clears that.
    let notes = |before: &Standing| {
        let (applied, mut answers) = (before.answers.applied(), before.answers);
        let is_late = |it: &Target| it.version == version && applied > version;
        let stands = answers.ack(version) && !terms.of_messages;
        let hidden = terms.rolled_back.iter().filter(|it| (applied..version).contains(&it.version));
        let hidden = hidden.filter_map(|it| match it.version {
            own if own == applied => Some((own, Some(MessageOutcome::Ran))),
            own if before.answers.nacks().any(|rejected| rejected == own) || before.gave_up == own => None,
            own => {
                let was_meant = before.wave_of(own).is_some() || !(it.rolling_out || applied.is_zero());
                was_meant.then_some((own, Some(MessageOutcome::Pending)))
            }
        });
        let own = terms.rolled_back.iter().any(is_late).then_some(MessageOutcome::Ran);
        let own = (own.is_some() || (has_exceptions && applied != version)).then_some((version, own));
        hidden.chain(own).filter(|_| stands).collect::<Vec<_>>()
    };
    let notable = entries.shift(ids, change, |progress, before, after| {
        let is_applied = after.answers.applied() == version;
        let is_progress = is_applied && before.answers.applied() != version;
        if is_progress {
            progress.acked_at = now.wall_ms();
            progress.restart_redelivery(now.instant);
        }
        // A repeated ack, as in a pull, need not repeat its result.
        if is_progress || (is_applied && result.is_some()) {
            progress.result.clone_from(result);
        }
        (is_progress && before.ends_in_rejection()) || !notes(before).is_empty()
    });

    let has_recovered = |(id, before): &&(EntryId, Standing)| {
        before.ends_in_rejection() && entries.get(*id).is_some_and(|it| !it.standing.ends_in_rejection())
    };
    let recovered: Vec<_> = notable.iter().filter(has_recovered).map(|(id, _)| *id).collect();
    entries.set_reason(&recovered, &None);
    entries.change_pasts(notable.into_iter().filter(|_| !terms.of_messages), false, |spans, _, before| {
        for (version, outcome) in notes(&before) {
            let was_rejected =
                spans.get(version.get()).is_some_and(|it| it.outcome == MessageOutcome::Failed);
            match outcome {
                None => _ = spans.clear(only(version)),
                // The nack may have been withdrawn by a restart, and is true all the same.
                Some(MessageOutcome::Pending) if was_rejected => {}
                Some(outcome) => spans.set(Span::new(only(version), outcome)),
            }
        }
    });
}

pub(super) fn nack(
    entries: &mut Entries,
    ids: &[EntryId],
    version: Version,
    reason: String,
    terms: &AnswerTerms,
    now: Now,
) {
    let change = |standing: &mut Standing| {
        standing.answers.nack(version);
        standing.note_sign_of_life();
        standing.arrival = 0;
    };
    let rejecting = entries.shift(ids, change, |progress, before, after| {
        take_back(progress, before, after, now);
        after.answers.rejected() == version
    });
    if !terms.of_messages {
        note_failure(entries, ids.iter().map(|id| (*id, version)), &reason);
    }
    entries.set_reason(&rejecting.into_iter().map(|(id, _)| id).collect::<Vec<_>>(), &Some(Arc::new(reason)));
}

/// Takes back the answers to every version above `keep`.
pub(crate) fn withdraw(entries: &mut Entries, ids: &[EntryId], keep: Version, now: Now) {
    let change = |standing: &mut Standing| {
        if standing.answers.applied() > keep {
            standing.ack_mark = 0;
        }
        standing.answers.withdraw_above(keep);
        standing.note_sign_of_life();
        standing.gave_up = standing.gave_up.min(keep);
    };
    entries.shift(ids, change, |progress, before, after| {
        take_back(progress, before, after, now);
        false
    });
}

/// Counts these entries as failed for the version that each `owes` an answer to.
pub(crate) fn give_up(
    entries: &mut Entries,
    ids: &[EntryId],
    owes: impl Fn(&Standing) -> Version,
    of_messages: bool,
) {
    let change = |standing: &mut Standing| (standing.gave_up, standing.arrival) = (owes(standing), 0);
    let failed = entries.shift(ids, change, |progress, _, _| {
        progress.tries = 0;
        !of_messages
    });
    note_failure(entries, failed.into_iter().map(|(id, before)| (id, owes(&before))), GAVE_UP);
}

/// What is known of messages up to a cursor.
pub(super) struct Account<'a> {
    pub(super) cursor: Cursor,
    /// The spans for an edge whose cursor was at this number.
    pub(super) spans_after: &'a dyn Fn(u64) -> Spans,
    /// An edge's word that it ran a message up to this number proves nothing.
    pub(super) doubted: u64,
}

/// Moves cursors on. What an edge first says of a message stands.
pub(super) fn account(entries: &mut Entries, ids: &[EntryId], account: &Account, now: Now) {
    let Account { cursor, spans_after, doubted } = *account;
    let change = |standing: &mut Standing| {
        if cursor.number > standing.cursor.number {
            standing.cursor = Cursor { version: cursor.version.max(standing.cursor.version), ..cursor };
            // Any nack was of a message that is now past.
            standing.answers.withdraw_above(standing.answers.applied());
            (standing.gave_up, standing.arrival) = (Version::ZERO, 0);
        }
    };
    let notable = entries.shift(ids, change, |progress, before, after| {
        if before.cursor != after.cursor {
            progress.restart_redelivery(now.instant);
        }
        let known = before.cursor.number;
        let is_news = |span: &Span| span.last > known || span.output.is_some();
        known < doubted.min(cursor.number) || spans_after(known).iter().any(is_news)
    });
    let known = notable.into_iter().map(|(id, before)| (id, before.cursor.number));
    entries.change_pasts(known, true, |spans, joined, known| {
        let mut heard = spans_after(known);
        if joined <= doubted {
            let said = std::mem::take(&mut heard);
            let numbers = known + 1..=doubted.min(cursor.number);
            heard.set(Span::new(numbers, MessageOutcome::Failed).with_output(Some(DOUBTED)));
            let is_believed = |span: &&Span| span.is_exception() || span.first > doubted;
            said.iter().filter(is_believed).for_each(|span| heard.set(span.clone()));
        }
        spans.merge(known, &heard);
    });
}

fn only(version: Version) -> RangeInclusive<u64> {
    version.get()..=version.get()
}

fn note_failure(entries: &mut Entries, ids: impl Iterator<Item = (EntryId, Version)>, reason: &str) {
    let output = Some(Arc::from(reason)).filter(|_| !reason.is_empty());
    entries.change_pasts(ids, false, |spans, _, version| {
        spans.set(Span { output: output.clone(), ..Span::new(only(version), MessageOutcome::Failed) });
    });
}

/// Follows a nack or a withdrawal.
fn take_back(progress: &mut Progress, before: &Standing, after: &Standing, now: Now) {
    if before != after {
        progress.restart_redelivery(now.instant);
    }
    progress.result.take_if(|_| before.answers.applied() != after.answers.applied());
}

#[cfg(test)]
mod tests {
    use std::time::{Instant, SystemTime};

    use deltafan_api::Counts;
    use deltafan_core::Presence;

    use super::super::entry::Details;
    use super::super::paged::PAGE_ROWS;
    use super::super::standing::Contact;
    use super::*;
    use crate::machine::relays::RelayId;

    const TERMS: AnswerTerms = AnswerTerms { mark: 0, of_messages: false, rolled_back: &[] };

    fn add(entries: &mut Entries, standing: Standing, now: Instant) -> EntryId {
        let (id, (profile, seen_at, reason, past)) = (entries.choose_id(None), Default::default());
        entries.insert(
            id,
            Details { edge: "e".parse().unwrap(), profile, seen_at, reason, past },
            standing,
            now,
        );
        id
    }

    #[test]
    fn counts_and_reasons_equal_a_visit_to_every_entry_and_a_snapshot_never_changes() {
        let now = Now { instant: Instant::now(), wall: SystemTime::UNIX_EPOCH };
        let relays: [RelayId; 3] = ["1", "2", "3"].map(|id| serde_json::from_str(id).unwrap());
        let counted = |entries: &Entries, target| {
            let mut counts = Counts::default();
            entries.matching(|_| true).for_each(|entry| entry.judge(target).count(1, &mut counts));
            counts.summed()
        };
        let (mut random, mut entries) = (fastrand::Rng::with_seed(1), Entries::default());
        for round in 0..300_u32 {
            let target = Target {
                version: random.u32(1..=round / 10 + 1).into(),
                rolling_out: random.bool(),
                ..Target::default()
            };
            let (snapshot, counts_before) = (entries.clone(), entries.counts(target));
            let ids: Vec<_> =
                entries.matching(|_| true).map(|it| it.id).filter(|_| random.u8(..4) == 0).collect();
            let (version, relay) = (target.version, relays[random.usize(..3)]);
            let contact =
                [Contact::Online, Contact::Lost, Contact::Offline { newest: version }][random.usize(..3)];
            let presence = [Presence::Steady, Presence::Intermittent, Presence::Ephemeral][random.usize(..3)];
            match random.u8(..9) {
                0 | 1 => (0..60).for_each(|_| {
                    _ = add(&mut entries, Standing { presence, ..Standing::new(relay, contact) }, now.instant)
                }),
                2 => ack(&mut entries, &ids, version, &None, &TERMS, now),
                3 => nack(&mut entries, &ids, version, format!("no {}", round % 3), &TERMS, now),
                4 => withdraw(&mut entries, &ids, version, now),
                5 => entries.place(&ids, version, 0),
                6 => ids.iter().for_each(|id| entries.set_contact(*id, relay, contact, now)),
                7 => give_up(&mut entries, &ids, |_| version, false),
                _ => ids.iter().take(30).for_each(|id| drop(entries.remove(*id))),
            }
            assert_eq!(entries.counts(target), counted(&entries, target));
            let visited = entries.matching(|it| it.state(target) == deltafan_api::EdgeState::Failed);
            let groups = entries.failures().of(version).filter(|(reason, _)| reason.is_some());
            let mut grouped: Vec<_> =
                groups.flat_map(|(reason, ids)| ids.iter().map(move |id| (id, reason))).collect();
            grouped.sort_unstable();
            assert_eq!(grouped, visited.map(|it| (it.id, it.reason(target))).collect::<Vec<_>>());
            assert_eq!((snapshot.counts(target), counted(&snapshot, target)), (counts_before, counts_before));
        }
        assert!(entries.len() > 2 * PAGE_ROWS);
    }

    #[test]
    fn entries_that_ack_together_share_one_progress_however_they_came() {
        let (start, mut entries) = (Instant::now(), Entries::default());
        let at =
            |ms| Now { instant: start + std::time::Duration::from_millis(ms), wall: SystemTime::UNIX_EPOCH };
        let arrive =
            |ms| add(&mut entries, Standing::new(RelayId::default(), Contact::Online), at(ms).instant);
        let ids: Vec<_> = (0..3000).map(arrive).collect();
        assert_eq!(entries.progress_rows(), 3000);

        ack(&mut entries, &ids[..1000], 1.into(), &None, &TERMS, at(5000));
        ack(&mut entries, &[&ids[1000..], &ids[2000..]].concat(), 1.into(), &None, &TERMS, at(5001));
        assert_eq!(entries.progress_rows(), 2);
        ids.into_iter().for_each(|id| drop(entries.remove(id)));
        assert_eq!((entries.progress_rows(), entries.groups(Version::ZERO).count()), (0, 0));
    }

    #[test]
    fn a_count_for_the_newest_version_visits_nothing_of_what_churn_has_left_behind() {
        let (now, mut entries) = (Instant::now(), Entries::default());
        for version in 1..=500_u32 {
            let standing = Standing::new(RelayId::default(), Contact::Offline { newest: version.into() });
            add(&mut entries, standing, now);
        }
        let counts =
            entries.counts(Target { version: 500.into(), of: deltafan_api::Of::Online, ..Target::default() });
        assert_eq!((counts.offline, counts.expected, entries.groups(500.into()).count()), (500, 1, 2));
    }
}
