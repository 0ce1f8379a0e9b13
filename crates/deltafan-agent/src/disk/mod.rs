//! The agent's files: the directory that a service reads, and its own state.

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
