//! The tables that the store has.

/// One kind of row. The numbers are part of the stored format, and those from 128 up are on the ledger's lane.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Table {
    /// The generations of the signing key.
    Keys = 1,
    /// Issued and revoked tokens.
    Tokens = 2,
    /// Each channel's newest state.
    Channels = 3,
    /// The keys and values that each channel holds.
    Values = 4,
    /// Who published each version that history still reaches, when and why.
    Versions = 5,
    /// The changes that undo each of those versions.
    History = 6,
    /// The replies given under each idempotency key.
    Idempotency = 7,
    /// How the edges last stood with versions that failed or were rolled back.
    Outcomes = 8,
    /// The start of the digest of each version that history has dropped. These are kept forever.
    Fingerprints = 9,
    /// When each message expires.
    Expiries = 10,
    /// The chunks that make each large value.
    Blobs = 11,
    /// The bytes of those chunks.
    Chunks = 12,
    /// Who did what, and what the center decided.
    Events = 13,
    /// The mark that the last restore has left.
    Restore = 14,
    /// Pages of edges and their answers.
    Ledger = 128,
    /// The relays that the center has met.
    Relays = 129,
    /// The last event that each webhook has taken.
    Webhooks = 130,
}

impl Table {
    /// The table's number in the store.
    pub fn number(self) -> u8 {
        self as u8
    }
}
