//! A *layer* is one of the channels of a directory, and a *stack* is one version of each layer.

use deltafan_client::{Manifest, Received, Version};
use deltafan_core::ValueHash;

/// A layer's place in its directory. The files of a higher layer win.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LayerId(pub usize);

impl LayerId {
    /// The `--channel`, over which the overlays lie.
    pub const BASE: Self = Self(0);
}

/// One version of each layer, lowest first. A layer may have none.
#[derive(Clone, Debug, Default)]
pub struct Stack(Vec<Option<Received<Manifest>>>);

impl FromIterator<Option<Received<Manifest>>> for Stack {
    fn from_iter<Layers: IntoIterator<Item = Option<Received<Manifest>>>>(layers: Layers) -> Self {
        Self(layers.into_iter().collect())
    }
}

impl Stack {
    pub(super) fn ids(&self) -> impl Iterator<Item = LayerId> + use<> {
        (0..self.0.len()).map(LayerId)
    }

    pub(super) fn get(&self, layer: LayerId) -> Option<&Received<Manifest>> {
        self.0.get(layer.0)?.as_ref()
    }

    pub(super) fn set(&mut self, layer: LayerId, received: Option<Received<Manifest>>) {
        self.0[layer.0] = received;
    }

    pub(super) fn has_base(&self) -> bool {
        self.get(LayerId::BASE).is_some()
    }

    /// The content of the layers that have any keys, lowest first.
    pub(crate) fn contents(&self) -> Vec<Manifest> {
        let contents = self.0.iter().flatten().map(|received| &received.content);
        contents.filter(|content| !content.is_empty()).cloned().collect()
    }

    /// The version of a layer, or 0 if it has none.
    pub fn version(&self, layer: LayerId) -> Version {
        self.get(layer).map_or(Version::ZERO, |received| received.version)
    }

    /// The [version](Self::version) of each layer.
    pub fn versions(&self) -> Vec<Version> {
        self.ids().map(|layer| self.version(layer)).collect()
    }

    /// The layers that have another version in `other`.
    pub(super) fn differing_from(&self, other: &Self) -> Vec<LayerId> {
        self.ids().filter(|layer| self.version(*layer) != other.version(*layer)).collect()
    }

    /// A number that changes when any layer gets a newer version.
    pub(super) fn version_sum(&self) -> Version {
        Version::sum(self.versions())
    }

    /// A hash that changes with the content of any layer.
    pub(crate) fn fingerprint(&self) -> ValueHash {
        let digests: String = self.contents().iter().map(|content| content.digest().to_string()).collect();
        ValueHash::of(digests)
    }
}
