//! The rule for a version that was rolled back: it may stay in the directory, but once it has left it never returns.
//!
//! There are three ways by which old files could return, and one guard for each.
//!
//! | way | guard |
//! | --- | --- |
//! | A switch is undone, after a failure or a crash. | The switch is *final*. |
//! | The applied versions are restored, or are installed beside another layer's update. | Their layers are *undone*. |
//! | The watch goes back a step. | The step is *barred*. |

use super::context::Context;
use super::stack::{LayerId, Stack};

impl Context {
    /// The flag that makes a switch to `new` final, if it may replace files that were rolled back. The flag also names the
    /// local copies that were rolled back, since a start would restore them.
    pub(super) fn final_flag_for(&self, new: &Stack) -> Option<String> {
        let is_final = self.layers.ids().any(|id| self.may_replace_rolled_back(id, new));
        let saved = self.layers.ids().map(|id| (id, self.layers[id].saved));
        let undone = saved.filter(|&(id, saved)| {
            saved != new.version(id)
                && (self.layers[id].rolled_back.contains(saved) || self.flags.is_undone(id, saved))
        });
        is_final.then(|| self.flags.new_undone_flag(undone))
    }

    fn may_replace_rolled_back(&self, id: LayerId, new: &Stack) -> bool {
        let rolled_back = &self.layers[id].rolled_back;
        let applied = self.layers.applied().version(id);
        match self.in_place.version(id) {
            Some(version) => version != new.version(id) && rolled_back.contains(version),
            None if self.comparison.is_directory_empty => false,
            // The files may be those of the applied version, or of any later one.
            None => rolled_back.has_any_after(applied.previous()) || self.flags.is_undone(id, applied),
        }
    }

    /// Whether a switch to `new` would put in a version that was rolled back.
    pub(super) fn would_bring_back(&self, new: &Stack) -> bool {
        self.layers.ids().any(|id| {
            let version = new.version(id);
            self.in_place.version(id) != Some(version) && self.layers[id].rolled_back.contains(version)
        })
    }

    /// The layers whose applied versions were rolled back, and may have left the directory.
    pub(super) fn undone_layers(&self) -> Vec<LayerId> {
        let applied = self.layers.applied();
        let is_undone = |id: &LayerId| {
            let version = applied.version(*id);
            let may_have_left = self.in_place.version(*id) != Some(version);
            self.flags.is_undone(*id, version)
                || (may_have_left && self.layers[*id].rolled_back.contains(version))
        };
        self.layers.ids().filter(is_undone).collect()
    }

    /// Keeps the watch from going back from `present` to a version that was rolled back. Gives whether that is news.
    pub(super) fn bar_rolled_back_steps(&mut self, present: &Stack) -> bool {
        self.watch.bar_steps(|earlier| !self.layers.rolled_back_in(earlier, present).is_empty())
    }
}
