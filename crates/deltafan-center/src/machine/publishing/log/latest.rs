//! What a write starts from, and the checks that every write makes of it.

use deltafan_api::{ChannelKind, ErrorCode, Refusal};
use deltafan_core::{ChannelName, Version};

use super::committed::{Committed, no_such_channel};
use super::expiries::Expiries;
use super::safeguards::Safeguards;
use super::state::State;
use crate::machine::running::settings::Settings;
use crate::machine::running::time::WallMs;

/// A channel as the next write finds it.
pub(crate) struct Latest<'a> {
    pub(crate) channel: &'a ChannelName,
    /// The state after all that is staged.
    pub(crate) state: &'a State,
    /// This and `expiries` lack what is staged, so a write that reads them waits for the commits before it.
    pub(crate) committed: &'a Committed,
    pub(super) expiries: &'a Expiries,
    /// The highest version seen from another history.
    pub(super) foreign: Option<Version>,
    /// The safeguards that relays have given back, while the record may still have to take them.
    pub(crate) returned: Option<&'a Safeguards>,
    /// The safeguards that came with another history.
    pub(super) lost: Option<&'a Safeguards>,
    pub(crate) settings: &'a Settings,
    pub(crate) now: WallMs,
}

impl Latest<'_> {
    pub(super) fn check_exists(&self) -> Result<(), Refusal> {
        if self.state.exists() { Ok(()) } else { Err(no_such_channel(self.channel)) }
    }

    /// Refuses a new version if the channel has diverged, is in a rollout, or is not of this `kind`.
    pub(super) fn check_writable(&self, kind: Option<ChannelKind>) -> Result<(), Refusal> {
        let name = self.channel;
        let record = &self.state.record;
        if let Some(version) = self.foreign {
            let message = format!(
                "the fleet holds a version {version} of {name} that the center's history lacks, as after a restore; \
                 run `deltafan recover {name}` with `--keep fleet` or `--keep center`"
            );
            return Err(Refusal::new(ErrorCode::Diverged, message));
        }
        if let Some(rollout) = record.live_rollout() {
            let message = format!(
                "version {} of {name} is still rolling out; wait for it, or run `deltafan rollout abort {name}`",
                rollout.version()
            );
            return Err(Refusal::new(ErrorCode::RolloutInProgress, message));
        }
        match (record.kind, kind) {
            (Some(ChannelKind::Messages), Some(ChannelKind::State)) => Err(self.takes_only_messages()),
            (Some(ChannelKind::State), Some(ChannelKind::Messages)) => {
                let message =
                    format!("{name} holds keys and takes no messages; send them to another channel");
                Err(Refusal::new(ErrorCode::WrongKind, message))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn takes_only_messages(&self) -> Refusal {
        let message =
            format!("{} is a message channel: it takes no other write, rollback or rollout", self.channel);
        Refusal::new(ErrorCode::WrongKind, message)
    }

    pub(super) fn check_version(&self, if_version: Option<Version>) -> Result<(), Refusal> {
        let newest = self.state.version();
        match if_version {
            // Zero asks for a new channel. A deleted one counts as new, although its numbering goes on.
            Some(wanted) if wanted != newest && !(wanted.is_zero() && self.state.record.is_deleted()) => {
                let message =
                    format!("if_version is {wanted}, but the newest version of {} is {newest}", self.channel);
                Err(Refusal::new(ErrorCode::VersionConflict, message))
            }
            _ => Ok(()),
        }
    }

    /// The highest foreign version, if the channel has diverged.
    pub(crate) fn check_diverged(&self) -> Result<Version, Refusal> {
        let message = || format!("{} has not diverged, so there is nothing to recover", self.channel);
        self.foreign.ok_or_else(|| Refusal::new(ErrorCode::Conflict, message()))
    }
}
