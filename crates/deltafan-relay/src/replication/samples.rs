//! A channel's versions, for tests. Version `n` has the one key `k`, with the value `n`.

use std::sync::Arc;

use deltafan_blobs::FetchedBlobs;
use deltafan_core::{Change, ChannelName, Content, Position, SignedPosition, SigningKey, Version};
use deltafan_link::Transfer;

use super::{BadTransfer, ChannelView, HistoryLimits, bad_transfer::Untaken};

pub(crate) const HISTORY: HistoryLimits = HistoryLimits { versions: 1, size_bytes: 1 << 20 };

pub(crate) fn key() -> SigningKey {
    SigningKey::from_seed(&[1; 32])
}

pub(crate) fn channel() -> ChannelName {
    "waf".parse().unwrap()
}

pub(crate) fn changes(number: u32) -> Vec<Change> {
    vec![Change::put("k".parse().unwrap(), number.to_string())]
}

/// The center's signature on `version` with the content of version `content`.
pub(crate) fn signed(version: u32, content: u32) -> SignedPosition {
    let digest = Content::from_changes(changes(content)).digest();
    SignedPosition::sign(&[key()], &channel(), Position { version: version.into(), digest }, false)
}

pub(crate) fn transfer(from: u32, to: u32) -> Transfer {
    Transfer {
        channel: channel(),
        from: from.into(),
        stable: Some(signed(to, to)),
        changes: changes(to).into(),
        candidate: None,
        public: false,
        deleted: false,
        erased_below: Version::ZERO,
        settings_at: 0,
        rolled_back: Default::default(),
        safeguards: None,
    }
}

pub(crate) fn after(view: &ChannelView, transfer: Transfer) -> Result<Arc<ChannelView>, BadTransfer> {
    view.after(&transfer, &FetchedBlobs::default(), &[key().update_key()], HISTORY).map(Arc::new).map_err(
        |untaken| {
            let Untaken::Bad(cause) = untaken else { panic!("a sample has no blobs") };
            cause
        },
    )
}

/// A relay's record at `version`, with only the version before it in its history.
pub(crate) fn view(version: u32) -> Arc<ChannelView> {
    let empty = Arc::new(ChannelView::empty(channel()));
    (1..=version).fold(empty, |view, next| after(&view, transfer(next - 1, next)).unwrap())
}
