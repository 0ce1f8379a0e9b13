//! The center's keys. All derive from one root secret, which is written once and never changes, so
//! that several centers can share it as a read-only file.

mod secret;

use std::path::{Path, PathBuf};

use deltafan_core::Role;
use deltafan_server::files::FileError;

pub use secret::{KEY_FILE, RootSecret};

/// The file that holds the first admin token.
pub const ADMIN_TOKEN_FILE: &str = "admin.token";
const RELAY_TOKEN_FILE: &str = "relay.token";

/// Why keys cannot be made or read.
#[derive(Debug, thiserror::Error)]
pub enum KeysError {
    /// The file system refused.
    #[error(transparent)]
    File(#[from] FileError),
    /// The key file cannot be parsed.
    #[error("the key file {} is damaged; put back a copy of it, or restore a backup", .0.display())]
    Damaged(PathBuf),
    /// A later release wrote the key file.
    #[error("the key file {} has format {format}, which is newer than this release; upgrade deltafan", path.display())]
    NewerFormat { path: PathBuf, format: u32 },
    /// There are keys already, and replacing them would lock out the whole fleet.
    #[error("{} already holds keys, which are never replaced; name another directory", .0.display())]
    AlreadyThere(PathBuf),
    /// The system has no randomness to give.
    #[error("the system gave no random bytes to make keys from")]
    NoRandomness,
}

/// What [`init`] wrote, beside the key file.
#[derive(Debug, Clone)]
pub struct InitializedKeys {
    /// Holds the first admin token.
    pub admin_token_file: PathBuf,
    /// Holds a join token for relays.
    pub relay_token_file: PathBuf,
}

/// Makes keys in `dir`, with an admin token and a relay token that any center using them accepts.
pub fn init(dir: &Path) -> Result<InitializedKeys, KeysError> {
    let secret = RootSecret::generate(&[Role::Admin, Role::Relay])?;
    secret.save(dir)?;
    let initialized = InitializedKeys {
        admin_token_file: dir.join(ADMIN_TOKEN_FILE),
        relay_token_file: dir.join(RELAY_TOKEN_FILE),
    };
    secret.write_first_token(Role::Admin, &initialized.admin_token_file)?;
    secret.write_first_token(Role::Relay, &initialized.relay_token_file)?;
    Ok(initialized)
}
