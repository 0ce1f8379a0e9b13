//! Counting the runs of `--reload` whose end the agent never saw, so that one which reboots the machine cannot loop.
//!
//! Each run raises a flag that names its version, and lowers it as it ends.

use std::io;

use deltafan_core::Version;

use crate::disk::StateDirectory;

const MOST_UNENDED: usize = 2;
const PREFIX: &str = "reloading.";

/// The flags that are up, each with its version.
pub(super) struct Reloads(Vec<(Version, String)>);

impl Reloads {
    pub(super) fn read(state: &StateDirectory) -> io::Result<Self> {
        let version_in = |flag: &str| flag.strip_prefix(PREFIX)?.split_once('.')?.0.parse().ok();
        Ok(Self(state.flags()?.into_iter().filter_map(|flag| Some((version_in(&flag)?, flag))).collect()))
    }

    /// The version that no more reloads are run for, if there is one.
    pub(super) fn given_up(&self) -> Option<Version> {
        self.0.first().filter(|_| self.0.len() >= MOST_UNENDED).map(|(version, _)| *version)
    }

    /// Raises a flag, and gives its name. Going back from an interrupted version counts against that one.
    pub(super) fn begin(&self, version: Version, state: &StateDirectory) -> io::Result<String> {
        let flag = format!("{PREFIX}{}.{}", self.0.first().map_or(version, |(own, _)| *own), self.0.len());
        state.raise_flag(&flag).map(|()| flag)
    }

    /// Forgets the runs for every version but `kept`.
    pub(super) fn clear(self, kept: Option<Version>, state: &StateDirectory) -> io::Result<()> {
        self.0
            .iter()
            .filter(|(version, _)| Some(*version) != kept)
            .try_for_each(|(_, flag)| state.lower_flag(flag))
    }
}
