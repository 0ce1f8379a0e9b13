//! Replying to an audit, and repairing the drift that it finds.

use deltafan_client::Digest;
use tracing::warn;

use super::restore::Repair;
use super::{Next, Task};
use crate::mirror::actions::{Action, ChannelAction, DiskAction, Failure};
use crate::mirror::context::Context;
use crate::mirror::stack::LayerId;

/// The digest that is reported for a directory that differs. Its real digest might by chance be that of one layer.
const DRIFTED: Digest = Digest::from_bytes([0xff; 32]);

pub(in crate::mirror) struct Audit {
    phase: Phase,
    layer: LayerId,
}

enum Phase {
    Begin,
    Verified,
    Repaired,
}

impl Audit {
    pub(in crate::mirror) fn new(layer: LayerId) -> Self {
        Self { phase: Phase::Begin, layer }
    }

    fn report(&self, context: &mut Context, digest: Digest) {
        context.actions.attempt([Action::Channel(self.layer, ChannelAction::Report(digest))]);
    }
}

impl Task for Audit {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        let applied = context.layers.applied();
        match (&self.phase, result) {
            (Phase::Begin, _) => {
                // Without a base, the directory may hold files that wait for the service to start. They are not drift.
                if applied.has_base() {
                    context.actions.require([DiskAction::VerifyEveryByte(applied)]);
                }
                self.phase = Phase::Verified;
                Ok(Next::Continue)
            }
            (Phase::Verified, Ok(())) => {
                self.report(
                    context,
                    applied.get(self.layer).map_or(Digest::EMPTY, |own| own.content.digest()),
                );
                Ok(Next::Done)
            }
            (Phase::Verified, Err(failure)) => {
                self.report(context, DRIFTED);
                warn!(first = ?failure.reason, "the audit found drift; repairing");
                // A snapshot follows the report, but it cannot be relied on: it may be of a version that this edge rejects.
                self.phase = Phase::Repaired;
                Ok(Next::call(Repair::default()))
            }
            (Phase::Repaired, _) => Ok(Next::Done),
        }
    }
}
