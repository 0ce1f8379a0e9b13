//! What the agent's acks mean, and that it answers at all.

use std::collections::{BTreeMap, BTreeSet};

use super::history::History;
use crate::agent::facts::{Entry, Fact, LayerVersion};

/// Before an ack, the last `--reload` must have passed, and so must the last `--health` since that reload and since the
/// agent's start.
pub(super) fn none_for_an_unwell_service(journal: &[Entry]) -> Result<(), String> {
    let has_health = History::of(journal).setup.has_health;
    let mut has_reload_failed = false;
    let mut has_health_passed = false;
    for Entry { at_ms, fact } in journal {
        match fact {
            Fact::Started { .. } | Fact::Switching { .. } => has_health_passed = false,
            Fact::Reloaded { passed, .. } => {
                has_reload_failed = !passed;
                has_health_passed = false;
            }
            Fact::HealthRan { passed } => has_health_passed = *passed,
            Fact::Acked { of, .. } if has_reload_failed => {
                return Err(format!("at {at_ms} ms, {of:?} was acked though the last reload had failed"));
            }
            Fact::Acked { of, .. } if has_health && !has_health_passed => {
                return Err(format!(
                    "at {at_ms} ms, {of:?} was acked though the service had not been found well"
                ));
            }
            _ => {}
        }
    }
    Ok(())
}

pub(super) fn acked_files_are_in_service(journal: &[Entry]) -> Result<(), String> {
    let history = History::of(journal);
    for Entry { at_ms, fact } in journal {
        if let Fact::Acked { of, in_service } = fact
            && !history.is_whole(in_service, Some(*of))
        {
            return Err(format!("at {at_ms} ms, {of:?} was acked while the service ran {in_service:?}"));
        }
    }
    Ok(())
}

/// A nack whose cause was the disk does not count, because the agent must try such a version again.
pub(super) fn newest_versions_are_answered(journal: &[Entry]) -> Result<(), String> {
    let mut newest = BTreeMap::new();
    let mut answered = BTreeSet::new();
    for entry in journal {
        match &entry.fact {
            Fact::Published { of, .. } => _ = newest.insert(of.layer, of),
            Fact::Nacked { reason, .. } if reason.contains("the disk has failed") => {}
            Fact::Acked { of, .. } | Fact::Nacked { of, .. } => _ = answered.insert(of),
            Fact::Rested { .. } => {
                let unanswered = newest.values().find(|of| !answered.contains(*of));
                return unanswered.map_or(Ok(()), |of| Err(format!("{of:?} has no answer")));
            }
            _ => {}
        }
    }
    Err("the run never came to rest".into())
}

pub(super) fn flawless_versions_are_acked(journal: &[Entry]) -> Result<(), String> {
    let after_rest = journal.iter().skip_while(|entry| !matches!(entry.fact, Fact::Rested { .. }));
    let mut is_acked = BTreeMap::<LayerVersion, bool>::new();
    for entry in after_rest {
        match &entry.fact {
            Fact::Published { of, .. } => _ = is_acked.insert(*of, false),
            Fact::Acked { of, .. } if is_acked.contains_key(of) => _ = is_acked.insert(*of, true),
            Fact::Nacked { of, .. } if is_acked.contains_key(of) => _ = is_acked.insert(*of, false),
            _ => {}
        }
    }
    match is_acked.iter().find(|(_, is_acked)| !**is_acked) {
        Some((of, _)) => Err(format!("{of:?} is not acked")),
        None => Ok(()),
    }
}
