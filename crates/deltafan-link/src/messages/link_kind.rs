//! The two things that a link can run on.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a link runs on: QUIC over UDP, or QUIC in a tunnel on TCP.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LinkKind {
    Quic,
    Tcp,
}

impl LinkKind {
    /// The name that flags, logs and the API use.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Quic => "quic",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
