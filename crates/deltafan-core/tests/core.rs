//! The core's rules, checked against fixed values and against plain models.

use std::collections::BTreeMap;

use deltafan_core::{
    Admission, Answers, Change, ChannelName, ChannelPattern, Content, Digest, Key, Labels, Position, Replica,
    SignedPosition, SigningKey, Version,
    cursor::{Cursor, Due, LAST_KEY, message_key},
    limits::{KEY_CEILING_BYTES, MAX_PART_BYTES},
    protocol::{Answer, Assembler, FromEdge, ToEdge, Update, write_parts},
    replica::Step,
    token,
};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

fn put(key: &str, value: impl AsRef<[u8]>) -> Change {
    Change::put(key.parse().unwrap(), value.as_ref().to_vec())
}

fn channel() -> ChannelName {
    "waf".parse().unwrap()
}

fn signer() -> SigningKey {
    SigningKey::from_seed(&[1; 32])
}

fn update(from: u32, old: &Content, version: u32, new: &Content) -> Update {
    let position = Position { version: version.into(), digest: new.digest() };
    Update {
        channel: channel(),
        from: from.into(),
        version: position.version,
        digest: position.digest,
        sig: signer().sign(&channel(), &position),
        deleted: false,
        empty_sig: new.is_empty().then(|| signer().sign_empty(&channel(), position.version, false)),
        rolled_back: Default::default(),
        changes: old.diff(new).into(),
    }
}

#[test]
fn digests_are_the_documented_ones() {
    let digest = |changes: Vec<Change>| Content::from_changes(changes).digest().to_string();
    assert_eq!(digest(vec![]), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
    assert_eq!(digest(vec![]), Digest::EMPTY.to_string());
    assert_eq!(
        digest(vec![put("a", "1")]),
        "6c9e3aa603fda6091de4e1c05411308d71c129a5cca8eeeb337dbce9882b4ff9"
    );
    assert_eq!(
        digest(vec![put("a", "1"), put("规则/b", [0, 0xff]), put("empty", "")]),
        "2055be18d0cab5618e030be8a4e9f20fb2a7eaca25b6594a8a73dd176a68f7bb"
    );
    assert_eq!(
        digest((0..1000).map(|n| put(&format!("k{n}"), n.to_string())).collect()),
        "fbe272993f546c4bc8b8bd4f2651b701d9423496d53c202f71441938dca60386"
    );
}

#[test]
fn only_an_empty_version_has_a_second_signature() {
    let key = signer().update_key();
    let second = |content: &Content| {
        let position = Position { version: 2.into(), digest: content.digest() };
        SignedPosition::sign(&[signer()], &channel(), position, true).empty_signature_by(&key)
    };
    let signature = second(&Content::default()).unwrap();
    assert!(key.verifies_empty(&channel(), 2.into(), true, &signature));
    assert!(!key.verifies_empty(&channel(), 2.into(), false, &signature));

    let full = Content::from_changes([put("a", "1")]);
    assert_eq!(second(&full), None);
    assert!(!serde_json::to_string(&update(0, &Content::default(), 2, &full)).unwrap().contains("empty_sig"));
}

fn changes() -> impl Strategy<Value = Vec<Change>> {
    let change = (0..600u32, prop::option::weighted(0.7, prop::collection::vec(0..3u8, 0..3)));
    let change = change.prop_map(|(key, value)| Change {
        key: format!("k{key}").parse().unwrap(),
        value: value.map(Into::into),
    });
    prop::collection::vec(change, 0..400)
}

fn join(update: &Update) -> (Update, usize) {
    let mut assembler = Assembler::default();
    let mut whole = None;
    let mut parts = 0;
    write_parts(update, |json, last| {
        assert!(json.len() <= MAX_PART_BYTES - 256, "a part has {} bytes", json.len());
        let ToEdge::Update(part) = serde_json::from_slice(json).unwrap() else { panic!("not an update") };
        whole = assembler.push(part).unwrap();
        assert_eq!(whole.is_some(), last);
        parts += 1;
    })
    .unwrap();
    (whole.unwrap(), parts)
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn content_behaves_as_a_map_whatever_the_path_to_it(steps in prop::collection::vec(changes(), 1..5)) {
        let mut content = Content::default();
        let mut model = BTreeMap::new();
        for step in steps {
            let old = content.clone();
            let old_model = model.clone();
            for change in &step {
                match &change.value {
                    Some(value) => model.insert(change.key.clone(), value.clone()),
                    None => model.remove(&change.key),
                };
            }
            content = content.apply(step);
            let expected: Vec<_> = model.iter().map(|(key, value)| Change::put(key.clone(), value.clone())).collect();
            prop_assert_eq!(content.snapshot(), expected.clone());
            prop_assert_eq!(content.size_bytes(), expected.iter().map(Change::size_bytes).sum::<usize>());
            prop_assert_eq!(content.len(), model.len());
            prop_assert_eq!(content.digest(), Content::from_changes(expected).digest());
            let diff = old.diff(&content);
            prop_assert!(diff.iter().all(|change| old_model.get(&change.key) != change.value.as_ref()));
            prop_assert_eq!(old.apply(diff).digest(), content.digest());
        }
    }

    #[test]
    fn an_edge_counts_as_having_applied_only_what_it_acked_and_did_not_take_back(
        events in prop::collection::vec((0..3u8, 1..8u32), 0..30),
    ) {
        let mut answers = Answers::default();
        let mut acked = vec![];
        let mut nacked = vec![];
        for (kind, version) in events {
            let version = Version::from(version);
            match kind {
                0 => {
                    answers.ack(version);
                    acked.push(version);
                }
                1 => {
                    answers.nack(version);
                    nacked.push(version);
                    prop_assert_ne!(answers.applied(), version);
                }
                _ => {
                    answers.withdraw_above(version);
                    acked.retain(|other| *other <= version);
                    nacked.retain(|other| *other <= version);
                }
            }
            prop_assert!(answers.acks().all(|version| acked.contains(&version)));
            prop_assert!(answers.acks().all(|version| !answers.nacks().any(|nacked| nacked == version)));
        }
    }
}

#[test]
fn values_of_every_kind_survive_being_split_into_parts() {
    let longest_key = "\"".repeat(KEY_CEILING_BYTES);
    let content = Content::from_changes([
        put("controls", "\u{1}\n\"".repeat(60_000)),
        put("wide", "规则🙂".repeat(40_000)),
        put("binary", [0xff, 0, 7].repeat(150_001)),
        put("empty", ""),
        put(&longest_key, "x".repeat(400_000)),
    ]);
    let old = Content::from_changes((0..9000).map(|n| put(&format!("gone/{n}"), "")));
    let update = update(1, &old, 2, &content);
    let (joined, parts) = join(&update);
    assert!(joined == update);
    assert!(parts > 6);
}

#[test]
fn a_small_update_is_the_same_json_on_streams_and_on_pull() {
    let update = update(0, &Content::default(), 1, &Content::from_changes([put("a", "1"), put("b", [0xff])]));
    let pulled = serde_json::to_string(&update).unwrap();
    write_parts(&update, |json, _| assert_eq!(str::from_utf8(json).unwrap(), pulled)).unwrap();
    assert!(
        pulled.ends_with(r#""changes":[{"key":"a","value":"1"},{"key":"b","base64":"/w=="}]}"#),
        "{pulled}"
    );
}

#[test]
fn a_change_must_be_exactly_one_kind() {
    for (json, cause) in [
        (r#"{"key":"a"}"#, "exactly one"),
        (r#"{"key":"a","value":"1","deleted":true}"#, "exactly one"),
        (r#"{"key":"a","base64":"!"}"#, "does not decode"),
        (r#"{"key":"a","valeu":"1"}"#, "valeu"),
        (r#"{"key":"a\n","value":"1"}"#, "control character"),
    ] {
        let error = serde_json::from_str::<Change>(json).unwrap_err().to_string();
        assert!(error.contains(cause), "{json}: {error}");
    }
}

#[test]
fn a_replica_follows_the_edges_rule() {
    let key = signer().update_key();
    let [none, one, two] = [vec![], vec![put("a", "1")], vec![put("b", "2")]].map(Content::from_changes);
    let mut replica = Replica::new(channel(), None);
    assert_eq!(replica.receive(update(1, &one, 2, &two), &key), Step::Resubscribe);
    assert!(
        matches!(replica.receive(update(0, &none, 2, &one), &key), Step::Apply(it) if it.content == *one)
    );
    assert_eq!(replica.receive(update(0, &none, 1, &two), &key), Step::Repeat);
    assert_eq!(replica.receive(update(2, &one, 2, &one), &key), Step::Repeat);
    assert_eq!(replica.receive(update(3, &one, 3, &one), &key), Step::Resubscribe);

    let stranger = SigningKey::from_seed(&[2; 32]).update_key();
    assert_eq!(replica.receive(update(2, &one, 3, &two), &stranger), Step::Forged);
    assert_eq!(replica.receive(update(2, &none, 3, &two), &key), Step::Resubscribe);
    assert!(replica.subscription().snapshot);
    assert_eq!(replica.received().unwrap().content, *one);

    assert!(matches!(replica.receive(update(2, &one, 3, &two), &key), Step::Apply(it) if it.content == *two));
    assert_eq!(replica.received().unwrap().content, *two);
}

#[test]
fn a_nack_that_was_taken_back_is_withdrawn_by_each_subscription_at_its_version() {
    let key = signer().update_key();
    let none = Content::default();
    let one = Content::from_changes([put("a", "1")]);
    let mut replica = Replica::new(channel(), None);
    replica.receive(update(0, &none, 5, &one), &key);
    replica.answer(Answer::Nack { version: 5.into(), reason: "busy".into() });
    let said = replica.answer(Answer::ack(5.into()));
    assert_eq!(said, [vec![FromEdge::Subscribe(replica.subscription())], replica.last_answers()].concat());
    assert!(replica.subscription().withdraw && replica.subscription().sig.is_some());
    assert!(!replica.position().withdraw, "each poll would take the ack back too");

    replica.receive(update(5, &one, 6, &none), &key);
    assert!(!replica.subscription().withdraw);
}

#[test]
fn a_nack_outweighs_an_ack_in_either_order() {
    let mut early = Answers::default();
    let mut late = Answers::default();
    early.ack(4.into());
    early.nack(7.into());
    early.ack(7.into());
    late.ack(4.into());
    late.ack(7.into());
    late.nack(7.into());
    assert_eq!(early, late);
    assert_eq!((late.applied(), late.rejected()), (4.into(), 7.into()));
}

#[test]
fn a_cursor_reports_each_gap_and_runs_the_rest_in_order() {
    let far = 5_000_000_000;
    let messages = [3, 4, 6, far].map(|number| Change::put(message_key(number), "purge"));
    let content = Content::from_changes(messages).apply([put(LAST_KEY, (far + 2).to_string())]);
    let mut cursor = Cursor(1);
    let mut seen = vec![];
    while let Some(due) = cursor.next_due(&content) {
        cursor.advance(&due);
        seen.push(match due {
            Due::Message { number, .. } => Ok(number),
            Due::Missed { count, .. } => Err(count),
        });
    }
    assert_eq!(seen, [Err(1), Ok(3), Ok(4), Err(1), Ok(6), Err(far - 7), Ok(far), Err(2)]);
}

#[test]
fn a_share_falls_on_different_edges_in_each_rollout() {
    let tenth = Admission { max_rank: Some(u64::MAX / 10), ..Admission::default() };
    let admitted = |version: u32| -> Vec<u32> {
        let labels = Labels::default();
        let region = "eu".parse().unwrap();
        let edge = |n: &u32| format!("edge-{n}").parse().unwrap();
        (0..2000).filter(|n| tenth.admits(&channel(), version.into(), &edge(n), &labels, &region)).collect()
    };
    let first = admitted(2);
    let second = admitted(3);
    assert!((150..250).contains(&first.len()), "{}", first.len());
    assert!(first.iter().filter(|edge| second.contains(edge)).count() < 50);
}

#[test]
fn a_pattern_binds_the_edge_placeholder_to_the_tokens_edge() {
    let own: ChannelPattern = "device.{edge}.*".parse().unwrap();
    let channel = "device.d1.state".parse().unwrap();
    assert!(own.matches(&channel, Some(&"d1".parse().unwrap())));
    assert!(!own.matches(&channel, Some(&"d2".parse().unwrap())));
    assert!(!own.matches(&channel, None));
    assert!("device.?".parse::<ChannelPattern>().is_err());
}

#[test]
fn names_keys_labels_and_versions_refuse_what_their_grammar_lacks() {
    assert!("a".repeat(200).parse::<ChannelName>().is_ok());
    for name in ["", ".a", "a/b", "é", &"a".repeat(201)] {
        assert!(name.parse::<ChannelName>().is_err(), "{name}");
    }
    assert!("\u{85}".parse::<Key>().is_err());
    assert!("9007199254740991".parse::<Version>().is_ok());
    assert!("9007199254740992".parse::<Version>().is_err());
    assert!("canary".parse::<Labels>().is_err());
    let own: Labels = "env=prod, rack=7".parse().unwrap();
    assert_eq!(own.overridden_by(&"env=lab".parse().unwrap()).as_str(), "env=lab,rack=7");
}

#[test]
fn a_token_file_may_be_saved_by_any_editor() {
    assert_eq!(token::from_file_text("\u{feff}\r\n e30.e30.c2ln \r\n\r\n"), Ok("e30.e30.c2ln"));
    assert_eq!(token::from_file_text("\n"), Err(token::NotAToken::Empty));
    assert_eq!(token::from_file_text("e30.e30.a\ne30.e30.b"), Err(token::NotAToken::SeveralWords));
}
