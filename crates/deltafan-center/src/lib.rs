//! The deltafan center: publishing, the store, the ledger and rollouts.

pub mod keys;
pub mod machine;
pub mod postgres;
pub mod store;
