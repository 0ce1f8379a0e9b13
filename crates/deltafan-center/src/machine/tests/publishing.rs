//! Publishing: durability, limits, guards and idempotency keys.

use bytes::Bytes;
use deltafan_api::{ErrorCode, PublishRequest, SettingsChange};
use deltafan_core::Change;

use super::bench::*;
use crate::machine::*;
use crate::store::{Batch, Table};

/// A publish of `a` under an idempotency key. Requests with the same `fingerprint` count as the same request.
fn keyed(key: &str, fingerprint: u8, value: &str) -> Request<deltafan_api::Published> {
    let idempotency = Some(Idempotency { key: key.into(), fingerprint: [fingerprint; 32] });
    Request::write(
        channel(),
        Writer { author: "ci".into(), idempotency, ..Writer::default() },
        Write::publish(changes(&[("a", value)])),
    )
}

fn many_keys(count: usize) -> PublishRequest {
    let changes = (0..count).map(|n| Change::put(format!("k{n}").parse().unwrap(), n.to_string())).collect();
    PublishRequest { changes, ..PublishRequest::default() }
}

#[test]
fn a_publish_is_neither_replied_to_nor_shown_nor_sent_before_it_is_durable() {
    let mut bench = Bench::with_fleet(1);
    bench.holds_commits = true;
    let id = bench.start_write(Write::publish(changes(&[("a", "2")])));
    assert!(bench.responses.is_empty());
    assert_eq!(bench.get("a").unwrap().as_str(), "1");
    assert_eq!(bench.served(RELAY).version, 1);

    bench.holds_commits = false;
    bench.run();
    assert_eq!(reply!(Published, bench.response(id)).version, v(2));
    assert_eq!(bench.served(RELAY), Served { version: 2, content: content(&[("a", "2")]) });
}

#[test]
fn publishes_that_arrive_during_a_commit_share_the_next() {
    let mut bench = Bench::new();
    bench.holds_commits = true;
    let ids: Vec<_> =
        (0..50).map(|n| bench.start_write(Write::publish(changes(&[("a", &n.to_string())])))).collect();
    for _ in 0..2 {
        assert_eq!(bench.commits.len(), 1);
        bench.finish_commit();
        bench.run();
    }
    for (id, version) in ids.into_iter().zip(1..) {
        assert_eq!(reply!(Published, bench.response(id)).version, v(version));
    }
}

#[test]
fn a_failed_commit_changes_nothing_and_refuses_all_that_was_built_on_it() {
    let mut bench = Bench::with_fleet(1);
    bench.holds_commits = true;
    bench.store_is_down = true;
    let first = bench.start(keyed("once", 1, "2"));
    let unchanged = bench.start_write(Write::publish(changes(&[("a", "2")])));
    bench.holds_jobs = true;
    let large = bench.start_write(Write::publish(many_keys(500)));
    bench.finish_commit();
    bench.holds_commits = false;
    bench.holds_jobs = false;
    bench.store_is_down = false;
    bench.run();

    for id in [first, unchanged, large] {
        let refusal = bench.response(id).unwrap_err();
        assert!(refusal.code == ErrorCode::Unavailable && refusal.message.contains("disk full"));
    }
    assert_eq!(bench.info().version, v(1));
    assert_eq!(bench.served(RELAY).version, 1);
    assert_eq!(reply!(Published, bench.ask(keyed("once", 1, "2"))).version, v(2));
    assert_eq!(bench.get("a").unwrap(), "2");
}

#[test]
fn a_large_publish_holds_up_only_its_own_channel() {
    let mut bench = Bench::new();
    bench.holds_jobs = true;
    let large = bench.start_write(Write::publish(many_keys(1000)));
    let behind = bench.start_write(Write::publish(changes(&[("a", "1")])));
    let other =
        Request::write("other".parse().unwrap(), Writer::default(), Write::publish(changes(&[("a", "1")])));
    assert!(bench.ask(other).is_ok() && bench.responses.is_empty());

    bench.holds_jobs = false;
    bench.run();
    let digest = reply!(Published, bench.response(large)).digest.to_string();
    assert_eq!(digest, "fbe272993f546c4bc8b8bd4f2651b701d9423496d53c202f71441938dca60386");
    assert_eq!(reply!(Published, bench.response(behind)).version, v(2));
}

#[test]
fn a_publish_that_changes_nothing_gives_the_current_position() {
    let mut bench = Bench::new();
    assert_eq!(reply!(Published, bench.publish(changes(&[]))).version, v(0));
    assert_eq!(code(bench.read(Read::info())), ErrorCode::NotFound);
    bench.put("a", "1");
    let again = reply!(Published, bench.publish(changes(&[("a", "1")])));
    assert_eq!(again.version, v(1));
    assert!(!again.created);
}

#[test]
fn if_version_is_judged_against_writes_that_are_not_durable_yet() {
    let mut bench = Bench::new();
    bench.holds_commits = true;
    let racing = ["1", "2"].map(|value| {
        bench.start_write(Write::publish(PublishRequest {
            if_version: Some(v(0)),
            ..changes(&[("a", value)])
        }))
    });
    bench.holds_commits = false;
    bench.run();
    assert!(bench.response(racing[0]).is_ok());
    assert_eq!(code(bench.response(racing[1])), ErrorCode::VersionConflict);
}

#[test]
fn replace_removes_over_half_the_keys_only_when_allowed() {
    let mut bench = Bench::new();
    bench.publish(many_keys(4)).unwrap();
    let keeping = |count| PublishRequest { replace: true, ..many_keys(count) };
    assert_eq!(code(bench.publish(keeping(1))), ErrorCode::MassDelete);
    bench.publish(keeping(2)).unwrap();
    bench.publish(PublishRequest { allow_mass_delete: true, ..keeping(0) }).unwrap();
    assert_eq!(bench.info().version, v(3));
    assert_eq!(bench.info().keys, 0);
}

#[test]
fn each_limit_admits_its_own_size_and_refuses_one_more() {
    let mut bench = Bench::with(Settings {
        max_key_bytes: 3,
        max_value_bytes: 5,
        max_publish_bytes: 12,
        max_channel_keys: 4,
        max_channel_bytes: 19,
        ..Settings::default()
    });
    for too_large in [&[("abcd", "")][..], &[("a", "123456")], &[("a", "12345"), ("bb", "12345")]] {
        assert_eq!(code(bench.publish(changes(too_large))), ErrorCode::TooLarge);
    }
    assert_eq!(code(bench.publish(changes(&[("a", "1"), ("a", "2")]))), ErrorCode::BadRequest);
    bench.publish(changes(&[("a", "12345"), ("b", "12345")])).unwrap();
    assert_eq!(code(bench.publish(changes(&[("abc", "12345")]))), ErrorCode::ChannelFull);
    assert_eq!(code(bench.publish(changes(&[("c", ""), ("d", ""), ("e", "")]))), ErrorCode::ChannelFull);
    assert_eq!(reply!(Published, bench.publish(changes(&[("abc", "123"), ("d", "")]))).version, v(2));
}

#[test]
fn the_size_guard_refuses_growth_past_its_factor_without_the_flag() {
    let mut bench = Bench::new();
    bench.put("a", "12");
    let guard =
        |factor| Write::settings(SettingsChange { size_guard: Some(Some(factor)), ..Default::default() });
    assert_eq!(code(bench.write(guard(0.5))), ErrorCode::BadRequest);
    bench.write(guard(2.0)).unwrap();
    bench.restart();
    assert_eq!(code(bench.publish(changes(&[("a", "12345")]))), ErrorCode::SizeGuard);
    bench.put("a", "1234");
    bench.publish(PublishRequest { allow_growth: true, ..changes(&[("a", "123456789")]) }).unwrap();
}

#[test]
fn an_idempotency_key_gives_its_first_reply_across_a_restart_until_it_runs_out() {
    let mut bench = Bench::new();
    let first = reply!(Published, bench.ask(keyed("once", 1, "1")));
    bench.put("a", "later");
    bench.restart();
    bench.pass(bench.settings.idempotency_life - seconds(1));
    assert_eq!(reply!(Published, bench.ask(keyed("once", 1, "1"))), first);
    assert_eq!(code(bench.ask(keyed("once", 2, "2"))), ErrorCode::IdempotencyMismatch);
    assert_eq!(bench.get("a").unwrap(), "later");

    bench.pass(seconds(2 * HOUR));
    assert_eq!(bench.stored_rows(Table::Idempotency), 0);
    assert_eq!(reply!(Published, bench.ask(keyed("once", 2, "2"))).version, v(3));
}

#[test]
fn a_repeat_that_races_its_first_try_makes_one_version() {
    let mut bench = Bench::new();
    bench.holds_commits = true;
    let [first, repeat] = [(); 2].map(|()| bench.start(keyed("once", 1, "1")));
    assert!(bench.responses.is_empty());
    bench.holds_commits = false;
    bench.run();
    assert_eq!(reply!(Published, bench.response(first)), reply!(Published, bench.response(repeat)));
}

#[test]
fn only_the_newest_idempotency_keys_of_a_channel_are_kept() {
    let mut bench = Bench::with(Settings { idempotency_keys: 43, ..Settings::default() });
    for n in 0..50 {
        bench.ask(keyed(&n.to_string(), 1, &n.to_string())).unwrap();
    }
    assert_eq!(reply!(Published, bench.ask(keyed("20", 1, "20"))).version, v(21));
    bench.restart();
    assert_eq!(bench.stored_rows(Table::Idempotency), 43);
    assert_eq!(reply!(Published, bench.ask(keyed("7", 1, "7"))).version, v(8));
    assert_eq!(reply!(Published, bench.ask(keyed("6", 1, "6"))).version, v(51));
}

#[test]
fn a_key_too_long_for_the_stores_index_survives_a_restart() {
    let mut bench = Bench::with(Settings { max_key_bytes: 4096, ..Settings::default() });
    let key = "k".repeat(4096);
    bench.put(&key, "1");
    bench.restart();
    assert_eq!(bench.get(&key).unwrap(), "1");
}

#[test]
fn deleting_a_channel_erases_its_values_and_never_reuses_a_version() {
    let mut bench = Bench::with_fleet(1);
    bench.put("secret", "hunter2");
    bench.put("secret", "hunter3");
    assert_eq!(reply!(Published, bench.write(Write::delete())).version, v(4));
    assert!(bench.relays[RELAY].transfers().last().is_some_and(|it| it.deleted && it.erased_below == v(4)));
    assert_eq!([Table::Values, Table::History].map(|table| bench.stored_rows(table)), [0, 0]);

    bench.restart();
    assert_eq!(code(bench.read(Read::info())), ErrorCode::NotFound);
    assert_eq!(bench.center.gauges().channels, 0);
    let new = PublishRequest { if_version: Some(v(0)), ..changes(&[("b", "1")]) };
    assert_eq!(reply!(Published, bench.publish(new)).version, v(5));
    let old_value = Read::value("secret".parse().unwrap(), Some(v(3)));
    assert_eq!(code(bench.read(old_value)), ErrorCode::VersionGone);
}

#[test]
fn rows_that_are_damaged_or_newer_stop_the_load() {
    let mut bench = Bench::new();
    bench.put("a", "1");
    let fault_with = |table, key: &[u8], value: &'static [u8]| {
        let mut rows = bench.rows.clone();
        let mut batch = Batch::new();
        batch.put(table, "waf", key, Bytes::from_static(value));
        rows.apply(&batch);
        load(&rows, &bench.settings, bench.now).err().unwrap().to_string()
    };
    assert!(fault_with(Table::Values, b"a", b"2").contains("digest"));
    assert!(fault_with(Table::Channels, b"", &[0; 64]).contains("damaged"));
    assert!(fault_with(Table::Channels, b"", &[2, 0]).contains("newer deltafan"));
}
