//! Audits, which compare what edges hold with what was published.

use deltafan_api::{AuditRequest, Finding};
use deltafan_core::Content;
use deltafan_link::{Audited, Down};

use super::bench::*;
use crate::machine::*;

fn audit_ids(bench: &Bench) -> Vec<u64> {
    bench.relays[RELAY]
        .heard
        .iter()
        .filter_map(|down| if let Down::Audit { id, .. } = down { Some(*id) } else { None })
        .collect()
}

fn report(bench: &mut Bench, id: u64, version: u64, held: &Content, slot: u32) {
    let audited = Audited { id, version: v(version), digest: held.digest(), slots: [slot].into() };
    bench.report(RELAY, |report| report.audited.push(audited));
}

#[test]
fn an_audit_sorts_edges_into_matched_drifted_and_silent_and_repairs_the_drifted() {
    let mut bench = Bench::with_fleet(5);
    bench.put("a", "2");
    bench.leave(RELAY, [4]);
    let call = bench.start(Request::audit(channel(), AuditRequest::default()));
    let id = audit_ids(&bench)[0];
    report(&mut bench, id, 2, &content(&[("a", "2")]), 0);
    report(&mut bench, id, 1, &content(&[("a", "1")]), 1);
    report(&mut bench, id, 2, &content(&[("a", "edited")]), 2);
    report(&mut bench, id - 1, 2, &content(&[("a", "2")]), 3);
    assert!(bench.relays[RELAY].heard.contains(&Down::Repair {
        channel: channel(),
        shard: 0,
        slots: [2].into()
    }));

    bench.pass(seconds(30));
    let audit = reply!(Audit, bench.response(call));
    let listed: Vec<_> = audit.edges.iter().map(|it| (it.edge.as_str(), it.state)).collect();
    assert_eq!(audit.matched, 2);
    assert_eq!(listed, vec![("e2", Finding::Drifted), ("e3", Finding::Silent)]);
    assert_eq!(audit.behind, 1);
    assert_eq!(bench.center.gauges().totals.audit_drifted, 1);
    assert!(!bench.info().diverged);
}

#[test]
fn an_audit_ends_with_its_last_report_even_of_a_version_that_history_has_dropped() {
    let mut bench = Bench::with_fleet(1);
    bench.settings.history_versions = 2;
    bench.restart();
    bench.connect(RELAY);
    for value in ["2", "3", "4"] {
        bench.put("a", value);
    }
    let call = bench.start(Request::audit(channel(), AuditRequest::default()));
    let id = audit_ids(&bench)[0];
    report(&mut bench, id, 1, &content(&[("a", "1")]), 0);
    assert_eq!(reply!(Audit, bench.response(call)).matched, 1);
}

#[test]
fn each_channel_is_audited_unasked_once_a_day() {
    let mut bench = Bench::with_fleet(1);
    bench.pass(seconds(3 * DAY));
    assert_eq!(audit_ids(&bench).len(), 3);
    assert_eq!(reply!(Audit, bench.read(Read::last_audit())).silent, 1);
}
