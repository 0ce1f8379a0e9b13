//! The ledger in the store. The `saver` writes the `pages` that are `unsaved`, and the `loader` reads them
//! back.

mod column;
pub(super) mod loader;
pub(super) mod pages;
pub(super) mod saver;
pub(super) mod stored_standing;
pub(super) mod unsaved;
