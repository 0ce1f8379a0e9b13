//! Callers' questions. Nothing here changes anything.
//!
//! A question about one channel becomes work on snapshots of its log and its ledger. One that spans
//! channels becomes a [`Listing`], which reads a slice at a time.

mod channels;
mod content;
mod diff;
mod directory;
mod edges;
mod history;
mod listing;
pub(crate) mod private_keys;
mod results;
mod search;
mod why;

use std::sync::Arc;

use deltafan_api::{Convergence, ErrorCode, Refusal, Status};

pub(in crate::machine) use self::channels::{list_channels, prefix_status};
pub(in crate::machine) use self::directory::{search_edges, show_edge};
pub(in crate::machine) use self::listing::{Catalog, Listing};
use crate::machine::asking::request::{Read, Reply, Response};
use crate::machine::channel::Channel;
use crate::machine::context::Context;
use crate::machine::counting::status::{self, View};
use crate::machine::publishing::log::no_such_channel;
use crate::machine::publishing::privileges;
use crate::machine::running::work::Work;

/// Refuses a question about a channel that has nothing to say to it.
pub(crate) fn check_exists(channel: &Channel, read: &Read) -> Result<(), Refusal> {
    let head = &channel.log().durable().head;
    let exists = match read {
        Read::DryRun { .. } | Read::Blobs | Read::Bookmarks | Read::IsSecret => true,
        Read::Settings => head.exists() || head.record.secret,
        // The version that deleted a channel can be waited for like any other.
        Read::Status(_) | Read::Why(_) | Read::Convergence(_) | Read::Edges(_) | Read::Results(..) => {
            !head.version().is_zero()
        }
        Read::Info => head.exists() || channel.log().is_diverged(),
        _ => head.exists(),
    };
    let (name, version) = (channel.name(), head.version());
    let shows_values = matches!(read, Read::Value { .. } | Read::Diff { .. } | Read::DryRun { .. });
    if shows_values && channel.log().has_lost_an_erasure() {
        let message = format!(
            "versions of {name} were erased or deleted after the backup that the center was restored from, so its \
             values are not shown; run `deltafan recover {name}` first"
        );
        return Err(Refusal::new(ErrorCode::Diverged, message));
    }
    if exists {
        Ok(())
    } else if head.record.is_deleted() {
        let message = format!("{name} was deleted, as version {version}; a publish would create it again");
        Err(Refusal::new(ErrorCode::NotFound, message))
    } else {
        Err(no_such_channel(name))
    }
}

/// The work that responds to `read`. It neither waits for acks nor starts an audit or a retry: a channel does those itself.
pub(crate) fn ask(channel: &Channel, read: Read, context: &Context) -> Result<Work<Response>, Refusal> {
    let (log, edges) = (channel.log().durable(), context.snapshot(channel.name()));
    let ready = |reply| Ok(Work::ready(Ok(reply)));
    match read {
        Read::Info => ready(Reply::Channel(channels::info(channel, context))),
        Read::Settings => ready(Reply::Settings(log.head.record.settings())),
        Read::IsSecret => ready(Reply::IsSecret(log.head.record.secret)),
        Read::Audit(_) | Read::LastAudit => ready(Reply::Audit(channel.audits().last(channel.name())?)),
        Read::Retry(_) => unreachable!("a retry is given to its channel"),
        Read::Status(query) => {
            status::check_query(&query)?;
            Ok(View::asked_for(log, &query, edges)?.status().map(|status| Ok(Reply::Status(status))))
        }
        Read::Convergence(version) => {
            let target = log.known_target(version)?;
            let (version, points) = (target.version, channel.curves().points(target.version));
            let published_at = log.history.published_at(version).unwrap_or_default().into();
            Ok(View::new(log, target, edges).status().map(move |Status { channel, counts, .. }| {
                Ok(Reply::Convergence(Convergence {
                    channel,
                    version,
                    published_at,
                    expected: counts.expected,
                    points,
                }))
            }))
        }
        Read::Results(number, query) => results::list(log, number, query, edges),
        Read::Rollout => Ok(channel.describe_rollout(context)),
        Read::Value { key, version } => content::value(log, key, version),
        Read::Bookmarks => {
            let bookmarks = log.head.record.bookmarks.as_deref().cloned().unwrap_or_default();
            ready(Reply::Bookmarks(deltafan_api::Bookmarks { bookmarks }))
        }
        Read::Blobs => Ok(content::blobs(log)),
        Read::Keys(query) => content::keys(log, query),
        Read::History(query) => Ok(history::history(log, &query, edges)),
        Read::Diff { query, with_text } => {
            diff::diff(log, query, with_text.then(|| Arc::clone(&context.blobs)))
        }
        Read::DryRun { request, is_admin } => {
            let tip = channel.log().durable_tip(&context.settings, context.now);
            if !is_admin {
                privileges::check_publish(&tip, &request)?;
            }
            diff::dry_run(&tip, request, edges, Arc::clone(&context.blobs))
        }
        Read::Why(query) => why::why(log, &query, channel.feed(), context, edges),
        Read::Edges(query) => edges::list(log, query, edges),
    }
}
