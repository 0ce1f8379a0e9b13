//! The versions of each layer, and what is wrong with their values.

use deltafan_agent::mirror::{LayerId, Stack};
use deltafan_client::{Change, Manifest, Received};
use deltafan_core::Signature;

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

    /// The last version before `version` that has no flaw, which stands in for the last that the fleet accepted.
    pub(super) fn fallback_for(&self, layer: usize, version: u32) -> Option<u32> {
        let is_flawless = |files: &Files| files.values().all(|value| self.flaws[*value as usize].is_none());
        (1..version).rev().find(|earlier| is_flawless(self.files(layer, *earlier)))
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
        self.publish(layer, files, Kind::Change);
    }

    /// Publishes the files of the version before the newest again.
    pub(super) fn publish_rollback(&mut self, layer: usize) {
        let newest = self.publisher.newest(layer);
        if newest > 1 {
            self.publish(layer, self.publisher.files(layer, newest - 1).clone(), Kind::Rollback);
        }
    }

    pub(super) fn publish_flawless(&mut self, layer: usize) {
        let files = NAMES[layer].into_iter().map(|name| (name, self.publisher.new_value(None))).collect();
        self.publish(layer, files, Kind::Change);
    }

    fn publish(&mut self, layer: usize, files: Files, kind: Kind) {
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
        self.note(Fact::Published { of, files: files.clone(), is_rollback: kind == Kind::Rollback });
        self.publisher.layers[layer].push(Published { files, received });
        let delay_ms = if self.is_stormy() { self.random.u64(..100) } else { 0 };
        self.after(delay_ms, Event::Hear { layer });
    }
}

#[derive(PartialEq, Eq)]
enum Kind {
    Change,
    Rollback,
}
