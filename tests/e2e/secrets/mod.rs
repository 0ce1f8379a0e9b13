//! Keeping values and credentials from those who should not have them.

mod diffs;
mod viewers;
