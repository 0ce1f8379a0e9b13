//! A channel's history: its limits, rollbacks, diffs and listings.

use deltafan_api::{
    Cause, DiffQuery, ErrorCode, HistoryQuery, KeyChange, KeysQuery, PublishRequest, RollbackRequest,
};
use deltafan_core::Change;

use super::bench::*;
use crate::machine::*;
use crate::store::Table;

fn roll_back(bench: &mut Bench, to: Option<u64>) -> Response {
    bench.write(Write::roll_back(RollbackRequest { to: to.map(v), ..RollbackRequest::default() }))
}

fn versions(bench: &mut Bench) -> Vec<deltafan_api::VersionInfo> {
    reply!(History, bench.read(Read::history(HistoryQuery::default()))).versions
}

#[test]
fn repeating_a_bare_rollback_goes_further_back() {
    let mut bench = Bench::new();
    for value in ["A", "B", "C"] {
        bench.put("a", value);
    }
    for expected in ["B", "A"] {
        roll_back(&mut bench, None).unwrap();
        assert_eq!(bench.get("a").unwrap(), expected);
        bench.restart();
    }
    assert_eq!(code(roll_back(&mut bench, None)), ErrorCode::NothingToRollBack);
    assert_eq!(reply!(Published, roll_back(&mut bench, Some(3))).version, v(6));
    assert_eq!(bench.get("a").unwrap(), "C");
}

#[test]
fn a_bare_rollback_skips_what_was_rolled_back_unless_it_was_published_again() {
    let mut bench = Bench::new();
    bench.put("a", "good");
    bench.put("a", "doubtful");
    roll_back(&mut bench, None).unwrap();
    bench.put("a", "bad");
    assert_eq!(reply!(Published, roll_back(&mut bench, None)).restored, Some(v(3)));
    bench.put("a", "doubtful");
    bench.put("a", "worse");
    assert_eq!(reply!(Published, roll_back(&mut bench, None)).restored, Some(v(6)));
}

#[test]
fn history_says_who_and_why_and_keeps_the_failures_that_a_fix_would_hide() {
    let mut bench = Bench::with_fleet(2);
    bench
        .publish(PublishRequest { message: Some("try".into()), ..changes(&[("a", "2"), ("b", "1")]) })
        .unwrap();
    bench.nack(RELAY, 2, "syntax", [0, 1]);
    bench.put("a", "3");
    bench.ack(RELAY, 3, [0, 1]);
    bench.restart();

    let tried = versions(&mut bench).remove(1);
    assert_eq!(tried.version, v(2));
    assert_eq!(tried.author.as_str(), "ci");
    assert_eq!(tried.message.as_deref(), Some("try"));
    assert_eq!(tried.cause, Cause::Publish);
    assert_eq!(tried.changes, 2);
    assert_eq!(tried.counts.failed, 2);
    assert_eq!(tried.reasons[0].reason, "syntax");
    let page =
        reply!(History, bench.read(Read::history(HistoryQuery { before: Some(v(3)), limit: Some(1) })));
    assert_eq!(page.versions.len(), 1);
    assert_eq!(page.next, Some(v(2)));
}

#[test]
fn history_levels_off_at_its_count_in_the_store_too() {
    let mut bench = Bench::with(Settings { history_versions: 32, ..Settings::default() });
    for n in 1..=200 {
        bench.put("a", &n.to_string());
        assert!(bench.stored_rows(Table::Versions) <= 32 && bench.stored_rows(Table::History) <= 32);
    }
    assert_eq!(code(roll_back(&mut bench, Some(100))), ErrorCode::VersionGone);
    assert_eq!(code(roll_back(&mut bench, Some(201))), ErrorCode::NotFound);
    let oldest = versions(&mut bench).pop().unwrap().version;
    roll_back(&mut bench, Some(oldest.get())).unwrap();
    assert_eq!(bench.get("a").unwrap(), oldest.to_string());
}

#[test]
fn history_levels_off_at_its_bytes_but_can_always_undo_the_newest_version() {
    let mut bench = Bench::with(Settings { history_bytes: 3500, ..Settings::default() });
    for letter in ["a", "b", "c", "d", "e", "f"] {
        bench.put("a", &letter.repeat(1000));
    }
    assert_eq!(versions(&mut bench).len(), 3);
    let huge = "g".repeat(9000);
    bench.put("a", &huge);
    bench.put("a", "small");
    roll_back(&mut bench, None).unwrap();
    assert_eq!(bench.get("a").unwrap(), huge);
}

#[test]
fn a_diff_spans_versions_and_shows_text_only_to_those_who_may_see_values() {
    let mut bench = Bench::new();
    bench.publish(changes(&[("kept", "1"), ("edited", "one\ntwo\n"), ("removed", "x")])).unwrap();
    bench.publish(changes(&[("added", "y"), ("edited", "one\n2\n")])).unwrap();
    bench
        .publish(PublishRequest {
            changes: vec![Change::delete("removed".parse().unwrap())],
            ..Default::default()
        })
        .unwrap();
    bench.put("later", "z");

    let query = DiffQuery { from: Some(v(1)), to: Some(v(3)), ..DiffQuery::default() };
    let diff = reply!(Diff, bench.read(Read::diff(query.clone(), deltafan_core::Role::Publisher)));
    let kinds: Vec<_> = diff.keys.iter().map(|key| (key.key.as_str(), key.change)).collect();
    assert_eq!(
        kinds,
        [("added", KeyChange::Added), ("edited", KeyChange::Changed), ("removed", KeyChange::Deleted)]
    );
    assert!(diff.keys[1].text.as_ref().unwrap().contains("-two\n+2\n"));
    let for_viewer = reply!(Diff, bench.read(Read::diff(query, deltafan_core::Role::Viewer)));
    assert!(for_viewer.keys.iter().all(|key| key.text.is_none()));
}

#[test]
fn the_pages_of_a_key_listing_agree_while_publishes_go_on() {
    let mut bench = Bench::new();
    bench.publish(changes(&[("d/3", ""), ("d/1", ""), ("x", ""), ("d/2", "")])).unwrap();
    let query = KeysQuery { prefix: Some("d/".into()), limit: Some(2), ..KeysQuery::default() };
    let first = reply!(KeyList, bench.read(Read::keys(query.clone())));
    bench.put("d/4", "");
    let second = reply!(
        KeyList,
        bench.read(Read::keys(KeysQuery { version: Some(first.version), after: first.next, ..query }))
    );
    let keys: Vec<_> = first.keys.iter().chain(&second.keys).map(|key| key.key.as_str()).collect();
    assert_eq!(keys, vec!["d/1", "d/2", "d/3"]);
    assert_eq!(second.next.as_ref(), None);
}
