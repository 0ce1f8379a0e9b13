//! Where a client gets its token.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use crate::error::Error;
use crate::token::Token;

/// Where a client gets its token. It asks again each time it connects.
#[derive(Clone)]
pub enum TokenSource {
    /// The token itself.
    Text(String),
    /// A file that holds the token.
    File(PathBuf),
    /// A function that gives the token, or says why it cannot. It must not block for long.
    Function(Arc<dyn Fn() -> Result<String, String> + Send + Sync>),
}

/// Names the source for a log or an error, and never shows the token.
impl fmt::Debug for TokenSource {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => {
                write!(out, "the token file {}", deltafan_core::quotable(&path.to_string_lossy()))
            }
            Self::Text(_) | Self::Function(_) => out.write_str("the given token"),
        }
    }
}

impl TokenSource {
    pub(crate) fn read(&self) -> Result<Token, Error> {
        let text = match self {
            Self::Text(text) => Ok(text.clone()),
            Self::File(path) => std::fs::read_to_string(path).map_err(|error| error.to_string()),
            Self::Function(function) => function(),
        };
        let token = text.and_then(|text| Token::parse(&text).map_err(|error| error.to_string()));
        token.map_err(|cause| Error::Token(format!("cannot use {self:?}: {cause}")))
    }
}
