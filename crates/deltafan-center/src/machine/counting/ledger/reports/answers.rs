//! What each kind of answer does to entries.

use std::sync::Arc;

use deltafan_core::Version;
use deltafan_core::results::{Span, Spans};

use crate::machine::counting::ledger::channel_log::UndoneVersions;
use crate::machine::counting::ledger::entries::Entries;
use crate::machine::counting::ledger::entries::exceptions::{Numbers, Verdict, fill_in};
use crate::machine::counting::ledger::entries::failures::{GAVE_UP, Text};
use crate::machine::counting::ledger::entries::progress::Progress;
use crate::machine::counting::ledger::entries::shift::Shifted;
use crate::machine::counting::ledger::entry::EntryId;
use crate::machine::counting::ledger::judging::target::Target;
use crate::machine::counting::ledger::standing::{Cursor, Standing};
use crate::machine::running::time::Now;

/// What an ack needs to know of its channel and its report.
pub(crate) struct AckContext<'a> {
    /// The report's mark if the version is rolling out, and else 0.
    pub(crate) mark: u64,
    /// What the channel's exceptions are about. On a message channel they hold no verdicts on versions.
    pub(crate) numbers: Numbers,
    pub(crate) undone: &'a [UndoneVersions],
}

/// Notes that these entries have applied `version`. Returns those that have also rejected that same version,
/// since the nack outweighs the ack.
pub(crate) fn ack(
    entries: &mut Entries,
    ids: &[EntryId],
    version: Version,
    result: &Text,
    context: &AckContext,
    now: Now,
) -> Vec<EntryId> {
    let change = |standing: &mut Standing| {
        let is_repeat = standing.answers.applied() == version;
        standing.note_sign_of_life();
        if standing.answers.ack(version) && standing.answers.applied() == version {
            // These two no longer matter after an ack. Clearing them lets the entry share a cohort with more
            // others.
            standing.place = standing.place.filter(|place| place.version >= version);
            standing.listed_from = Version::ZERO;
            standing.repeat_mark = if is_repeat { standing.repeat_mark.max(context.mark) } else { 0 };
        }
    };
    let has_verdicts = entries.has_exceptions(Target { version, is_superseded: true, ..Target::default() });
    let newest_rollback = context.undone.iter().map(|undone| undone.by).filter(|by| *by <= version).max();
    let undone_by = context.undone.iter().find(|it| (it.first..=it.last).contains(&version)).map(|it| it.by);
    let is_after_its_rollback =
        |before: &Standing| undone_by.is_some_and(|by| by <= before.answers.applied());
    // Exceptions change if the ack passes a rollback, if it is of a version whose rollback the edge has
    // already acked, or if it may replace an earlier verdict on this version.
    let changes_exceptions = |before: &Standing| {
        let applied = before.answers.applied();
        let is_news = Some(applied.max(before.listed_from)) < newest_rollback
            || is_after_its_rollback(before)
            || (has_verdicts && applied != version);
        let mut answers = before.answers;
        is_news && context.numbers == Numbers::Versions && answers.ack(version)
    };
    let is_outweighed = |before: &Standing| before.answers.rejected() == version;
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
        (is_progress && before.ends_in_rejection()) || changes_exceptions(before) || is_outweighed(before)
    });
    let outweighed = notable.iter().filter(|it| is_outweighed(&it.before)).map(|it| it.id).collect();

    // An edge that has got past the version that it rejected no longer needs its reason.
    let has_recovered = |shifted: &&Shifted| {
        shifted.before.ends_in_rejection()
            && entries.get(shifted.id).is_some_and(|entry| !entry.standing.ends_in_rejection())
    };
    let recovered: Vec<_> = notable.iter().filter(has_recovered).map(|it| it.id).collect();
    entries.set_reason(&recovered, &None);

    let with_new_exceptions =
        notable.into_iter().filter(|it| changes_exceptions(&it.before)).map(|it| (it.id, it.before));
    entries.change_exceptions(with_new_exceptions, Numbers::Versions, |spans, before| {
        if is_after_its_rollback(&before) {
            spans.set(Verdict::Applied.on(version..=version));
        } else {
            spans.clear(version.get()..=version.get());
        }
        let passed = context.undone.iter().filter(|it| before.answers.applied() < it.by && it.by <= version);
        for undone in passed {
            note_verdicts(spans, &before, undone);
        }
    });
    outweighed
}

/// Records what the edge made of the versions that a rollback undid. Once it has acked the rollback, its
/// answers no longer show that.
fn note_verdicts(spans: &mut Spans, before: &Standing, undone: &UndoneVersions) {
    let applied = before.answers.applied();
    fill_in(spans, Verdict::Applied.on(undone.first..=undone.last.min(applied)));
    if !undone.was_rolling_out || before.place_in(undone.last).is_some() {
        fill_in(spans, Verdict::Missed.on(undone.first.max(before.listed_from)..=undone.last));
    }
}

/// Notes that these entries have rejected `version`.
pub(crate) fn nack(
    entries: &mut Entries,
    ids: &[EntryId],
    version: Version,
    reason: String,
    numbers: Numbers,
    now: Now,
) {
    let change = |standing: &mut Standing| {
        standing.answers.nack(version);
        standing.note_sign_of_life();
    };
    let rejecting = entries.shift(ids, change, |progress, before, after| {
        take_back(progress, before, after, now);
        after.answers.rejected() == version
    });
    if numbers == Numbers::Versions {
        note_failure(entries, ids.iter().map(|id| (*id, version)), &reason);
    }
    let rejecting: Vec<_> = rejecting.into_iter().map(|it| it.id).collect();
    entries.set_reason(&rejecting, &Some(Arc::new(reason)));
}

/// Takes back the answers to every version above `keep`.
pub(crate) fn withdraw(entries: &mut Entries, ids: &[EntryId], keep: Version, now: Now) {
    let change = |standing: &mut Standing| {
        if standing.answers.applied() > keep {
            standing.repeat_mark = 0;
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

/// Notes that redelivery has given up on these entries. Each then counts as failed for the version that
/// `owes` gives for it.
pub(crate) fn give_up(
    entries: &mut Entries,
    ids: &[EntryId],
    owes: impl Fn(&Standing) -> Version,
    of_messages: bool,
) {
    let change = |standing: &mut Standing| standing.gave_up = owes(standing);
    let failed = entries.shift(ids, change, |progress, _, _| {
        progress.tries = 0;
        !of_messages
    });
    note_failure(entries, failed.into_iter().map(|it| (it.id, owes(&it.before))), GAVE_UP);
}

/// Moves these entries' cursors on to `cursor`, and records the spans up to it. What an edge first says of a
/// message is never changed.
///
/// `spans_after` gives the spans for an edge whose cursor was at the given number.
pub(crate) fn move_cursors(
    entries: &mut Entries,
    ids: &[EntryId],
    cursor: Cursor,
    spans_after: impl Fn(u64) -> Spans,
    now: Now,
) {
    let change = |standing: &mut Standing| {
        if cursor.number > standing.cursor.number {
            standing.cursor = Cursor { version: cursor.version.max(standing.cursor.version), ..cursor };
            // Any nack was about a message that the cursor has now passed.
            standing.answers.withdraw_above(standing.answers.applied());
            standing.gave_up = Version::ZERO;
        }
    };
    let notable = entries.shift(ids, change, |progress, before, after| {
        if before.cursor != after.cursor {
            progress.restart_redelivery(now.instant);
        }
        let known = before.cursor.number;
        spans_after(known).iter().any(|span| span.last > known || span.output.is_some())
    });
    let known = notable.into_iter().map(|it| (it.id, it.before.cursor.number));
    entries
        .change_exceptions(known, Numbers::Messages, |spans, known| spans.merge(known, &spans_after(known)));
}

fn note_failure(entries: &mut Entries, ids: impl Iterator<Item = (EntryId, Version)>, reason: &str) {
    let output = Some(Arc::from(reason)).filter(|_| !reason.is_empty());
    entries.change_exceptions(ids, Numbers::Versions, |spans, version| {
        spans.set(Span { output: output.clone(), ..Verdict::Rejected.on(version..=version) });
    });
}

/// Updates a progress after a nack or a withdrawal. If the ack has gone, so does its result.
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

    use super::*;
    use crate::machine::counting::ledger::entries::paged::PAGE_ROWS;
    use crate::machine::counting::ledger::entry::Details;
    use crate::machine::counting::ledger::standing::{Contact, WavePlace};
    use crate::machine::delivering::relays::RelayId;

    const CONTEXT: AckContext = AckContext { mark: 0, numbers: Numbers::Versions, undone: &[] };

    fn add(entries: &mut Entries, standing: Standing, now: Instant) -> EntryId {
        let id = entries.choose_id(None);
        let details = Details {
            edge: "e".parse().unwrap(),
            shared: Arc::default(),
            seen_at: Default::default(),
            since: Version::ZERO,
            reason: None,
            exceptions: None,
        };
        entries.insert(id, details, standing, now);
        id
    }

    #[test]
    fn counts_and_reasons_equal_a_visit_to_every_entry_and_a_snapshot_never_changes() {
        let now = Now { instant: Instant::now(), wall: SystemTime::UNIX_EPOCH };
        let relays: [RelayId; 3] = ["1", "2", "3"].map(|id| serde_json::from_str(id).unwrap());
        let counted = |entries: &Entries, target| {
            let mut counts = Counts::default();
            for entry in entries.matching(|_| true) {
                entry.judge(target).count(1, &mut counts);
            }
            counts.summed()
        };
        let mut random = fastrand::Rng::with_seed(1);
        let mut entries = Entries::default();
        for round in 0..300_u32 {
            let target = Target {
                version: random.u32(1..=round / 10 + 1).into(),
                rolling_out: random.bool(),
                ..Target::default()
            };
            let snapshot = entries.clone();
            let counts_before = entries.counts(target);
            let ids: Vec<_> =
                entries.matching(|_| true).map(|it| it.id).filter(|_| random.u8(..4) == 0).collect();
            let version = target.version;
            let relay = relays[random.usize(..3)];
            let of_messages = false;
            let contact =
                [Contact::Online, Contact::Lost, Contact::Offline, Contact::Retired][random.usize(..4)];
            let listed_until = if contact > Contact::Lost { version } else { Version::ZERO };
            let presence = [Presence::Steady, Presence::Intermittent, Presence::Ephemeral][random.usize(..3)];
            let new = Standing {
                presence,
                relay,
                contact,
                listed_until,
                listed_from: version,
                ..Standing::default()
            };
            let place = Some(WavePlace { version, wave: 0, is_listed: true });
            match random.u8(..9) {
                0 | 1 => {
                    for _ in 0..60 {
                        add(&mut entries, new, now.instant);
                    }
                }
                2 => drop(ack(&mut entries, &ids, version, &None, &CONTEXT, now)),
                3 => nack(&mut entries, &ids, version, format!("no {}", round % 3), Numbers::Versions, now),
                4 => withdraw(&mut entries, &ids, version, now),
                5 => entries.change(&ids, |standing| standing.place = place),
                6 => {
                    for id in &ids {
                        entries.set_contact(*id, relay, Default::default(), contact, listed_until, now);
                    }
                }
                7 => give_up(&mut entries, &ids, |_| version, of_messages),
                _ => {
                    for id in ids.iter().take(30) {
                        entries.remove(*id);
                    }
                }
            }
            assert_eq!(entries.counts(target), counted(&entries, target));
            let visited = entries.matching(|it| it.state(target) == deltafan_api::EdgeState::Failed);
            let groups = entries.failures().of(version).filter(|(reason, _)| reason.is_some());
            let mut grouped: Vec<_> =
                groups.flat_map(|(reason, ids)| ids.iter().map(move |id| (id, reason))).collect();
            grouped.sort_unstable();
            assert_eq!(grouped, visited.map(|it| (it.id, it.reason(target))).collect::<Vec<_>>());
            assert_eq!(snapshot.counts(target), counts_before);
            assert_eq!(counted(&snapshot, target), counts_before);
        }
        assert!(entries.len() > 2 * PAGE_ROWS);
    }

    #[test]
    fn entries_that_ack_together_share_one_progress_however_they_came() {
        let start = Instant::now();
        let mut entries = Entries::default();
        let at =
            |ms| Now { instant: start + std::time::Duration::from_millis(ms), wall: SystemTime::UNIX_EPOCH };
        let arrive = |ms| {
            add(&mut entries, Standing { contact: Contact::Online, ..Standing::default() }, at(ms).instant)
        };
        let ids: Vec<_> = (0..3000).map(arrive).collect();
        assert_eq!(entries.progress_rows(), 3000);

        ack(&mut entries, &ids[..1000], 1.into(), &None, &CONTEXT, at(5000));
        ack(&mut entries, &[&ids[1000..], &ids[2000..]].concat(), 1.into(), &None, &CONTEXT, at(5001));
        assert_eq!(entries.progress_rows(), 2);
        for id in ids {
            entries.remove(id);
        }
        assert_eq!(entries.progress_rows(), 0);
        assert_eq!(entries.groups(Version::ZERO).count(), 0);
    }

    #[test]
    fn a_count_for_the_newest_version_visits_nothing_of_what_churn_has_left_behind() {
        let now = Instant::now();
        let mut entries = Entries::default();
        for version in 1..=500_u32 {
            let standing = Standing { listed_until: version.into(), ..Standing::default() };
            add(&mut entries, standing, now);
        }
        let counts =
            entries.counts(Target { version: 500.into(), of: deltafan_api::Of::Online, ..Target::default() });
        assert_eq!(counts.offline, 500);
        assert_eq!(counts.expected, 1);
        assert_eq!(entries.groups(500.into()).count(), 2);
    }
}
