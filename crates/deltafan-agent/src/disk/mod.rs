//! The agent's files: the directory that a service reads, and the agent's own state beside it.
//!
//! `files.rs` says what the directory is to hold, `tree.rs` finds how it differs from that, and `switch.rs` changes it.
//! `directory.rs` puts the three together.

mod directory;
mod file_times;
mod files;
mod permissions;
mod state;
mod switch;
mod tree;

pub(crate) use self::directory::Directory;
pub(crate) use self::files::Files;
pub(crate) use self::permissions::{ModeRule, Owner, Permissions, parse_file_mode, parse_owner};
pub(crate) use self::state::{Socket, StateDirectory};
pub(crate) use self::tree::{Difference, Reading};
