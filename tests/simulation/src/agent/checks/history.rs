//! What was published under one seed, and which versions some files could have been made of.

use std::collections::BTreeSet;

use crate::agent::facts::{Entry, Fact, Files, LayerVersion, Setup};

const NO_FILES: &Files = &Files::new();

pub(super) struct History<'a> {
    pub(super) setup: Setup,
    /// For each layer, the files of each version. Version 0 has none.
    layers: Vec<Vec<&'a Files>>,
    /// Each rollback, with the version that it restores.
    rollbacks: Vec<(LayerVersion, u32)>,
}

pub(super) struct Values {
    /// Some version that is not rolled back has each of these.
    pub(super) standing: BTreeSet<u32>,
    /// Only rolled-back versions have these.
    pub(super) rolled_back: BTreeSet<u32>,
}

impl<'a> History<'a> {
    pub(super) fn of(journal: &'a [Entry]) -> Self {
        let Some(Fact::Began(setup)) = journal.first().map(|entry| &entry.fact) else {
            panic!("a journal begins with its setup");
        };
        let mut layers = vec![vec![NO_FILES]; setup.layers];
        let mut rollbacks = Vec::new();
        for entry in journal {
            if let Fact::Published { of, files, restores } = &entry.fact {
                layers[of.layer].push(files);
                rollbacks.extend(restores.map(|restored| (*of, restored)));
            }
        }
        Self { setup: *setup, layers, rollbacks }
    }

    pub(super) fn files(&self, of: LayerVersion) -> &'a Files {
        self.layers[of.layer][of.version as usize]
    }

    /// Whether a rollback up to `newest` has undone this version of the same layer.
    pub(super) fn is_rolled_back(&self, version: u32, newest: LayerVersion) -> bool {
        self.rollbacks.iter().any(|(by, restored)| {
            by.layer == newest.layer
                && by.version <= newest.version
                && (restored + 1..by.version).contains(&version)
        })
    }

    /// The values of the layer's versions up to `newest`.
    pub(super) fn values_up_to(&self, newest: LayerVersion) -> Values {
        let mut undone = BTreeSet::new();
        let mut standing = BTreeSet::new();
        for version in 1..=newest.version {
            let values = if self.is_rolled_back(version, newest) { &mut undone } else { &mut standing };
            values.extend(self.files(LayerVersion { version, ..newest }).values().copied());
        }
        Values { rolled_back: &undone - &standing, standing }
    }

    /// The layer that has published this value.
    pub(super) fn layer_of(&self, name: &str, value: u32) -> Option<usize> {
        self.layers.iter().position(|versions| versions.iter().any(|files| files.get(name) == Some(&value)))
    }

    /// Whether `files` are one version of each layer, laid over each other. If `required` is given, it must be one of them.
    pub(super) fn is_whole(&self, files: &Files, required: Option<LayerVersion>) -> bool {
        self.can_complete(files, &Files::new(), self.layers.len(), required)
    }

    /// Whether some versions of the lowest `layers_left` layers give `files`, under what the higher layers have `given`.
    fn can_complete(
        &self,
        files: &Files,
        given: &Files,
        layers_left: usize,
        required: Option<LayerVersion>,
    ) -> bool {
        let Some(layer) = layers_left.checked_sub(1) else { return given == files };
        let only_version =
            required.filter(|required| required.layer == layer).map(|required| required.version);
        for (version, own) in (0..).zip(&self.layers[layer]) {
            let fits =
                own.iter().all(|(name, value)| given.contains_key(name) || files.get(name) == Some(value));
            if fits && only_version.is_none_or(|only| only == version) {
                let mut merged = (*own).clone();
                merged.extend(given);
                if self.can_complete(files, &merged, layer, required) {
                    return true;
                }
            }
        }
        false
    }
}
