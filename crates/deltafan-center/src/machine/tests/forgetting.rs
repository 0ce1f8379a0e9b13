//! A forget holds through crashes and late reports. Nothing else takes an edge off a list on which a call has
//! shown it.

use deltafan_api::{ErrorCode, ForgetRequest};
use deltafan_core::Presence;
use deltafan_link::Announcement;

use super::bench::*;
use super::lists::announcement;
use super::presence::fleet_of;
use crate::machine::*;
use crate::store::Table;

fn forget_e0(bench: &mut Bench) -> Response {
    bench.ask(Request::forget(ForgetRequest {
        edges: vec!["e0".parse().unwrap()],
        ..ForgetRequest::default()
    }))
}

#[test]
fn a_report_that_was_on_its_way_does_not_undo_a_forget_after_a_restart() {
    let mut bench = Bench::with_fleet(1);
    bench.leave(RELAY, [0]);
    forget_e0(&mut bench).unwrap();
    bench.restart();
    bench.connect(RELAY);
    bench.report(RELAY, |report| {
        report.announced.push(Announcement { online: false, ..announcement(0, "e0", "") });
    });
    assert_eq!(bench.info().counts.total, 0);

    let rows_with_the_forget = bench.stored_rows(Table::Ledger);
    bench.pass(seconds(3 * HOUR));
    assert_eq!(bench.stored_rows(Table::Ledger), rows_with_the_forget - 1);
}

#[test]
fn a_dead_connection_that_a_relay_still_believes_in_does_not_undo_a_forget() {
    let mut bench = Bench::with_fleet(1);
    bench.leave(RELAY, [0]);
    forget_e0(&mut bench).unwrap();
    // The reports that start a link carry no mark.
    bench.relays[RELAY].mark = 0;
    bench.report(RELAY, |report| report.announced.push(announcement(0, "e0", "")));
    bench.pass(seconds(90));
    bench.leave(RELAY, [0]);
    assert_eq!(bench.info().counts.total, 0);
}

#[test]
fn a_forget_that_cannot_be_stored_does_not_seem_to_be_done() {
    let mut bench = Bench::with_fleet(1);
    bench.leave(RELAY, [0]);
    bench.store_is_down = true;
    for _ in 0..2 {
        assert_eq!(code(forget_e0(&mut bench)), ErrorCode::OutcomeUnknown);
    }
}

#[test]
fn a_device_that_was_shown_to_have_woken_stays_on_the_list_through_a_crash() {
    let mut bench = fleet_of(Presence::Intermittent, 1);
    bench.leave(RELAY, [0]);
    bench.put("b", "2");
    bench.pass(seconds(5));
    assert_eq!(bench.info().counts.expected, 0);

    bench.report(RELAY, |report| {
        let mut sleeper = announcement(0, "e0", "");
        sleeper.profile.presence = Presence::Intermittent;
        report.announced.push(sleeper);
    });
    assert_eq!(bench.status_of(2).counts.expected, 1);
    bench.restart();
    assert_eq!(bench.status_of(2).counts.expected, 1);
}

#[test]
fn a_forgotten_edge_that_was_shown_to_be_back_stays_through_a_crash() {
    let mut bench = Bench::with_fleet(1);
    bench.leave(RELAY, [0]);
    forget_e0(&mut bench).unwrap();
    let mark = std::mem::take(&mut bench.relays[RELAY].mark);
    bench.rejoin(RELAY, [0]);
    bench.pass(seconds(5));

    bench.relays[RELAY].mark = mark;
    bench.rejoin(RELAY, [0]);
    assert_eq!(bench.info().counts.expected, 1);
    bench.restart();
    bench.relays[RELAY].online.clear();
    bench.connect(RELAY);
    assert_eq!(bench.info().counts.expected, 1);
}
