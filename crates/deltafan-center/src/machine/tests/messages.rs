//! Sending messages: their numbers, and their expiry.

use std::time::Duration;

use deltafan_api::{ErrorCode, RollbackRequest};
use deltafan_core::cursor::{expiry_ms, message_number};

use super::bench::*;
use crate::machine::*;
use crate::store::Table;

pub(super) fn send(bench: &mut Bench, ttl: Duration) -> Response {
    bench.write(Write::message("purge /".into(), Some(ttl)))
}

#[test]
fn the_same_body_twice_is_two_messages_and_each_expires_on_its_own_time() {
    let mut bench = Bench::new();
    bench.add_relay("eu");
    let numbers = [60, 10].map(|ttl| reply!(Published, send(&mut bench, seconds(ttl))).number);
    assert_eq!(numbers, [Some(1), Some(2)]);
    bench.pass(seconds(10));
    let Served { version, content: served } = bench.served(RELAY);
    let expiry = expiry_ms(&served, 1).expect("the expiry travels with the message");
    let expiries = format!(",{expiry},{}", expiry - 50_000);
    let left = [("0000000000000001", "purge /"), ("expires/000000000000000", &expiries), ("last", "2")];
    assert_eq!(version, 3);
    assert_eq!(served, content(&left));

    bench.restart();
    bench.pass(seconds(49));
    assert_eq!(bench.info().keys, 3);
    bench.pass(seconds(1));
    assert_eq!(bench.info().keys, 1);
    assert_eq!(bench.stored_rows(Table::Expiries), 0);
}

#[test]
fn ten_messages_share_a_key_of_expiries_which_goes_with_the_last_of_them() {
    let mut bench = Bench::new();
    bench.add_relay("eu");
    for number in 1..=25 {
        send(&mut bench, seconds(if number == 14 { 60 } else { 10 })).unwrap();
    }
    assert_eq!(bench.info().keys, 25 + 3 + 1);
    bench.pass(seconds(11));
    let served = bench.served(RELAY).content;
    let keys: Vec<_> = served.snapshot().into_iter().map(|change| change.key.to_string()).collect();
    assert_eq!(keys, ["0000000000000014", "expires/000000000000001", "last"]);
    assert_eq!(expiry_ms(&served, 14), expiry_ms(&served, 13).map(|at_ms| at_ms + 50_000));
}

#[test]
fn a_full_channel_drops_only_its_oldest_message_also_after_a_restart() {
    let mut bench = Bench::with(Settings { max_channel_messages: 3, ..Settings::default() });
    bench.add_relay("eu");
    for number in 1..=24_u64 {
        send(&mut bench, seconds(600)).unwrap();
        bench.pass(seconds(1));
        let served = bench.served(RELAY).content;
        let mut held: Vec<_> = served.iter().filter_map(|(key, _)| message_number(key)).collect();
        held.sort_unstable();
        assert_eq!(held, (number.saturating_sub(2).max(1)..=number).collect::<Vec<_>>());
        assert!(held.iter().all(|number| expiry_ms(&served, *number).is_some()));
        assert_eq!(served.len(), held.len() + if held[0] / 10 == number / 10 { 2 } else { 3 });
        if number == 12 {
            bench.restart();
            bench.connect(RELAY);
        }
    }
}

#[test]
fn an_expiry_that_cannot_be_stored_is_tried_again() {
    let mut bench = Bench::new();
    send(&mut bench, seconds(1)).unwrap();
    bench.store_is_down = true;
    bench.pass(seconds(5));
    assert_eq!(bench.info().keys, 3);
    bench.store_is_down = false;
    bench.pass(seconds(1));
    assert_eq!(bench.info().keys, 1);
}

#[test]
fn a_channel_keeps_the_kind_of_its_first_publish() {
    let mut bench = Bench::new();
    send(&mut bench, seconds(60)).unwrap();
    assert_eq!(code(bench.publish(changes(&[("a", "1")]))), ErrorCode::WrongKind);
    assert_eq!(code(bench.write(Write::roll_back(RollbackRequest::default()))), ErrorCode::WrongKind);

    let mut bench = Bench::new();
    bench.put("a", "1");
    assert_eq!(code(send(&mut bench, seconds(60))), ErrorCode::WrongKind);
}

#[test]
fn a_bad_ttl_uses_up_no_number() {
    let mut bench = Bench::new();
    assert_eq!(code(send(&mut bench, Duration::ZERO)), ErrorCode::BadRequest);
    assert_eq!(code(send(&mut bench, Duration::MAX)), ErrorCode::BadRequest);
    assert_eq!(reply!(Published, send(&mut bench, seconds(1))).number, Some(1));
}

#[test]
fn numbers_go_on_after_the_channel_is_deleted() {
    let mut bench = Bench::new();
    send(&mut bench, seconds(5)).unwrap();
    bench.write(Write::delete()).unwrap();
    bench.pass(seconds(10));
    bench.restart();
    let sent = reply!(Published, send(&mut bench, seconds(5)));
    assert_eq!(sent.version, v(3));
    assert_eq!(sent.number, Some(2));
}
