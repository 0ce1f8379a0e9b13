//! Why a transfer gives no new record.

use deltafan_core::{Version, pack::Want};

/// Why a transfer was not taken. The relay keeps what it had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadTransfer {
    #[error("it starts from version {0}, which this relay does not hold")]
    UnknownBase(Version),
    #[error("the content of version {0} does not have its digest")]
    WrongDigest(Version),
    #[error(
        "the pack of version {0} is damaged or too large, or patches a value that this relay does not hold"
    )]
    BadPack(Version),
    #[error("no key of the center signed version {0}")]
    Unsigned(Version),
    #[error("it would take back or replace version {0}; was the center restored from a backup?")]
    GoesBack(Version),
}

/// Why a transfer gave no new record.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Untaken {
    Bad(BadTransfer),
    /// The transfer needs these blobs, which must be fetched first.
    Lacks(Vec<Want>),
}

impl From<BadTransfer> for Untaken {
    fn from(cause: BadTransfer) -> Self {
        Self::Bad(cause)
    }
}
