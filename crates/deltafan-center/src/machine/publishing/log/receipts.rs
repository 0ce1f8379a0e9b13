//! The first reply given under each idempotency key. It is committed with the write that it belongs to.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use deltafan_api::{ErrorCode, Published, Refusal};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::history::make_room_for_one;
use super::proposal::Edit;
use crate::machine::asking::{Idempotency, Reply, Response};
use crate::machine::running::settings::Settings;
use crate::machine::running::time::{Now, WallMs};
use crate::rows::{self, BadRow};
use crate::store::{Batch, Row, Table};

/// An idle channel drops old keys in batches: at most this many times within the life of a key.
const SWEEPS: u32 = 24;

/// Up to this many receipts are searched in turn, so that a quiet channel needs no index.
const UNINDEXED_RECEIPTS: usize = 32;

type Hash = [u64; 2];

/// Hashes of an idempotency key and of its request, so that a receipt's size depends on neither.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct KeyedCall {
    key: Hash,
    fingerprint: Hash,
}

impl KeyedCall {
    pub(super) fn of(idempotency: &Idempotency) -> Self {
        let shorten = |hash: &[u8; 32]| [0, 1].map(|word| u64::from_be_bytes(hash.as_chunks().0[word]));
        Self {
            key: shorten(&Sha256::digest(&idempotency.key).into()),
            fingerprint: shorten(&idempotency.fingerprint),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Receipt {
    #[serde(rename = "claim")]
    call: KeyedCall,
    at: WallMs,
    /// `None` for a promote or an abort, whose caller gets the rollout as it stands.
    #[serde(rename = "answer")]
    reply: Option<Published>,
}

impl Receipt {
    /// What another call under its key gets. `None` stands for the rollout, as in [`Owed`](super::Owed).
    pub(super) fn response_to(&self, call: KeyedCall) -> Option<Response> {
        if self.call.fingerprint != call.fingerprint {
            let message = "this Idempotency-Key was used for another request; use a new key for each write";
            return Some(Err(Refusal::new(ErrorCode::IdempotencyMismatch, message)));
        }
        self.reply.clone().map(|published| Ok(Reply::new(published)))
    }
}

/// Receipts are numbered in the order given, and stored under their numbers.
#[derive(Debug, Default)]
pub(super) struct Receipts {
    /// The durable ones, then the staged ones.
    receipts: VecDeque<Receipt>,
    /// The numbers of the durable ones.
    durable: Range<u64>,
    /// The number of each key's receipt. It is empty while there are few receipts, and otherwise has them all.
    numbers: BTreeMap<Hash, u64>,
}

impl Receipts {
    pub(super) fn load(&mut self, row: &Row) -> Result<(), BadRow> {
        let number = rows::key_number(&row.key)?;
        if self.receipts.is_empty() {
            self.durable = number..number;
        }
        if number != self.durable.end {
            return Err(BadRow::damaged("an idempotency key is missing"));
        }
        self.push(rows::decode(&row.value)?);
        self.durable.end += 1;
        Ok(())
    }

    /// The receipt of an earlier call with the same key.
    pub(super) fn find(&self, call: KeyedCall) -> Option<&Receipt> {
        if self.numbers.is_empty() {
            self.receipts.iter().find(|receipt| receipt.call.key == call.key)
        } else {
            self.receipts.get((self.numbers.get(&call.key)? - self.durable.start) as usize)
        }
    }

    /// Adds a receipt for the edit's reply to the edit's own batch.
    pub(super) fn stage(&mut self, call: KeyedCall, edit: &mut Edit, scope: &str, now: Now) {
        let reply = match &edit.reply {
            Some(reply) => match reply.body::<Published>() {
                Some(published) => Some(published.clone()),
                // A change of settings does no harm if it is repeated.
                None => return,
            },
            None => None,
        };
        let receipt = Receipt { call, at: now.wall_ms(), reply };
        edit.batch.put(
            Table::Idempotency,
            scope,
            rows::number_key(self.next_number()),
            rows::encode(&receipt),
        );
        self.push(receipt);
    }

    pub(super) fn drop_staged(&mut self) {
        for receipt in self.receipts.drain((self.durable.end - self.durable.start) as usize..) {
            self.numbers.remove(&receipt.call.key);
        }
    }

    /// Deletes the rows of receipts that are too old or too many. Returns the numbers that stay.
    pub(super) fn plan_trim(
        &self,
        scope: &str,
        batch: &mut Batch,
        settings: &Settings,
        now: WallMs,
    ) -> Range<u64> {
        let stale =
            self.receipts.iter().take_while(|receipt| now.since(receipt.at) >= settings.idempotency_life);
        let dropped = stale.count().max(self.receipts.len().saturating_sub(settings.idempotency_keys));
        let first = self.durable.start + dropped as u64;
        if dropped > 0 {
            batch.delete_range(
                Table::Idempotency,
                scope,
                rows::number_key(self.durable.start),
                rows::number_key(first),
            );
        }
        first..self.next_number()
    }

    pub(super) fn adopt(&mut self, stored: Range<u64>) {
        for receipt in self.receipts.drain(..(stored.start - self.durable.start) as usize) {
            self.numbers.remove(&receipt.call.key);
        }
        if self.receipts.is_empty() {
            // Free their memory too.
            self.receipts = VecDeque::new();
            self.numbers = BTreeMap::new();
        }
        self.durable = stored;
    }

    /// When to drop old receipts, should no other commit have done it by then.
    pub(super) fn sweep_at(&self, settings: &Settings) -> Option<WallMs> {
        let life = settings.idempotency_life;
        self.receipts.front().map(|oldest| oldest.at.after(life).after(life / SWEEPS))
    }

    fn next_number(&self) -> u64 {
        self.durable.start + self.receipts.len() as u64
    }

    fn push(&mut self, receipt: Receipt) {
        if self.receipts.len() >= UNINDEXED_RECEIPTS || !self.numbers.is_empty() {
            if self.numbers.is_empty() {
                self.numbers.extend(self.receipts.iter().map(|own| own.call.key).zip(self.durable.start..));
            }
            self.numbers.insert(receipt.call.key, self.next_number());
        }
        make_room_for_one(&mut self.receipts);
        self.receipts.push_back(receipt);
    }
}
