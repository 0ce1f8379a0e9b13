//! Follows a rollout to its end: a live bar for each wave on a terminal, and a line for each step elsewhere.

use std::time::{Duration, Instant};

use anyhow::Result;
use deltafan_api::{Rollout, RolloutState, Status, WaveProgress, WaveState};
use deltafan_client::publisher::Publisher;
use deltafan_core::{ChannelName, Version};
use indicatif::{MultiProgress, ProgressBar};

use crate::commands::reasons;
use crate::context::Context;
use crate::failure::NotConfirmed;
use crate::terminal::progress::{REFRESH, bar};
use crate::terminal::remark;
use crate::terminal::text::one_line;

/// A rollout survives a restart of the center, so its follower should too.
const CENTER_RESTART: Duration = Duration::from_secs(120);

/// Returns once the rollout of `version` has stopped running, or after `timeout`.
/// `None` means that it ended and another began between two looks.
pub(crate) async fn follow(
    publisher: &Publisher,
    channel: &ChannelName,
    version: Version,
    timeout: Option<Duration>,
    context: &Context,
) -> Result<Option<Rollout>> {
    let (started, timeout) = (Instant::now(), timeout.unwrap_or(Duration::MAX));
    let mut view = View { bars: MultiProgress::new(), waves: Vec::new(), is_quiet: context.json };
    loop {
        let left = timeout.saturating_sub(started.elapsed());
        let rollout = publisher.patient_for(left.min(CENTER_RESTART)).rollout(channel).await?;
        if rollout.version != version {
            return Ok(None);
        }
        view.show(&rollout);
        if rollout.state != RolloutState::Running || left.is_zero() {
            return Ok(Some(rollout));
        }
        tokio::time::sleep(REFRESH.min(left)).await;
    }
}

/// The verdict on a rollout that a newer one has replaced, which its version's status still tells.
pub(crate) fn verdict_by_status(status: &Status) -> Result<()> {
    let Status { channel, version, rolled_back, reasons, .. } = status;
    if !rolled_back {
        return Ok(());
    }
    Err(NotConfirmed(format!("{channel} version {version} was rolled back{}", reasons::paragraphs(reasons)))
        .into())
}

/// Succeeds only for a rollout that is done.
pub(crate) fn verdict(rollout: &Rollout) -> Result<()> {
    if rollout.state == RolloutState::Done {
        return Ok(());
    }
    Err(NotConfirmed(headline(rollout) + &reasons::paragraphs(&rollout.reasons)).into())
}

pub(super) fn headline(rollout: &Rollout) -> String {
    let Rollout { channel, version, .. } = rollout;
    let wave = format!("wave {} of {}", rollout.wave.saturating_add(1), rollout.waves.len());
    let state = match (rollout.state, rollout.rollback_version) {
        (RolloutState::Running, _) => format!("is still running, in {wave}"),
        (RolloutState::Paused, _) => format!("is paused in {wave}, until it is promoted or aborted"),
        (RolloutState::Done, _) => "is done".to_owned(),
        (RolloutState::RolledBack, None) => format!("was rolled back in {wave}"),
        (RolloutState::RolledBack, Some(next)) => format!("was rolled back in {wave}, by version {next}"),
    };
    let reason =
        rollout.reason.as_deref().map(|reason| format!(": {}", one_line(reason))).unwrap_or_default();
    format!("the rollout of {channel} version {version} {state}{reason}")
}

/// `baking, 12s left`.
pub(super) fn wave_state(wave: &WaveProgress) -> String {
    match wave.bake_left_seconds {
        Some(seconds) => format!("{}, {}s left", wave.state, seconds.ceil()),
        None if wave.aborted => "aborted".to_owned(),
        None => wave.state.to_string(),
    }
}

struct View {
    bars: MultiProgress,
    /// Each wave's bar, and the state last shown.
    waves: Vec<(ProgressBar, WaveState)>,
    is_quiet: bool,
}

impl View {
    fn show(&mut self, rollout: &Rollout) {
        for (index, wave) in rollout.waves.iter().enumerate() {
            let name = one_line(&wave.wave.to_string());
            if index == self.waves.len() {
                self.waves.push((self.bars.add(bar(name.clone())), WaveState::Waiting));
            }
            let (bar, shown) = &mut self.waves[index];
            let failed = if wave.failed > 0 { format!(", {} failed", wave.failed) } else { String::new() };
            // A bar of no length is drawn full, which a wave that has not begun is not.
            if wave.edges > 0 {
                bar.set_length(wave.edges);
            }
            bar.set_position(wave.acked);
            bar.set_message(format!("{}{failed}", wave_state(wave)));
            if rollout.state != RolloutState::Running {
                bar.abandon();
            }
            if std::mem::replace(shown, wave.state) != wave.state && self.bars.is_hidden() && !self.is_quiet {
                remark(format_args!(
                    "wave {name} {}: {} of {} acked{failed}",
                    wave.state, wave.acked, wave.edges
                ));
            }
        }
    }
}
