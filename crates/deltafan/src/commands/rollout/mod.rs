//! `deltafan rollout`.

mod follow;
mod plan;

use anyhow::Result;
use deltafan_api::{Rollout, RolloutCommand, Settings, SettingsChange};
use deltafan_client::publisher::Publisher;
use deltafan_core::{ChannelName, Version};

pub(super) use self::follow::{follow, verdict, verdict_by_status};
pub(super) use self::plan::{PlanFlags, Waves, describe_plan};
use super::reasons;
use crate::context::Context;
use crate::terminal::text::{count, one_line};
use crate::terminal::{remark, table};

/// Follow and steer a release in waves
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan rollout status waf --follow
  deltafan rollout promote waf
  deltafan rollout abort waf
  deltafan rollout policy waf --rollout 'env=canary,10%,100%' --bake 2m
  deltafan rollout policy waf --enforce
  deltafan rollout policy waf --clear")]
pub(super) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Show the channel's newest rollout
    Status {
        /// Show the rollout of this channel.
        channel: ChannelName,
        /// Follow the rollout to its end, and exit with 3 unless it succeeds.
        #[arg(long)]
        follow: bool,
    },
    /// Pass the current wave, and admit the next
    Promote {
        /// Promote the rollout of this channel.
        channel: ChannelName,
    },
    /// End the rollout, and publish the earlier content again
    Abort {
        /// Abort the rollout of this channel.
        channel: ChannelName,
    },
    /// Show or set the plan for publishes that bring none
    Policy {
        /// Show or set the policy of this channel.
        channel: ChannelName,
        /// Release in these waves, each of which is a label, region=NAME or a share, as in
        /// `env=canary,1%,10%,100%`.
        #[arg(long, value_name = "WAVES", alias = "waves", help_heading = "Rollout")]
        rollout: Option<Waves>,
        #[command(flatten)]
        plan: PlanFlags,
        /// Let only an admin skip, weaken or clear the policy
        #[arg(long, conflicts_with_all = ["no_enforce", "clear"])]
        enforce: bool,
        /// Let any publisher skip, weaken or clear the policy again.
        #[arg(long)]
        no_enforce: bool,
        /// Remove the policy
        #[arg(long, conflicts_with_all = ["rollout", "PlanFlags"])]
        clear: bool,
    },
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let publisher = context.publisher()?;
    match args.action {
        Action::Status { channel, follow: false } => show(&channel, &publisher, context).await,
        Action::Status { channel, follow: true } => follow_newest(&channel, &publisher, context).await,
        Action::Promote { channel } => promote(&channel, &publisher, context).await,
        Action::Abort { channel } => abort(&channel, &publisher, context).await,
        Action::Policy { channel, rollout, plan, enforce, no_enforce, clear } => {
            let policy = plan.plan(rollout.as_ref())?;
            let change = SettingsChange {
                rollout_policy: (policy.is_some() || clear).then_some(policy),
                enforce_policy: (enforce || no_enforce).then_some(enforce),
                ..SettingsChange::default()
            };
            show_or_change_policy(&channel, &change, &publisher, context).await
        }
    }
}

async fn show(channel: &ChannelName, publisher: &Publisher, context: &Context) -> Result<()> {
    let rollout = publisher.rollout(channel).await?;
    context.show(&rollout, |rollout| match effect_of_promoting(rollout) {
        Some(effect) => format!("{}\n\n{effect}", describe(rollout)),
        None => describe(rollout),
    })
}

async fn follow_newest(channel: &ChannelName, publisher: &Publisher, context: &Context) -> Result<()> {
    let version = publisher.rollout(channel).await?.version;
    let Some(rollout) = follow(publisher, channel, version, None, context).await? else {
        let status = publisher.status(channel, Some(version)).await?;
        context
            .show_after_change(&status, |_| format!("the rollout of {channel} version {version} has ended"));
        return verdict_by_status(&status);
    };
    let result = verdict(&rollout);
    // The error of a failed rollout has the same headline, which people need not read twice.
    if context.json || result.is_ok() {
        context.show_after_change(&rollout, follow::headline);
    }
    result
}

async fn promote(channel: &ChannelName, publisher: &Publisher, context: &Context) -> Result<()> {
    let seen = publisher.rollout(channel).await?;
    let failed: u64 = seen.waves.iter().map(|wave| wave.failed).sum();
    if failed > 0 && seen.ended_at.is_none() {
        let edges = count(failed, "edge");
        let reasons = reasons::paragraphs(&seen.reasons);
        remark(format_args!("promoting past {edges} that rejected the version or went away{reasons}"));
    }
    if let Some(effect) = effect_of_promoting(&seen) {
        remark(effect);
    }
    // The command names what was seen here, so the center refuses it if the rollout moves on meanwhile.
    let command = RolloutCommand {
        version: Some(seen.version),
        wave: Some(seen.wave),
        state: Some(seen.state),
        failed: Some(failed),
    };
    let after = publisher.promote(channel, &command).await?;
    context.show_after_change(&after, |after| describe_after("promoted", seen.version, after));
    Ok(())
}

async fn abort(channel: &ChannelName, publisher: &Publisher, context: &Context) -> Result<()> {
    let version = publisher.rollout(channel).await?.version;
    let command = RolloutCommand { version: Some(version), ..RolloutCommand::default() };
    let after = publisher.abort(channel, &command).await?;
    context.show_after_change(&after, |after| describe_after("aborted", version, after));
    Ok(())
}

async fn show_or_change_policy(
    channel: &ChannelName,
    change: &SettingsChange,
    publisher: &Publisher,
    context: &Context,
) -> Result<()> {
    let describe = |settings: &Settings| match &settings.rollout_policy {
        Some(plan) if settings.enforce_policy => {
            format!("{channel} rolls out by {}, enforced", describe_plan(plan))
        }
        Some(plan) => format!("{channel} rolls out by {}", describe_plan(plan)),
        None => format!("{channel} has no rollout policy"),
    };
    if *change == SettingsChange::default() {
        return context.show(&publisher.settings(channel).await?, describe);
    }
    context.show_after_change(&publisher.change_settings(channel, change).await?, describe);
    Ok(())
}

/// Describes the channel's newest rollout after `version` was promoted or aborted.
///
/// That may be another rollout: if the first reply was lost, one may have begun before the call was repeated.
fn describe_after(deed: &str, version: Version, newest: &Rollout) -> String {
    if newest.version == version {
        describe(newest)
    } else {
        format!("version {version} was {deed}, and another rollout has begun since\n{}", describe(newest))
    }
}

fn describe(rollout: &Rollout) -> String {
    let rows = rollout.waves.iter().map(|wave| {
        [
            wave.wave.to_string(),
            follow::wave_state(wave) + &follow::absences(wave),
            wave.edges.to_string(),
            wave.acked.to_string(),
            wave.failed.to_string(),
        ]
    });
    let waves = table(["WAVE", "STATE", "EDGES", "ACKED", "FAILED"], rows);
    let failures = reasons::paragraphs(&rollout.reasons);
    format!("{}\n\n{waves}{failures}", follow::headline(rollout))
}

/// Says who would get the version after a promotion. That is not always the plan's next wave, which may add nobody.
fn effect_of_promoting(rollout: &Rollout) -> Option<String> {
    let next = rollout.next_wave.as_ref()?;
    let step = match next.wave.and_then(|index| rollout.waves.get(index)) {
        Some(opened) => format!("opens the wave {}", one_line(&opened.wave.to_string())),
        None => "ends the rollout".to_owned(),
    };
    let edges = count(next.edges, "more edge");
    let extent = if next.admits_everyone { ", after which no edge is held back" } else { "" };
    let sleepers = match rollout.waves.get(rollout.wave).map_or(0, |wave| wave.asleep) {
        0 => String::new(),
        asleep => {
            format!("; {} of this wave will have it on waking, with no gate", count(asleep, "sleeping edge"))
        }
    };
    Some(format!("promoting {step}: version {} goes to {edges}{extent}{sleepers}", rollout.version))
}
