//! Keeping values and credentials from those who should not have them.

mod credentials;
mod diffs;
mod erasing;
mod viewers;
