//! The limit on how many unpublished names one edge or observer can make a shard keep.

use super::*;

const ROOM: usize = 100_000;

fn name(number: usize) -> ChannelName {
    format!("name-{number}").parse().unwrap()
}

fn observer() -> Identity {
    Identity { edge: None, ..identity("nobody") }
}

impl Bench {
    /// Subscribes, and leaves again. Returns whether the subscription was taken.
    fn visit(&mut self, who: &Identity, kind: SubscriberKind, channel: ChannelName) -> bool {
        let id = self.subscribe(who.clone(), kind, channel, 0);
        let was_taken = self.shard.has_subscriptions(id);
        assert_eq!(self.sent(id), if was_taken { "" } else { "unavailable" });
        self.shard.disconnect(id, self.now);
        was_taken
    }

    /// How many more names the shard follows than at the last call.
    fn newly_followed(&mut self) -> isize {
        let interests = std::iter::from_fn(|| self.shard.poll_interest());
        interests.map(|interest| if interest.wanted_by.is_some() { 1 } else { -1 }).sum()
    }
}

#[test]
fn an_edge_or_a_bound_token_is_refused_more_names_until_those_that_it_left_are_gone() {
    let bound_observer = Identity { token_is_bound: true, ..observer() };
    for who in [identity("e"), bound_observer] {
        for kind in [SubscriberKind::Stream, SubscriberKind::Pull] {
            let mut bench = Bench::reporting(ROOM);
            let taken = (0..1000).filter(|number| bench.visit(&who, kind, name(*number))).count();
            assert_eq!(taken, 240);
            assert!(bench.visit(&who, kind, name(0)), "a name that it has takes no more room");

            bench.pass(90);
            assert_eq!(bench.newly_followed(), 0);
            assert!(bench.visit(&who, kind, name(1000)));
        }
    }
}

#[test]
fn answers_and_goodbyes_count_as_subscriptions_do() {
    let mut bench = Bench::reporting(ROOM);
    let edge = identity("e");
    for number in 0..120 {
        bench.shard.answer(&edge, &name(number), ack(1), bench.now).unwrap();
        bench.shard.goodbye(&edge, &name(120 + number), bench.now).unwrap();
    }
    let refusal = bench.shard.answer(&edge, &name(240), ack(1), bench.now);
    assert_eq!(refusal, Err(EdgeError::TooManyUnpublished(240)));
}

#[test]
fn a_name_goes_with_the_slot_of_an_edge_that_pulled_it_and_said_goodbye() {
    let mut bench = Bench::reporting(ROOM);
    bench.visit(&identity("e"), SubscriberKind::Pull, name(0));
    bench.pass(1);
    assert_eq!(bench.newly_followed(), 1);
    bench.shard.goodbye(&identity("e"), &name(0), bench.now).unwrap();
    bench.pass(1);
    assert_eq!(bench.newly_followed(), -1);
}

#[test]
fn a_name_stops_counting_once_it_is_published() {
    let bound_observer = Identity { token_is_bound: true, ..observer() };
    for who in [identity("e"), bound_observer] {
        let mut bench = Bench::reporting(ROOM);
        for followed in (1..240).map(name).chain([channel()]) {
            bench.subscribe(who.clone(), SubscriberKind::Stream, followed, 0);
        }
        assert!(!bench.visit(&who, SubscriberKind::Stream, name(240)));
        bench.tell(ShardEvent::View(view(1)));
        assert!(bench.visit(&who, SubscriberKind::Stream, name(240)));
        assert!(!bench.visit(&who, SubscriberKind::Stream, name(241)));
    }
}

#[test]
fn observers_that_share_a_token_are_not_refused_but_leave_few_names_behind() {
    let mut bench = Bench::reporting(ROOM);
    assert!((0..1000).all(|number| bench.visit(&observer(), SubscriberKind::Pull, name(number))));
    assert_eq!(bench.newly_followed(), 240);
}

#[test]
fn each_device_of_a_fleet_with_one_token_follows_a_name_of_its_own() {
    let mut bench = Bench::reporting(ROOM);
    for number in 0..5000 {
        assert!(bench.visit(&identity(&format!("device-{number}")), SubscriberKind::Pull, name(number)));
    }
    assert_eq!(bench.newly_followed(), 5000);
}
