//! The layers' subscriptions: their news becomes the mirror's inputs, and the mirror's answers go out on them.

use std::collections::BTreeMap;

use deltafan_client::{
    Audit, ChannelName, ChannelStatus, Client, Error, Event, LocalCopy, Manifest, News, Occasion, Received,
    Subscription, Update,
};
use futures_util::future::{FutureExt, select_all};
use tokio::sync::watch;
use tracing::{Span, info, info_span, warn};

use crate::mirror::{ChannelAction, Failure, FailureKind, Input, LayerId, Mirror, Offer, Reply};

pub(super) struct Channels {
    client: Client,
    /// The local copies wait here until the mirror asks to subscribe.
    copies: Vec<LocalCopy<Manifest>>,
    /// One for each layer, from then on.
    followed: Vec<Followed>,
    statuses: watch::Receiver<BTreeMap<ChannelName, ChannelStatus>>,
}

struct Followed {
    subscription: Subscription<Manifest>,
    /// Names an overlay in the log.
    span: Span,
    /// The last update that the mirror was given, until it is acked or skipped.
    update: Option<Update<Manifest>>,
    /// The audit that waits for its report.
    audit: Option<Audit>,
}

pub(super) struct LayerNews {
    layer: LayerId,
    news: Result<News<Manifest>, Error>,
}

impl Channels {
    pub(super) fn new(client: &Client, copies: Vec<LocalCopy<Manifest>>) -> Self {
        Self { client: client.clone(), copies, followed: Vec::new(), statuses: client.channels() }
    }

    pub(super) fn len(&self) -> usize {
        self.followed.len()
    }

    /// No subscription repeats the ack of its local copy by itself. Each asks for a recheck first.
    pub(super) fn subscribe(&mut self) -> anyhow::Result<Reply> {
        for copy in self.copies.drain(..) {
            let is_base = self.followed.is_empty();
            let span = if is_base { Span::none() } else { info_span!("overlay", name = %copy.channel()) };
            let subscription = self.client.resume_with_rechecks(copy)?;
            self.followed.push(Followed { subscription, span, update: None, audit: None });
        }
        // Subscribing has added the channels to the statuses, which is no news from a relay.
        self.statuses.mark_unchanged();
        Ok(Reply::Done)
    }

    /// Waits for the news of any layer. If it `watches_statuses`, it also ends with `None` when the status of a channel
    /// changes. Cancel-safe.
    pub(super) async fn next_news(&mut self, watches_statuses: bool) -> Option<LayerNews> {
        tokio::select! {
            biased;
            news = next_of_any(&mut self.followed) => Some(news),
            Ok(()) = self.statuses.changed(), if watches_statuses => None,
        }
    }

    /// Waits for the news of any layer. Cancel-safe.
    pub(super) async fn next_layer_news(&mut self) -> LayerNews {
        next_of_any(&mut self.followed).await
    }

    /// The layers on which a relay has said that nothing is published.
    pub(super) fn unpublished(&self) -> Vec<LayerId> {
        let statuses = self.statuses.borrow();
        let is_unpublished = |layer: &LayerId| {
            let status = statuses.get(self.followed[layer.0].subscription.channel());
            status.and_then(|status| status.offered).is_some_and(|version| version.is_zero())
        };
        (0..self.len()).map(LayerId).filter(is_unpublished).collect()
    }

    pub(super) fn tell_rollbacks(&self, mirror: &mut Mirror) {
        for (place, followed) in self.followed.iter().enumerate() {
            mirror.take_rolled_back(LayerId(place), followed.subscription.rolled_back());
        }
    }

    /// What the news means for the mirror, if anything. An error ends the agent.
    pub(super) fn input_for(&mut self, news: LayerNews, mirror: &Mirror) -> Result<Option<Input>, Error> {
        let LayerNews { layer, news } = news;
        let followed = &mut self.followed[layer.0];
        Ok(match news {
            Ok(News::Event(Event::Update(update))) if mirror.wants(layer, update.occasion) => {
                Some(Input::Update(layer, followed.take_update(update)))
            }
            Ok(News::Event(Event::Audit(audit))) => {
                followed.audit = Some(audit);
                Some(Input::Audit(layer))
            }
            Ok(News::Recheck { is_probe: true }) => Some(Input::Probe(layer)),
            Ok(News::Recheck { is_probe: false }) => Some(Input::Recheck(layer)),
            Ok(_) => None,
            Err(refusal @ Error::Refused { .. }) => {
                warn!("{refusal}");
                None
            }
            Err(error @ Error::Unstored(_)) => {
                warn!("{error}");
                Some(Input::DiskFull)
            }
            Err(error) => return Err(error),
        })
    }

    pub(super) async fn perform(&mut self, layer: LayerId, action: ChannelAction) -> anyhow::Result<Reply> {
        let Followed { subscription, update, audit, .. } = &mut self.followed[layer.0];
        match action {
            ChannelAction::SkipIfWithdrawn => {
                if update.take_if(|update| subscription.skip_if_withdrawn(update)).is_some() {
                    let failure = Failure::new(FailureKind::Withdrawn, "a newer version has replaced it");
                    return Ok(Reply::Failed(failure));
                }
            }
            ChannelAction::Ack(received) => {
                subscription.ack(&received).await?;
                // The update holds the content from before it, which must not keep large values on the disk.
                *update = None;
            }
            ChannelAction::Nack { received, reason } => {
                subscription.nack(&received, &reason);
            }
            ChannelAction::RepeatAck => subscription.repeat_ack(),
            ChannelAction::TakeBack { reason, restored } => {
                subscription.take_back(&reason, restored.as_ref()).await?;
            }
            ChannelAction::RejectApplied { reason } => subscription.reject_applied(&reason).await?,
            ChannelAction::KeepEarlier(versions) => subscription.keep_earlier(&versions).await?,
            ChannelAction::Report(digest) => {
                if let Some(audit) = audit.take() {
                    subscription.report(audit, digest);
                }
            }
        }
        Ok(Reply::Done)
    }
}

impl Followed {
    fn take_update(&mut self, update: Update<Manifest>) -> Offer {
        let version = update.version;
        let transfer = &update.transfer;
        let kind = if transfer.snapshot { "snapshot" } else { "delta" };
        self.span.in_scope(|| match update.occasion {
            Occasion::Received => {
                info!(%version, keys = transfer.keys, bytes = transfer.bytes, "received a {kind}");
            }
            Occasion::Repeated => info!(%version, "trying again"),
            Occasion::Fallback => info!(%version, "falling back to the last version that the fleet accepted"),
        });
        let offer = Offer {
            received: Received::clone(&update),
            occasion: update.occasion,
            is_snapshot: transfer.snapshot,
        };
        // A fallback is never skipped, and the mirror may go back to the update that it has stood in for.
        if update.occasion != Occasion::Fallback {
            self.update = Some(update);
        }
        offer
    }
}

async fn next_of_any(followed: &mut [Followed]) -> LayerNews {
    let all = followed.iter_mut().map(|followed| followed.subscription.next_news().boxed());
    let (news, place, _others) = select_all(all).await;
    LayerNews { layer: LayerId(place), news }
}
