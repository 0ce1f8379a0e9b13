//! The service is not given what the edge knows to be withdrawn.
//!
//! Both checks follow single values and not versions, because a mistake is the same mistake in every version that has it.

use std::collections::BTreeSet;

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
                    let newest = LayerVersion { layer, version: newest };
                    let is_rollback = newest_files
                        == history.files(LayerVersion { layer, version: saved[layer] })
                        || history.values_up_to(newest).rolled_back.contains(value);
                    if newest_files.get(name) != Some(value) && (is_rollback || skips_in_a_row < MOST_SKIPS) {
                        return Err(format!(
                            "at {at_ms} ms, {name}={value} went in though {newest:?} was known"
                        ));
                    }
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// A value that the agent has been told is rolled back may stay in the directory, but does not enter it. Once it has left,
/// it stays out across crashes too, however unwell the service is. Only a later publish can bring it back.
pub(super) fn none_returns(journal: &[Entry]) -> Result<(), String> {
    let history = History::of(journal);
    let mut directory = &Files::new();
    // What this process of the agent has been told.
    let mut rolled_back = BTreeSet::<u32>::new();
    let mut gone = BTreeSet::<u32>::new();
    let mut is_down = false;
    // An undo that the disk has refused is half made, and must be finished whatever the agent learns meanwhile.
    let mut known_when_undo_began = None;
    // A value that a higher layer covers is still part of what is in service.
    let is_covered = |name: &str, value: u32, files: &Files| {
        files.get(name).is_some_and(|other| history.layer_of(name, *other) > history.layer_of(name, value))
    };
    for Entry { at_ms, fact } in journal {
        match fact {
            Fact::Crashed => is_down = true,
            Fact::DiskFailed { during: "undo" } => {
                known_when_undo_began.get_or_insert_with(|| rolled_back.clone());
            }
            // A start that finishes a switch goes on with the work of the process before it. One that undoes it does not.
            Fact::Undid if is_down => rolled_back.clear(),
            Fact::Started { .. } => {
                is_down = false;
                rolled_back.clear();
            }
            Fact::Heard(of) => {
                let values = history.values_up_to(*of);
                rolled_back.extend(values.rolled_back);
                for value in &values.standing {
                    rolled_back.remove(value);
                    gone.remove(value);
                }
            }
            Fact::Switching { .. } => known_when_undo_began = None,
            Fact::Holds { files } => {
                let known_before = known_when_undo_began.take();
                let rolled_back = known_before.as_ref().unwrap_or(&rolled_back);
                for (name, value) in files.iter().filter(|(name, value)| directory.get(*name) != Some(value))
                {
                    if gone.contains(value)
                        || (rolled_back.contains(value) && !is_covered(name, *value, directory))
                    {
                        return Err(format!("at {at_ms} ms, {name}={value} returned after its rollback"));
                    }
                }
                for (name, value) in directory.iter().filter(|(name, value)| files.get(*name) != Some(value))
                {
                    if rolled_back.contains(value) && !is_covered(name, *value, files) {
                        gone.insert(*value);
                    }
                }
                directory = files;
            }
            _ => {}
        }
    }
    Ok(())
}
