//! Nothing that a token or a relay can add grows without a limit, and the center believes only what it signed.

use deltafan_api::{AuditRequest, ErrorCode, ForgetRequest};
use deltafan_core::{ChannelName, Digest, Position, Profile, SignedPosition, SigningKey, Version};
use deltafan_link::{Announcement, Audited, ChannelReport, Down, Follow, Lookup, LookupOutcome, Report, Up};

use super::bench::*;
use crate::machine::*;
use crate::store::Table;

fn name(number: usize) -> ChannelName {
    format!("name-{number}").parse().unwrap()
}

fn follow(number: usize) -> Up {
    Up::Follow(Follow {
        channel: name(number),
        confirms: false,
        stable: None,
        candidate: None,
        snapshot: false,
        token: Some(["greedy", "modest"][number / 100].parse().unwrap()),
        safeguards: None,
    })
}

fn report(part: ChannelReport) -> Up {
    Up::Report(Report { channels: vec![part], ..Report::default() })
}

fn arrival(number: usize, slot: u32) -> Up {
    let profile = Profile { presence: deltafan_core::Presence::Ephemeral, ..Profile::default() };
    let announcement =
        Announcement { has_subscribed: false, ..Announcement::new(slot, "e".parse().unwrap(), profile) };
    report(ChannelReport { announced: vec![announcement], ..ChannelReport::new(name(number)) })
}

fn refused(bench: &Bench) -> Vec<(Vec<u32>, &str)> {
    let refusals = bench.relays[0].heard.iter().filter_map(|down| match down {
        Down::Refuse { slots, reason, .. } => Some((slots.iter().collect(), reason.as_str())),
        _ => None,
    });
    refusals.collect()
}

#[test]
fn nothing_stays_of_a_pods_subscription_to_nothing() {
    let mut bench = Bench::with_fleet(0);
    for number in 0..50 {
        bench.say(0, follow(number));
        bench.say(0, arrival(number, 0));
    }
    bench.pass(seconds(2));
    assert_eq!((bench.center.channels().len(), bench.stored_rows(Table::Ledger)), (51, 100));

    for number in 0..25 {
        bench.say(0, report(ChannelReport { left: [0].into(), ..ChannelReport::new(name(number)) }));
        bench.say(0, Up::Unfollow(name(number)));
    }
    bench.pass(seconds(2));
    assert_eq!((bench.center.channels().len(), bench.stored_rows(Table::Ledger)), (26, 50));

    // The rest leave while the center is down.
    bench.relays[0].copies.retain(|name, _| *name == channel());
    bench.restart();
    bench.connect(0, &[]);
    bench.pass(seconds(2));
    assert_eq!((bench.center.channels().len(), bench.stored_rows(Table::Ledger)), (1, 0));
    assert_eq!(code(bench.ask(Request::edge(Scope::All, "e".parse().unwrap()))), ErrorCode::NotFound);
}

#[test]
fn edges_that_wait_behind_a_lost_relay_count_against_the_first_publish() {
    let mut bench = Bench::new();
    bench.add_relay("eu");
    bench.join(0, "e", 3, "");
    bench.disconnect(0);
    bench.put("a", "1");
    assert_eq!(bench.counts(), [0, 0, 3, 0, 0, 3]);
}

#[test]
fn a_token_at_its_limit_of_edges_is_refused_while_others_join_even_after_a_restart() {
    let settings = Settings { max_edges: Limit { overall: 5, per_token: 3 }, ..Settings::default() };
    let mut bench = Bench::with(settings).and_fleet(0);
    bench.relays[0].edge_token = Some("greedy");
    let greedy = bench.join(0, "greedy", 4, "");
    assert_eq!(
        refused(&bench),
        [(vec![3], "this token has its limit of 3 edges (the center's --max-edges-per-token)")]
    );
    bench.leave(0, greedy);
    bench.pass(seconds(2));
    bench.restart();
    bench.connect(0, &[]);

    bench.rejoin(0, [0, 3]);
    bench.relays[0].edge_token = Some("modest");
    bench.join(0, "modest", 3, "");
    assert_eq!(refused(&bench)[0].0, [3]);
    assert_eq!(refused(&bench)[1], (vec![6], "the center has its limit of 5 edges (--max-edges)"));
    assert_eq!((bench.info().counts.total, bench.center.gauges().totals.edges_refused), (5, 2));

    bench
        .ask(Request::forget(ForgetRequest {
            edges: vec!["greedy1".parse().unwrap()],
            relay: None,
            ..Default::default()
        }))
        .unwrap();
    bench.rejoin(0, [6]);
    assert_eq!((refused(&bench).len(), bench.center.gauges().edges_online), (2, 4));
}

#[test]
fn a_token_that_is_bound_to_one_edge_is_limited_in_that_edges_channels() {
    let mut bench =
        Bench::with(Settings { max_edges: Limit { overall: 9, per_token: 2 }, ..Settings::default() });
    bench.add_relay("eu");
    (0..3).for_each(|number| bench.say(0, arrival(number, 0)));
    assert!(matches!(refused(&bench)[..], [(_, reason)] if reason.contains("--max-edges-per-token")));
}

#[test]
fn a_token_at_its_limit_of_channels_may_write_to_those_that_exist() {
    let mut bench =
        Bench::with(Settings { max_channels: Limit { overall: 3, per_token: 2 }, ..Settings::default() });
    let put = |bench: &mut Bench, token: &str, number| {
        let writer = Writer { token: Some(token.parse().unwrap()), ..Writer::default() };
        let response =
            bench.ask(Request::write(name(number), writer, Write::publish(changes(&[("a", token)]))));
        response.err().map(|refusal| (refusal.code, refusal.message))
    };
    assert_eq!([0, 1].map(|number| put(&mut bench, "greedy", number)), [None, None]);
    bench.ask(Request::write(name(1), Writer::default(), Write::delete())).unwrap();
    bench.restart();
    let (code, message) = put(&mut bench, "greedy", 2).unwrap();
    assert!(code == ErrorCode::LimitReached && message.contains("--max-channels-per-token"), "{message}");
    assert_eq!([put(&mut bench, "greedy", 1), put(&mut bench, "modest", 2)], [None, None]);
    assert!(put(&mut bench, "modest", 3).unwrap().1.contains("(--max-channels)"));
}

#[test]
fn a_relay_token_cannot_add_ever_new_names() {
    let mut bench =
        Bench::with(Settings { max_relays: Limit { overall: 9, per_token: 2 }, ..Settings::default() });
    let [first, _, third] = ["eu"; 3].map(|region| bench.add_relay(region));
    assert!(matches!(&bench.closed[..], [reason] if reason.contains("--max-relays-per-token")));
    bench.disconnect(first);
    bench.connect(first, &[]);
    bench.relays[third].token = "another";
    bench.connect(third, &[]);
    assert_eq!((bench.closed.len(), bench.center.relays(bench.now).len()), (1, 3));
}

#[test]
fn a_token_that_waits_for_ever_new_names_is_declined_and_the_link_stays() {
    let mut bench =
        Bench::with(Settings { max_channels: Limit { overall: 5, per_token: 3 }, ..Settings::default() })
            .and_fleet(0);
    let declined = |bench: &mut Bench, number| {
        bench.say(0, follow(number));
        match bench.relays[0].heard.pop() {
            Some(Down::Decline { reason, .. }) => Some(reason),
            Some(Down::Transfer(_)) => None,
            heard => panic!("{heard:?}"),
        }
    };
    assert_eq!([0, 1, 2, 100].map(|number| declined(&mut bench, number)), [None, None, None, None]);
    assert!(declined(&mut bench, 3).unwrap().contains("--max-channels-per-token"));
    assert_eq!(declined(&mut bench, 101), None);
    assert!(declined(&mut bench, 102).unwrap().contains("(--max-channels)"));
    assert_eq!((bench.center.channels().len(), bench.put("a", "2"), bench.served(0).0), (6, 2, 2));

    bench.say(0, Up::Unfollow(name(0)));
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
    bench.center.handle_relay_message(bench.relays[0].link, report, bench.now);
    assert_eq!(bench.center.channels().len(), 1 + 3);
    bench.run();
    assert!(matches!(&bench.closed[..], [reason] if reason.contains("far more slots")));
}

#[test]
fn a_position_that_the_center_did_not_sign_diverges_nothing() {
    let mut bench = Bench::with_fleet(1);
    let position = Position { version: Version::MAX, digest: Digest::from_bytes([1; 32]) };
    let forged = SignedPosition::sign(&[SigningKey::from_seed(&[9; 32])], &channel(), position, false);
    let of_another_channel = SignedPosition::sign(&[key()], &name(0), position, false);
    let of_another_version =
        SignedPosition::sign(&[key()], &channel(), Position { version: v(7), ..position }, false);
    let unsigned = SignedPosition::sign(&[], &channel(), position, false);
    for signed in
        [None, Some(forged.clone()), Some(of_another_channel), Some(of_another_version), Some(unsigned)]
    {
        bench.say(0, Up::Lookup(Lookup { channel: channel(), version: Version::MAX, signed, base: v(1) }));
        assert!(matches!(
            bench.relays[0].heard.pop(),
            Some(Down::LookedUp { outcome: LookupOutcome::Gone, .. })
        ));
    }
    bench.say(0, Up::Follow(Follow { stable: Some(forged), ..bench.relays[0].follow(&channel(), false) }));
    assert_eq!((bench.info().diverged, bench.put("a", "2")), (false, 2));
}

/// A fleet whose history has dropped version 1, with jobs held.
fn with_short_history(edges: u32) -> Bench {
    let mut bench = Bench::with(Settings { history_versions: 2, ..Settings::default() }).and_fleet(edges);
    ["2", "3", "4"].into_iter().for_each(|value| _ = bench.put("a", value));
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
            bench.report(0, |report| {
                report.audited.push(Audited { id, version: v(1), digest, slots: [slot].into() })
            });
        }
    };
    report_all(&mut bench, 7);
    let call = bench.start(Request::audit(channel(), AuditRequest::default()));
    let Some(Down::Audit { id, .. }) = bench.relays[0].heard.pop() else { panic!("no audit was sent") };
    report_all(&mut bench, id + 1);
    assert_eq!(bench.jobs.len(), 0);

    (0..3).for_each(|_| report_all(&mut bench, id));
    assert_eq!(bench.jobs.len(), 1);
    bench.holds_jobs = false;
    bench.run();
    assert_eq!(reply!(Audit, bench.response(call)).drifted, 20);
}

#[test]
fn a_relay_cannot_pile_up_jobs_with_follows_or_lookups() {
    let mut bench = with_short_history(0);
    let position = Position { version: v(1), digest: content(&[("a", "1")]).digest() };
    let signed = Some(SignedPosition::sign(&[key()], &channel(), position, false));
    for _ in 0..400 {
        bench.say(
            0,
            Up::Follow(Follow { stable: signed.clone(), ..bench.relays[0].follow(&channel(), false) }),
        );
        bench.say(0, Up::Lookup(Lookup { channel: channel(), version: v(3), signed: None, base: v(4) }));
    }
    assert_eq!(bench.jobs.len(), 257);
    bench.holds_jobs = false;
    bench.pass(seconds(1));
    assert_eq!((bench.put("a", "5"), bench.served(0).0), (5, 5));
}
