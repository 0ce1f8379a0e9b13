//! The flags that the publishing commands share.

use std::time::Duration;

use anyhow::Result;
use deltafan_api::PublishRequest;
use deltafan_core::Version;

use crate::commands::rollout::{PlanFlags, Waves};
use crate::commands::units::{parse_percent, parse_timeout};

const DEFAULT_WAIT: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub(crate) struct WaitFlags {
    /// Wait until this percentage of the expected edges has acked; exit 3 if it does not
    #[arg(long = "wait", value_name = "PCT", value_parser = parse_percent)]
    pub(crate) percent: Option<f64>,
    /// The longest to wait [default: 60s; a rollout is followed to its end]
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    pub(crate) timeout: Option<Duration>,
}

impl WaitFlags {
    pub(crate) fn timeout_or_default(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_WAIT)
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct VersionFlags {
    /// Publish only if this is still the newest version; 0 if the channel must be new
    #[arg(long, value_name = "N")]
    pub(super) if_version: Option<Version>,
    /// A note for the history
    #[arg(short, long, value_name = "TEXT")]
    pub(super) message: Option<String>,
}

#[derive(Debug, clap::Args)]
pub(super) struct PublishFlags {
    #[command(flatten)]
    version: VersionFlags,
    #[command(flatten)]
    pub(super) wait: WaitFlags,
    /// Show what would change and who would get it, and publish nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    /// Let the channel grow past its size guard
    #[arg(long)]
    allow_growth: bool,
    /// Release in waves, each a label, region=NAME or a share: 'env=canary,1%,10%,100%'
    #[arg(long, value_name = "WAVES", help_heading = "Rollout")]
    rollout: Option<Waves>,
    #[command(flatten)]
    plan: PlanFlags,
    /// Skip the channel's rollout policy
    #[arg(long, conflicts_with = "rollout", help_heading = "Rollout")]
    now: bool,
    /// Return once published, instead of following the rollout
    #[arg(long, conflicts_with = "percent", help_heading = "Rollout")]
    pub(super) detach: bool,
}

impl PublishFlags {
    /// A request with everything but its changes.
    pub(super) fn request(&self) -> Result<PublishRequest> {
        Ok(PublishRequest {
            if_version: self.version.if_version,
            message: self.version.message.clone(),
            allow_growth: self.allow_growth,
            rollout: self.plan.plan(self.rollout.as_ref())?,
            now: self.now,
            ..PublishRequest::default()
        })
    }
}
