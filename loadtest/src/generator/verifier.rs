//! Checks each distinct update once, so that every further edge only compares bytes.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use deltafan_core::cursor::{self, Cursor, Due};
use deltafan_core::protocol::{Assembler, Part, ToEdge};
use deltafan_core::replica::{Received, Step};
use deltafan_core::{ChannelName, Content, Digest, Manifest, Replica, UpdateKey};

use super::blobs::BlobSource;
use super::orders::POISON_KEY;

const REMEMBERED_MESSAGES: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    Lost(String),
    Repeated(String),
    Wrong(String),
}

/// A verified version, shared by all the edges that hold it.
pub(super) struct Held {
    pub(super) received: Received<Manifest>,
    pub(super) digest: Digest,
    pub(super) poisoned: bool,
}

/// A message as it came, and as parsed.
pub(super) struct Message {
    bytes: Box<[u8]>,
    pub(super) parsed: ToEdge,
    /// For the last part of an update: where it led the last time that it was verified.
    outcome: RefCell<Option<Outcome>>,
}

struct Outcome {
    base: Option<Digest>,
    earlier_parts: Vec<Rc<Message>>,
    held: Rc<Held>,
}

/// One channel's recent messages.
pub(super) struct Verifier {
    pub(super) channel: ChannelName,
    key: UpdateKey,
    blobs: Option<BlobSource>,
    newest_first: VecDeque<Rc<Message>>,
}

impl Verifier {
    pub(super) fn new(channel: ChannelName, key: UpdateKey, blobs: Option<BlobSource>) -> Self {
        Self { channel, key, blobs, newest_first: VecDeque::new() }
    }

    pub(super) fn parse(&mut self, bytes: &[u8]) -> Result<Rc<Message>, Fault> {
        if let Some(known) = self.newest_first.iter().find(|known| *known.bytes == *bytes) {
            return Ok(known.clone());
        }
        let parsed = ToEdge::parse(bytes).map_err(|error| Fault::Wrong(format!("bad message: {error}")))?;
        let message = Rc::new(Message { bytes: bytes.into(), parsed, outcome: RefCell::default() });
        self.newest_first.truncate(REMEMBERED_MESSAGES - 1);
        self.newest_first.push_front(message.clone());
        Ok(message)
    }

    /// Where an update leads from `base`, which is `None` for a snapshot.
    pub(super) fn apply(
        &self,
        base: Option<&Held>,
        earlier_parts: Vec<Rc<Message>>,
        last_part: &Rc<Message>,
    ) -> Result<Rc<Held>, Fault> {
        let base_digest = base.map(|base| base.digest);
        if let Some(known) = &*last_part.outcome.borrow()
            && known.base == base_digest
            && known.earlier_parts.iter().map(Rc::as_ptr).eq(earlier_parts.iter().map(Rc::as_ptr))
        {
            return Ok(known.held.clone());
        }
        let parts = earlier_parts.iter().chain([last_part]).filter_map(|message| match &message.parsed {
            ToEdge::Update(part) => Some(part.clone()),
            _ => None,
        });
        let held = Rc::new(self.verify(base, parts)?);
        last_part.outcome.replace(Some(Outcome { base: base_digest, earlier_parts, held: held.clone() }));
        Ok(held)
    }

    fn verify(&self, base: Option<&Held>, parts: impl Iterator<Item = Part>) -> Result<Held, Fault> {
        let mut assembler = Assembler::default();
        let mut whole = None;
        for part in parts {
            whole = assembler.push(part).map_err(|error| Fault::Wrong(error.to_string()))?;
        }
        let update = whole.ok_or_else(|| Fault::Wrong("an update has no last part".into()))?;
        let (version, digest) = (update.version, update.digest);
        if update.channel != self.channel {
            return Err(Fault::Wrong(format!(
                "an update of {} came to an edge of {}",
                update.channel, self.channel
            )));
        }
        let mut replica = Replica::new(self.channel.clone(), base.map(|base| base.received.clone()));
        let mut step = replica.receive(update, &self.key);
        while let Some(((_, wants), blobs)) = replica.wants().zip(self.blobs.as_ref()) {
            let fetched =
                blobs.fetch(&self.channel, wants).map_err(|error| Fault::Wrong(format!("{error:#}")))?;
            step = replica.take_fetched(fetched).unwrap_or(step);
        }
        let Step::Apply(received) = step else {
            return Err(Fault::Wrong(format!("version {version} does not match its digest or signature")));
        };
        let Received { content, .. } = &received;
        run_messages(
            base.map(|base| &base.received.content),
            &Content::try_from(content.clone()).unwrap_or_default(),
        )?;
        Ok(Held { poisoned: content.get(POISON_KEY).is_some(), received, digest })
    }
}

/// Walks the cursor of a message channel. No message expires during a run, so none may be missing.
fn run_messages(before: Option<&Manifest>, after: &Content) -> Result<(), Fault> {
    let mut cursor = Cursor(before.and_then(cursor::last_number).unwrap_or(0));
    while let Some(due) = cursor.next_due(after) {
        if let Due::Missed { count, through } = due {
            return Err(Fault::Lost(format!("{count} messages up to number {through} were skipped")));
        }
        cursor.advance(&due);
    }
    Ok(())
}
