//! A center whose store was marked as restored.

use deltafan_api::{
    ErrorCode, ForgetRequest, Keep, RecoverRequest, RollbackRequest, RolloutCommand, RolloutState,
    SettingsChange,
};
use deltafan_core::{Digest, Position};
use deltafan_link::{Acked, Follow, Unchecked, Up};

use super::bench::*;
use super::messages::send;
use super::rollouts::{admitted, plan, rollout, with_plan};
use crate::machine::*;
use crate::store::MemoryRows;

/// Longer than a restored center waits for its relays to return.
const RELAY_WAIT_SECONDS: u64 = 16;

/// Restores the center from `backup`. The relays stay away until they `connect`.
fn restore(bench: &mut Bench, backup: &MemoryRows) {
    bench.pass(seconds(1));
    bench.rows = backup.clone();
    crate::machine::mark_restored(&mut bench.rows, bench.now.wall);
    bench.restart();
    bench.pass(seconds(1));
}

/// Restores the center, and lets its wait for the relays run out with none of them back.
fn restore_without_relays(bench: &mut Bench, backup: &MemoryRows) {
    restore(bench, backup);
    bench.pass(seconds(RELAY_WAIT_SECONDS));
}

/// Takes a backup, runs `lost`, restores the backup, and lets the first relay return.
fn lose(bench: &mut Bench, lost: impl FnOnce(&mut Bench)) {
    let backup = back_up(bench);
    lost(bench);
    restore(bench, &backup);
    bench.connect(RELAY);
    bench.pass(seconds(RELAY_WAIT_SECONDS));
}

fn back_up(bench: &mut Bench) -> MemoryRows {
    bench.center.flush(bench.now);
    bench.run();
    bench.rows.clone()
}

fn as_admin<Body>(bench: &mut Bench, write: Write<Body>) -> Response {
    bench.ask(Request::write(channel(), Writer { is_admin: true, ..Writer::default() }, write))
}

fn configure(bench: &mut Bench, change: SettingsChange) {
    as_admin(bench, Write::settings(change)).unwrap();
}

fn make_public(bench: &mut Bench) {
    configure(bench, SettingsChange { public: Some(true), ..SettingsChange::default() });
}

fn make_private(bench: &mut Bench) {
    configure(bench, SettingsChange { public: Some(false), ..SettingsChange::default() });
}

fn make_secret(bench: &mut Bench) {
    configure(bench, SettingsChange { secret: Some(true), ..SettingsChange::default() });
}

fn turn_on_validation(bench: &mut Bench) {
    configure(bench, SettingsChange { validate: Some(true), ..SettingsChange::default() });
}

fn with_public_channel() -> Bench {
    let mut bench = Bench::with_fleet(1);
    make_public(&mut bench);
    bench
}

/// Ten edges, with version 2 in the first of `waves`.
fn with_rollout(waves: &str) -> Bench {
    let mut bench = Bench::with_fleet(10);
    bench.publish(with_plan("2", plan(waves))).unwrap();
    bench
}

fn promote_to_the_end(bench: &mut Bench) {
    while rollout(bench).state == RolloutState::Running {
        bench.write(Write::promote(RolloutCommand::default())).unwrap();
    }
}

/// A bench whose second relay lost its link right after the backup, and so misses every later change.
struct StaleRelay {
    bench: Bench,
    stale: usize,
    backup: MemoryRows,
}

impl StaleRelay {
    fn of_a_public_channel() -> Self {
        let mut bench = Bench::with_fleet(1);
        let stale = bench.add_relay("us");
        make_public(&mut bench);
        let backup = back_up(&mut bench);
        bench.disconnect(stale);
        Self { bench, stale, backup }
    }
}

fn settings(bench: &mut Bench) -> deltafan_api::Settings {
    reply!(Settings, bench.read(Read::settings()))
}

/// Recovers every channel, and returns the version that the first one has afterwards.
fn recover(bench: &mut Bench, keep: Keep) -> u64 {
    let request = RecoverRequest { channel: None, all: true, keep };
    let recovered = reply!(Recovered, bench.ask(Request::recover("admin".into(), request)));
    recovered.channels[0].version.get()
}

fn value_in(bench: &mut Bench, version: u64) -> Response {
    bench.read(Read::value("a".parse().unwrap(), Some(v(version))))
}

/// Makes the first relay like one of a release that does not keep safeguards.
fn drop_safeguards(bench: &mut Bench) {
    bench.relays[RELAY].copies.get_mut(&channel()).unwrap().safeguards = None;
}

#[test]
fn no_version_or_message_number_is_used_again_however_often_one_backup_is_restored() {
    for messages_in_backup in [0, 1] {
        let mut bench = Bench::new();
        for _ in 0..messages_in_backup {
            send(&mut bench, seconds(600)).unwrap();
        }
        let backup = back_up(&mut bench);
        let mut newest = reply!(Published, send(&mut bench, seconds(600)));
        for _ in 0..3 {
            restore_without_relays(&mut bench, &backup);
            let first = reply!(Published, send(&mut bench, seconds(600)));
            assert!(first.version > newest.version && first.number > newest.number, "{first:?}");

            bench.restart();
            bench.pass(seconds(RELAY_WAIT_SECONDS));
            newest = reply!(Published, send(&mut bench, seconds(600)));
            assert_eq!(newest.version.get(), first.version.get() + 1);
            assert_eq!(newest.number, first.number.map(|number| number + 1));
        }
    }
}

#[test]
fn numbers_skip_ahead_even_if_the_clock_has_gone_back() {
    let mut bench = Bench::new();
    restore_without_relays(&mut bench, &MemoryRows::default());
    bench.put("a", "1");
    let backup = back_up(&mut bench);
    let lost = bench.put("a", "2");

    bench.now.wall -= seconds(HOUR);
    restore_without_relays(&mut bench, &backup);
    let published = reply!(Published, as_admin(&mut bench, Write::publish(changes(&[("a", "3")]))));
    assert!(published.version.get() > lost);
}

#[test]
fn relay_that_returns_late_still_diverges_although_the_centers_numbers_are_higher() {
    let mut bench = Bench::new();
    bench.add_relay("eu");
    send(&mut bench, seconds(600)).unwrap();
    let backup = back_up(&mut bench);
    send(&mut bench, seconds(600)).unwrap();
    restore_without_relays(&mut bench, &backup);
    send(&mut bench, seconds(600)).unwrap();

    bench.connect(RELAY);
    assert!(bench.info().diverged);
    assert_eq!(bench.served(RELAY).version, 2);
}

#[test]
fn no_wait_passes_until_relays_that_the_backup_lacks_have_had_their_turn() {
    let mut bench = Bench::with_fleet(1);
    let backup = back_up(&mut bench);
    restore(&mut bench, &backup);
    bench.connect(RELAY);
    let wait = bench.wait(100.0);
    bench.pass(seconds(10));
    assert_eq!(bench.reached(wait), None);
    bench.pass(seconds(RELAY_WAIT_SECONDS));
    assert_eq!(bench.reached(wait), Some(true));
}

#[test]
fn center_that_crashes_before_the_relays_turn_is_over_gives_them_a_whole_one_again() {
    for (ran_for_seconds, waits_again) in [(8, true), (RELAY_WAIT_SECONDS, false)] {
        let mut bench = Bench::with_fleet(1);
        let backup = back_up(&mut bench);
        restore(&mut bench, &backup);
        bench.connect(RELAY);
        bench.pass(seconds(ran_for_seconds));
        bench.restart();
        bench.connect(RELAY);
        let wait = bench.wait(100.0);
        bench.pass(seconds(10));
        assert_eq!(bench.reached(wait), (!waits_again).then_some(true));
    }
}

#[test]
fn unlock_that_was_asked_for_early_keeps_the_settings_that_a_relay_has_given_back() {
    let mut bench = with_public_channel();
    let backup = back_up(&mut bench);
    make_private(&mut bench);
    restore(&mut bench, &backup);
    let request = RecoverRequest { channel: None, all: true, keep: Keep::Settings };
    bench.start(Request::recover("admin".into(), request));
    bench.connect(RELAY);
    bench.holds_commits = true;
    bench.pass(seconds(RELAY_WAIT_SECONDS));
    while !bench.commits.is_empty() {
        bench.finish_commit();
        assert!(!settings(&mut bench).public);
    }
}

#[test]
fn settings_that_changed_without_a_version_come_back_from_a_relay() {
    let mut bench = with_public_channel();
    let change = SettingsChange {
        public: Some(false),
        secret: Some(true),
        validate: Some(true),
        size_guard: Some(Some(2.0)),
        rollout_policy: Some(Some(plan("10%,100%"))),
        enforce_policy: Some(true),
    };
    let mut before_restore = None;
    lose(&mut bench, |bench| {
        configure(bench, change);
        before_restore = Some(settings(bench));
    });
    assert!(bench.relays[RELAY].transfers().iter().all(|transfer| !transfer.public));
    bench.restart();
    assert_eq!(Some(settings(&mut bench)), before_restore);
    assert!(!bench.info().locked);
}

#[test]
fn channel_that_has_not_changed_goes_on_as_it_was() {
    let mut bench = with_public_channel();
    lose(&mut bench, |_| {});
    let transfers = bench.relays[RELAY].transfers();
    assert!(!transfers.is_empty() && transfers.iter().all(|transfer| transfer.public));
    assert!(!settings(&mut bench).secret);
    let version = bench.put("a", "2");
    assert_eq!(bench.served(RELAY).version, version);
    bench.write(Write::roll_back(RollbackRequest::default())).unwrap();
    assert_eq!(bench.served(RELAY), Served { version: version + 1, content: content(&[("a", "1")]) });
}

#[test]
fn relay_with_older_settings_opens_nothing_by_returning_first() {
    let StaleRelay { mut bench, stale, backup } = StaleRelay::of_a_public_channel();
    make_private(&mut bench);

    restore(&mut bench, &backup);
    bench.connect(stale);
    bench.pass(seconds(10));
    assert!(bench.center.is_catching_up() && bench.relays[stale].transfers().is_empty());
    bench.connect(RELAY);
    assert!(!bench.center.is_catching_up());
    assert!(!bench.relays[stale].transfers()[0].public);
}

#[test]
fn public_channel_stays_locked_while_only_half_of_the_relays_are_back() {
    let StaleRelay { mut bench, stale, backup } = StaleRelay::of_a_public_channel();
    make_private(&mut bench);

    restore(&mut bench, &backup);
    bench.pass(seconds(2 * DAY));
    bench.connect(stale);
    bench.pass(seconds(2 * RELAY_WAIT_SECONDS));
    let info = bench.info();
    assert!(info.locked && !info.public);
}

#[test]
fn public_channel_gets_its_newest_settings_whichever_relay_completes_the_majority() {
    let StaleRelay { mut bench, stale, backup } = StaleRelay::of_a_public_channel();
    turn_on_validation(&mut bench);
    let before_restore = settings(&mut bench);

    restore(&mut bench, &backup);
    bench.connect(RELAY);
    bench.pass(seconds(2 * RELAY_WAIT_SECONDS));
    assert!(bench.info().locked);
    bench.connect(stale);
    assert_eq!(settings(&mut bench), before_restore);
    assert!(bench.info().public);
}

#[test]
fn no_timer_makes_a_majority_of_one_relay_but_an_admin_can() {
    let mut bench = Bench::with_fleet(1);
    bench.add_relay("us");
    make_public(&mut bench);
    lose(&mut bench, |_| {});
    bench.pass(2 * bench.settings.forget_after);
    assert!(bench.info().locked);

    let relay = Some("relay-1".parse().unwrap());
    bench.ask(Request::forget(ForgetRequest { relay, ..ForgetRequest::default() })).unwrap();
    assert!(bench.info().public);
}

#[test]
fn settings_of_an_early_relay_outlast_a_restart_and_an_admin_who_unlocks_gets_the_readers_of_the_backup() {
    let mut bench = Bench::with_fleet(1);
    let stale = bench.add_relay("us");
    lose(&mut bench, |bench| {
        bench.disconnect(stale);
        make_public(bench);
        turn_on_validation(bench);
    });
    bench.restart();
    bench.connect(RELAY);
    bench.connect(stale);
    bench.pass(seconds(RELAY_WAIT_SECONDS));
    assert!(bench.info().locked);

    recover(&mut bench, Keep::Settings);
    let settings = settings(&mut bench);
    assert!(settings.validate && !settings.public && !settings.secret);
}

#[test]
fn public_channel_that_the_backup_lacks_waits_for_most_relays_too() {
    for was_closed in [true, false] {
        let mut bench = Bench::new();
        let stale = bench.add_relay("eu");
        let current = bench.add_relay("us");
        let backup = back_up(&mut bench);
        bench.put("a", "1");
        bench.join(stale, "e", 1, "");
        bench.join(current, "f", 1, "");
        make_public(&mut bench);
        bench.disconnect(stale);
        configure(&mut bench, SettingsChange { public: Some(!was_closed), ..SettingsChange::default() });

        restore(&mut bench, &backup);
        bench.connect(stale);
        bench.pass(seconds(RELAY_WAIT_SECONDS));
        recover(&mut bench, Keep::Fleet);
        assert!(bench.info().locked);
        bench.connect(current);
        let info = bench.info();
        assert!(!info.locked);
        assert_eq!(info.public, !was_closed);
    }
}

#[test]
fn lost_secret_is_not_made_public_by_what_an_admin_allowed_before_its_relay_returned() {
    let mut bench = Bench::with_fleet(1);
    let backup = back_up(&mut bench);
    make_secret(&mut bench);
    bench.put("a", "password");
    restore_without_relays(&mut bench, &backup);
    make_public(&mut bench);

    bench.connect(RELAY);
    recover(&mut bench, Keep::Fleet);
    assert!(settings(&mut bench).secret);
    assert!(!bench.relays[RELAY].transfers()[0].public);
}

#[test]
fn lost_secret_is_not_made_public_by_the_settings_of_another_lost_history() {
    let mut bench = Bench::with_fleet(1);
    let others = ["us", "asia", "africa"].map(|region| bench.add_relay(region));
    let backup = back_up(&mut bench);
    for relay in others {
        bench.disconnect(relay);
    }
    make_secret(&mut bench);
    bench.put("a", "password");
    restore(&mut bench, &backup);
    bench.connect(others[0]);
    bench.pass(seconds(RELAY_WAIT_SECONDS));
    make_public(&mut bench);

    restore(&mut bench, &backup);
    bench.connect(RELAY);
    bench.connect(others[0]);
    bench.pass(seconds(RELAY_WAIT_SECONDS));
    recover(&mut bench, Keep::Fleet);
    bench.connect(others[1]);
    assert!(bench.info().locked);
    recover(&mut bench, Keep::Settings);
    assert!(settings(&mut bench).secret);
}

#[test]
fn channel_that_no_relay_speaks_for_is_locked_until_an_admin_unlocks_it() {
    let mut bench = with_public_channel();
    lose(&mut bench, drop_safeguards);
    // A locked channel's transfers carry no safeguards, so the relay cannot unlock it after a restart either.
    bench.restart();
    bench.connect(RELAY);
    let info = bench.info();
    assert!(info.locked && info.secret && !info.public);
    assert_eq!(code(bench.publish(changes(&[("a", "2")]))), ErrorCode::Forbidden);

    assert_eq!(recover(&mut bench, Keep::Settings), 1);
    assert!(bench.relays[RELAY].transfers().last().unwrap().public);
    bench.restart();
    assert!(!settings(&mut bench).secret);
    bench.put("a", "2");
}

#[test]
fn safeguards_that_a_relay_has_altered_unlock_nothing() {
    let mut bench = Bench::with_fleet(1);
    let mut altered = bench.relays[RELAY].copies[&channel()].safeguards.clone().unwrap().to_vec();
    *altered.last_mut().unwrap() ^= 1;
    lose(&mut bench, drop_safeguards);
    let follow = Follow { safeguards: Some(altered.into()), ..bench.relays[RELAY].follow(&channel()) };
    bench.say(RELAY, Up::Follow(follow));
    assert!(bench.info().locked);
}

#[test]
fn recovery_from_a_relay_without_safeguards_assumes_the_strictest() {
    let mut bench = with_public_channel();
    lose(&mut bench, |bench| {
        bench.put("a", "2");
        drop_safeguards(bench);
    });
    recover(&mut bench, Keep::Fleet);
    let info = bench.info();
    assert!(info.locked && info.secret && !info.public);
    assert_eq!(code(value_in(&mut bench, 1)), ErrorCode::VersionGone);

    recover(&mut bench, Keep::Settings);
    let info = bench.info();
    assert!(!info.locked && info.secret && !info.public, "the backup's settings were not this content's");
}

#[test]
fn erased_values_stay_erased_and_others_stay_in_history() {
    let mut bench = Bench::with_fleet(1);
    bench.put("a", "2");
    lose(&mut bench, |bench| drop(bench.write(Write::erase(v(2))).unwrap()));
    assert_eq!(code(value_in(&mut bench, 1)), ErrorCode::Diverged);
    // A list of keys has each value's hash, from which a short value can be guessed.
    assert_eq!(code(bench.read(Read::keys(Default::default()))), ErrorCode::Diverged);
    recover(&mut bench, Keep::Fleet);
    bench.restart();
    assert_eq!(code(value_in(&mut bench, 1)), ErrorCode::VersionGone);
    value_in(&mut bench, 2).unwrap();
}

#[test]
fn deleted_channel_stays_deleted() {
    let mut bench = Bench::with_fleet(1);
    lose(&mut bench, |bench| drop(bench.write(Write::delete()).unwrap()));
    recover(&mut bench, Keep::Fleet);
    assert!(bench.relays[RELAY].transfers().last().unwrap().deleted);
    bench.restart();
    assert_eq!(code(bench.read(Read::info())), ErrorCode::NotFound);
    assert_eq!(bench.stored_rows(crate::store::Table::Values), 0);
}

#[test]
fn cancelled_message_does_not_reach_a_relay_that_starts_empty() {
    let mut bench = Bench::new();
    bench.add_relay("eu");
    send(&mut bench, seconds(600)).unwrap();
    let backup = back_up(&mut bench);
    bench.write(Write::cancel(1)).unwrap();

    restore(&mut bench, &backup);
    let empty = bench.add_relay("us");
    bench.connect(RELAY);
    bench.pass(seconds(RELAY_WAIT_SECONDS));
    assert!(bench.relays[empty].transfers().is_empty());
    let version = recover(&mut bench, Keep::Fleet);
    let Served { version: served, content } = bench.served(empty);
    assert_eq!(served, version);
    assert!(content.get("0000000000000001").is_none());
}

#[test]
fn rollout_that_was_running_goes_no_further_until_someone_promotes_it() {
    let mut bench = with_rollout("10%,50%,100%");
    lose(&mut bench, |_| {});
    let canaries = admitted(&bench);
    for _ in 0..3 {
        bench.ack(RELAY, 2, canaries.clone());
        bench.pass(seconds(60));
    }
    assert_eq!(rollout(&mut bench).state, RolloutState::Paused);
    assert_eq!(admitted(&bench), canaries);

    bench.write(Write::promote(RolloutCommand::default())).unwrap();
    bench.restart();
    assert_eq!(rollout(&mut bench).state, RolloutState::Running);
}

#[test]
fn rollout_that_was_aborted_is_offered_to_nobody() {
    let mut bench = with_rollout("10%,100%");
    lose(&mut bench, |bench| drop(bench.write(Write::abort(RolloutCommand::default())).unwrap()));
    let empty = bench.add_relay("us");
    assert!(bench.relays[empty].transfers().is_empty());
    let version = recover(&mut bench, Keep::Fleet);
    assert_eq!(bench.served(empty), Served { version, content: content(&[("a", "1")]) });
    assert_eq!(rollout(&mut bench).state, RolloutState::RolledBack);
}

#[test]
fn rollout_whose_end_was_lost_does_not_read_as_rolled_back_once_the_fleet_is_kept() {
    let mut bench = with_rollout("10%,100%");
    lose(&mut bench, |bench| {
        promote_to_the_end(bench);
        bench.put("b", "3");
    });
    recover(&mut bench, Keep::Fleet);
    let query = deltafan_api::StatusQuery { version: Some(v(2)), ..Default::default() };
    assert_eq!(code(bench.ask(Request::status(channel(), query))), ErrorCode::VersionGone);
}

#[test]
fn edges_are_not_told_that_the_versions_which_a_recovery_kept_were_rolled_back() {
    let mut bench = with_rollout("10%,100%");
    lose(&mut bench, |bench| {
        promote_to_the_end(bench);
        bench.put("b", "3");
    });
    let recovered = recover(&mut bench, Keep::Fleet);
    bench.put("a", "mistake");
    bench.write(Write::roll_back(Default::default())).unwrap();
    bench.pass(seconds(1));
    let rolled_back = bench.relays[RELAY].transfers().pop().unwrap().rolled_back.clone();
    assert!(rolled_back.contains(v(recovered + 1)) && !rolled_back.contains(v(2)), "{rolled_back:?}");
}

#[test]
fn rollout_that_reached_everyone_is_not_taken_back() {
    let mut bench = with_rollout("10%,100%");
    lose(&mut bench, promote_to_the_end);
    bench.pass(seconds(HOUR));
    assert_eq!(rollout(&mut bench).state, RolloutState::Done);
    assert_eq!(bench.served(RELAY), Served { version: 2, content: content(&[("a", "2")]) });
}

#[test]
fn ack_whose_digest_a_relay_could_not_check_counts_only_if_it_is_the_centers() {
    let mut bench = Bench::with_fleet(2);
    let own = reply!(Published, bench.publish(changes(&[("a", "2")]))).digest;
    let ack =
        |slot: u32, digest| Unchecked { position: Position { version: v(2), digest }, slots: [slot].into() };
    bench.report(RELAY, |report| {
        report.unchecked = vec![ack(0, own), ack(1, Digest::EMPTY)];
        report.acked.push(Acked { version: v(2), result: None, slots: [0, 1].into() });
    });
    assert_eq!(bench.status_of(2).counts.acked, 1);
}

#[test]
fn relay_that_returns_late_does_not_open_what_an_admin_has_closed_by_a_slower_clock() {
    let mut bench = Bench::with_fleet(0);
    let backup = back_up(&mut bench);
    make_public(&mut bench);
    bench.now.wall -= seconds(HOUR);
    restore_without_relays(&mut bench, &backup);
    make_private(&mut bench);

    bench.connect(RELAY);
    bench.pass(seconds(1));
    assert!(!bench.info().public);
}

#[test]
fn relay_that_returns_after_an_unlock_gives_back_a_secret_that_was_set_by_a_slower_clock() {
    let mut bench = Bench::with_fleet(0);
    turn_on_validation(&mut bench);
    let backup = back_up(&mut bench);
    bench.now.wall -= seconds(HOUR);
    make_secret(&mut bench);
    restore_without_relays(&mut bench, &backup);
    recover(&mut bench, Keep::Settings);
    assert!(!settings(&mut bench).secret);

    bench.connect(RELAY);
    bench.pass(seconds(1));
    assert!(settings(&mut bench).secret);
}

#[test]
fn plain_ack_after_a_recovery_does_not_show_that_a_message_ran_which_a_lost_version_had_cancelled() {
    let mut bench = Bench::new();
    let relay = bench.add_relay("eu");
    bench.write(Write::message("reboot".into(), None)).unwrap();
    bench.join(relay, "e", 1, "");
    lose(&mut bench, |bench| _ = bench.write(Write::cancel(1)).unwrap());
    let recovered = recover(&mut bench, Keep::Center);
    bench.rejoin(relay, [0]);
    bench.ack(relay, recovered, [0]);

    let counts = reply!(MessageResults, bench.read(Read::results(1, Default::default()))).counts;
    assert_eq!(counts.ran, 0);
    assert_eq!(counts.unknown, 1);
}

#[test]
fn pod_that_the_timer_drops_still_owes_the_first_message_after_a_restore() {
    let mut bench = Bench::new();
    bench.add_relay("eu");
    bench.relays[RELAY].presence = deltafan_core::Presence::Ephemeral;
    bench.join(RELAY, "pod", 1, "");
    send(&mut bench, seconds(600_000)).unwrap();
    bench.ack(RELAY, 1, [0]);
    lose(&mut bench, |_| {});
    let owed = reply!(Published, send(&mut bench, seconds(600_000))).version.get();
    bench.leave(RELAY, [0]);
    send(&mut bench, seconds(600_000)).unwrap();
    bench.pass(seconds(2 * HOUR));
    let counts = bench.status_of(owed).counts;
    assert_eq!(counts.expected, 1);
    assert_eq!(counts.offline, 1);
    assert_eq!(counts.left, 0);
}
