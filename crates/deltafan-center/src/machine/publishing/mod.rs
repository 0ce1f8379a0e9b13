//! From a write to a durable version: checking it, drafting it, committing it, and recovering after a restore.

pub(super) mod blob_access;
pub(super) mod decisions;
pub(super) mod fetch;
pub(super) mod log;
pub(super) mod privileges;
pub(super) mod recoveries;
pub(super) mod restore;
pub(super) mod signer;
pub(super) mod validation;
pub(super) mod writes;
