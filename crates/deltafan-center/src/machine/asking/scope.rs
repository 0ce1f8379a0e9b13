//! The channels that a caller may see.

use deltafan_core::{ChannelName, ChannelPattern, Labels};

/// The channels that a caller may see.
#[derive(Debug, Clone)]
pub enum Scope {
    /// Every channel.
    All,
    /// The channels that match one of these patterns.
    Only(Vec<ChannelPattern>),
}

impl Scope {
    /// Whether it covers every possible channel.
    pub(crate) fn is_whole(&self) -> bool {
        match self {
            Self::All => true,
            Self::Only(patterns) => patterns.iter().any(|pattern| pattern.as_str() == "*"),
        }
    }

    pub(crate) fn covers(&self, channel: &ChannelName) -> bool {
        match self {
            Self::All => true,
            Self::Only(patterns) => {
                patterns.iter().any(|pattern| pattern.grants(channel, None, &Labels::default()))
            }
        }
    }
}
