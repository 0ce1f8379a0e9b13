//! The channels that one `--channel` and its overlays stand for, once the token's labels are filled in.

use deltafan_core::ChannelName;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Names {
    pub(crate) base: ChannelName,
    /// An overlay that needs a label which the token lacks is left out.
    pub(crate) overlays: Vec<ChannelName>,
}

impl Names {
    /// The base, and then the overlays.
    pub(crate) fn all(&self) -> impl Iterator<Item = &ChannelName> {
        [&self.base].into_iter().chain(&self.overlays)
    }
}
