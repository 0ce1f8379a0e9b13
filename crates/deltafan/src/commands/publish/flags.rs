//! The flags that the publishing commands share.

use anyhow::Result;
use deltafan_api::PublishRequest;
use deltafan_core::{EdgeId, Labels, Version};

use super::conclusion::Following;
use crate::commands::rollout::{PlanFlags, Waves};
use crate::commands::selection::{SelectionFlags, parse_label};
use crate::commands::wait::{Wait, WaitFlags};
use crate::failure::WrongUsage;

/// The wait that follows a publish. Every edge of the channel gets the publish, whomever the wait counts.
#[derive(Debug, clap::Args)]
pub(super) struct PublishWaitFlags {
    #[command(flatten)]
    wait: WaitFlags,
    /// Wait only for edges with this label, or with all of several. Every edge still gets the publish.
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_label)]
    wait_label: Vec<Labels>,
    /// Wait only for this edge, or for several. Every edge still gets the publish.
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    wait_edge: Vec<EdgeId>,
    // People reach for these two to choose who gets a publish. They are parsed so that the error can explain.
    #[arg(long, hide = true)]
    label: Vec<String>,
    #[arg(long, hide = true)]
    edge: Vec<String>,
}

impl PublishWaitFlags {
    /// Refuses flags that a user might take for a choice of who gets the publish.
    pub(super) fn check(&self) -> Result<Wait, WrongUsage> {
        if !self.label.is_empty() || !self.edge.is_empty() {
            let advice = "--label and --edge cannot choose who gets this: it goes to every edge of the channel. \
                To reach only some edges, publish to a channel that only they follow. \
                To reach all and wait for only some, use --wait-label or --wait-edge";
            return Err(WrongUsage(advice.into()));
        }
        let selection = SelectionFlags { labels: self.wait_label.clone(), edges: self.wait_edge.clone() };
        let narrows_the_wait = !selection.is_everyone() || self.wait.of.is_some();
        if narrows_the_wait && self.wait.percent.is_none() {
            let advice = "--wait-label, --wait-edge and --of need --wait: they only choose whom it counts, \
                and every edge gets what is published";
            return Err(WrongUsage(advice.into()));
        }
        Ok(self.wait.among(selection))
    }
}

#[derive(Debug, clap::Args)]
pub(super) struct VersionFlags {
    /// Publish only if this is still the newest version. Give 0 if the channel must be new.
    #[arg(long, value_name = "N")]
    pub(super) if_version: Option<Version>,
    /// Add this note to the history.
    #[arg(short, long, value_name = "TEXT")]
    pub(super) message: Option<String>,
}

#[derive(Debug, clap::Args)]
pub(super) struct PublishFlags {
    #[command(flatten)]
    version: VersionFlags,
    #[command(flatten)]
    pub(super) wait: PublishWaitFlags,
    /// Show what would change and who would get it, and publish nothing
    #[arg(long)]
    pub(super) dry_run: bool,
    /// Let the channel grow past its size guard
    #[arg(long)]
    allow_growth: bool,
    /// Release in waves, each of which is a label, region=NAME or a share, as in `env=canary,1%,10%,100%`.
    #[arg(long, value_name = "WAVES", help_heading = "Rollout")]
    rollout: Option<Waves>,
    #[command(flatten)]
    plan: PlanFlags,
    /// Skip the channel's rollout policy
    #[arg(long, conflicts_with = "rollout", help_heading = "Rollout")]
    now: bool,
    /// Return once published, instead of following the rollout
    #[arg(long, conflicts_with = "percent", help_heading = "Rollout")]
    detach: bool,
}

impl PublishFlags {
    pub(super) fn following(&self) -> Following {
        if self.detach { Following::Detach } else { Following::ToTheEnd }
    }

    /// The request that these flags ask for, as yet without any changes.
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
