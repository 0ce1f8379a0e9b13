//! How the center's records become rows.
//!
//! | table | key within a channel's scope | value |
//! | --- | --- | --- |
//! | `Channels` | empty | the channel's record |
//! | `Values` | a key, or its hash | its value in the newest version, or the blob that stands for it |
//! | `Versions` | version | who published it, when and why |
//! | `History` | version, part | the changes that undo it |
//! | `Outcomes` | version | its frozen counts and reasons |
//! | `Fingerprints` | last version of a run | the start of each digest that history has dropped |
//! | `Idempotency` | receipt number | a key's hash and its first reply |
//! | `Expiries` | message number | when it expires |
//! | `Events` | (no scope) cursor | one event |
//! | `Events` | (scope `open`) a hash, or a random key | a fold, or a call under way, that is yet to become an event |
//! | `Restore` | (no scope) empty | when the store was last restored, and the numbers to skip |
//! | `Webhooks` | (no scope) the hash of a URL | its cursor |
//! | `Ledger` | page, part | a page's edges, their standings, or their newer answers |
//! | `Relays` | (no scope) relay number | its name and region |

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::store::Table;

/// The first byte of every encoded value.
const FORMAT: u8 = 1;

/// Why a row cannot be used.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BadRow {
    #[error("it has format {0} and this release reads up to {FORMAT}; run a newer deltafan")]
    Newer(u8),
    #[error("it is damaged ({0}); restore a backup")]
    Damaged(String),
}

impl BadRow {
    pub(crate) fn damaged(cause: impl ToString) -> Self {
        Self::Damaged(cause.to_string())
    }
}

/// The store's rows are not a state that this release can start from.
#[derive(Debug, thiserror::Error)]
#[error("the store's {table:?} of {scope:?} cannot be used: {fault}")]
pub struct LoadError {
    table: Table,
    scope: String,
    fault: String,
}

impl LoadError {
    pub(crate) fn new(table: Table, scope: &str, fault: &BadRow) -> Self {
        Self { table, scope: scope.to_owned(), fault: fault.to_string() }
    }
}

pub(crate) fn encode<Value: Serialize + ?Sized>(value: &Value) -> Bytes {
    let mut bytes = vec![FORMAT];
    rmp_serde::encode::write_named(&mut bytes, value).expect("records hold nothing that MessagePack lacks");
    bytes.into()
}

pub(crate) fn decode<Value: DeserializeOwned>(bytes: &[u8]) -> Result<Value, BadRow> {
    match bytes.split_first() {
        Some((&FORMAT, rest)) => rmp_serde::from_slice(rest).map_err(BadRow::damaged),
        Some((&format, _)) if format > FORMAT => Err(BadRow::Newer(format)),
        _ => Err(BadRow::damaged("no format byte")),
    }
}

/// A row key that sorts as the number does.
pub(crate) fn number_key(number: u64) -> Vec<u8> {
    number.to_be_bytes().to_vec()
}

/// The number that a row key starts with.
pub(crate) fn key_number(key: &[u8]) -> Result<u64, BadRow> {
    key.first_chunk().map(|bytes| u64::from_be_bytes(*bytes)).ok_or_else(|| BadRow::damaged("a short key"))
}
