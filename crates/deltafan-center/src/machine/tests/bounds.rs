//! Nothing that a token or a relay can add grows without a limit, and the center believes only what it signed.

use deltafan_api::{AuditRequest, ErrorCode, ForgetRequest};
use deltafan_core::{ChannelName, Digest, Position, Profile, SigningKey, Version};
use deltafan_link::{Announcement, Audited, ChannelReport, Down, Follow, Lookup, LookupOutcome, Report, Up};

use super::bench::*;
use crate::machine::*;
use crate::store::Table;

fn name(number: usize) -> ChannelName {
    format!("name-{number}").parse().unwrap()
}

/// Follows the channel with this number. Those below 100 are for the token `greedy`, and the others for `modest`.
fn follow(number: usize) -> Up {
    Up::Follow(Follow {
        channel: name(number),
        confirms: false,
        stable: None,
        candidate: None,
        snapshot: false,
        token: Some(if number < 100 { "greedy" } else { "modest" }.parse().unwrap()),
        safeguards: None,
    })
}

fn report(part: ChannelReport) -> Up {
    Up::Report(Report { channels: vec![part], ..Report::default() })
}

/// A report that announces the ephemeral edge `e` on the channel with this number.
fn arrival(number: usize, slot: u32) -> Up {
    let profile = Profile { presence: deltafan_core::Presence::Ephemeral, ..Profile::default() };
    let announcement =
        Announcement { has_subscribed: false, ..Announcement::new(slot, "e".parse().unwrap(), profile) };
    report(ChannelReport { announced: vec![announcement], ..ChannelReport::new(name(number)) })
}

#[derive(Debug, PartialEq)]
struct Refused<'a> {
    slots: Vec<u32>,
    reason: &'a str,
}

fn refused(bench: &Bench) -> Vec<Refused<'_>> {
    let refusals = bench.relays[RELAY].heard.iter().filter_map(|down| match down {
        Down::Refuse { slots, reason, .. } => Some(Refused { slots: slots.iter().collect(), reason }),
        _ => None,
    });
    refusals.collect()
}

#[test]
fn nothing_stays_of_a_pods_subscription_to_nothing() {
    let mut bench = Bench::with_fleet(0);
    for number in 0..50 {
        bench.say(RELAY, follow(number));
        bench.say(RELAY, arrival(number, 0));
    }
    bench.pass(seconds(2));
    assert_eq!(bench.center.channels().len(), 51);
    assert_eq!(bench.stored_rows(Table::Ledger), 100);

    for number in 0..25 {
        bench.say(RELAY, report(ChannelReport { left: [0].into(), ..ChannelReport::new(name(number)) }));
        bench.say(RELAY, Up::Unfollow(name(number)));
    }
    bench.pass(seconds(2));
    assert_eq!(bench.center.channels().len(), 26);
    assert_eq!(bench.stored_rows(Table::Ledger), 50);

    // The rest leave while the center is down.
    bench.relays[RELAY].copies.retain(|name, _| *name == channel());
    bench.restart();
    bench.connect(RELAY);
    bench.pass(seconds(2));
    assert_eq!(bench.center.channels().len(), 1);
    assert_eq!(bench.stored_rows(Table::Ledger), 0);
    assert_eq!(code(bench.ask(Request::edge(Scope::All, "e".parse().unwrap()))), ErrorCode::NotFound);
}

#[test]
fn edges_that_wait_behind_a_lost_relay_count_against_the_first_publish() {
    let mut bench = Bench::new();
    bench.add_relay("eu");
    bench.join(RELAY, "e", 3, "");
    bench.disconnect(RELAY);
    bench.put("a", "1");
    assert_eq!(bench.counts(), EdgeCounts { pending: 3, expected: 3, ..NO_EDGES });
}

#[test]
fn a_token_at_its_limit_of_edges_is_refused_while_others_join_even_after_a_restart() {
    let settings = Settings { max_edges: Limit { overall: 5, per_token: 3 }, ..Settings::default() };
    let mut bench = Bench::with(settings).and_fleet(0);
    bench.relays[RELAY].edge_token = Some("greedy");
    let greedy = bench.join(RELAY, "greedy", 4, "");
    assert_eq!(
        refused(&bench),
        [Refused {
            slots: vec![3],
            reason: "this token has its limit of 3 edges (the center's --max-edges-per-token)"
        }]
    );
    bench.leave(RELAY, greedy);
    bench.pass(seconds(2));
    bench.restart();
    bench.connect(RELAY);

    bench.rejoin(RELAY, [0, 3]);
    bench.relays[RELAY].edge_token = Some("modest");
    bench.join(RELAY, "modest", 3, "");
    assert_eq!(refused(&bench)[0].slots, [3]);
    assert_eq!(
        refused(&bench)[1],
        Refused { slots: vec![6], reason: "the center has its limit of 5 edges (--max-edges)" }
    );
    assert_eq!(bench.info().counts.total, 5);
    assert_eq!(bench.center.gauges().totals.edges_refused, 2);

    bench
        .ask(Request::forget(ForgetRequest {
            edges: vec!["greedy1".parse().unwrap()],
            relay: None,
            ..Default::default()
        }))
        .unwrap();
    bench.rejoin(RELAY, [6]);
    assert_eq!(refused(&bench).len(), 2);
    assert_eq!(bench.center.gauges().edges_online, 4);
}

#[test]
fn a_token_that_is_bound_to_one_edge_is_limited_in_that_edges_channels() {
    let mut bench =
        Bench::with(Settings { max_edges: Limit { overall: 9, per_token: 2 }, ..Settings::default() });
    bench.add_relay("eu");
    for number in 0..3 {
        bench.say(RELAY, arrival(number, 0));
    }
    assert!(
        matches!(refused(&bench)[..], [Refused { reason, .. }] if reason.contains("--max-edges-per-token"))
    );
}

#[test]
fn a_token_at_its_limit_of_channels_may_write_to_those_that_exist() {
    let mut bench =
        Bench::with(Settings { max_channels: Limit { overall: 3, per_token: 2 }, ..Settings::default() });
    let put = |bench: &mut Bench, token: &str, number| {
        let writer = Writer { token: Some(token.parse().unwrap()), ..Writer::default() };
        let response =
            bench.ask(Request::write(name(number), writer, Write::publish(changes(&[("a", token)]))));
        response.err()
    };
    for number in [0, 1] {
        assert!(put(&mut bench, "greedy", number).is_none());
    }
    bench.ask(Request::write(name(1), Writer::default(), Write::delete())).unwrap();
    bench.restart();
    let refusal = put(&mut bench, "greedy", 2).unwrap();
    assert_eq!(refusal.code, ErrorCode::LimitReached);
    assert!(refusal.message.contains("--max-channels-per-token"), "{refusal:?}");
    assert!(put(&mut bench, "greedy", 1).is_none());
    assert!(put(&mut bench, "modest", 2).is_none());
    assert!(put(&mut bench, "modest", 3).unwrap().message.contains("(--max-channels)"));
}

#[test]
fn a_relay_token_cannot_add_ever_new_names() {
    let mut bench =
        Bench::with(Settings { max_relays: Limit { overall: 9, per_token: 2 }, ..Settings::default() });
    let [first, _, third] = ["eu"; 3].map(|region| bench.add_relay(region));
    assert!(matches!(&bench.closed[..], [reason] if reason.contains("--max-relays-per-token")));
    bench.disconnect(first);
    bench.connect(first);
    bench.relays[third].token = "another";
    bench.connect(third);
    assert_eq!(bench.closed.len(), 1);
    assert_eq!(bench.center.relays(bench.now).len(), 3);
}

#[test]
fn a_token_that_waits_for_ever_new_names_is_declined_and_the_link_stays() {
    let mut bench =
        Bench::with(Settings { max_channels: Limit { overall: 5, per_token: 3 }, ..Settings::default() })
            .and_fleet(0);
    let declined = |bench: &mut Bench, number| {
        bench.say(RELAY, follow(number));
        match bench.relays[RELAY].heard.pop() {
            Some(Down::Decline { reason, .. }) => Some(reason),
            Some(Down::Transfer(_)) => None,
            heard => panic!("{heard:?}"),
        }
    };
    assert_eq!([0, 1, 2, 100].map(|number| declined(&mut bench, number)), [None, None, None, None]);
    assert!(declined(&mut bench, 3).unwrap().contains("--max-channels-per-token"));
    assert_eq!(declined(&mut bench, 101), None);
    assert!(declined(&mut bench, 102).unwrap().contains("(--max-channels)"));
    assert_eq!(bench.center.channels().len(), 6);
    assert_eq!(bench.put("a", "2"), 2);
    assert_eq!(bench.served(RELAY).version, 2);

    bench.say(RELAY, Up::Unfollow(name(0)));
    bench.ask(Request::write(name(1), Writer::default(), Write::publish(changes(&[("a", "1")])))).unwrap();
    assert_eq!([3, 4].map(|number| declined(&mut bench, number)), [None, None]);
}

#[test]
fn a_link_is_closed_part_of_the_way_through_a_report_of_huge_slot_numbers() {
    let mut bench = Bench::with_fleet(0);
    let part = |number| match arrival(number, deltafan_link::MAX_SLOTS_PER_SHARD - 1) {
        Up::Report(report) => report.channels,
        _ => unreachable!(),
    };
    let report = Up::Report(Report { channels: (0..20).flat_map(part).collect(), ..Report::default() });
    bench.center.handle_relay_message(bench.relays[RELAY].link, report, bench.now);
    assert_eq!(bench.center.channels().len(), 1 + 3);
    bench.run();
    assert!(matches!(&bench.closed[..], [reason] if reason.contains("far more slots")));
}

#[test]
fn a_position_that_the_center_did_not_sign_diverges_nothing() {
    let mut bench = Bench::with_fleet(1);
    let position = Position { version: Version::MAX, digest: Digest::from_bytes([1; 32]) };
    let forged = sign(&[SigningKey::from_seed(&[9; 32])], &channel(), position);
    let of_another_channel = sign(&[key()], &name(0), position);
    let of_another_version = sign(&[key()], &channel(), Position { version: v(7), ..position });
    let unsigned = sign(&[], &channel(), position);
    for signed in
        [None, Some(forged.clone()), Some(of_another_channel), Some(of_another_version), Some(unsigned)]
    {
        bench
            .say(RELAY, Up::Lookup(Lookup { channel: channel(), version: Version::MAX, signed, base: v(1) }));
        assert!(matches!(
            bench.relays[RELAY].heard.pop(),
            Some(Down::LookedUp { outcome: LookupOutcome::Gone, .. })
        ));
    }
    bench.say(RELAY, Up::Follow(Follow { stable: Some(forged), ..bench.relays[RELAY].follow(&channel()) }));
    assert!(!bench.info().diverged);
    assert_eq!(bench.put("a", "2"), 2);
}

/// A fleet whose history has dropped version 1, with jobs held.
fn with_short_history(edges: u32) -> Bench {
    let mut bench = Bench::with(Settings { history_versions: 2, ..Settings::default() }).and_fleet(edges);
    for value in ["2", "3", "4"] {
        bench.put("a", value);
    }
    bench.pass(seconds(2));
    bench.holds_jobs = true;
    bench
}

#[test]
fn audit_reports_start_no_job_unless_awaited_and_then_one_at_a_time() {
    let mut bench = with_short_history(20);
    let report_all = |bench: &mut Bench, id| {
        for slot in 0..20 {
            let digest = Digest::from_bytes([slot as u8; 32]);
            bench.report(RELAY, |report| {
                report.audited.push(Audited { id, version: v(1), digest, slots: [slot].into() })
            });
        }
    };
    report_all(&mut bench, 7);
    let call = bench.start(Request::audit(channel(), AuditRequest::default()));
    let Some(Down::Audit { id, .. }) = bench.relays[RELAY].heard.pop() else { panic!("no audit was sent") };
    report_all(&mut bench, id + 1);
    assert_eq!(bench.jobs.len(), 0);

    for _ in 0..3 {
        report_all(&mut bench, id);
    }
    assert_eq!(bench.jobs.len(), 1);
    bench.holds_jobs = false;
    bench.run();
    assert_eq!(reply!(Audit, bench.response(call)).drifted, 20);
}

#[test]
fn a_relay_cannot_pile_up_jobs_with_follows_or_lookups() {
    let mut bench = with_short_history(0);
    let position = Position { version: v(1), digest: content(&[("a", "1")]).digest() };
    let signed = Some(sign(&[key()], &channel(), position));
    for _ in 0..400 {
        bench.say(
            RELAY,
            Up::Follow(Follow { stable: signed.clone(), ..bench.relays[RELAY].follow(&channel()) }),
        );
        bench.say(RELAY, Up::Lookup(Lookup { channel: channel(), version: v(3), signed: None, base: v(4) }));
    }
    assert_eq!(bench.jobs.len(), 257);
    bench.holds_jobs = false;
    bench.pass(seconds(1));
    assert_eq!(bench.put("a", "5"), 5);
    assert_eq!(bench.served(RELAY).version, 5);
}
