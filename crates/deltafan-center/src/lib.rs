//! The deltafan center: publishing, the store, the ledger and rollouts.
