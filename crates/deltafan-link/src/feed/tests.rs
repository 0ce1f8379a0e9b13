use std::sync::Arc;

use deltafan_core::{Digest, Position, SignedPosition, Version};

use super::{FollowerState, Heads, Heard, Offer, SharedTransfers, Start, Step, Ticket, Tickets};
use crate::messages::Follow;

#[derive(Debug, Default)]
struct Record {
    heads: Heads,
    erased_below: Version,
}

impl Offer for Record {
    fn heads(&self) -> Heads {
        self.heads
    }

    fn erased_below(&self) -> Version {
        self.erased_below
    }
}

type Follower = FollowerState<Record, ()>;

/// What a sender keeps beside its followers. A transfer is only a name here.
#[derive(Default)]
struct Sender {
    transfers: SharedTransfers<&'static str>,
    tickets: Tickets,
}

impl Sender {
    fn serve(&mut self, follower: &mut Follower, start: Start) -> Step<&'static str> {
        follower.serve(stable(9), start, &mut self.transfers, &mut self.tickets)
    }

    fn start_job(&mut self, follower: &mut Follower, start: Start) -> Ticket {
        match self.serve(follower, start) {
            Step::Make(ticket) => ticket,
            other => panic!("expected a new job, got {other:?}"),
        }
    }
}

fn position(version: u8) -> Position {
    Position { version: u32::from(version).into(), digest: Digest::from_bytes([version; 32]) }
}

fn stable(version: u8) -> Arc<Record> {
    let heads = Heads { stable: Some(position(version)), candidate: None };
    Arc::new(Record { heads, ..Record::default() })
}

fn rolling_out(stable: u8, candidate: u8) -> Arc<Record> {
    let heads = Heads { stable: Some(position(stable)), candidate: Some(position(candidate)) };
    Arc::new(Record { heads, ..Record::default() })
}

fn from(version: u8) -> Start {
    Start { base: Some(position(version)), candidate: None }
}

fn confirmation(record: &Record) -> Follow {
    Follow {
        channel: "waf".parse().unwrap(),
        confirms: true,
        stable: record.heads.stable.map(SignedPosition::unsigned),
        candidate: record.heads.candidate.map(SignedPosition::unsigned),
        snapshot: false,
        token: None,
        safeguards: None,
    }
}

#[test]
fn follower_gets_nothing_until_it_confirms_and_then_the_net_difference() {
    let mut follower = Follower::Sent(stable(2));
    assert_eq!(follower.next_start(&stable(9)), None);
    assert!(follower.is_being_served());

    assert_eq!(follower.hear(&confirmation(&stable(2))), Heard::Confirmed);
    assert_eq!(follower.hear(&confirmation(&stable(2))), Heard::Repeated);
    assert_eq!(follower.next_start(&stable(9)), Some(from(2)));
    assert!(!follower.is_being_served());
}

#[test]
fn only_the_exact_positions_that_were_sent_confirm_a_transfer() {
    let sent = rolling_out(2, 3);
    let other_digest = SignedPosition::unsigned(Position { digest: position(7).digest, ..position(2) });
    let cases = [
        ("a new follow", Follow { confirms: false, ..confirmation(&sent) }),
        ("a request for a snapshot", Follow { snapshot: true, ..confirmation(&sent) }),
        ("no candidate", confirmation(&stable(2))),
        ("an older version", confirmation(&rolling_out(1, 3))),
        ("other content", Follow { stable: Some(other_digest), ..confirmation(&sent) }),
    ];
    for (case, follow) in cases {
        let mut follower = Follower::Sent(Arc::clone(&sent));
        assert_eq!(follower.hear(&follow), Heard::Unplaced, "{case}");
        assert!(follower.held().is_none(), "{case}");
    }
}

#[test]
fn follower_cannot_confirm_a_transfer_that_is_still_being_made() {
    let mut follower = Follower::Waiting(());
    Sender::default().start_job(&mut follower, from(2));
    assert_eq!(follower.hear(&confirmation(&stable(9))), Heard::Unplaced);
}

#[test]
fn promoted_candidate_is_the_base_and_an_aborted_one_is_not() {
    let follower = Follower::Holds(rolling_out(2, 3));
    assert_eq!(follower.next_start(&stable(3)), Some(from(3)));
    assert_eq!(follower.next_start(&rolling_out(3, 4)), Some(from(3)));
    assert_eq!(follower.next_start(&stable(4)).unwrap().base, Some(position(2)));
}

#[test]
fn content_of_a_candidate_is_sent_once() {
    let start = Follower::Holds(rolling_out(2, 3)).next_start(&rolling_out(2, 3)).unwrap();
    assert!(!start.lacks_candidate(position(3)));
    assert!(start.lacks_candidate(position(4)));
    assert!(Start::SNAPSHOT.lacks_candidate(position(3)));
}

#[test]
fn follower_that_holds_nothing_or_only_erased_versions_gets_a_snapshot() {
    let erased = Record { heads: stable(6).heads, erased_below: 5.into() };
    assert_eq!(Follower::Holds(Arc::default()).next_start(&erased), Some(Start::SNAPSHOT));
    assert_eq!(Follower::Holds(rolling_out(3, 4)).next_start(&erased), Some(Start::SNAPSHOT));
    assert_eq!(Follower::Holds(stable(5)).next_start(&erased), Some(from(5)));
}

#[test]
fn followers_with_the_same_start_share_one_job_and_its_result() {
    let mut sender = Sender::default();
    let mut first = Follower::Waiting(());
    let mut second = Follower::Waiting(());
    let mut elsewhere = Follower::Waiting(());
    let ticket = sender.start_job(&mut first, from(2));
    assert_eq!(sender.serve(&mut second, from(2)), Step::Wait);
    sender.start_job(&mut elsewhere, from(3));

    sender.transfers.keep(ticket, &Arc::new("from 2"));
    assert!(first.take_made(ticket));
    assert!(second.take_made(ticket));
    assert!(!elsewhere.take_made(ticket));
    assert!(!first.take_made(ticket), "the transfer would be sent twice");

    let mut late = Follower::Waiting(());
    assert_eq!(sender.serve(&mut late, from(2)), Step::Send(Arc::new("from 2")));
    assert_eq!(late.hear(&confirmation(&stable(9))), Heard::Confirmed);
}

#[test]
fn job_for_an_earlier_offer_serves_only_the_followers_that_waited_for_it() {
    let mut sender = Sender::default();
    let mut early = Follower::Waiting(());
    let old_ticket = sender.start_job(&mut early, from(2));
    sender.transfers.clear();
    let mut late = Follower::Waiting(());
    sender.start_job(&mut late, from(2));

    sender.transfers.keep(old_ticket, &Arc::new("outdated"));
    assert!(early.take_made(old_ticket));
    assert!(!late.take_made(old_ticket));
    assert_eq!(sender.serve(&mut Follower::Waiting(()), from(2)), Step::Wait);
}
