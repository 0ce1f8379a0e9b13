//! Message channels: numbering what is sent, and deleting what has expired.

use std::collections::BTreeSet;
use std::time::Duration;

use bytes::Bytes;
use deltafan_api::{Cause, ChannelKind, DEFAULT_MESSAGE_TTL, ErrorCode, Refusal};
use deltafan_core::Change;
use deltafan_core::cursor::{LAST_KEY, message_key};

use super::chores::CENTER_AS_AUTHOR;
use super::draft::{Basis, is_light};
use super::publish::{check_room, check_size};
use super::{Asker, Channel};
use crate::machine::context::Context;
use crate::machine::rows::{self, BadRow};
use crate::machine::time::WallMs;
use crate::store::{Batch, Row, Table};

const SHORTEST_TTL: Duration = Duration::from_millis(1);
const LONGEST_TTL: Duration = Duration::from_secs(3650 * 24 * 60 * 60);

/// When one message expires.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Expiry {
    pub(super) at: WallMs,
    pub(super) number: u64,
}

impl Expiry {
    pub(super) fn write(&self, scope: &str, batch: &mut Batch) {
        batch.put(Table::Expiries, scope, rows::number_key(self.number), rows::encode(&self.at));
    }

    pub(super) fn delete(&self, scope: &str, batch: &mut Batch) {
        batch.delete(Table::Expiries, scope, rows::number_key(self.number));
    }
}

/// The durable messages, soonest to expire first.
#[derive(Debug, Default)]
pub(crate) struct Expiries(BTreeSet<Expiry>);

impl Expiries {
    pub(crate) fn load(&mut self, row: &Row) -> Result<(), BadRow> {
        self.0.insert(Expiry { at: rows::decode(&row.value)?, number: rows::key_number(&row.key)? });
        Ok(())
    }

    pub(super) fn adopt(&mut self, sent: Vec<Expiry>, gone: &[Expiry]) {
        for expiry in gone {
            self.0.remove(expiry);
        }
        self.0.extend(sent);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Expiry> {
        self.0.iter().copied()
    }
}

/// The change that says which message is the newest.
pub(super) fn set_last(number: u64) -> Change {
    Change::put(LAST_KEY.parse().expect("a plain word is a key"), number.to_string())
}

impl Channel {
    pub(super) fn begin_message(
        &mut self,
        asker: Asker,
        author: String,
        body: Bytes,
        ttl: Option<Duration>,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let ttl = ttl.unwrap_or(DEFAULT_MESSAGE_TTL);
        if !(SHORTEST_TTL..=LONGEST_TTL).contains(&ttl) {
            return Err(Refusal::new(ErrorCode::BadRequest, "a message's ttl must be from 1ms to 3650d"));
        }
        check_size("the message", body.len(), context.settings.max_value_bytes)?;
        self.check_writable(&self.tip().record, Some(ChannelKind::Messages))?;

        let mut proposal = self.propose(Some(asker), author, Cause::Message)?;
        let number = proposal.record.last_message + 1;
        proposal.record.last_message = number;
        proposal.record.kind = Some(ChannelKind::Messages);
        proposal.messages_sent.push(Expiry { at: context.now.wall_ms().after(ttl), number });

        let changes = vec![Change::put(message_key(number), body), set_last(number)];
        let (is_light, settings) = (is_light(&self.tip().newest.content, &changes), context.settings.clone());
        let make = move |basis: Basis, _| {
            let content = basis.content.apply(changes.iter().cloned());
            check_room(&basis.content, &content, &settings)?;
            Ok(basis.draft_with(content, changes))
        };
        self.draft(proposal, is_light, None, make, context)
    }

    /// When the next message expires. A diverged channel makes no version, even for that.
    pub(super) fn next_expiry(&self) -> Option<WallMs> {
        self.expiries.iter().next().filter(|_| !self.is_diverged()).map(|expiry| expiry.at)
    }

    pub(super) fn begin_expiry(&mut self, context: &mut Context) -> Result<(), Refusal> {
        let mut proposal = self.propose(None, CENTER_AS_AUTHOR.to_owned(), Cause::Expiry)?;
        let now = context.now.wall_ms();
        proposal.messages_gone = self.expiries.iter().take_while(|expiry| expiry.at <= now).collect();
        let changes: Vec<Change> =
            proposal.messages_gone.iter().map(|expiry| Change::delete(message_key(expiry.number))).collect();
        // Else a steady flow of messages would be matched by as many versions that delete them.
        self.rest_from_chores(context);
        let is_light = is_light(&self.tip().newest.content, &changes);
        self.draft(
            proposal,
            is_light,
            None,
            move |basis, _| Ok(basis.draft(basis.content.apply(changes))),
            context,
        )
    }
}
