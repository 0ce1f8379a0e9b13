use std::time::{Duration, Instant};

use deltafan_core::{Admission, SignedPosition, SigningKey};
use deltafan_link::{Candidate, Down, Features, Transfer, Trust, Up};

use super::{BadTransfer, Output, Replication, ReplicationSettings, samples::*};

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
    let (now, keys) = (Instant::now(), vec![key().update_key()]);
    let settings =
        ReplicationSettings { warm: Vec::new(), keep_unused: Duration::from_secs(60), history: HISTORY };
    let mut replication = Replication::new(settings, &keys, [view(5)], now);
    replication.handle_message(Down::Welcome {
        trust: Trust { keys, ..Trust::default() },
        features: Features::default(),
    });
    assert_eq!(follows(&mut replication, now), [false]);

    replication.handle_message(Down::Transfer(transfer(2, 6)));
    assert_eq!(follows(&mut replication, now), [true]);
    replication.handle_message(Down::Transfer(Transfer { changes: changes(7).into(), ..transfer(0, 6) }));
    assert!(follows(&mut replication, now).is_empty());
    replication.handle_timeout(replication.next_deadline().unwrap());
    assert_eq!(follows(&mut replication, now), [true]);
}
