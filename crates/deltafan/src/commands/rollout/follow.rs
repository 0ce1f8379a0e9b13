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
use crate::terminal::text::{count, one_line};

/// How long to wait for a center that is away. A rollout survives its restart, so this command should too.
const CENTER_RESTART: Duration = Duration::from_secs(120);

/// Returns once the rollout of `version` has stopped running, or after `timeout`.
/// `None` means that this rollout ended and another began between two calls to the center.
pub(crate) async fn follow(
    publisher: &Publisher,
    channel: &ChannelName,
    version: Version,
    timeout: Option<Duration>,
    context: &Context,
) -> Result<Option<Rollout>> {
    let started = Instant::now();
    let timeout = timeout.unwrap_or(Duration::MAX);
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

/// Like [`verdict`], for a rollout that a newer one has replaced. Its version's status still tells how it ended.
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
    let waiting = rollout.waves.get(rollout.wave).and_then(whom_it_waits_for);
    let waiting = waiting.map(|whom| format!("; it {whom}")).unwrap_or_default();
    format!("the rollout of {channel} version {version} {state}{reason}{waiting}")
}

/// Says which edges the wave waits for, if it lacks only edges that cannot answer yet.
fn whom_it_waits_for(wave: &WaveProgress) -> Option<String> {
    if wave.waits_for_new_edges {
        return Some("waits for new edges to take the place of those that vanished".to_owned());
    }
    if wave.waiting_for.is_empty() {
        return None;
    }
    let names = reasons::examples(&wave.waiting_for, wave.asleep);
    Some(format!("waits for {} to wake or return: {names}", count(wave.asleep, "edge")))
}

/// The wave's absent edges, such as `, 5 asleep, 2 left the list`.
pub(super) fn absences(wave: &WaveProgress) -> String {
    reasons::those_with_edges(&[(wave.asleep, "asleep"), (wave.left, reasons::LEFT)])
}

/// The wave's state, such as `baking, 12s left`.
pub(super) fn wave_state(wave: &WaveProgress) -> String {
    match wave.bake_left_seconds {
        Some(seconds) => format!("{}, {}s left", wave.state, seconds.ceil()),
        None if wave.aborted => "aborted".to_owned(),
        None => wave.state.to_string(),
    }
}

/// What the user sees of a rollout that is being followed.
struct View {
    bars: MultiProgress,
    waves: Vec<ShownWave>,
    is_quiet: bool,
}

/// A wave's bar, and what was last said of the wave.
struct ShownWave {
    bar: ProgressBar,
    state: WaveState,
    waits_for_sleepers: bool,
}

impl View {
    fn show(&mut self, rollout: &Rollout) {
        for (index, wave) in rollout.waves.iter().enumerate() {
            let name = one_line(&wave.wave.to_string());
            if index == self.waves.len() {
                let bar = self.bars.add(bar(name.clone()));
                self.waves.push(ShownWave { bar, state: WaveState::Waiting, waits_for_sleepers: false });
            }
            let shown = &mut self.waves[index];
            let waiting = whom_it_waits_for(wave);
            let is_news = shown.state != wave.state || (waiting.is_some() && !shown.waits_for_sleepers);
            shown.state = wave.state;
            shown.waits_for_sleepers = waiting.is_some();

            let failed = reasons::those_with_edges(&[(wave.failed, "failed")]);
            let waiting = waiting.map(|whom| format!("; it {whom}")).unwrap_or_default();
            let details = format!("{failed}{}{waiting}", absences(wave));
            // A bar of length zero is drawn full, which would be wrong for a wave that has not begun.
            if wave.edges > 0 {
                shown.bar.set_length(wave.edges);
            }
            shown.bar.set_position(wave.acked);
            shown.bar.set_message(format!("{}{details}", wave_state(wave)));
            if rollout.state != RolloutState::Running {
                shown.bar.abandon();
            }
            if is_news && self.bars.is_hidden() && !self.is_quiet {
                remark(format_args!(
                    "wave {name} {}: {} of {} acked{details}",
                    wave.state, wave.acked, wave.edges
                ));
            }
        }
    }
}
