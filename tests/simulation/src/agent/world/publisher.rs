//! The versions of each layer, and what is wrong with their values.

use deltafan_agent::mirror::{LayerId, Stack};
use deltafan_client::{Change, Manifest, Received};
use deltafan_core::{RolledBack, Signature, VersionRange};

use super::World;
use super::script::Event;
use crate::agent::facts::{Fact, Files, LayerVersion};

pub(super) const MOST_LAYERS: usize = 3;
/// Each layer has two files of its own, and may have one that the layers above it can cover.
const NAMES: [[&str; 3]; MOST_LAYERS] = [["a1", "a2", "both"], ["b1", "b2", "both"], ["c1", "c2", "both"]];

/// What a value does to the service.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flaw {
    FailsCheck,
    FailsReload,
    RebootsOnReload,
    FailsHealth,
    /// The service is well for a few seconds after it has loaded the value.
    FailsHealthLater,
}

const FLAWS: [Flaw; 5] =
    [Flaw::FailsCheck, Flaw::FailsReload, Flaw::RebootsOnReload, Flaw::FailsHealth, Flaw::FailsHealthLater];

struct Published {
    files: Files,
    received: Received<Manifest>,
    /// All that was rolled back up to this version.
    rolled_back: RolledBack,
}

pub(super) struct Publisher {
    /// For each layer, its versions from 1 on.
    layers: Vec<Vec<Published>>,
    /// The flaw of each value. A value is its place here.
    flaws: Vec<Option<Flaw>>,
}

impl Publisher {
    pub(super) fn new(layers: usize) -> Self {
        Self { layers: (0..layers).map(|_| Vec::new()).collect(), flaws: Vec::new() }
    }

    /// 0 if nothing is published.
    pub(super) fn newest(&self, layer: usize) -> u32 {
        self.layers[layer].len() as u32
    }

    fn get(&self, layer: usize, version: u32) -> Option<&Published> {
        self.layers[layer].get(version.checked_sub(1)? as usize)
    }

    pub(super) fn received(&self, layer: usize, version: u32) -> Option<Received<Manifest>> {
        self.get(layer, version).map(|published| published.received.clone())
    }

    /// What the updates from the version `from` to the version `to` say was rolled back.
    pub(super) fn rolled_back(&self, layer: usize, from: u32, to: u32) -> RolledBack {
        let published = self.get(layer, to);
        published.map(|published| published.rolled_back.between(from.into(), to.into())).unwrap_or_default()
    }

    /// Version 0 has no files.
    pub(super) fn files(&self, layer: usize, version: u32) -> &Files {
        const NONE: &Files = &Files::new();
        self.get(layer, version).map_or(NONE, |published| &published.files)
    }

    pub(super) fn merged(&self, stack: &Stack) -> Files {
        let mut files = Files::new();
        for layer in 0..self.layers.len() {
            files.extend(self.files(layer, stack.version(LayerId(layer)).get() as u32));
        }
        files
    }

    pub(super) fn has_flaw(&self, files: &Files, flaw: Flaw) -> bool {
        files.values().any(|value| self.flaws[*value as usize] == Some(flaw))
    }

    /// The last version before `version` that has no flaw and was not rolled back. It stands in for the last that the fleet accepted.
    pub(super) fn fallback_for(&self, layer: usize, version: u32) -> Option<u32> {
        let is_flawless = |files: &Files| files.values().all(|value| self.flaws[*value as usize].is_none());
        let rolled_back = self.rolled_back(layer, 0, self.newest(layer));
        let mut standing = (1..version).rev().filter(|earlier| !rolled_back.contains((*earlier).into()));
        standing.find(|earlier| is_flawless(self.files(layer, *earlier)))
    }

    fn new_value(&mut self, flaw: Option<Flaw>) -> u32 {
        self.flaws.push(flaw);
        self.flaws.len() as u32 - 1
    }
}

impl World {
    /// Changes, adds or deletes some of a layer's files.
    pub(super) fn publish_change(&mut self, layer: usize) {
        let mut files = self.publisher.files(layer, self.publisher.newest(layer)).clone();
        for _ in 0..self.random.usize(1..=3) {
            let name = NAMES[layer][self.random.usize(..NAMES[layer].len())];
            if files.len() > 1 && self.random.u8(..6) == 0 {
                files.remove(name);
            } else {
                let flaw = self.random.choice(FLAWS).filter(|_| self.goes_wrong(self.rates.flaw / 2));
                files.insert(name, self.publisher.new_value(flaw));
            }
        }
        self.publish(layer, files, None);
    }

    /// Publishes the files of an earlier version again, most often those of the one before the newest.
    pub(super) fn publish_rollback(&mut self, layer: usize) {
        let steps = if self.random.bool() { 1 } else { self.random.u32(1..=3) };
        let restored = self.publisher.newest(layer).saturating_sub(steps);
        if restored > 0 {
            // An operator may also publish the old files by hand, which is no rollback.
            let restores = (self.random.u8(..5) > 0).then_some(restored);
            self.publish(layer, self.publisher.files(layer, restored).clone(), restores);
        }
    }

    pub(super) fn publish_flawless(&mut self, layer: usize) {
        let files = NAMES[layer].into_iter().map(|name| (name, self.publisher.new_value(None))).collect();
        self.publish(layer, files, None);
    }

    fn publish(&mut self, layer: usize, files: Files, restores: Option<u32>) {
        let version = self.publisher.newest(layer) + 1;
        let put = |(name, value): (&&str, &u32)| {
            Change::put(name.parse().expect("the name is a key"), value.to_string())
        };
        let received = Received {
            version: version.into(),
            content: Manifest::from_changes(files.iter().map(put)),
            // The client checks signatures, and the mirror never looks at them.
            sig: Signature::from_bytes([0; 64]),
            deleted: false,
        };
        let of = LayerVersion { layer, version };
        self.note(Fact::Published { of, files: files.clone(), restores });
        let mut rolled_back = self.publisher.rolled_back(layer, 0, version - 1);
        let undone = restores
            .map(|restored| VersionRange { first: (restored + 1).into(), last: (version - 1).into() });
        rolled_back.add(&undone.into_iter().collect());
        self.publisher.layers[layer].push(Published { files, received, rolled_back });
        let delay_ms = if self.is_stormy() { self.random.u64(..100) } else { 0 };
        self.after(delay_ms, Event::Hear { layer });
    }
}
