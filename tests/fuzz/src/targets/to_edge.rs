//! A relay's messages, parsed, joined and put to the edge's rule. Whatever they say, the edge
//! holds only what was signed, and never goes back.

use deltafan_core::{
    Change, Changes, Content, Digest, Position, Replica, Version,
    pack::Packing,
    protocol::{Answer, Assembler, ToEdge, Update, write_binary_parts, write_parts},
    replica::Step,
};
use serde_json::{Value, json};

use crate::{
    input::{frames, join},
    scene::{KEY, channel},
};

pub fn run(input: &[u8]) -> bool {
    let (mut assembler, mut replica) = (Assembler::new(1000), Replica::new(channel(), None));
    frames(input).all(|frame| match ToEdge::parse(frame) {
        Ok(ToEdge::Update(part)) => {
            assembler.push(part).is_ok_and(|whole| whole.is_none_or(|update| receive(&mut replica, update)))
        }
        other => other.is_ok(),
    })
}

fn receive(replica: &mut Replica, update: Update) -> bool {
    let before = replica.received().cloned();
    let step = replica.receive(update, &KEY.update_key());
    if matches!(step, Step::Apply(_)) {
        let held = replica.received().expect("what is applied was received");
        let position = Position { version: held.version, digest: held.content.digest() };
        assert!(KEY.update_key().verifies(&channel(), &position, &held.sig));
        assert!(!held.deleted || held.content.is_empty());
        assert!(before.is_none_or(|before| before.version <= held.version));
        replica.answer(Answer::ack(position.version));
    } else {
        assert_eq!(replica.received(), before.as_ref());
    }
    replica.subscription();
    step != Step::Forged
}

fn update(from: u32, version: u32, base: &Content, changes: Vec<Change>) -> Update {
    let (from, version) = (Version::from(from), Version::from(version));
    let digest = base.apply(changes.clone()).digest();
    let sig = KEY.sign(&channel(), &Position { version, digest });
    let empty_sig = (digest == Digest::EMPTY).then(|| KEY.sign_empty(&channel(), version, false));
    Update {
        channel: channel(),
        from,
        version,
        digest,
        sig,
        deleted: false,
        empty_sig,
        rolled_back: Default::default(),
        changes: changes.into(),
    }
}

fn signed(from: u32, version: u32, base: &Content, changes: Vec<Change>) -> Vec<u8> {
    let update = update(from, version, base, changes);
    let mut only_part = Vec::new();
    write_parts(&update, |json, _| only_part = json.to_vec()).expect("it is in memory");
    only_part
}

pub fn seeds() -> Vec<Vec<u8>> {
    let key = |key: &str| key.parse().expect("a key");
    let first = vec![Change::put(key("a"), "one"), Change::put(key("规则/b"), vec![0, 0xff])];
    let content = Content::from_changes(first.clone());
    let snapshot = signed(0, 1, &Content::default(), first);
    let delta = signed(1, 2, &content, vec![Change::delete(key("a"))]);

    let mut start: Value = serde_json::from_slice(&snapshot).expect("a part is JSON");
    let mut rest = start.clone();
    (start["more"], start["changes"]) = (true.into(), json!([{"key": "a", "value": "on"}]));
    rest["changes"][0] = json!({"key": "a", "base64": "ZQ==", "append": true});
    let mut in_a_blob = rest.clone();
    (in_a_blob["changes"], in_a_blob["pack_blob"]) =
        (json!([]), json!({"sha256": content.digest(), "bytes": 30}));
    let others = [
        in_a_blob,
        json!({"type": "current", "channel": "waf", "version": 1, "digest": content.digest()}),
        json!({"type": "error", "channel": "waf", "code": "ahead", "message": "wait"}),
        json!({"type": "audit", "channel": "waf", "id": 1}),
        json!({"type": "pong", "versions": 3}),
    ];
    let changes =
        Changes::Packed(Packing::new(&Content::default(), &content).pack(&[], usize::MAX).expect("no limit"));
    let (packed, mut packs) =
        (Update { changes, ..update(0, 1, &Content::default(), content.snapshot()) }, Vec::new());
    write_parts(&packed, |json, _| packs.push(json.to_vec())).expect("it is in memory");
    if let Changes::Packed(pack) = &packed.changes {
        write_binary_parts(&packed, pack, false, |part| packs.push(part));
    }
    let text = |message: Value| message.to_string().into_bytes();
    vec![
        join([snapshot.clone(), signed(1, 1, &content, Vec::new()), delta.clone(), snapshot]),
        join([text(start), text(rest), delta]),
        join(others.map(text)),
        join(packs),
    ]
}
