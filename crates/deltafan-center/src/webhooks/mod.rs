//! Posting events, as the Standard Webhooks specification says.
//!
//! Each webhook is one more reader with a cursor, which is stored once its events are delivered. So nothing is
//! queued for a slow receiver, and the next active center goes on where this one stopped.

mod follower;
mod request;
mod verdict;

use deltafan_api::Refusal;
use futures_util::future::join_all;
use reqwest::Url;

use self::follower::{Follower, load_cursor};
use self::request::Poster;
use crate::events::Events;
use crate::metrics::Metrics;
use crate::store::Term;
use crate::{CenterError, Config};

/// The webhooks that the center's flags name.
pub(crate) struct Webhooks {
    urls: Vec<Url>,
    /// The patterns of the types to post, with commas between them.
    types: String,
    poster: Poster,
}

impl Webhooks {
    /// Returns `None` if the flags name no webhook.
    pub(crate) fn new(config: &Config) -> Result<Option<Self>, CenterError> {
        let mut urls = config.webhook.clone();
        urls.sort();
        urls.dedup();
        if urls.is_empty() {
            return Ok(None);
        }
        let poster = Poster::new(config.webhook_secret_file.as_deref())?;
        Ok(Some(Self { urls, types: config.webhook_events.join(","), poster }))
    }

    /// The cursor of each webhook. A new one starts from now, so call this before the term's first event.
    pub(crate) async fn load_cursors(&self, events: &Events) -> Result<Vec<u64>, Refusal> {
        let mut cursors = Vec::new();
        for url in &self.urls {
            cursors.push(load_cursor(events, url).await?);
        }
        Ok(cursors)
    }

    /// Posts to each webhook from its cursor on, for as long as any wants events.
    pub(crate) async fn keep_posting(
        &self,
        events: &Events,
        term: &Term,
        metrics: &Metrics,
        cursors: Vec<u64>,
    ) {
        let follower =
            |url| Follower { url, types: &self.types, poster: &self.poster, events, term, metrics };
        join_all(self.urls.iter().zip(cursors).map(|(url, cursor)| follower(url).run(cursor))).await;
    }
}
