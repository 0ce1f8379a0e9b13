//! Counts the runs of `--reload` whose end the agent never saw, so that one which reboots the machine cannot do so for ever.
//!
//! Each run raises the flag `reloading.STACK.NUMBER` and lowers it when it ends, so the flags that are left are the count.
//! Each stack has its own count, because after every reboot the layers' offers may come in another order, and so make up
//! another stack.

use super::actions::DiskAction;
use super::flags::Flags;
use super::stack::Stack;

const PREFIX: &str = "reloading.";
const MOST_INTERRUPTIONS: usize = 2;

/// Stands for a stack in the name of a flag. It is the sum of the versions, and with overlays also each of them.
#[derive(Clone)]
pub(super) struct StackName(String);

impl StackName {
    pub(super) fn of(stack: &Stack) -> Self {
        let versions: Vec<_> = stack.versions().iter().map(ToString::to_string).collect();
        let sum = stack.version_sum();
        Self(if versions.len() == 1 { sum.to_string() } else { format!("{sum}.{}", versions.join("+")) })
    }

    /// The stack whose reload was interrupted most often, if any was.
    pub(super) fn most_interrupted(flags: &Flags) -> Option<Self> {
        interrupted(flags).map(|name| Self(name.into())).max_by_key(|name| name.interruptions(flags))
    }

    /// The stack's versions, for a message.
    pub(super) fn versions(&self) -> &str {
        self.0.split_once('.').map_or(&self.0, |(_sum, versions)| versions)
    }

    fn interruptions(&self, flags: &Flags) -> usize {
        interrupted(flags).filter(|name| *name == self.0).count()
    }

    /// Whether no more reloads are run for this stack.
    pub(super) fn is_given_up(&self, flags: &Flags) -> bool {
        self.next_flag(flags).is_none()
    }

    /// The flag for the next run of `--reload` that counts against this stack, or `None` if it is given up.
    pub(super) fn next_flag(&self, flags: &Flags) -> Option<String> {
        // A crash while the flags were being lowered may have left any of the numbers.
        let mut all = (0..MOST_INTERRUPTIONS).map(|number| format!("{PREFIX}{}.{number}", self.0));
        all.find(|flag| !flags.is_raised(flag))
    }
}

/// Lets every stack start afresh.
pub(super) fn forget_all(flags: &Flags) -> Vec<DiskAction> {
    flags.suffixes_of(PREFIX).map(|suffix| DiskAction::LowerFlag(format!("{PREFIX}{suffix}"))).collect()
}

/// The name of the stack of each run that was interrupted.
fn interrupted(flags: &Flags) -> impl Iterator<Item = &str> {
    flags.suffixes_of(PREFIX).filter_map(|suffix| suffix.rsplit_once('.')).map(|(stack, _number)| stack)
}
