//! Which versions the directory holds. They differ from the applied ones while files stay without an ack.

use deltafan_client::Version;

use super::actions::{DiskAction, Reply};
use super::stack::{LayerId, Stack};

/// Follows the mirror's actions on the disk.
#[derive(Default)]
pub(super) struct InPlace {
    /// What an undo would leave in the directory. `None` if that is not known, as after a restart between two acks.
    committed: Option<Stack>,
    /// What the directory was last compared with, which is what the next switch brings.
    compared: Stack,
    has_switched: bool,
}

impl InPlace {
    pub(super) fn version(&self, layer: LayerId) -> Option<Version> {
        self.stack().map(|stack| stack.version(layer))
    }

    pub(super) fn stack(&self) -> Option<&Stack> {
        self.committed.as_ref()
    }

    /// Frees the compared content, which would otherwise keep its large values on the disk while the agent is idle.
    pub(super) fn forget_comparison(&mut self) {
        self.compared = Stack::default();
    }

    pub(super) fn record(&mut self, action: &DiskAction, reply: &Reply) {
        match (action, reply) {
            (DiskAction::Compare(stack), Reply::Compared(comparison)) => {
                self.compared = stack.clone();
                if comparison.is_equal {
                    self.committed = Some(self.compared.clone());
                }
            }
            (DiskAction::Switch, Reply::Done) => self.has_switched = true,
            // A commit that has failed is repeated before anything else touches the directory.
            (DiskAction::Commit, _) if self.has_switched => {
                self.has_switched = false;
                self.committed = Some(self.compared.clone());
            }
            (DiskAction::Undo, _) => self.has_switched = false,
            _ => {}
        }
    }
}
