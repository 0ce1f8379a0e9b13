//! Noting which wave of a rollout admits each edge.

use std::collections::BTreeMap;

use deltafan_core::ChannelName;

use crate::machine::counting::ledger::channel_log::{ChannelContext, Head};
use crate::machine::counting::ledger::entries::Entries;
use crate::machine::counting::ledger::entries::exceptions::{Numbers, Verdict, fill_in};
use crate::machine::counting::ledger::entry::{Entry, EntryId};
use crate::machine::counting::ledger::standing::WavePlace;
use crate::machine::delivering::relays::Sites;

/// Notes the wave of each of `ids` that the live rollout admits.
pub(crate) fn place(channel: &ChannelName, entries: &mut Entries, ids: &[EntryId], context: &ChannelContext) {
    let mut moves = BTreeMap::<Option<WavePlace>, Vec<EntryId>>::new();
    let mut missed = Vec::new();
    for entry in ids.iter().filter_map(|id| entries.get(*id)) {
        let old = entry.standing.place;
        let new = place_of(channel, entry, &context.head, &context.sites);
        let stays_out = new.is_none() && entry.standing.place_in(context.head.version).is_none();
        if new == old || stays_out {
            continue;
        }
        moves.entry(new).or_default().push(entry.id);
        // If the old place is in a rollout that was rolled back, only that place shows that the edge was on
        // its list. An exception must record this before the place is replaced.
        if let Some(old) = old {
            let target = context.log.target(old.version);
            if target.is_rolled_back()
                && entry.judge(target).owes()
                && entry.standing.answered() < old.version
            {
                missed.push((entry.id, old.version));
            }
        }
    }
    entries.change_exceptions(missed, Numbers::Versions, |spans, version| {
        fill_in(spans, Verdict::Missed.on(version..=version));
    });
    for (place, ids) in moves {
        entries.change(&ids, |standing| standing.place = place);
    }
}

/// The wave that admits the edge. An edge that is on a wave's list stays in that wave. Any other is judged
/// anew, because it may have come back with other labels or in another region.
pub(crate) fn place_of(channel: &ChannelName, entry: Entry, head: &Head, sites: &Sites) -> Option<WavePlace> {
    let standing = entry.standing;
    if let Some(place) = standing.place_in(head.version).filter(|place| place.is_listed) {
        return Some(place);
    }
    let region = &sites[standing.relay].region;
    let wave = head.waves.as_ref()?.wave_admitting(channel, entry.edge(), entry.labels(), region)?;
    let is_listed = standing.is_online() || standing.answered() >= head.version;
    Some(WavePlace { version: head.version, wave, is_listed })
}
