//! `deltafan audit`.

use std::time::Duration;

use anyhow::Result;
use deltafan_api::{Audit, AuditRequest, Finding};
use deltafan_core::ChannelName;

use super::units::parse_timeout;
use crate::context::Context;
use crate::terminal::progress::with_spinner;
use crate::terminal::table;
use crate::terminal::text::or_dash;

/// Have every online edge re-read what it holds, and repair those that have drifted
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan audit waf\n  deltafan audit waf --last --json")]
pub(super) struct Args {
    /// Audit this channel.
    channel: ChannelName,
    /// Wait this long before calling an edge silent.
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_timeout)]
    timeout: Duration,
    /// Show the newest audit, such as the daily one, instead of starting another
    #[arg(long)]
    last: bool,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let publisher = context.publisher()?;
    let audit = if args.last {
        publisher.last_audit(&args.channel).await?
    } else {
        let request = AuditRequest { timeout: Some(args.timeout) };
        with_spinner("waiting for the edges' reports", publisher.audit(&args.channel, &request)).await?
    };
    context.show(&audit, describe)
}

fn describe(audit: &Audit) -> String {
    let Audit { channel, matched, behind, drifted, silent, unchecked, edges, .. } = audit;
    let behind =
        if *behind > 0 { format!(" ({behind} of them behind the newest version)") } else { String::new() };
    let mut headline = format!("{channel}: {matched} matched{behind}, {drifted} drifted, {silent} silent");
    if *unchecked > 0 {
        headline += &format!(", {unchecked} unchecked (they pull without audits=true)");
    }
    if edges.is_empty() {
        return headline;
    }
    let rows = edges.iter().map(|edge| {
        let finding = match edge.state {
            Finding::Drifted => "drifted",
            Finding::Silent => "silent",
        };
        [edge.edge.to_string(), finding.to_owned(), or_dash(edge.version)]
    });
    format!("{headline}\n\n{}", table(["EDGE", "FINDING", "VERSION"], rows))
}
