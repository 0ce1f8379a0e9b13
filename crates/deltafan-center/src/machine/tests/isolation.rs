//! No heavy call holds up another channel. These tests check that the center hands such work to a job, or
//! pauses in it. The load tester measures the delay in milliseconds.

use deltafan_api::{DiffQuery, EdgeSearchQuery, ErrorCode, ForgetRequest, PublishRequest};
use deltafan_core::{Change, ChannelName, Profile, SigningKey};
use deltafan_link::{Announcement, ChannelReport, Report, Up};

use super::bench::*;
use super::rollouts::{plan, with_plan};
use crate::machine::*;
use crate::store::Table;

const CHANNELS: usize = 300;

fn name(number: usize) -> ChannelName {
    format!("device-{number:03}").parse().unwrap()
}

fn put_to(bench: &mut Bench, channel: ChannelName) {
    bench.ask(Request::write(channel, Writer::default(), Write::publish(changes(&[("a", "1")])))).unwrap();
}

/// Publishes to the bench's channel, and has the ack of its first edge counted.
fn assert_bystander_is_served(bench: &mut Bench) {
    let version = bench.put("a", &format!("{:?}", bench.relays[RELAY].sequence));
    assert_eq!(bench.served(RELAY).version, version);
    bench.ack(RELAY, version, [0]);
    assert_eq!(bench.status_of(version).counts.acked, 1);
}

/// Many channels, which relay 0 keeps warm, and on each of which the edge `wanderer` is offline.
fn with_many_channels() -> Bench {
    let mut bench = Bench::with(Settings { slice_edges: 16, ..Settings::default() }).and_fleet(1);
    bench.connect_warm(RELAY, &["device-*"]);
    for number in 0..CHANNELS {
        put_to(&mut bench, name(number));
    }
    let came_and_left = |number| {
        let came = Announcement::new(0, "wanderer".parse().unwrap(), Profile::default());
        let announced = vec![Announcement { online: false, ..came }];
        ChannelReport { announced, ..ChannelReport::new(name(number)) }
    };
    bench.say(
        RELAY,
        Up::Report(Report { channels: (0..CHANNELS).map(came_and_left).collect(), ..Report::default() }),
    );
    bench.pass(bench.settings.ledger_delay);
    bench
}

#[test]
fn calls_that_span_channels_pause_for_a_publish_and_its_ack() {
    let wanderer = || "wanderer".parse().unwrap();
    let search = EdgeSearchQuery { search: Some("wander".into()), ..EdgeSearchQuery::default() };
    let mut bench = with_many_channels();
    let mut beside_a_publish = |request: AnyRequest| {
        bench.holds_sweeps = true;
        let id = bench.start(request);
        assert_bystander_is_served(&mut bench);
        assert!(!bench.responses.contains_key(&id));
        bench.holds_sweeps = false;
        bench.run();
        bench.response(id)
    };
    let status =
        reply!(PrefixStatus, beside_a_publish(Request::prefix_status(Scope::All, Default::default()).into()));
    assert_eq!(status.channels, CHANNELS as u64 + 1);
    assert_eq!(status.counts.offline, CHANNELS as u64);
    let listed =
        reply!(ChannelList, beside_a_publish(Request::channels(Scope::All, Default::default()).into()));
    assert_eq!(listed.channels.len(), 100);
    assert_eq!(listed.next, Some(name(99)));
    assert_eq!(
        reply!(EdgeDetail, beside_a_publish(Request::edge(Scope::All, wanderer()).into())).channels.len(),
        CHANNELS
    );
    let found = reply!(EdgeSearch, beside_a_publish(Request::search_edges(Scope::All, search).into())).edges;
    assert_eq!(found.len(), 1);
    assert_eq!(found[0].channels.len(), CHANNELS);
    let forget =
        Request::forget(ForgetRequest { edges: vec![wanderer()], relay: None, ..Default::default() });
    assert_eq!(reply!(Forgotten, beside_a_publish(forget.into())).edges, 1);
    assert_eq!(
        bench.stored_rows(Table::Ledger),
        4 + CHANNELS,
        "each channel keeps only that an edge has left, and one row notes the forget"
    );
}

#[test]
fn new_signatures_go_out_no_faster_than_each_relay_confirms_them() {
    let mut bench = with_many_channels();
    let quick = bench.add_relay("us");
    bench.connect_warm(quick, &["device-*"]);
    let newer = SigningKey::from_seed(&[8; 32]);
    let signed_anew = |bench: &Bench, relay: usize| {
        let copies = bench.relays[relay].copies.iter().filter(|(name, _)| **name != channel());
        let stable = copies.map(|(_, copy)| &copy.stable.as_ref().unwrap().signed);
        stable.filter(|signed| signed.signature_by(&newer.update_key()).is_some()).count()
    };

    bench.relays[RELAY].confirms = false;
    bench.center.set_signing_keys(vec![key(), newer.clone()]);
    bench.run();
    assert_eq!([RELAY, quick].map(|relay| signed_anew(&bench, relay)), [64, CHANNELS]);
    bench.relays[RELAY].confirms = true;
    assert_bystander_is_served(&mut bench);

    for number in 0..64 {
        bench.say(RELAY, Up::Follow(bench.relays[RELAY].confirmation(&name(number))));
    }
    assert_eq!(signed_anew(&bench, 0), CHANNELS);
}

#[test]
fn questions_about_a_large_failed_fleet_are_jobs_on_the_moment_of_asking() {
    let mut bench = Bench::with_fleet(3000);
    bench.pass(bench.settings.ledger_delay);
    bench.put("a", "2");
    for third in 0..3 {
        bench.nack(RELAY, 2, &format!("reason {third}"), (third..3000).step_by(3));
    }
    bench.holds_jobs = true;
    assert_eq!(bench.status_of(2).reasons.iter().map(|it| it.count).collect::<Vec<_>>(), [1000; 3]);
    let why = bench.start(Request::read(channel(), Read::why(Default::default())));
    let edges = bench.start(Request::read(channel(), Read::edges(Default::default())));
    assert!(bench.responses.is_empty() && bench.jobs.iter().all(|job| job.kind() == JobKind::Read));
    put_to(&mut bench, name(0));

    bench.report(RELAY, |report| {
        report.withdrawn.push(deltafan_link::Withdrawn { keep: v(1), slots: (0..3000).collect() })
    });
    bench.holds_jobs = false;
    bench.run();
    assert_eq!(
        reply!(Why, bench.response(why)).by_reason.iter().map(|it| it.count).collect::<Vec<_>>(),
        [1000; 3]
    );
    assert_eq!(reply!(EdgeList, bench.response(edges)).edges[0].reason.as_deref(), Some("reason 0"));
    let counts = bench.counts();
    assert_eq!(counts.acked, 0);
    assert_eq!(counts.failed, 0);
    assert_eq!(counts.pending, 3000);
}

#[test]
fn a_wait_among_very_many_reasons_shares_no_thread_with_reads() {
    let mut bench = Bench::with_fleet(300);
    bench.pass(bench.settings.ledger_delay);
    bench.put("a", "2");
    for slot in 0..300 {
        bench.nack(RELAY, 2, &format!("pid {slot}"), [slot]);
    }
    bench.holds_jobs = true;
    let wait = bench.wait(100.0);
    bench.start(Request::status(channel(), Default::default()));
    assert_eq!(bench.jobs.iter().map(Job::kind).collect::<Vec<_>>(), [JobKind::Status, JobKind::Read]);
    bench.finish_job();
    bench.run();
    assert_eq!(bench.reached(wait), Some(false));
}

#[test]
fn a_read_ends_with_its_caller_and_shares_no_thread_with_a_rollback_or_a_returning_relay() {
    let mut bench = Bench::with_fleet(1);
    bench.disconnect(RELAY);
    bench.put("a", "2");
    bench.holds_jobs = true;
    let diff = bench
        .start(Request::read(channel(), Read::diff(DiffQuery::default(), deltafan_core::Role::Publisher)));
    bench.connect(RELAY);
    bench.start_write(Write::roll_back(Default::default()));
    let kinds: Vec<_> = bench.jobs.iter().map(Job::kind).collect();
    assert_eq!(kinds, [JobKind::Read, JobKind::CatchUp, JobKind::Write]);

    bench.center.cancel(diff);
    let cancelled: Vec<_> = bench.jobs.iter().map(|job| job.cancellation().is_cancelled()).collect();
    assert_eq!(cancelled, [true, false, false]);
    bench.holds_jobs = false;
    bench.run();
    assert!(!bench.responses.contains_key(&diff));
}

#[test]
fn a_diff_that_runs_out_of_time_is_still_true() {
    let lines =
        |step: usize| (0..10_000).map(|line| format!("{}\n", line * step % 10_007)).collect::<String>();
    let mut bench = Bench::new();
    bench.put("list", &lines(1));
    bench.put("list", &lines(7919));
    let diff = reply!(Diff, bench.read(Read::diff(DiffQuery::default(), deltafan_core::Role::Publisher)));
    let text = diff.keys[0].text.as_ref().unwrap();
    let side = |sign| {
        text.lines()
            .filter_map(|line| line.strip_prefix([sign, ' ']))
            .map(|line| line.to_owned() + "\n")
            .collect::<String>()
    };
    assert_eq!(side('-'), lines(1));
    assert_eq!(side('+'), lines(7919));
}

#[test]
fn a_lost_relays_edges_are_released_in_slices_even_as_it_returns() {
    let mut bench = Bench::with(Settings { slice_edges: 16, ..Settings::default() }).and_fleet(1);
    let large = bench.add_relay("us");
    bench.join(large, "us", 1000, "");
    bench.holds_sweeps = true;
    bench.disconnect(large);
    assert_bystander_is_served(&mut bench);
    assert!((2..1001).contains(&bench.center.gauges().edges_online));

    bench.relays[large].online.retain(|slot| slot % 2 == 0);
    bench.connect(large);
    bench.holds_sweeps = false;
    bench.run();
    let counts = bench.counts();
    assert_eq!(counts.pending, 500);
    assert_eq!(counts.offline, 500);
    assert_eq!(bench.center.gauges().edges_online, 501);
}

#[test]
fn a_relay_that_is_lost_again_while_its_departed_edges_are_swept_leaves_none_pending() {
    let mut bench = with_many_channels();
    let online = |number| {
        let announced = vec![Announcement::new(0, "wanderer".parse().unwrap(), Profile::default())];
        ChannelReport { announced, ..ChannelReport::new(name(number)) }
    };
    bench.say(
        RELAY,
        Up::Report(Report { channels: (0..CHANNELS).map(online).collect(), ..Report::default() }),
    );
    bench.disconnect(RELAY);
    let offline = |bench: &mut Bench| {
        reply!(PrefixStatus, bench.ask(Request::prefix_status(Scope::All, Default::default()))).counts.offline
    };

    bench.holds_sweeps = true;
    bench.connect(RELAY);
    bench.holds_sweeps = false;
    bench.disconnect(RELAY);
    assert!((1..CHANNELS as u64).contains(&offline(&mut bench)));
    bench.connect(RELAY);
    assert_eq!(offline(&mut bench), CHANNELS as u64);
}

#[test]
fn a_wave_that_was_sized_while_its_canaries_failed_is_not_opened() {
    let mut bench = Bench::with_fleet(1000);
    bench.publish(with_plan("2", plan("1%,100%"))).unwrap();
    let canaries = bench.relays[RELAY].admitted(&channel());
    bench.ack(RELAY, 2, canaries.clone());
    bench.pass(seconds(30));
    bench.holds_jobs = true;
    bench.ack(RELAY, 2, canaries.clone());
    assert_eq!(bench.jobs.iter().map(Job::kind).collect::<Vec<_>>(), [JobKind::Write]);

    bench.nack(RELAY, 2, "leaks", canaries);
    bench.holds_jobs = false;
    bench.run();
    let rules =
        bench.relays[RELAY].transfers().into_iter().filter_map(|transfer| transfer.candidate.as_ref());
    assert!(rules.map(|candidate| candidate.admission.max_rank).all(|rank| rank < Some(u64::MAX)));
    assert_eq!(bench.served(RELAY), Served { version: 3, content: content(&[("a", "1")]) });
}

/// Starts to delete a channel of 5 MiB. The deletion is durable, but no row is erased yet.
fn deleting_a_large_channel() -> (Bench, RequestId) {
    let mut bench = Bench::with_fleet(1);
    for fill in [1, 2] {
        let value = |key: u8| Change::put(key.to_string().parse().unwrap(), vec![fill; 256 << 10]);
        bench
            .publish(PublishRequest { changes: (0..10).map(value).collect(), ..Default::default() })
            .unwrap();
    }
    bench.holds_jobs = true;
    let id = bench.start_write(Write::delete());
    assert_eq!(bench.served(RELAY).version, 4);
    assert_eq!(bench.stored_rows(Table::Values), 11);
    (bench, id)
}

#[test]
fn a_large_channel_is_erased_in_small_commits_before_its_deletion_gets_its_reply() {
    let (mut bench, deletion) = deleting_a_large_channel();
    let anew = bench.start_write(Write::publish(changes(&[("b", "1")])));
    put_to(&mut bench, name(0));
    let mut values_left = vec![];
    while !bench.responses.contains_key(&deletion) {
        assert!(!bench.responses.contains_key(&anew));
        values_left.push(bench.stored_rows(Table::Values) - 1);
        bench.finish_job();
        bench.run();
    }
    values_left.dedup();
    assert_eq!(values_left, vec![11, 7, 3, 0]);
    assert_eq!(bench.stored_rows(Table::History), 0);
    assert_eq!(reply!(Published, bench.response(anew)).version, v(5));
    bench.restart();
    assert_eq!(bench.get("b").unwrap().as_str(), "1");
    assert_eq!(bench.get("a"), None);
}

#[test]
fn an_erasure_goes_on_after_a_crash_or_a_full_disk() {
    let (mut bench, _) = deleting_a_large_channel();
    bench.finish_job();
    bench.run();
    bench.holds_jobs = false;
    bench.restart();
    assert_eq!([Table::Values, Table::History].map(|table| bench.stored_rows(table)), [0, 0]);

    let (mut bench, deletion) = deleting_a_large_channel();
    let anew = bench.start_write(Write::publish(changes(&[("b", "1")])));
    bench.holds_jobs = false;
    bench.store_is_down = true;
    bench.run();
    assert!(bench.response(deletion).is_ok());
    assert_eq!(code(bench.response(anew)), ErrorCode::Unavailable);
    bench.store_is_down = false;
    bench.pass(seconds(1));
    assert_eq!([Table::Values, Table::History].map(|table| bench.stored_rows(table)), [0, 0]);
}
