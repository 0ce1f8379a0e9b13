//! Finding a child's position in the parent's history.
//!
//! A parent keeps only a few versions. It asks the center about a position that it cannot find, so that it never
//! overwrites a child that holds another history.

use std::sync::Arc;

use deltafan_core::Position;
use deltafan_link::{
    Follow,
    feed::{Heads, Offer, Start},
};

use crate::replication::{ChannelView, Edition, LookupResult};

/// What a parent can learn about a position that its own history lacks.
#[derive(Clone, Copy)]
pub(super) enum Inquiry<'a> {
    /// The center has not been asked, and can be.
    Possible,
    /// The parent has lost the center.
    Impossible,
    /// The center has said this about the child's newest position.
    Replied(&'a LookupResult),
    /// The parent itself holds another history than the center, so the center's reply would not apply to it.
    ParentHasDiverged,
}

pub(super) enum Placement {
    /// Send a transfer from this start. `base` is the edition at the start, and `None` for a snapshot.
    Send { start: Start, base: Option<Arc<Edition>> },
    /// Ask the center about the child's newest position.
    AskTheCenter,
    /// Send nothing, because the child is ahead of the parent or holds another history.
    Leave,
}

/// Decides what to do for a child that has sent `follow`, while the parent holds `view`.
pub(super) fn place(follow: &Follow, view: &ChannelView, inquiry: Inquiry) -> Placement {
    let snapshot = Placement::Send { start: Start::SNAPSHOT, base: None };
    let held = Heads::of(follow);
    let Some(newest) = held.newest() else { return snapshot };
    if is_ahead(held, view) || contradicts(held, view) {
        return Placement::Leave;
    }
    let in_history =
        |position: Position| view.find(position.version).filter(|own| own.position() == position);
    let newest_edition = match (in_history(newest), inquiry) {
        (Some(edition), _) => Some(edition),
        (None, Inquiry::ParentHasDiverged | Inquiry::Replied(LookupResult::Foreign)) => {
            return Placement::Leave;
        }
        (None, Inquiry::Replied(LookupResult::Found(edition))) => {
            (edition.position() == newest).then_some(edition)
        }
        (None, Inquiry::Replied(LookupResult::Gone)) => None,
        (None, Inquiry::Possible) => return Placement::AskTheCenter,
        // Two signed digests for one version prove a divergence without the center.
        (None, Inquiry::Impossible) if view.find(newest.version).is_some() => return Placement::Leave,
        (None, Inquiry::Impossible) => None,
    };
    if follow.snapshot {
        return snapshot;
    }
    // If the parent lacks the usual base, the child's newest version will do as well.
    let usual = Start::between(held, view.heads());
    let base = usual.base.and_then(in_history).or(newest_edition);
    let start = Start { base: base.map(|base| base.position()), ..usual }.unless_erased(view.erased_below);
    Placement::Send { start, base: base.filter(|_| start.base.is_some()).cloned() }
}

fn is_ahead(held: Heads, view: &ChannelView) -> bool {
    held.newest_version() > view.newest_version()
        || held.stable.is_some_and(|stable| stable.version > view.stable_version())
}

/// Whether the child holds other content under the number of the parent's stable version or candidate.
fn contradicts(held: Heads, view: &ChannelView) -> bool {
    let own = view.heads();
    held.positions().any(|held| own.positions().any(|own| own.version == held.version && own != held))
}

#[cfg(test)]
mod tests {
    use deltafan_core::SignedPosition;

    use super::*;
    use crate::replication::samples::{signed, view};

    /// What a parent at version 5, with only version 4 in its history, does for a child that holds `stable`.
    fn placement(stable: SignedPosition, inquiry: Inquiry) -> String {
        let parent = view(5);
        match place(&Follow { stable: Some(stable), ..parent.follow() }, &parent, inquiry) {
            Placement::Send { start, base } => {
                assert_eq!(start.base, base.map(|base| base.position()));
                format!("from {}", start.base_version())
            }
            Placement::AskTheCenter => "ask".into(),
            Placement::Leave => "leave".into(),
        }
    }

    #[test]
    fn child_gets_a_delta_from_a_version_that_the_parent_or_the_center_holds() {
        let found = LookupResult::Found(view(2).stable.clone().unwrap());
        assert_eq!(placement(signed(4, 4), Inquiry::Possible), "from 4");
        assert_eq!(placement(signed(2, 2), Inquiry::Possible), "ask");
        assert_eq!(placement(signed(2, 2), Inquiry::Replied(&found)), "from 2");
        assert_eq!(placement(signed(2, 2), Inquiry::Replied(&LookupResult::Gone)), "from 0");
        assert_eq!(placement(signed(2, 2), Inquiry::Impossible), "from 0");
    }

    #[test]
    fn child_that_is_ahead_or_may_hold_another_history_is_not_overwritten() {
        assert_eq!(placement(signed(6, 6), Inquiry::Possible), "leave");
        assert_eq!(placement(signed(5, 9), Inquiry::Possible), "leave");
        assert_eq!(placement(signed(4, 9), Inquiry::Impossible), "leave");
        assert_eq!(placement(signed(2, 9), Inquiry::Replied(&LookupResult::Foreign)), "leave");
        assert_eq!(placement(signed(2, 2), Inquiry::ParentHasDiverged), "leave");
    }
}
