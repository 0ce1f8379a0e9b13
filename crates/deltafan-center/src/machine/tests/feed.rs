//! What the center sends to each relay, and when.

use deltafan_api::SettingsChange;
use deltafan_core::{Content, SigningKey};
use deltafan_link::{Down, Follow, Lookup, LookupOutcome, Up};

use super::bench::*;
use crate::machine::*;

#[test]
fn a_slow_relay_gets_one_net_difference_and_shows_its_lag() {
    let mut bench = Bench::with_fleet(1);
    let quick = bench.add_relay("us");
    bench.relays[RELAY].confirms = false;
    bench.relays[RELAY].heard.clear();
    for n in 2..=20 {
        bench.put("a", &n.to_string());
    }
    bench.pass(seconds(3));
    assert_eq!(bench.relays[RELAY].transfers().len(), 1);
    assert_eq!(bench.served(quick).version, 20);
    assert_eq!(
        bench.center.relays(bench.now).iter().map(|it| it.lag_seconds).collect::<Vec<_>>(),
        [3.0, 0.0]
    );

    bench.relays[RELAY].confirms = true;
    bench.say(RELAY, Up::Follow(bench.relays[RELAY].confirmation(&channel())));
    let transfers = bench.relays[RELAY].transfers();
    assert_eq!(transfers.len(), 2);
    assert_eq!(transfers[1].from, v(2));
    assert_eq!(transfers[1].changes.listed().unwrap().len(), 1);
    assert_eq!(bench.center.relays(bench.now)[0].lag_seconds, 0.0);
}

#[test]
fn a_returning_relay_gets_a_delta_while_history_reaches_and_else_a_snapshot() {
    let mut bench = Bench::with(Settings { history_versions: 4, ..Settings::default() });
    bench.put("kept", "1");
    bench.add_relay("eu");
    for (missed, from) in [(0, 1), (3, 1), (10, 0)] {
        bench.disconnect(RELAY);
        for n in 0..missed {
            bench.put("a", &format!("{missed}.{n}"));
        }
        bench.restart();
        bench.connect(RELAY);
        assert_eq!(bench.relays[RELAY].transfers()[0].from, v(from));
        assert_eq!(Some(bench.served(RELAY).content.digest()), bench.info().digest);
    }
    assert!(!bench.info().diverged);
}

#[test]
fn following_an_unpublished_channel_gets_a_reply_and_leaves_nothing_behind() {
    let mut bench = Bench::new();
    bench.add_relay("eu");
    assert!(bench.relays[RELAY].transfers()[0].stable.is_none());
    bench.say(RELAY, Up::Unfollow(channel()));
    assert_eq!(bench.center.channels().len(), 0);
}

#[test]
fn a_relay_that_keeps_refusing_is_sent_a_snapshot_at_once_and_then_slowly() {
    let mut bench = Bench::with_fleet(1);
    bench.relays[RELAY].confirms = false;
    bench.relays[RELAY].heard.clear();
    for _ in 0..5 {
        bench.say(
            RELAY,
            Up::Follow(Follow { snapshot: true, ..bench.relays[RELAY].confirmation(&channel()) }),
        );
    }
    assert_eq!(bench.relays[RELAY].transfers().iter().map(|it| it.from).collect::<Vec<_>>(), [v(0)]);
    bench.pass(seconds(1));
    assert_eq!(bench.relays[RELAY].transfers().len(), 2);
}

#[test]
fn warm_and_public_channels_are_sent_unasked() {
    let mut bench = Bench::new();
    let publish = |bench: &mut Bench, name: &str| {
        let write = Write::publish(changes(&[("a", "1")]));
        bench.ask(Request::write(name.parse().unwrap(), Writer::default(), write)).unwrap();
    };
    publish(&mut bench, "warm.old");
    publish(&mut bench, "flags");
    bench.add_relay("eu");
    bench.connect_warm(RELAY, &["warm.*"]);
    publish(&mut bench, "warm.new");
    publish(&mut bench, "cold");
    let public = Write::settings(SettingsChange { public: Some(true), ..SettingsChange::default() });
    bench.ask(Request::write("flags".parse().unwrap(), Writer::default(), public)).unwrap();

    let held = |bench: &Bench, relay: usize| {
        bench.relays[relay].copies.keys().map(|it| it.to_string()).collect::<Vec<_>>()
    };
    assert_eq!(held(&bench, RELAY), ["flags", "waf", "warm.new", "warm.old"]);
    bench.restart();
    bench.add_relay("us");
    assert_eq!(held(&bench, 1), ["flags", "waf"]);
    assert!(bench.relays[1].transfers().last().unwrap().public);
}

#[test]
fn a_new_signing_key_signs_what_relays_already_hold() {
    let mut bench = Bench::with_fleet(1);
    let newer = SigningKey::from_seed(&[8; 32]);
    bench.center.set_signing_keys(vec![key(), newer.clone()]);
    bench.run();
    let transfer = bench.relays[RELAY].transfers().pop().unwrap();
    assert_eq!(transfer.changes, Default::default());
    for signer in [key(), newer] {
        assert!(transfer.stable.as_ref().unwrap().is_vouched_for(&channel(), &[signer.update_key()]));
    }
}

/// The first relay asks about `version`. With `signed`, it shows the center's signature for that content.
pub(super) fn look_up(bench: &mut Bench, version: u64, signed: Option<&Content>) -> LookupOutcome {
    let base = v(bench.served(RELAY).version);
    let position =
        |content: &Content| deltafan_core::Position { version: v(version), digest: content.digest() };
    let signed = signed.map(|content| sign(&[key()], &channel(), position(content)));
    bench.say(RELAY, Up::Lookup(Lookup { channel: channel(), version: v(version), signed, base }));
    match bench.relays[RELAY].heard.pop() {
        Some(Down::LookedUp { outcome, .. }) => outcome,
        other => panic!("expected a reply to the lookup, got {other:?}"),
    }
}

#[test]
fn a_lookup_gives_the_way_back_to_a_version_that_history_holds() {
    let mut bench = Bench::with_fleet(1);
    bench.put("b", "1");
    bench.put("a", "2");
    let LookupOutcome::Found { position, changes } = look_up(&mut bench, 1, None) else {
        panic!("not found")
    };
    let old = content(&[("a", "1")]);
    assert_eq!(super::relay::apply(&bench.served(RELAY).content, &changes, old.digest()), old);
    assert_eq!(position.version, v(1));
    assert_eq!(look_up(&mut bench, 9, None), LookupOutcome::Gone);
    assert!(!bench.info().diverged);
}

#[test]
fn an_edit_of_a_large_value_is_packed_once_for_all_relays() {
    let list = |edited: u32| {
        (0..20_000).map(|line| format!("{}\n", line * 7919 + u32::from(line == edited))).collect::<String>()
    };
    let mut bench = Bench::with_fleet(0);
    let relays = [RELAY, bench.add_relay("us"), bench.add_relay("asia")];
    bench.put("list", &list(1));
    bench.holds_jobs = true;
    bench.start_write(Write::publish(changes(&[("list", &list(10_000))])));
    while bench.info().version == v(2) {
        bench.finish_job();
        bench.run();
    }
    // The packing is a write's job, so it does not queue behind relays that are catching up.
    assert_eq!(bench.jobs.iter().map(Job::kind).collect::<Vec<_>>(), [JobKind::Write]);

    // The job outlives the relay for which it was started.
    bench.disconnect(RELAY);
    bench.holds_jobs = false;
    bench.run();
    for relay in &relays[1..] {
        assert_eq!(bench.served(*relay).content.get("list").unwrap(), &list(10_000));
        assert!(bench.relays[*relay].transfers().last().unwrap().changes.size_bytes() < 100);
    }
}
