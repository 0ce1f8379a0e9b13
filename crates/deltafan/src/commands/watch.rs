//! `deltafan watch`.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use deltafan_api::{ErrorCode, Status};
use deltafan_core::ChannelName;
use deltafan_server::settings::parse_positive_duration;

use super::reasons;
use crate::context::Context;
use crate::terminal::remark;
use crate::terminal::text::timestamp;

/// Print a line whenever a channel's version or acks change, until interrupted
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan watch waf\n  deltafan watch waf --json")]
pub(super) struct Args {
    /// Watch this channel, which need not exist yet.
    channel: ChannelName,
    /// Look this often.
    #[arg(long, value_name = "DURATION", default_value = "250ms", value_parser = parse_positive_duration)]
    interval: Duration,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let mut publisher = context.publisher()?;
    let mut shown = None;
    loop {
        let status = match publisher.status(&args.channel, None).await {
            Err(error) if error.code() == Some(ErrorCode::NotFound) => None,
            status => Some(status?),
        };
        // A center has replied, so the address is right. From now on the command waits out any outage.
        publisher = publisher.patient_for(Duration::MAX);
        if shown.as_ref() != Some(&status) {
            match &status {
                Some(status) => context.show(status, describe)?,
                None => remark(format_args!("{} does not exist; waiting for a publish", args.channel)),
            }
            shown = Some(status);
        }
        tokio::time::sleep(args.interval).await;
    }
}

fn describe(status: &Status) -> String {
    let now = timestamp(SystemTime::now().into());
    format!("{now}  {} version {}: {}", status.channel, status.version, reasons::summary(&status.counts))
}
