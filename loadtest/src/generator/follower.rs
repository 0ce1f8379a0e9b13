//! One edge's side of the edge's rule, stricter than a real edge: what that would repair, this reports.

use std::mem;
use std::rc::Rc;

use deltafan_core::Version;
use deltafan_core::protocol::{Part, Subscribe, ToEdge, code};

use super::verifier::{Fault, Held, Message, Verifier};

/// What a message meant for the edge.
pub(super) enum Heard {
    /// The edge now holds a newer version than `before`.
    Update {
        before: Option<Rc<Held>>,
    },
    Refusal(String),
    Nothing,
}

#[derive(Default)]
pub(super) struct Follower {
    pub(super) held: Option<Rc<Held>>,
    /// Whether the server has answered the subscription on this connection.
    pub(super) subscribed: bool,
    pub(super) owes_answer: bool,
    parts: Vec<Rc<Message>>,
}

impl Follower {
    pub(super) fn version(&self) -> Version {
        self.held.as_ref().map_or(Version::ZERO, |held| held.received.version)
    }

    pub(super) fn subscription(&self, verifier: &Verifier) -> Subscribe {
        Subscribe {
            channel: verifier.channel.clone(),
            withdraw: false,
            version: self.version(),
            digest: self.held.as_ref().map(|held| held.digest),
            sig: self.held.as_ref().map(|held| held.received.sig),
            snapshot: false,
        }
    }

    /// Drops a half-received update. The last answer is repeated on the next connection.
    pub(super) fn disconnect(&mut self) {
        *self = Self { owes_answer: self.held.is_some(), held: self.held.take(), ..Self::default() };
    }

    pub(super) fn hear(&mut self, bytes: &[u8], verifier: &mut Verifier) -> Result<Heard, Fault> {
        let message = verifier.parse(bytes)?;
        match &message.parsed {
            ToEdge::Update(part) if part.more => self.parts.push(message.clone()),
            ToEdge::Update(part) => return self.take(part, &message, verifier),
            ToEdge::Current { .. } => self.subscribed = true,
            ToEdge::Error { code, .. } if code == code::AHEAD => self.subscribed = true,
            ToEdge::Error { code, message, .. } => return Ok(Heard::Refusal(format!("{code}: {message}"))),
            ToEdge::Audit { .. } | ToEdge::Pong { .. } | ToEdge::Unknown => {}
        }
        Ok(Heard::Nothing)
    }

    fn take(&mut self, part: &Part, message: &Rc<Message>, verifier: &Verifier) -> Result<Heard, Fault> {
        let (from, version, own) = (part.from, part.version, self.version());
        let earlier_parts = mem::take(&mut self.parts);
        self.subscribed = true;
        if version <= own {
            self.owes_answer = self.held.is_some();
            return if from == version {
                Ok(Heard::Nothing)
            } else {
                Err(Fault::Repeated(format!("an edge at version {own} was sent {from} → {version}")))
            };
        }
        if !from.is_zero() && from != own {
            return Err(Fault::Lost(format!("an edge at version {own} was sent {from} → {version}")));
        }
        let base = self.held.as_deref().filter(|_| !from.is_zero());
        let held = verifier.apply(base, earlier_parts, message)?;
        self.owes_answer = true;
        Ok(Heard::Update { before: self.held.replace(held) })
    }
}

#[cfg(test)]
mod tests {
    use deltafan_core::protocol::{Update, write_parts};
    use deltafan_core::{Change, Content, Position, SigningKey};

    use super::*;

    fn key() -> SigningKey {
        SigningKey::from_seed(&[1; 32])
    }

    fn verifier() -> Verifier {
        Verifier::new("c".parse().unwrap(), key().update_key(), None)
    }

    fn update(from: u32, version: u32, entries: &[(&str, &str)]) -> Update {
        let put = |(key, value): &(&str, &str)| Change::put(key.parse().unwrap(), value.to_string());
        let changes: Vec<_> = entries.iter().map(put).collect();
        let Position { version, digest } =
            Position { version: version.into(), digest: Content::from_changes(changes.clone()).digest() };
        let channel = "c".parse().unwrap();
        let sig = key().sign(&channel, &Position { version, digest });
        Update {
            channel,
            from: from.into(),
            version,
            digest,
            sig,
            deleted: false,
            empty_sig: None,
            rolled_back: Default::default(),
            changes: changes.into(),
        }
    }

    fn parts(update: &Update) -> Vec<Vec<u8>> {
        let mut parts = Vec::new();
        write_parts(update, |part, _| parts.push(part.to_vec())).unwrap();
        parts
    }

    fn hear_all(verifier: &mut Verifier, messages: &[Vec<u8>]) -> Result<u64, Fault> {
        let mut follower = Follower::default();
        messages.iter().try_for_each(|message| follower.hear(message, verifier).map(drop))?;
        Ok(follower.version().get())
    }

    fn follow(verifier: &mut Verifier, updates: &[&Update]) -> Result<u64, Fault> {
        hear_all(verifier, &updates.iter().flat_map(|update| parts(update)).collect::<Vec<_>>())
    }

    #[test]
    fn faults_are_found_even_after_another_edge_verified_the_genuine_updates() {
        let verifier = &mut verifier();
        let [first, second, third] = [1, 2, 3].map(|n| update(n - 1, n, &[("k", &n.to_string())]));
        let probe = Update { from: second.version, changes: Default::default(), ..second.clone() };
        assert_eq!(follow(verifier, &[&first, &second, &probe, &third]), Ok(3));

        assert!(matches!(follow(verifier, &[&first, &third]), Err(Fault::Lost(_))));
        assert!(matches!(follow(verifier, &[&first, &probe]), Err(Fault::Lost(_))));
        assert!(matches!(follow(verifier, &[&first, &second, &second]), Err(Fault::Repeated(_))));
        assert!(matches!(follow(verifier, &[&first, &first]), Err(Fault::Repeated(_))));
        let other_value = Update { changes: third.changes.clone(), ..second.clone() };
        assert!(matches!(follow(verifier, &[&first, &other_value]), Err(Fault::Wrong(_))));
        let other_signature = Update { sig: third.sig, ..second.clone() };
        assert!(matches!(follow(verifier, &[&first, &other_signature]), Err(Fault::Wrong(_))));
        let other_base = update(0, 1, &[("extra", "1")]);
        assert!(matches!(follow(verifier, &[&other_base, &second]), Err(Fault::Wrong(_))));
    }

    #[test]
    fn update_with_a_part_missing_is_wrong() {
        let verifier = &mut verifier();
        let mut parts = parts(&update(0, 1, &[("k", &"x".repeat(700_000))]));
        assert_eq!(hear_all(verifier, &parts), Ok(1));
        parts.remove(1);
        assert!(matches!(hear_all(verifier, &parts), Err(Fault::Wrong(_))));
    }

    #[test]
    fn skipped_message_is_lost() {
        let [one, two, last] = [("0000000000000001", "a"), ("0000000000000002", "b"), ("last", "2")];
        assert_eq!(follow(&mut verifier(), &[&update(0, 2, &[one, two, last])]), Ok(2));
        assert!(matches!(follow(&mut verifier(), &[&update(0, 2, &[two, last])]), Err(Fault::Lost(_))));
    }
}
