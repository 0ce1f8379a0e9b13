//! What the center remembers of one relay, whether or not it is linked.

use deltafan_core::{Region, RelayName, Release, TokenId, Version};
use deltafan_link::ChannelLimit;
use serde::{Deserialize, Serialize};

use crate::machine::delivering::link::LinkId;
use crate::machine::running::time::WallMs;
use crate::new_event::NewEvent;

/// This is also the relay's row in the store, so the names and forms of its fields must stay.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Relay {
    pub(super) name: RelayName,
    pub(super) region: Region,
    /// When the relay was last known to be there. While it is linked this is updated only now and then, because each
    /// update is a write to the store.
    pub(super) last_contact: WallMs,
    /// True from the start of a link until the center sees it end. So after a crash, the center expects the relay back.
    pub(super) expected: bool,
    /// The token that it first joined with.
    #[serde(default)]
    pub(super) token: Option<TokenId>,
    /// The token that it last joined with, and the channels that it could hold then.
    #[serde(default)]
    pub(super) holder: (Option<TokenId>, ChannelLimit),
    /// Its last parent, if it had one.
    #[serde(default)]
    pub(super) parent: Option<RelayName>,
    #[serde(default)]
    pub(super) release: Option<Release>,
    /// Whether it sent its edges away before its last link ended.
    #[serde(default)]
    pub(super) has_drained: bool,
    /// The value of `Relays::waited_after` when this row was written. That value has no row of its own.
    #[serde(default)]
    pub(super) waited_after: Version,
    #[serde(skip)]
    pub(super) link: Option<LinkId>,
    /// How many versions had been published when its link ended. The relay lags once there are more.
    #[serde(skip)]
    pub(super) publishes_when_lost: u64,
    #[serde(skip)]
    pub(super) is_being_forgotten: bool,
}

impl Relay {
    /// An event about this relay, whose text begins with `verb`.
    pub(super) fn event(&self, kind: &'static str, verb: &str) -> NewEvent {
        let Self { name, region, .. } = self;
        NewEvent::new(kind, format!("{verb} relay {name}, in {region}"))
            .with("relay", name)
            .with("region", region)
    }
}
