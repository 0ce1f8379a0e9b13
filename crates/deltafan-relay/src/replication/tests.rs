use std::time::{Duration, Instant};

use deltafan_core::{Admission, Position, SignedPosition, SigningKey};
use deltafan_link::{Candidate, Down, Features, Place, Transfer, Trust, Up};

use super::{BadTransfer, ChannelView, Output, Replication, ReplicationSettings, samples::*};

fn settings() -> ReplicationSettings {
    ReplicationSettings {
        warm: Vec::new(),
        keep_unused: Duration::from_secs(60),
        history: HISTORY,
        parent: None,
    }
}

fn with_candidate(transfer: Transfer, position: SignedPosition, content: u32) -> Transfer {
    let candidate = Candidate { position, changes: changes(content).into(), admission: Admission::default() };
    Transfer { candidate: Some(candidate), ..transfer }
}

#[test]
fn a_transfer_is_taken_only_if_it_starts_from_what_is_held_is_signed_and_goes_forward() {
    let forged =
        SignedPosition::sign(&[SigningKey::from_seed(&[2; 32])], &channel(), signed(6, 6).position, false);
    let cases = [
        ("a delta", transfer(5, 6), Ok(6)),
        ("a snapshot", transfer(0, 9), Ok(9)),
        ("a repeat", transfer(5, 5), Ok(5)),
        ("a candidate", with_candidate(transfer(5, 5), signed(6, 6), 6), Ok(6)),
        ("an unknown base", transfer(2, 6), Err(BadTransfer::UnknownBase(2.into()))),
        (
            "other content",
            Transfer { changes: changes(7).into(), ..transfer(5, 6) },
            Err(BadTransfer::WrongDigest(6.into())),
        ),
        (
            "a bad candidate",
            with_candidate(transfer(5, 6), signed(7, 7), 8),
            Err(BadTransfer::WrongDigest(7.into())),
        ),
        (
            "another key",
            Transfer { stable: Some(forged), ..transfer(5, 6) },
            Err(BadTransfer::Unsigned(6.into())),
        ),
        ("an older version", transfer(0, 4), Err(BadTransfer::GoesBack(5.into()))),
        (
            "nothing published",
            Transfer { stable: None, ..transfer(0, 1) },
            Err(BadTransfer::GoesBack(5.into())),
        ),
        (
            "a replaced version",
            Transfer { stable: Some(signed(5, 9)), ..transfer(0, 9) },
            Err(BadTransfer::GoesBack(5.into())),
        ),
    ];
    for (case, transfer, newest) in cases {
        assert_eq!(after(&view(5), transfer).map(|view| view.newest_version().get()), newest, "{case}");
    }
}

#[test]
fn an_empty_version_is_taken_only_as_what_the_center_signed_it_to_be() {
    let position = Position { version: 6.into(), ..Position::default() };
    let sign = |deleted| SignedPosition::sign(&[key()], &channel(), position, deleted);
    let take = |signed, deleted| {
        let transfer =
            Transfer { stable: Some(signed), changes: Default::default(), deleted, ..transfer(0, 6) };
        after(&view(5), transfer).err()
    };
    let unsigned = Some(BadTransfer::Unsigned(6.into()));
    for deleted in [false, true] {
        assert_eq!(take(sign(deleted), deleted), None);
        assert_eq!(take(sign(deleted), !deleted), unsigned);
        assert_eq!(take(SignedPosition { empty_signatures: Vec::new(), ..sign(deleted) }, deleted), unsigned);
    }
    assert_eq!(after(&view(5), Transfer { deleted: true, ..transfer(5, 6) }).err(), unsigned);
}

#[test]
fn a_parent_that_is_cut_off_gives_signed_content_and_revocations_and_nothing_else() {
    let now = Instant::now();
    let keys = vec![key().update_key()];
    let mut replication = Replication::new(settings(), Trust { keys, ..Trust::default() }, [view(5)], now);
    let keys = vec![SigningKey::from_seed(&[2; 32]).update_key()];
    let trust = Trust { keys, revoked: std::sync::Arc::new(["token".into()].into()) };
    let place = Place { is_cut_off: true, ..Place::default() };
    for message in [
        Down::Welcome { trust: trust.clone(), features: Features::default(), place },
        Down::Trust(trust),
        Down::Fetch(channel()),
        Down::Transfer(Transfer { public: true, ..with_candidate(transfer(5, 6), signed(7, 7), 7) }),
    ] {
        replication.handle_message(message, now);
    }
    let mut revoked = Vec::new();
    while let Some(output) = replication.poll_output() {
        match output {
            Output::Run(job) => replication.handle_done(job.run(), now),
            Output::Revoked(ids) => revoked.extend(ids),
            other => {
                assert!(!matches!(other, Output::Trust(_) | Output::Send(Up::Fetched { .. })), "{other:?}")
            }
        }
    }
    let view = replication.view(&channel()).unwrap();
    assert_eq!((view.newest_version().get(), view.public, &view.admission), (7, false, &None));
    assert_eq!(revoked, ["token"]);

    replication.handle_message(Down::Transfer(transfer(7, 7)), now);
    follows(&mut replication, now);
    assert_eq!(replication.view(&channel()).unwrap().stable_version().get(), 6, "it promoted a candidate");
}

#[test]
fn a_deletion_takes_the_older_versions_out_of_history() {
    assert!(after(&view(5), transfer(5, 6)).unwrap().find(5.into()).is_some());
    let deleted = after(&view(5), Transfer { erased_below: 6.into(), ..transfer(5, 6) }).unwrap();
    assert!(deleted.find(5.into()).is_none());
}

/// Runs the jobs, and gives for each `Follow` sent whether it asked for a snapshot.
fn follows(replication: &mut Replication, now: Instant) -> Vec<bool> {
    let mut follows = Vec::new();
    while let Some(output) = replication.poll_output() {
        match output {
            Output::Run(job) => replication.handle_done(job.run(), now),
            Output::Send(Up::Follow(follow)) => follows.push(follow.snapshot),
            _ => {}
        }
    }
    follows
}

#[test]
fn a_bad_delta_is_replaced_by_a_snapshot_at_once_and_a_bad_snapshot_after_a_pause() {
    let now = Instant::now();
    let keys = vec![key().update_key()];
    let mut replication = Replication::new(settings(), Trust::default(), [view(5)], now);
    replication.handle_message(
        Down::Welcome {
            trust: Trust { keys, ..Trust::default() },
            features: Features::default(),
            place: Default::default(),
        },
        now,
    );
    assert_eq!(follows(&mut replication, now), [false]);

    replication.handle_message(Down::Transfer(transfer(2, 6)), now);
    assert_eq!(follows(&mut replication, now), [true]);
    replication
        .handle_message(Down::Transfer(Transfer { changes: changes(7).into(), ..transfer(0, 6) }), now);
    assert!(follows(&mut replication, now).is_empty());
    replication.handle_timeout(replication.next_deadline().unwrap());
    assert_eq!(follows(&mut replication, now), [true]);
}

#[test]
fn a_parent_with_older_settings_does_not_reopen_a_channel() {
    let with_settings = |public, settings_at| {
        let mut record = ChannelView::clone(&view(1));
        record.public = public;
        record.settings_at = settings_at;
        record
    };
    let mut closed = with_settings(false, 5);
    closed.keep_later_closing_of(&with_settings(false, 20));
    for (settings_at, is_public) in [(10, false), (20, true), (30, true), (0, true)] {
        let mut opening = with_settings(true, settings_at);
        opening.keep_later_closing_of(&closed);
        assert_eq!(opening.public, is_public, "{settings_at}");
    }
}
