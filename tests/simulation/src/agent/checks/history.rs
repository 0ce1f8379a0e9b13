//! What was published under one seed, and which versions some files could have been made of.

use crate::agent::facts::{Entry, Fact, Files, LayerVersion, Setup};

const NO_FILES: &Files = &Files::new();

pub(super) struct History<'a> {
    pub(super) setup: Setup,
    /// For each layer, the files of each version. Version 0 has none.
    layers: Vec<Vec<&'a Files>>,
}

impl<'a> History<'a> {
    pub(super) fn of(journal: &'a [Entry]) -> Self {
        let Some(Fact::Began(setup)) = journal.first().map(|entry| &entry.fact) else {
            panic!("a journal begins with its setup");
        };
        let mut layers = vec![vec![NO_FILES]; setup.layers];
        for entry in journal {
            if let Fact::Published { of, files, .. } = &entry.fact {
                layers[of.layer].push(files);
            }
        }
        Self { setup: *setup, layers }
    }

    pub(super) fn files(&self, of: LayerVersion) -> &'a Files {
        self.layers[of.layer][of.version as usize]
    }

    /// Whether an earlier version of the layer has the same files.
    pub(super) fn repeats_an_earlier(&self, of: LayerVersion) -> bool {
        self.layers[of.layer][..of.version as usize].contains(&self.files(of))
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
