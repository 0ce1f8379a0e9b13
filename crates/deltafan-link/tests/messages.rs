//! The link's messages as bytes. The fixture is what released peers send and expect, so a line of it never
//! changes within a link version. A new message adds a line, which the failing test prints.

use std::{collections::BTreeSet, fmt::Debug, sync::Arc};

use deltafan_core::{
    Admission, Blob, Change, Changes, ChannelName, Digest, Position, Presence, Profile, Signature,
    SignedPosition, UpdateKey, Value, ValueHash, pack::block::BlockName, results::StartingPoint,
};
use deltafan_link::{
    Acked, Announcement, Audited, BlockRequest, Candidate, ChannelLimit, ChannelReport, Down, Fallback,
    Follow, GaveResults, Hello, Joining, Lookup, LookupOutcome, MAX_SLOTS_PER_SHARD, ParentKey, Place, Proof,
    Rejected, Renewal, Report, Route, Slots, Trade, Transfer, Trust, TurnedAway, Up, Withdrawn,
    codec::{self, Decoded},
    quic::LinkKind,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;

const FIXTURE: &str = include_str!("link-2.txt");

fn parsed<T: std::str::FromStr<Err: Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

fn channel() -> ChannelName {
    parsed("waf")
}

fn position(version: u8) -> Position {
    Position { version: u32::from(version).into(), digest: Digest::from_bytes([version; 32]) }
}

fn signed(version: u8) -> SignedPosition {
    let signatures = vec![(UpdateKey::from_bytes([0xaa; 32]), Signature::from_bytes([0xbb; 64]))];
    SignedPosition { signatures, ..SignedPosition::unsigned(position(version)) }
}

fn changes() -> Vec<Change<Value>> {
    [Change::put(parsed("a"), vec![0, 0xff]), Change::delete(parsed("b"))].map(Change::into_general).into()
}

fn blob() -> Value {
    Blob { sha256: ValueHash::from_bytes([0xcc; 32]), bytes: 1 << 32 }.into()
}

fn lookup() -> Lookup {
    Lookup { channel: channel(), version: 3.into(), signed: Some(signed(3)), base: 7.into() }
}

fn trust() -> Trust {
    Trust { keys: vec![UpdateKey::from_bytes([0xaa; 32])], revoked: Arc::new(["0a1b".into()].into()) }
}

fn route() -> Route {
    let (route, _) = Up::Left.passed_up(2).passed_up(1).traced().unwrap();
    route
}

fn report(channel: ChannelReport) -> Up {
    Up::Report(Report {
        shard: 1,
        sequence: 2,
        mark: 3,
        announced_all: true,
        channels: vec![channel],
        draining: false,
    })
}

/// Every field has a value that is not its default, so that each is in the fixture.
fn ups() -> Vec<(&'static str, Up)> {
    let hello = Hello {
        joining: Default::default(),
        token: "join".into(),
        name: parsed("eu-1"),
        region: parsed("eu"),
        release: "0.2.0".into(),
        shards: 2,
        warm: vec![parsed("waf*")],
        features: ["later"].into_iter().collect(),
    };
    let server = Profile { labels: parsed("env=prod"), ..Profile::default() };
    let pod = Profile { presence: Presence::Ephemeral, ..server.clone() };
    let announce = |profile| {
        vec![Announcement { token: Some(parsed("0a1b")), ..Announcement::new(4, parsed("e"), profile) }]
    };
    let everything = ChannelReport {
        channel: channel(),
        announced: announce(server),
        withdrawn: vec![Withdrawn { keep: 5.into(), slots: [4].into() }],
        acked: vec![Acked { version: 7.into(), result: Some("done".into()), slots: (0..5000).collect() }],
        rejected: vec![Rejected { version: 8.into(), reason: "no".into(), slots: [1, 9].into() }],
        audited: vec![Audited { id: 6, version: 7.into(), digest: position(7).digest, slots: [2].into() }],
        receiving: [3].into(),
        superseded: [4].into(),
        left: [70_000].into(),
        ..ChannelReport::new(channel())
    };
    let results =
        json!({"cursor": 9, "spans": [{"first": 2, "last": 3, "outcome": "failed", "output": "no"}]});
    let results = serde_json::from_value(results).unwrap();
    let of_a_pod = ChannelReport {
        announced: announce(pod.clone()),
        gave_results: vec![GaveResults { version: 7.into(), results, left_out: 0, slots: [4].into() }],
        goodbye: [4].into(),
        ..ChannelReport::new(channel())
    };
    let empty = SignedPosition { empty_signatures: signed(7).signatures, ..signed(7) };
    let (_, proof) = Proof::conceal("a.b.c", &ParentKey([2; 32]));
    let joining = Joining {
        key: Some(ParentKey([1; 32])),
        proof: Some(proof.passed_up()),
        nonce: [3; 16],
        needs_center: true,
        kind: Some(LinkKind::Tcp),
        key_lists: Vec::new(),
    };
    let announced = announce(Profile { release: Some(parsed("rust/0.2.0")), ..pod });
    vec![
        ("Hello.Below", Up::Hello(Hello { joining, ..hello.clone() })),
        ("Via", report(of_a_pod.clone()).passed_up(2).passed_up(1)),
        ("Left", Up::Left),
        ("Report.Release", report(ChannelReport { announced, ..ChannelReport::new(channel()) })),
        ("Hello", Up::Hello(hello)),
        (
            "Follow",
            Up::Follow(Follow {
                channel: channel(),
                confirms: true,
                stable: Some(signed(7)),
                candidate: Some(signed(8)),
                snapshot: true,
                token: Some(parsed("0a1b")),
                safeguards: None,
            }),
        ),
        ("Unfollow", Up::Unfollow(channel())),
        ("Lookup", Up::Lookup(lookup())),
        ("Report", report(everything)),
        ("Report.Pod", report(of_a_pod)),
        ("Report.Draining", Up::Report(Report { draining: true, ..Report::default() })),
        ("Revoked", Up::Revoked(vec!["id proof".into()])),
        ("Locate", Up::Locate { request: 9, channel: channel(), edge: parsed("e") }),
        ("Report.Empty", report(ChannelReport::new(channel()))),
        ("Fetched", Up::Fetched { channel: channel(), position: signed(7), changes: changes() }),
        ("Fetched.Empty", Up::Fetched { channel: channel(), position: empty, changes: Vec::new() }),
        (
            "Fetched.Blob",
            Up::Fetched {
                channel: channel(),
                position: signed(7),
                changes: vec![Change { key: parsed("a"), value: Some(blob()) }],
            },
        ),
        ("Renew", Up::Renew { request: 9, token: "old".into(), trade: None }),
        (
            "Renew.Trade",
            Up::Renew {
                request: 9,
                token: "old".into(),
                trade: Some(Trade { edge: parsed("e"), labels: parsed("a=b"), secret: "own".into() }),
            },
        ),
        ("Newest", Up::Newest { request: 9, channel: channel(), edge: parsed("e"), labels: parsed("a=b") }),
        ("FallBack", Up::FallBack { request: 9, channel: channel(), rejected: 8.into(), base: 7.into() }),
        (
            "Refused",
            Up::Refused(TurnedAway {
                edge: parsed("e"),
                token: parsed("0a1b"),
                code: "forbidden".into(),
                channel: Some(channel()),
            }),
        ),
    ]
}

fn downs() -> Vec<(&'static str, Down)> {
    let admission = Admission {
        labels: vec![parsed("env=canary")],
        regions: vec![parsed("eu")],
        max_rank: Some(10),
        origin: 11,
    };
    let transfer = Transfer {
        channel: channel(),
        from: 6.into(),
        stable: Some(signed(7)),
        changes: changes().into(),
        candidate: Some(Candidate {
            position: signed(8),
            changes: Changes::Packed("pack".into()),
            admission,
        }),
        public: true,
        deleted: true,
        erased_below: 2.into(),
        settings_at: 0,
        rolled_back: Default::default(),
        safeguards: None,
    };
    let seal = Signature::from_bytes([0xbb; 64]);
    let place = Place {
        above: vec![parsed("eu-1")],
        is_cut_off: true,
        limit: ChannelLimit::of_token(&[parsed("waf*")]),
        certificate: Some("der".into()),
        seal: Some(seal),
    };
    let looked_up = |outcome| Down::LookedUp { lookup: lookup(), outcome };
    let fell_back = |fallback| Down::FellBack { request: 9, fallback };
    let renewed = |outcome| Down::Renewed { request: 9, outcome };
    vec![
        (
            "Welcome",
            Down::Welcome {
                trust: trust(),
                features: ["later"].into_iter().collect(),
                place: Place::default(),
            },
        ),
        ("Welcome.Below", Down::Welcome { trust: trust(), features: Default::default(), place }),
        ("Via", Down::Mark(3).along(&route())),
        ("Via.Bare", Down::Announce.along(&route())),
        ("Dismiss", Down::Dismiss("no".into())),
        ("Suggest", Down::Suggest(channel())),
        ("SealedTrust", Down::SealedTrust { trust: trust(), seal }),
        ("Announce", Down::Announce),
        ("Trust", Down::Trust(trust())),
        ("Revoked", Down::Revoked(vec!["2c3d".into()])),
        (
            "Transfer.InBlob",
            Down::Transfer(Transfer {
                changes: Changes::InBlob(blob()),
                candidate: None,
                ..transfer.clone()
            }),
        ),
        ("Transfer", Down::Transfer(transfer)),
        ("Diverged", Down::Diverged(channel())),
        ("Public", Down::Public(Arc::new([channel()].into()))),
        ("Decline", Down::Decline { channel: channel(), reason: "full".into() }),
        (
            "LookedUp.Found",
            looked_up(LookupOutcome::Found { position: position(3), changes: changes().into() }),
        ),
        ("LookedUp.Gone", looked_up(LookupOutcome::Gone)),
        ("LookedUp.Foreign", looked_up(LookupOutcome::Foreign)),
        ("Fetch", Down::Fetch(channel())),
        ("Probe", Down::Probe { channel: channel(), shard: 1, slots: [2, 3].into() }),
        ("Audit", Down::Audit { channel: channel(), id: 6 }),
        ("Repair", Down::Repair { channel: channel(), shard: 1, slots: [2].into() }),
        ("Refuse", Down::Refuse { channel: channel(), shard: 1, slots: [3].into(), reason: "full".into() }),
        ("Retry", Down::Retry { channel: channel(), shard: 1, slots: [2].into(), keep: 6.into() }),
        ("NotRevoked", Down::NotRevoked(vec!["id proof".into()])),
        ("Located", Down::Located { request: 9, point: Some(StartingPoint { cursor: 5, joined: 2 }) }),
        ("Newest", Down::Newest { request: 9, version: 7.into() }),
        ("FellBack.Found", fell_back(Fallback::Found { position: signed(3), changes: changes() })),
        ("FellBack.None", fell_back(Fallback::None)),
        ("FellBack.Unavailable", fell_back(Fallback::Unavailable)),
        ("Mark", Down::Mark(3)),
        ("Time", Down::Time(1_800_000_000_000)),
        ("Settled", Down::Settled { shard: 1, sequence: 2 }),
        ("Renewed.Token", renewed(Renewal::Token("new".into()))),
        ("Renewed.Refused", renewed(Renewal::Refused { code: "token_revoked".into(), message: "no".into() })),
        ("Renewed.Unavailable", renewed(Renewal::Unavailable)),
    ]
}

/// The fixture's lines whose name starts with `prefix`, each as the rest of its name and its bytes.
fn fixture(prefix: &str) -> impl Iterator<Item = (&'static str, Vec<u8>)> {
    let lines = FIXTURE.lines().filter_map(move |line| line.strip_prefix(prefix)?.split_once(' '));
    lines.map(|(name, bytes)| (name, hex::decode(bytes).unwrap()))
}

/// Checks that each line of the fixture decodes to its example, and that the example encodes to the line. Returns the
/// lines that the fixture lacks.
fn compare<M: Serialize + DeserializeOwned + PartialEq + Debug>(
    prefix: &str,
    examples: &[(&str, M)],
) -> String {
    for (name, bytes) in fixture(prefix) {
        let (_, example) = examples.iter().find(|(own, _)| *own == name).expect(name);
        assert_eq!(codec::decode::<M>(&bytes).unwrap(), *example, "{name}");
        assert_eq!(codec::encode(example), bytes, "{name}");
        assert!(bytes.windows(3).any(|start| start == &name.as_bytes()[..3]), "{name} holds another message");
    }
    let missing = examples.iter().filter(|(name, _)| fixture(prefix).all(|(own, _)| own != *name));
    missing
        .map(|(name, example)| format!("{prefix}{name} {}\n", hex::encode(codec::encode(example))))
        .collect()
}

#[test]
fn every_message_is_written_and_read_as_in_the_fixture() {
    let name = BlockName { blob: blob().hash(), base: Some(ValueHash::from_bytes([0xdd; 32])), offset: 5 };
    let direct = BlockRequest { channel: channel(), name, only_a_patch: true, route: Route::default() };
    let request = [("route", BlockRequest { route: route(), ..direct.clone() }), ("name", direct)];
    let missing = compare("Up.", &ups()) + &compare("Down.", &downs()) + &compare("BlockRequest.", &request);
    assert!(missing.is_empty(), "add to link-2.txt:\n{missing}");
}

#[test]
fn every_variant_has_a_fixture() {
    for (prefix, variants) in [
        ("Up.", codec::variant_names::<Up>()),
        ("Down.", codec::variant_names::<Down>()),
        ("Down.LookedUp.", codec::variant_names::<LookupOutcome>()),
        ("Down.FellBack.", codec::variant_names::<Fallback>()),
        ("Down.Renewed.", codec::variant_names::<Renewal>()),
    ] {
        let covered: BTreeSet<_> = fixture(prefix).filter_map(|(name, _)| name.split('.').next()).collect();
        assert_eq!(covered, variants.iter().copied().collect(), "{prefix}");
    }
}

#[test]
fn later_messages_are_skipped_and_later_fields_ignored() {
    let decode = |message| codec::decode_or_skip::<Down>(&codec::encode(&message));
    for later in [json!("Pause"), json!({"Pause": {"seconds": [3]}})] {
        let Ok(Decoded::Known(Down::Via(via))) = decode(json!({"Via": {"route": [3], "message": later}}))
        else {
            panic!("a later message for a relay below would end its parent's link");
        };
        assert_eq!(via.open(), None);
    }
    assert_eq!(decode(json!({"Pause": {"seconds": 3}})).unwrap(), Decoded::Unknown("Pause".into()));
    assert_eq!(decode(json!("Pause")).unwrap(), Decoded::Unknown("Pause".into()));
    let settled = json!({"Settled": {"shard": 1, "path": [{"child": 3}], "sequence": 2}});
    assert_eq!(decode(settled).unwrap(), Decoded::Known(Down::Settled { shard: 1, sequence: 2 }));
    for malformed in [json!({"Settled": {"shard": 1}}), json!("Settled"), json!([]), json!(null)] {
        assert!(decode(malformed.clone()).is_err(), "{malformed}");
    }
}

#[test]
fn a_small_message_cannot_name_a_huge_number_of_slots() {
    let run = |end| {
        let mut slots = Slots::new();
        slots.insert_range(0..end);
        slots
    };
    let probe = |slots| codec::encode(&Down::Probe { channel: channel(), shard: 0, slots });
    assert!(codec::decode::<Down>(&probe(run(MAX_SLOTS_PER_SHARD))).is_ok());
    assert!(codec::decode::<Down>(&probe([MAX_SLOTS_PER_SHARD].into())).is_err());

    let acks = |lines| {
        let acked = vec![Acked { version: 1.into(), result: None, slots: run(1 << 20) }; lines];
        codec::encode(&report(ChannelReport { acked, ..ChannelReport::new(channel()) }))
    };
    assert!(codec::decode::<Up>(&acks(2)).is_ok());
    assert!(acks(3).len() < 1024 && codec::decode::<Up>(&acks(3)).is_err());
}
