//! Logging what a commit has decided, for an operator who asks afterwards why something happened.

use deltafan_api::RolloutState;

use crate::machine::publishing::log::{Committed, Record};

/// `before` is the channel's record before the commit.
pub(crate) fn log_commit(log: &Committed, before: &Record) {
    let channel = &log.channel;
    let record = &log.head.record;
    let version = log.head.version();
    if let Some(rollout) = record.rollout.as_deref().filter(|_| record.rollout != before.rollout) {
        let version = rollout.version();
        let wave = rollout.wave();
        let reason = rollout.reason();
        match rollout.state() {
            RolloutState::Running => tracing::info!(%channel, %version, wave, "a wave of the rollout opened"),
            RolloutState::Done => tracing::info!(%channel, %version, "the rollout is done"),
            RolloutState::Paused => tracing::warn!(%channel, %version, wave, reason, "paused the rollout"),
            RolloutState::RolledBack => {
                tracing::info!(%channel, %version, wave, reason, "rolled the rollout back")
            }
        }
    }
    if record.recovered_at() != before.recovered_at() {
        tracing::info!(%channel, %version, "recovered the channel");
    } else if record.erased_below != before.erased_below {
        tracing::info!(%channel, version = %record.erased_below, "deleted the channel");
    }
    for summary in log.history.summaries_above(before.position.version) {
        if let Some(restored) = summary.restored {
            tracing::info!(%channel, version = %summary.position.version, %restored, "published earlier content again");
        }
    }
}
