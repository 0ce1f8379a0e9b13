//! What a caller may assume after the store has failed.

/// Why a read or a commit did not succeed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// It did not happen, and never will. The store is as it was, and may be tried again.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// The batch may or may not be in the store. Nothing behind it is applied, and this center's
    /// term is over: it must load its state afresh before it writes again.
    #[error("the store did not say whether the write happened: {0}")]
    UnknownOutcome(String),
    /// It did not happen, and nothing that this center writes will: its term is over.
    #[error("this center is no longer the active one")]
    LeaseLost,
}
