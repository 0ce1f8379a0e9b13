//! The channels of one directory, each with what it has applied and what it offers.

use deltafan_client::{Client, Error, LocalCopy, Manifest, News, Received, Subscription, Update, Version};
use deltafan_core::ValueHash;
use futures_util::future::{FutureExt, select_all};
use tracing::{Span, info_span, warn};

use crate::disk::StateDirectory;
use crate::group::Names;

const BASE_COPY: &str = "copy";
const OVERLAY_PREFIX: &str = "overlay-";

pub(super) struct Layer {
    pub(super) subscription: Subscription<Manifest>,
    /// Names an overlay in the log.
    pub(super) span: Span,
    /// The newest update, until it is answered.
    pub(super) pending: Option<Update<Manifest>>,
    /// The newest update, if it was rejected.
    pub(super) rejected: Option<Update<Manifest>>,
    /// Whether to try that again once another layer has changed. One that disturbed a working service is not.
    is_worth_retrying: bool,
}

/// One version of each layer, lowest first. `None` where a layer has none.
#[derive(Clone)]
pub(super) struct Stack(Vec<Option<Received<Manifest>>>);

impl Stack {
    pub(super) fn of_copies(copies: &[LocalCopy<Manifest>]) -> Self {
        Self(copies.iter().map(|copy| copy.applied().cloned()).collect())
    }

    pub(super) fn get(&self, layer: usize) -> Option<&Received<Manifest>> {
        self.0.get(layer)?.as_ref()
    }

    pub(super) fn set(&mut self, layer: usize, version: Option<Received<Manifest>>) {
        self.0[layer] = version;
    }

    pub(super) fn has_base(&self) -> bool {
        self.get(0).is_some()
    }

    pub(super) fn contents(&self) -> Vec<Manifest> {
        self.0.iter().flatten().map(|it| it.content.clone()).filter(|content| !content.is_empty()).collect()
    }

    pub(super) fn base_version(&self) -> Version {
        self.get(0).map_or(Version::ZERO, |base| base.version)
    }

    /// Changes with the version of any layer.
    pub(super) fn version_sum(&self) -> Version {
        Version::sum(self.0.iter().flatten().map(|it| it.version))
    }

    /// Changes with the content of any layer.
    pub(super) fn fingerprint(&self) -> ValueHash {
        ValueHash::of(self.contents().iter().map(|content| content.digest().to_string()).collect::<String>())
    }
}

/// Opens each layer's local copy, and removes those of overlays that the directory no longer has. This blocks.
pub(super) fn open_copies(names: &Names, state: &StateDirectory) -> anyhow::Result<Vec<LocalCopy<Manifest>>> {
    let overlays =
        names.overlays.iter().map(|name| format!("{OVERLAY_PREFIX}{}", ValueHash::of(name.as_str())));
    let files: Vec<_> = [BASE_COPY.to_owned()].into_iter().chain(overlays).collect();
    let is_left =
        |name: &String| name.starts_with(OVERLAY_PREFIX) && !files.iter().any(|own| name.starts_with(own));
    state.flags()?.into_iter().filter(is_left).try_for_each(|name| state.lower_flag(&name))?;
    names
        .all()
        .zip(&files)
        .map(|(name, file)| Ok(LocalCopy::open_on_disk(name.clone(), state.join(file))?))
        .collect()
}

pub(super) fn has_ever_acked(state: &StateDirectory) -> bool {
    state.join(BASE_COPY).exists()
}

/// The `--channel` is layer 0.
pub(super) struct Layers(Vec<Layer>);

impl Layers {
    /// This repeats each copy's ack.
    pub(super) fn resume(
        client: &Client,
        copies: Vec<LocalCopy<Manifest>>,
        rechecks: bool,
    ) -> Result<Self, Error> {
        let resume = |copy| if rechecks { client.resume_with_rechecks(copy) } else { client.resume(copy) };
        let layers = copies.into_iter().enumerate().map(|(place, copy)| {
            let span = if place == 0 { Span::none() } else { info_span!("overlay", name = %copy.channel()) };
            Ok(Layer {
                subscription: resume(copy)?,
                span,
                pending: None,
                rejected: None,
                is_worth_retrying: false,
            })
        });
        layers.collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Layer> {
        self.0.iter()
    }

    pub(super) fn those(&self, wanted: impl Fn(&Layer) -> bool) -> Vec<usize> {
        (0..self.0.len()).filter(|place| wanted(&self.0[*place])).collect()
    }

    /// Makes pending again the rejected updates that another layer's change may have mended.
    pub(super) fn reopen(&mut self) {
        for layer in self.0.iter_mut().filter(|layer| layer.pending.is_none() && layer.is_worth_retrying) {
            layer.pending = layer.rejected.take();
        }
    }

    pub(super) fn applied(&self) -> Stack {
        Stack(self.0.iter().map(|layer| layer.subscription.applied().cloned()).collect())
    }

    /// What is applied, with the newest update of the `chosen` layers.
    pub(super) fn with_newest_of(&self, chosen: &[usize]) -> Stack {
        let mut stack = self.applied();
        chosen
            .iter()
            .for_each(|place| stack.set(*place, self[*place].newest().map(|it| Received::clone(it))));
        stack
    }

    /// Cancel-safe.
    pub(super) async fn next_news(&mut self) -> (usize, Result<News<Manifest>, Error>) {
        let (news, place, _) =
            select_all(self.0.iter_mut().map(|layer| layer.subscription.next_news().boxed())).await;
        (place, news)
    }
}

impl Layer {
    pub(super) fn newest(&self) -> Option<&Update<Manifest>> {
        self.pending.as_ref().or(self.rejected.as_ref())
    }

    /// Whether it has had a version.
    pub(super) fn is_known(&self) -> bool {
        self.subscription.applied().is_some() || self.newest().is_some()
    }

    pub(super) fn reject(&mut self, reason: &str, is_worth_retrying: bool) {
        let Some(update) = self.pending.take() else { return };
        self.span.in_scope(|| warn!(version = %update.version, ?reason, "rejected"));
        self.subscription.nack(&update, reason);
        (self.rejected, self.is_worth_retrying) = (Some(update), is_worth_retrying);
    }
}

impl std::ops::Index<usize> for Layers {
    type Output = Layer;

    fn index(&self, place: usize) -> &Layer {
        &self.0[place]
    }
}

impl std::ops::IndexMut<usize> for Layers {
    fn index_mut(&mut self, place: usize) -> &mut Layer {
        &mut self.0[place]
    }
}
