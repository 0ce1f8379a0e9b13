//! Reading the token's source, and storing the token that it was renewed or traded for.

use crate::config::Config;
use crate::disk::RecordFile;
use crate::error::Error;
use crate::machine::{Credentials, StoredTokens};
use crate::token::Token;
use crate::token_source::TokenSource;

const SECRET_BYTES: usize = 16;

pub(super) struct TokenFiles {
    source: TokenSource,
    /// Without this file nothing is stored, and storing counts as done.
    renewed: Option<RecordFile>,
}

impl TokenFiles {
    pub(super) fn new(config: &Config) -> Self {
        let renewed = config.renewed_token_file.clone().map(|path| RecordFile::new(path, "token"));
        Self { source: config.token.clone(), renewed }
    }

    /// Reads what the client starts with.
    pub(super) fn load(&self) -> Result<Credentials, Error> {
        let from_source = self.source.read()?;
        let stored = match &self.renewed {
            Some(file) => file.read_last()?,
            None => None,
        };
        Ok(Credentials { from_source, stored })
    }

    /// A source that cannot be read is only logged, since a file is empty for a moment while it is rewritten.
    pub(super) fn reread_source(&self) -> Option<Token> {
        let read = self.source.read();
        read.inspect_err(|error| tracing::warn!("{error}; keeping the token that was read before")).ok()
    }

    pub(super) fn store(&self, tokens: &StoredTokens) -> Result<(), Error> {
        if let Some(file) = &self.renewed {
            file.replace(tokens)?;
        }
        Ok(())
    }

    /// Makes a secret, and returns it once it is stored with `tokens`.
    pub(super) fn make_secret(&self, tokens: StoredTokens) -> Result<String, Error> {
        let mut bytes = [0; SECRET_BYTES];
        aws_lc_rs::rand::fill(&mut bytes).expect("the system has a source of randomness");
        let secret = hex::encode(bytes);
        self.store(&StoredTokens { secret: Some(secret.clone()), ..tokens })?;
        Ok(secret)
    }
}
