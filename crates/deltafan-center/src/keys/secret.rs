//! The root secret, its file, and what derives from it.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use aws_lc_rs::hmac;
use deltafan_core::{Role, SigningKey};
use deltafan_link::quic::Identity;
use deltafan_server::files::{self, FileError};
use deltafan_server::token::{Claims, Signer, unix_seconds};
use serde::{Deserialize, Serialize};

use super::KeysError;

/// The file of the root secret, in the keys directory.
pub const KEY_FILE: &str = "root.key";
const FORMAT: u32 = 1;
const TOKEN_ID_BYTES: usize = 8;
const FINGERPRINT_BYTES: usize = 16;

/// The one secret of a deployment.
#[derive(Clone)]
pub struct RootSecret {
    file: Arc<KeyFile>,
    link_identity: Identity,
}

#[derive(Serialize, Deserialize)]
struct KeyFile {
    format: u32,
    #[serde(with = "hex")]
    secret: [u8; 32],
    /// The first tokens were made before there was a store. Every center works them out from this time and their roles.
    created_at: u64,
    first_tokens: Vec<Role>,
}

/// The part of a key file that every format has.
#[derive(Deserialize)]
struct AnyKeyFile {
    format: u32,
}

impl RootSecret {
    /// A new secret, which comes with one token for each of these roles.
    pub(crate) fn generate(first_tokens: &[Role]) -> Result<Self, KeysError> {
        let mut secret = [0; 32];
        aws_lc_rs::rand::fill(&mut secret).map_err(|_| KeysError::NoRandomness)?;
        let created_at = unix_seconds(SystemTime::now());
        Ok(Self::new(KeyFile { format: FORMAT, secret, created_at, first_tokens: first_tokens.into() }))
    }

    fn new(file: KeyFile) -> Self {
        let link_identity = Identity::from_secret(&file.secret).expect("any 32 bytes give a link identity");
        Self { file: Arc::new(file), link_identity }
    }

    /// The secret in a keys directory, if it has one.
    pub(crate) fn load(dir: &Path) -> Result<Option<Self>, KeysError> {
        let path = dir.join(KEY_FILE);
        match files::read(&path) {
            Ok(bytes) => Self::parse(&bytes, &path).map(Some),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Reads what [`Self::to_text`] wrote. `path` is for error messages.
    pub(crate) fn parse(bytes: &[u8], path: &Path) -> Result<Self, KeysError> {
        // An editor may have added a byte order mark.
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let damaged = |_| KeysError::Damaged(path.into());
        let AnyKeyFile { format } = serde_json::from_slice(json).map_err(damaged)?;
        if format > FORMAT {
            return Err(KeysError::NewerFormat { path: path.into(), format });
        }
        serde_json::from_slice(json).map(Self::new).map_err(damaged)
    }

    /// The content of the key file.
    pub(crate) fn to_text(&self) -> String {
        serde_json::to_string_pretty(&*self.file).expect("a key file is plain data") + "\n"
    }

    /// Writes the key file. It never replaces one, not even if another center writes it at the same moment.
    pub(crate) fn save(&self, dir: &Path) -> Result<(), KeysError> {
        let path = dir.join(KEY_FILE);
        if files::exists(&path)? {
            return Err(KeysError::AlreadyThere(dir.into()));
        }
        files::create_private_dir(dir)?;
        let written = tempfile::NamedTempFile::new_in(dir).and_then(|mut file| {
            file.write_all(self.to_text().as_bytes())?;
            file.as_file().sync_all()?;
            file.persist_noclobber(&path)?;
            std::fs::File::open(dir)?.sync_all()
        });
        written.map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => KeysError::AlreadyThere(dir.into()),
            _ => FileError::during("write", &path)(error).into(),
        })
    }

    /// What the center shows relays on the link.
    pub fn link_identity(&self) -> &Identity {
        &self.link_identity
    }

    /// The claims of the tokens that were made along with the secret.
    pub fn first_tokens(&self) -> Vec<Claims> {
        self.file.first_tokens.iter().map(|&role| self.first_token(role)).collect()
    }

    fn first_token(&self, role: Role) -> Claims {
        let id = hex::encode(&self.derive("first token", role.as_str().as_bytes())[..TOKEN_ID_BYTES]);
        let claims = Claims::new(id, role, self.first_signing_key().update_key(), UNIX_EPOCH);
        let claims = Claims { issued_at: self.file.created_at, ..claims };
        if role == Role::Relay { claims.with_ca(self.link_identity.ca_der()) } else { claims }
    }

    /// Writes one of the [`Self::first_tokens`] to a file.
    pub(crate) fn write_first_token(&self, role: Role, path: &Path) -> Result<(), FileError> {
        let token = Signer::new(&self.first_signing_key()).sign(&self.first_token(role));
        files::write_atomically(path, format!("{token}\n").as_bytes())
    }

    /// Tells this secret from any other without giving it away. A store records it.
    pub(crate) fn fingerprint(&self) -> String {
        hex::encode(&self.derive("fingerprint", &[])[..FINGERPRINT_BYTES])
    }

    fn first_signing_key(&self) -> SigningKey {
        self.signing_key(&[])
    }

    /// The signing key of the generation with this salt. The first generation's salt is empty.
    pub(crate) fn signing_key(&self, salt: &[u8]) -> SigningKey {
        SigningKey::from_seed(&self.derive("signing key", salt))
    }

    /// The key that proves a revocation to be this deployment's.
    pub(crate) fn revocation_key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.derive("revocation", &[]))
    }

    /// Keys, tokens and stores all depend on these bytes, so no `purpose` may ever be reworded.
    fn derive(&self, purpose: &str, detail: &[u8]) -> [u8; 32] {
        let message = [b"deltafan ", purpose.as_bytes(), b"\n", detail].concat();
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.file.secret), &message);
        tag.as_ref().try_into().expect("SHA-256 gives 32 bytes")
    }
}
