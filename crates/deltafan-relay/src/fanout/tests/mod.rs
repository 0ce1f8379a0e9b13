//! One shard, driven by hand.

mod unpublished;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use deltafan_core::{
    Admission, ChannelName, Profile,
    protocol::{Answer, Subscribe},
};
use deltafan_link::{Candidate, Report, Transfer, Up};

use super::{Delivery, EdgeError, Identity, Notice, Shard, ShardSettings, SubscriberId, SubscriberKind};
use crate::{
    Limit,
    replication::{ChannelView, ShardEvent, samples::*},
};

struct Bench {
    shard: Shard,
    now: Instant,
}

fn identity(edge: &str) -> Identity {
    Identity {
        edge: edge.parse().ok(),
        profile: Profile { labels: format!("name={edge}").parse().unwrap(), ..Profile::default() },
        key: key().update_key(),
        token: "fleet".parse().unwrap(),
        token_is_bound: false,
        checks_expiry: false,
        instance: None,
    }
}

fn ack(version: u32) -> Answer {
    Answer::ack(version.into())
}

impl Bench {
    /// A shard that is linked, with room for this many channels and slots, but not yet asked to report.
    fn linked(room: usize) -> Self {
        let region = "eu".parse().unwrap();
        let limit = Limit { overall: room, per_token: room };
        let settings =
            ShardSettings { shard: 0, region, max_subscriptions: 4, max_channels: limit, max_slots: limit };
        let mut bench = Self { shard: Shard::new(settings), now: Instant::now() };
        bench.tell(ShardEvent::Linked);
        bench
    }

    fn reporting(room: usize) -> Self {
        let mut bench = Self::linked(room);
        bench.tell(ShardEvent::Announce);
        bench
    }

    fn tell(&mut self, event: ShardEvent) {
        self.shard.handle_event(event, self.now);
    }

    fn subscribe(
        &mut self,
        who: Identity,
        kind: SubscriberKind,
        channel: ChannelName,
        version: u32,
    ) -> SubscriberId {
        let id = self.shard.connect(who, kind);
        let subscribe = Subscribe {
            channel,
            version: version.into(),
            digest: None,
            sig: None,
            snapshot: false,
            withdraw: false,
        };
        self.shard.subscribe(id, subscribe, self.now);
        id
    }

    fn stream(&mut self, edge: &str, version: u32) -> SubscriberId {
        self.subscribe(identity(edge), SubscriberKind::Stream, channel(), version)
    }

    /// All that the subscriber is sent now, in short.
    fn sent(&mut self, id: SubscriberId) -> String {
        let describe = |delivery| match delivery {
            Delivery::Update(update) => format!("{}->{}", update.from_version(), update.to.version()),
            Delivery::Notice(notice) => match *notice {
                Notice::Current(_, position) => format!("current {}", position.version),
                Notice::Error(_, error) => error.code().to_owned(),
                other => format!("{other:?}"),
            },
        };
        std::iter::from_fn(|| self.shard.next_delivery(id, self.now))
            .map(describe)
            .collect::<Vec<_>>()
            .join(", ")
    }

    fn reports(&mut self) -> Vec<Report> {
        self.shard.report_now(self.now);
        let report = |message| if let Up::Report(report) = message { Some(report) } else { None };
        std::iter::from_fn(|| self.shard.poll_up()).filter_map(report).collect()
    }

    /// Lets time pass, and has the center settle every report.
    fn pass(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.shard.handle_timeout(self.now);
        self.reports();
        self.tell(ShardEvent::Settled(u64::MAX));
    }
}

#[test]
fn a_subscriber_is_sent_the_net_difference_from_where_it_stands() {
    let mut bench = Bench::reporting(8);
    let edges = [("new", 0, "0->5"), ("behind", 4, "4->5"), ("level", 5, "current 5"), ("ahead", 7, "ahead")];
    let ids = edges.map(|(edge, version, _)| bench.stream(edge, version));
    assert_eq!(ids.map(|id| bench.sent(id)), [""; 4]);
    bench.tell(ShardEvent::View(view(5)));
    assert_eq!(ids.map(|id| bench.sent(id)), edges.map(|(.., first)| first));
    bench.tell(ShardEvent::View(view(6)));
    bench.tell(ShardEvent::View(view(8)));
    assert_eq!(ids.map(|id| bench.sent(id)), ["5->8", "5->8", "5->8", "7->8"]);
}

#[test]
fn a_probe_repeats_the_version_and_a_repair_or_a_deletion_sends_a_snapshot() {
    let mut bench = Bench::reporting(8);
    let id = bench.stream("e", 5);
    let empty = deltafan_core::Position { version: 6.into(), ..Default::default() };
    let stable = Some(deltafan_core::SignedPosition::sign(&[key()], &channel(), empty, true));
    let deletion = Transfer {
        stable,
        changes: Default::default(),
        deleted: true,
        erased_below: 6.into(),
        ..transfer(0, 6)
    };
    for (event, expected) in [
        (ShardEvent::View(view(5)), "current 5"),
        (ShardEvent::Probe(channel(), [1].into()), ""),
        (ShardEvent::Probe(channel(), [0].into()), "5->5"),
        (ShardEvent::Repair(channel(), [0].into()), "0->5"),
        (ShardEvent::View(after(&view(5), deletion).unwrap()), "0->6, deleted"),
        (ShardEvent::Stale, "stale"),
    ] {
        bench.tell(event);
        assert_eq!(bench.sent(id), expected);
    }
}

#[test]
fn without_the_center_a_channel_is_refused_only_once_replication_has_said_that_it_lacks_it() {
    for (reply, expected) in
        [(ShardEvent::View(view(5)), "0->5, stale"), (ShardEvent::NotHeld(channel()), "unavailable, stale")]
    {
        let mut bench = Bench::reporting(8);
        bench.tell(ShardEvent::Stale);
        let id = bench.stream("e", 0);
        assert_eq!(bench.sent(id), "");
        bench.tell(reply);
        assert_eq!(bench.sent(id), expected);
    }
}

#[test]
fn a_client_that_replaces_its_own_stream_is_not_reported_as_a_second_machine() {
    for (older, newer, is_reported) in [(7, 7, false), (7, 8, true), (0, 7, true), (0, 0, true)] {
        let mut bench = Bench::reporting(8);
        for instance in [older, newer] {
            let who = Identity { instance: std::num::NonZeroU32::new(instance), ..identity("e") };
            bench.subscribe(who, SubscriberKind::Stream, channel(), 0);
        }
        let reports = bench.reports();
        let mut channels = reports.iter().flat_map(|report| &report.channels);
        assert_eq!(channels.any(|it| !it.superseded.is_empty()), is_reported, "{older} and then {newer}");
    }
}

#[test]
fn only_an_admitted_edge_is_sent_the_candidate() {
    let mut bench = Bench::reporting(8);
    let observer = Identity { edge: None, ..identity("canary") };
    let ids = [
        bench.stream("canary", 5),
        bench.stream("other", 5),
        bench.subscribe(observer, SubscriberKind::Stream, channel(), 5),
    ];
    let admission = Admission { labels: vec!["name=canary".parse().unwrap()], ..Admission::default() };
    let candidate = Some(Candidate { position: signed(6, 6), changes: changes(6).into(), admission });
    bench.tell(ShardEvent::View(after(&view(5), Transfer { candidate, ..transfer(5, 5) }).unwrap()));
    assert_eq!(ids.map(|id| bench.sent(id)), ["5->6", "current 5", "current 5"]);

    // Nor is its digest told to one that claims to hold it.
    let pretender = bench.stream("pretender", 6);
    assert_eq!(bench.sent(pretender), "ahead");
}

#[test]
fn an_edge_that_stops_answering_is_held_and_then_sent_one_update() {
    let mut bench = Bench::reporting(8);
    let id = bench.stream("e", 1);
    bench.tell(ShardEvent::View(view(1)));
    bench.sent(id);
    bench.shard.answer_on(id, &channel(), ack(1), bench.now).unwrap();
    for (version, expected) in [(2, "1->2"), (3, "2->3"), (4, ""), (5, "")] {
        bench.tell(ShardEvent::View(view(version)));
        assert_eq!(bench.sent(id), expected);
    }
    bench.shard.answer_on(id, &channel(), ack(3), bench.now).unwrap();
    assert_eq!(bench.sent(id), "3->5");
}

#[test]
fn a_pull_outlasts_the_notices_that_leave_its_subscription_as_it_was() {
    let ends = |notice| Delivery::from(notice).ends_pull();
    let error = |error| Notice::error(&channel(), error);
    assert!(!ends(Notice::Current(channel(), Default::default())));
    assert!(!ends(error(EdgeError::Stale)) && !ends(error(EdgeError::Deleted)));
    assert!(ends(Notice::Audit(channel(), 1)) && ends(error(EdgeError::Diverged(1.into()))));
}

#[test]
fn edges_are_served_but_not_reported_until_the_center_asks() {
    let mut bench = Bench::linked(8);
    let id = bench.stream("e", 0);
    bench.tell(ShardEvent::View(view(1)));
    bench.tell(ShardEvent::Mark(4));
    assert_eq!(bench.sent(id), "0->1");
    bench.shard.answer_on(id, &channel(), ack(1), bench.now).unwrap();
    assert_eq!(bench.reports(), []);

    bench.tell(ShardEvent::Announce);
    let reports = bench.reports();
    assert!(reports.iter().all(|report| report.mark == 0) && reports.last().unwrap().announced_all);
    assert_eq!(reports[0].channels[0].announced[0].token, Some(identity("e").token));
    assert_eq!(reports[0].channels[0].acked[0].version, 1.into());

    bench.subscribe(
        Identity { token_is_bound: true, ..identity("own") },
        SubscriberKind::Stream,
        channel(),
        1,
    );
    let later = bench.reports().remove(0);
    assert_eq!(later.mark, 4);
    assert_eq!(later.channels[0].announced[0].token, None);
}

#[test]
fn a_report_holds_few_announcements_and_channels_but_many_acks() {
    let mut bench = Bench::reporting(10_000);
    let ids: Vec<_> = (0..3000).map(|number| bench.stream(&format!("e{number}"), 1)).collect();
    let announced = |report: &Report| report.channels.iter().map(|part| part.announced.len()).sum::<usize>();
    let counts: Vec<_> = bench.reports().iter().map(announced).collect();
    assert!(counts.iter().all(|count| *count <= 1024) && counts.iter().sum::<usize>() == 3000, "{counts:?}");

    bench.tell(ShardEvent::View(view(1)));
    for id in ids {
        bench.sent(id);
        bench.shard.answer_on(id, &channel(), ack(1), bench.now).unwrap();
    }
    assert_eq!(bench.reports()[0].channels[0].acked[0].slots.len(), 3000);

    for number in 0..1200 {
        let edge = identity(&format!("e{number}"));
        bench.subscribe(edge, SubscriberKind::Stream, format!("c{number}").parse().unwrap(), 0);
    }
    assert_eq!(
        bench.reports().iter().map(|report| report.channels.len()).collect::<Vec<_>>(),
        [512, 512, 176]
    );
}

#[test]
fn an_edge_that_the_center_refuses_is_turned_away_until_its_slot_has_gone() {
    let mut bench = Bench::reporting(8);
    let kept = bench.stream("kept", 1);
    let refused = bench.stream("refused", 1);
    bench.tell(ShardEvent::View(view(1)));
    bench.reports();
    bench.tell(ShardEvent::Refuse(channel(), [1].into(), "at --max-edges".into()));
    assert_eq!([bench.sent(kept), bench.sent(refused)], ["current 1", "too_many_edges"]);
    let answered = bench.shard.answer(&identity("refused"), &channel(), ack(1), bench.now);
    assert_eq!(answered.unwrap_err().to_string(), "at --max-edges");
    assert_eq!(bench.reports()[0].channels[0].left, [1].into());

    bench.pass(0);
    let again = bench.stream("refused", 1);
    assert_eq!(bench.sent(again), "current 1");
}

#[test]
fn nothing_stays_of_streams_pulls_and_answers_to_a_name_that_is_no_channel() {
    // With room for one channel and one slot, each round shows that the one before left nothing.
    let mut bench = Bench::reporting(1);
    let rounds = [(SubscriberKind::Stream, 0), (SubscriberKind::Pull, 90)].repeat(2);
    for (number, (kind, lasts_seconds)) in rounds.into_iter().enumerate() {
        let name: ChannelName = format!("nothing-{number}").parse().unwrap();
        let id = bench.subscribe(identity("e"), kind, name.clone(), 0);
        bench.tell(ShardEvent::View(Arc::new(ChannelView::empty(name))));
        assert_eq!(bench.sent(id), "current 0");
        bench.shard.disconnect(id, bench.now);
        bench.pass(lasts_seconds);
        let wanted =
            std::iter::from_fn(|| bench.shard.poll_interest()).map(|interest| interest.wanted_by.is_some());
        assert_eq!(wanted.collect::<Vec<_>>(), [true, false]);

        bench.shard.answer(&identity("e"), &"unknown".parse().unwrap(), ack(1), bench.now).unwrap();
        bench.pass(0);
        assert_eq!(bench.shard.next_deadline(), None);
    }
}
