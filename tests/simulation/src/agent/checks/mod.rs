//! What must hold of an agent, judged from the journal alone. Nothing here may use a deltafan crate.

mod answers;
mod directory;
mod history;
mod withdrawn;

use super::facts::Entry;
use crate::checks::Violation;

type Check = fn(&[Entry]) -> Result<(), String>;

const CHECKS: [(&str, Check); 8] = [
    ("agent: the directory holds whole versions", directory::holds_whole_versions),
    (
        "agent: the service is given only files that passed the check",
        directory::only_checked_files_are_loaded,
    ),
    (
        "agent: a version that is known to be withdrawn is not put into service",
        withdrawn::none_goes_into_service,
    ),
    ("agent: a version that was rolled back does not return", withdrawn::none_returns),
    ("agent: no ack is sent for a service that is known to be unwell", answers::none_for_an_unwell_service),
    ("agent: an ack means that the files are in service", answers::acked_files_are_in_service),
    (
        "agent: once faults stop, every layer's newest version is answered",
        answers::newest_versions_are_answered,
    ),
    ("agent: once faults stop, flawless versions are acked", answers::flawless_versions_are_acked),
];

pub(crate) fn violations(journal: &[Entry]) -> impl Iterator<Item = Violation> {
    CHECKS
        .iter()
        .filter_map(|(invariant, check)| Some(Violation { invariant, evidence: check(journal).err()? }))
}
