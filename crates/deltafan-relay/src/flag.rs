//! A boolean that several threads read and write.

use std::sync::atomic::{AtomicBool, Ordering};

/// A thread that sees a value also sees everything that its setter wrote before setting it.
#[derive(Debug, Default)]
pub(crate) struct Flag(AtomicBool);

impl Flag {
    pub(crate) fn get(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }

    /// Returns the previous value.
    pub(crate) fn set(&self, value: bool) -> bool {
        self.0.swap(value, Ordering::AcqRel)
    }
}
