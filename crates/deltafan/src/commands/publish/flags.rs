//! The flags that the publishing commands share.

use anyhow::Result;
use deltafan_api::PublishRequest;
use deltafan_core::Version;

use crate::commands::rollout::{PlanFlags, Waves};
use crate::commands::wait::WaitFlags;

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
        self.wait.check_for_publish()?;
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
