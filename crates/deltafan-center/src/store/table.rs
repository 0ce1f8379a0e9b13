//! The tables, and the lane that each is written on.

/// A family of rows. The numbers are part of the stored format.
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
    /// What is remembered for good of the versions that history has dropped.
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

/// Lanes are written independently, so that the ledger never delays a publish.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// What callers wait for.
    Main,
    /// What is written behind.
    Ledger,
}

impl Table {
    /// The table's number in the store.
    pub fn number(self) -> u8 {
        self as u8
    }

    /// The lane that the table is written on.
    pub fn lane(self) -> Lane {
        Lane::of_table_number(self.number())
    }
}

impl Lane {
    /// Both lanes.
    pub const ALL: [Self; 2] = [Self::Main, Self::Ledger];

    pub(super) fn of_table_number(number: u8) -> Self {
        if number < Table::Ledger.number() { Self::Main } else { Self::Ledger }
    }
}
