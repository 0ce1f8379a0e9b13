//! The channels of one directory, each with what it has applied and what it offers.

use deltafan_client::{Client, Error, LocalCopy, Manifest, News, Received, Subscription, Update, Version};
use deltafan_core::ValueHash;
use futures_util::future::{FutureExt, select_all};
use tracing::{Span, info, info_span, warn};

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
    /// The rejected update is not to blame for the service being unwell, and is tried again once that is well.
    pub(super) awaits_health: bool,
    /// The ack of the applied version is to be repeated, once the service is well.
    pub(super) owes_ack: bool,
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

    /// One for each layer, or 0 where it has none.
    pub(super) fn versions(&self) -> Vec<Version> {
        self.0.iter().map(|layer| layer.as_ref().map_or(Version::ZERO, |it| it.version)).collect()
    }

    /// The places of the layers that have another version in `other`.
    pub(super) fn differing_from(&self, other: &Self) -> Vec<usize> {
        let version_in = |stack: &Self, place| stack.get(place).map(|it| it.version);
        (0..self.0.len()).filter(|place| version_in(self, *place) != version_in(other, *place)).collect()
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
    /// Each layer then asks for a recheck before it repeats its copy's ack.
    pub(super) fn resume(client: &Client, copies: Vec<LocalCopy<Manifest>>) -> Result<Self, Error> {
        let layers = copies.into_iter().enumerate().map(|(place, copy)| {
            let span = if place == 0 { Span::none() } else { info_span!("overlay", name = %copy.channel()) };
            Ok(Layer {
                subscription: client.resume_with_rechecks(copy)?,
                span,
                pending: None,
                rejected: None,
                is_worth_retrying: false,
                awaits_health: false,
                owes_ack: false,
            })
        });
        layers.collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Layer> {
        self.0.iter()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Layer> {
        self.0.iter_mut()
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
        self.awaits_health = false;
    }

    /// Forgets the newest update if a later one has withdrawn it, and gives whether it did.
    pub(super) fn skip_if_withdrawn(&mut self) -> bool {
        let Some(update) = self.pending.as_ref().or(self.rejected.as_ref()) else { return false };
        if !self.subscription.skip_if_withdrawn(update) {
            return false;
        }
        self.span
            .in_scope(|| info!(version = %update.version, "skipped, since a newer version has replaced it"));
        self.forget_update();
        true
    }

    pub(super) fn forget_update(&mut self) {
        self.pending = None;
        self.rejected = None;
        self.awaits_health = false;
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
