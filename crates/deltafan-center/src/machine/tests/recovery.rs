//! A center that finds the fleet ahead of it, and the recovery that chooses whose content stays.

use deltafan_api::{ErrorCode, Keep, RecoverRequest, Recovered};
use deltafan_link::{Down, LookupOutcome};

use super::bench::*;
use super::feed::look_up;
use super::messages::send;
use crate::machine::*;

/// The version that a recovery makes: the bench's time, in microseconds.
const RECOVERED: u64 = 1_800_000_000_000_000;

fn recover(bench: &mut Bench, keep: Keep) -> Response {
    let request = RecoverRequest { channel: Some(channel()), all: false, keep };
    bench.ask(Request::recover("admin".into(), request))
}

fn recover_all(bench: &mut Bench, keep: Keep) -> Response {
    let request = RecoverRequest { channel: None, all: true, keep };
    bench.ask(Request::recover("admin".into(), request))
}

/// Runs `lost` and then restores the center from a copy taken before it, which nobody marks as restored.
fn restore_after(bench: &mut Bench, lost: impl FnOnce(&mut Bench)) {
    let backup = bench.rows.clone();
    lost(bench);
    bench.rows = backup;
    bench.restart();
}

fn restored_behind_the_fleet() -> Bench {
    let mut bench = Bench::with_fleet(2);
    restore_after(&mut bench, |bench| {
        bench.put("a", "2");
        bench.put("b", "3");
    });
    bench.connect(RELAY);
    bench
}

#[test]
fn a_relay_that_is_ahead_keeps_its_content_and_stops_publishes_even_across_a_restart() {
    let mut bench = restored_behind_the_fleet();
    assert!(bench.relays[RELAY].heard.contains(&Down::Diverged(channel())));
    assert_eq!(bench.served(RELAY).version, 3);
    bench.restart();
    assert_eq!(code(bench.publish(changes(&[("a", "4")]))), ErrorCode::Diverged);
    assert_eq!(bench.center.gauges().channels_diverged, 1);
}

#[test]
fn either_choice_jumps_past_the_fleet_and_lets_publishes_go_on() {
    for (keep, kept) in
        [(Keep::Fleet, content(&[("a", "2"), ("b", "3")])), (Keep::Center, content(&[("a", "1")]))]
    {
        let mut bench = restored_behind_the_fleet();
        assert_eq!(reply!(Recovered, recover(&mut bench, keep)).channels[0].version, v(RECOVERED));
        assert_eq!(bench.served(RELAY), Served { version: RECOVERED, content: kept });

        bench.restart();
        bench.connect(RELAY);
        // An edge that was away with a lost version, even a higher one, is simply brought along.
        assert_eq!(look_up(&mut bench, 7, Some(&content(&[("lost", "")]))), LookupOutcome::Gone);
        assert_eq!(bench.put("c", "4"), RECOVERED + 1);
        assert_eq!(code(recover(&mut bench, keep)), ErrorCode::Conflict);
    }
}

#[test]
fn other_content_under_the_same_number_diverges_and_its_acks_do_not_count() {
    let mut bench = Bench::with_fleet(1);
    restore_after(&mut bench, |bench| assert_eq!(bench.put("a", "lost"), 2));
    assert_eq!(bench.put("a", "new"), 2);
    bench.connect(RELAY);
    bench.ack(RELAY, 2, [0]);
    assert!(bench.info().diverged);
    assert_eq!(bench.counts().acked, 0);
}

#[test]
fn a_position_older_than_history_is_still_told_from_a_foreign_one() {
    let mut bench = Bench::with(Settings { history_versions: 100, ..Settings::default() });
    bench.add_relay("eu");
    for n in 1..=300 {
        bench.put("a", &n.to_string());
    }
    bench.restart();
    bench.connect(RELAY);
    for n in 1..=150 {
        assert_eq!(look_up(&mut bench, n, Some(&content(&[("a", &n.to_string())]))), LookupOutcome::Gone);
    }
    assert!(!bench.info().diverged);
    assert_eq!(look_up(&mut bench, 70, Some(&content(&[("a", "71")]))), LookupOutcome::Foreign);
    assert!(bench.info().diverged);
}

#[test]
fn the_fleets_content_cannot_be_kept_when_only_an_edge_has_it() {
    let mut bench = Bench::with_fleet(1);
    assert_eq!(look_up(&mut bench, 5, Some(&content(&[("a", "5")]))), LookupOutcome::Foreign);
    let Recovered { channels, refused } = reply!(Recovered, recover_all(&mut bench, Keep::Fleet));
    assert_eq!(channels.len(), 0);
    assert_eq!(refused.len(), 1);
    assert_eq!(reply!(Recovered, recover_all(&mut bench, Keep::Center)).channels[0].version, v(RECOVERED));
}

#[test]
fn a_channel_made_after_the_backup_comes_back_from_the_fleet_with_its_kind() {
    let mut bench = Bench::new();
    bench.add_relay("eu");
    restore_after(&mut bench, |bench| {
        for _ in 0..2 {
            send(bench, seconds(60)).unwrap();
        }
    });
    bench.connect(RELAY);
    recover_all(&mut bench, Keep::Fleet).unwrap();
    assert_eq!(reply!(Published, send(&mut bench, seconds(60))).number, Some(RECOVERED + 1));
    bench.pass(seconds(25 * HOUR));
    assert_eq!(
        bench.served(RELAY).content,
        content(&[("last", &(RECOVERED + 1).to_string()), ("skipped", &format!("3-{RECOVERED}"))])
    );
}

#[test]
fn no_recovery_gives_a_message_more_time() {
    for keep in [Keep::Fleet, Keep::Center] {
        let mut bench = Bench::new();
        bench.add_relay("eu");
        send(&mut bench, seconds(10)).unwrap();
        send(&mut bench, seconds(60)).unwrap();
        restore_after(&mut bench, |bench| drop(send(bench, seconds(10)).unwrap()));
        bench.connect(RELAY);
        bench.pass(seconds(30));

        let recovered = reply!(Recovered, recover(&mut bench, keep)).channels[0].version;
        let Served { version, content: served } = bench.served(RELAY);
        assert_eq!(version, recovered.get(), "the recovery itself leaves out what has expired");
        assert!(served.len() == 3 && served.get("0000000000000002").is_some(), "{served:?}");
        bench.pass(seconds(30));
        assert_eq!(bench.served(RELAY).content.len(), 1);
    }
}

#[test]
fn keeping_the_centers_messages_does_not_reuse_numbers_that_edges_have_run() {
    let mut bench = Bench::new();
    bench.add_relay("eu");
    send(&mut bench, seconds(60)).unwrap();
    restore_after(&mut bench, |bench| drop(send(bench, seconds(60)).unwrap()));
    bench.connect(RELAY);
    recover(&mut bench, Keep::Center).unwrap();
    assert_eq!(reply!(Published, send(&mut bench, seconds(60))).number, Some(RECOVERED + 1));
}

#[test]
fn an_ack_of_the_fleets_content_confirms_no_version_that_the_lost_ones_may_have_undone() {
    let mut bench = restored_behind_the_fleet();
    recover(&mut bench, Keep::Fleet).unwrap();
    let query = deltafan_api::StatusQuery { version: Some(v(1)), ..Default::default() };
    assert_eq!(code(bench.ask(Request::status(channel(), query))), ErrorCode::VersionGone);
}
