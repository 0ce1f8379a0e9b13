//! The service is not given what the edge knows to be withdrawn.
//!
//! Both checks follow single values and not versions, because a mistake is the same mistake in every version that has it.

use std::collections::{BTreeMap, BTreeSet};

use super::history::History;
use crate::agent::facts::{Entry, Fact, Files, LayerVersion};

/// After this many versions in a row were passed over, the next may be applied though it is replaced. Otherwise a key that
/// never rests would never be applied. A rollback to what the edge has is never held to this limit.
const MOST_SKIPS: u32 = 3;

/// What one process of the agent knows of a layer.
#[derive(Clone, Default)]
struct Knowledge {
    newest: u32,
    skips_in_a_row: u32,
}

/// No switch brings in a value for the first time once the edge has heard of a version without it. A fallback is exempt,
/// since it is old on purpose.
pub(super) fn none_goes_into_service(journal: &[Entry]) -> Result<(), String> {
    let history = History::of(journal);
    let mut knowledge = vec![Knowledge::default(); history.setup.layers];
    let mut saved = vec![0; history.setup.layers];
    let mut exempt_values = BTreeSet::<u32>::new();
    for Entry { at_ms, fact } in journal {
        match fact {
            Fact::Started { .. } => knowledge.fill(Knowledge::default()),
            Fact::Heard(of) => knowledge[of.layer].newest = of.version,
            Fact::Skipped(of) => knowledge[of.layer].skips_in_a_row += 1,
            Fact::Nacked { of, .. } => knowledge[of.layer].skips_in_a_row = 0,
            Fact::Offered { of, is_fallback: true } => exempt_values.extend(history.files(*of).values()),
            Fact::Saved(of) => {
                knowledge[of.layer].skips_in_a_row = 0;
                saved[of.layer] = of.version;
                exempt_values.extend(history.files(*of).values());
            }
            Fact::Switching { files } => {
                for (name, value) in files.iter().filter(|(_, value)| !exempt_values.contains(value)) {
                    let layer = history.layer_of(name, *value).ok_or("a value was never published")?;
                    let Knowledge { newest, skips_in_a_row } = knowledge[layer];
                    let newest_files = history.files(LayerVersion { layer, version: newest });
                    let is_rollback =
                        newest_files == history.files(LayerVersion { layer, version: saved[layer] });
                    if newest_files.get(name) != Some(value) && (is_rollback || skips_in_a_row < MOST_SKIPS) {
                        return Err(format!(
                            "at {at_ms} ms, {name}={value} went in though version {newest} of layer {layer} was known"
                        ));
                    }
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// The last version that the agent has acked after a reload.
struct Watched<'a> {
    of: LayerVersion,
    acked_at_ms: u64,
    /// The version of its layer that it has replaced.
    replaced: LayerVersion,
    /// What the service ran before it.
    files_before: &'a Files,
}

/// Once the service has loaded the rollback of a version that `--health` was still watching, that version's values stay out
/// for good, however unwell the service is. Only a later publish can bring them back.
///
/// An agent that dies before it could note the rollback on disk goes back to its last ack, and is excused.
pub(super) fn none_returns(journal: &[Entry]) -> Result<(), String> {
    let history = History::of(journal);
    if !history.setup.has_health {
        return Ok(());
    }
    let mut saved: Vec<_> =
        (0..history.setup.layers).map(|layer| LayerVersion { layer, version: 0 }).collect();
    let mut offered = saved.clone();
    let mut acked_files: Option<&Files> = None;
    let mut previous_save = saved[0];
    let mut watched: Option<Watched> = None;
    // Each value that must stay out, with the rollback that undid it.
    let mut banned = BTreeMap::<u32, LayerVersion>::new();
    // A restarted agent may know nothing of a rollback that it had not answered, or had answered with a failing disk.
    let mut unanswered = BTreeSet::<LayerVersion>::new();
    let mut unwritten = BTreeSet::<LayerVersion>::new();
    for Entry { at_ms, fact } in journal {
        match fact {
            Fact::Offered { of, .. } => {
                offered[of.layer] = *of;
                banned.retain(|value, _| !history.files(*of).values().any(|own| own == value));
            }
            Fact::Saved(of) => previous_save = std::mem::replace(&mut saved[of.layer], *of),
            Fact::Acked { of, in_service } => {
                unanswered.remove(of);
                unwritten.remove(of);
                let files_before = acked_files.replace(in_service).filter(|before| *before != in_service);
                if previous_save.layer == of.layer && previous_save.version < of.version {
                    let replaced = std::mem::replace(&mut previous_save, *of);
                    // A rollback only returns to what has been watched before.
                    watched = files_before
                        .filter(|_| !history.repeats_an_earlier(*of))
                        .map(|files_before| Watched { of: *of, acked_at_ms: *at_ms, replaced, files_before });
                }
            }
            Fact::Nacked { of, .. } => _ = unanswered.remove(of),
            Fact::DiskFailed { .. } => unwritten.extend(&unanswered),
            Fact::TookBack(_) => {
                watched = None;
                acked_files = None;
            }
            Fact::Started { .. } => offered.clone_from(&saved),
            Fact::Crashed => {
                banned.retain(|_, rollback| !unanswered.contains(rollback) && !unwritten.contains(rollback))
            }
            Fact::Reloaded { files, passed } => {
                if let Some((name, value)) = files.iter().find(|(_, value)| banned.contains_key(value)) {
                    return Err(format!("at {at_ms} ms, {name}={value} returned after {:?}", banned[value]));
                }
                let Some(watched) = &watched else { continue };
                let rollback = offered[watched.of.layer];
                let is_rollback = rollback.version > saved[rollback.layer].version
                    && history.files(rollback) == history.files(watched.replaced)
                    && files == watched.files_before;
                if *passed && is_rollback && at_ms - watched.acked_at_ms < history.setup.health_for_ms {
                    unanswered.insert(rollback);
                    for (name, value) in history.files(watched.of) {
                        if history.files(rollback).get(name) != Some(value) {
                            banned.insert(*value, rollback);
                        }
                    }
                }
            }
            _ => {}
        }
    }
    Ok(())
}
