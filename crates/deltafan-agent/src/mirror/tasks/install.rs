//! One try at putting some layers' offers into service.
//!
//! The steps are: compare, check, stage, raise the unsettled flag, switch, reload, wait for health, save the watch and
//! the local copies, ack, commit, and lower the flag. Wherever the agent dies, its next start undoes the switch, makes
//! the directory equal to the local copies, and reloads if the flag is raised. Until the switch, a newer version that
//! withdraws an offer ends the try.
//!
//! The switch is final if the files that it replaces were rolled back. The new files then stay, whatever fails later.
//!
//! If the service already has the offers' files, only its health is asked before the ack.

use deltafan_client::Occasion;

use super::health::AwaitHealth;
use super::reload::Reload;
use super::restore::Repair;
use super::switch::Switch;
use super::{Next, Task};
use crate::mirror::actions::{Action, ChannelAction, Command, DiskAction, Failure, FailureKind};
use crate::mirror::context::Context;
use crate::mirror::interrupted_reloads::{self, StackName};
use crate::mirror::stack::{LayerId, Stack};
use crate::mirror::watch::Effect;
use crate::mirror::way_back::{self, Replaced};

pub(super) struct Install {
    phase: Phase,
    /// The layers whose offers are tried.
    chosen: Vec<LayerId>,
    /// What was applied when the try began.
    before: Stack,
    /// What will be applied if the try succeeds.
    stack: Stack,
    /// An operator has asked for this try, so the service is reloaded even if it has the files.
    is_retry: bool,
    /// The directory holds nothing that the service has ever accepted.
    is_first: bool,
    /// The files stay even if the service refuses them. Either the switch was final, or a service that has yet to start may
    /// need them for that.
    keeps_refused_files: bool,
    /// The flag that makes the switch final, if it is to be.
    final_flag: Option<String>,
    /// What the watch is to go back to, if the new stack is to be watched.
    replaced: Option<Replaced>,
}

enum Phase {
    Begin,
    Compared,
    // The service already has the files.
    VerifiedUnchanged,
    AskedHealthUnchanged,
    AckedUnchanged,
    // The files are new to the service.
    Checked,
    Switched,
    Reloaded,
    AskedHealth,
    Acked,
    Repaired(Failure),
}

impl Task for Install {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        match (&self.phase, result) {
            (Phase::Begin, _) => Ok(self.compare(context)),
            (Phase::Compared, Ok(())) if self.is_loaded_and_waits_for_health(context) => {
                self.phase = Phase::AskedHealth;
                Ok(Next::call(AwaitHealth::of_present_files(self.stack.clone())))
            }
            (Phase::Compared, Ok(())) if self.may_be_in_service(context) => {
                Ok(self.verify_unchanged(context))
            }
            (Phase::Compared, Ok(())) | (Phase::VerifiedUnchanged, Err(_)) => self.check(context),

            (Phase::VerifiedUnchanged, Ok(())) => Ok(self.ask_health_unchanged()),
            (Phase::AskedHealthUnchanged, Ok(())) => Ok(self.ack(context, Effect::Nothing)),
            (Phase::AckedUnchanged, Ok(())) => {
                context.watch.note_ack(self.replaced.take(), context.now);
                Ok(Next::Done)
            }

            (Phase::Checked, Ok(())) => Ok(self.switch(context)),
            (Phase::Switched, Ok(())) => Ok(self.reload(context)),
            (Phase::Reloaded, Ok(())) => {
                self.phase = Phase::AskedHealth;
                Ok(Next::call(AwaitHealth::after_reload(self.stack.clone())))
            }
            (Phase::AskedHealth, Ok(())) => Ok(self.ack(context, Effect::Reloaded)),
            (Phase::Acked, Ok(())) => {
                context.watch.note_ack(self.replaced.take(), context.now);
                context.actions.attempt([DiskAction::Commit]);
                context.actions.attempt(context.flags.settle());
                Ok(Next::Done)
            }

            // Nothing has been staged, so there is nothing to clean up.
            (
                Phase::Compared | Phase::Checked | Phase::AskedHealthUnchanged | Phase::AckedUnchanged,
                Err(failure),
            ) => Err(failure),
            (Phase::Switched, Err(failure)) if failure.kind == FailureKind::Withdrawn => {
                context.actions.attempt([DiskAction::Commit]);
                Err(failure)
            }
            // The service may only be slow to recover from the version that was rolled back.
            (Phase::AskedHealth, Err(failure)) if self.has_left_rolled_back_files(context) => {
                context.actions.attempt([DiskAction::Commit]);
                context.actions.attempt(context.flags.settle());
                Err(Failure { kind: FailureKind::Unwell, ..failure })
            }
            // The nack says what is in use, and the next try may find room on the disk.
            (Phase::Acked, Err(failure)) if self.has_no_way_back(context) => {
                context.actions.attempt([DiskAction::Commit]);
                self.watch_acked_layers(context);
                let reason = format!("the files are in use, but the ack cannot be saved: {}", failure.reason);
                Err(Failure { reason, ..failure })
            }
            (Phase::Switched | Phase::Reloaded | Phase::AskedHealth | Phase::Acked, Err(failure)) => {
                self.undo(context, failure)
            }
            (Phase::Repaired(failure), _) => Err(failure.clone()),
        }
    }
}

impl Install {
    pub(super) fn new(context: &Context, choice: &[LayerId]) -> Self {
        let before = context.layers.applied();
        // Another layer's offer must not bring back a version that was rolled back, so the rollback comes along.
        let mut chosen = context.undone_layers();
        chosen.extend(choice);
        chosen.sort_unstable();
        chosen.dedup();
        Self {
            phase: Phase::Begin,
            stack: context.layers.with_offers_of(&chosen),
            is_retry: chosen.iter().any(|id| context.layers[*id].is_retried_by_operator()),
            chosen,
            before,
            is_first: false,
            keeps_refused_files: false,
            final_flag: None,
            replaced: None,
        }
    }

    fn compare(&mut self, context: &mut Context) -> Next {
        self.stop_if_withdrawn(context);
        context.finish_switch();
        context.actions.require([DiskAction::Compare(self.stack.clone())]);
        self.phase = Phase::Compared;
        Next::Continue
    }

    /// A fallback is older than the newest version on purpose, so nothing withdraws it.
    fn stop_if_withdrawn(&self, context: &mut Context) {
        for id in &self.chosen {
            if context.layers[*id].newest_offer().is_some_and(|offer| offer.occasion != Occasion::Fallback) {
                context.actions.require([Action::Channel(*id, ChannelAction::SkipIfWithdrawn)]);
            }
        }
    }

    /// Whether the directory holds the new files already, and the service has loaded what was applied.
    fn may_be_in_service(&self, context: &Context) -> bool {
        context.comparison.is_equal
            && !self.is_retry
            && !context.flags.is_unsettled()
            && context.flags.is_held(&self.before)
    }

    /// Whether an earlier try has left these files in place of rolled-back ones, and has reloaded them. Another reload might
    /// make the service unwell for a while again, and so for ever.
    fn is_loaded_and_waits_for_health(&self, context: &Context) -> bool {
        let is_loaded = context.reloaded == Some(self.stack.versions()) && !context.flags.is_unsettled();
        is_loaded && !self.is_retry && context.comparison.is_equal && !context.undone_layers().is_empty()
    }

    /// Other content can give the same files, if a higher layer covers the change. But someone may also have put the new
    /// files there by hand, and then the service has not loaded them.
    fn verify_unchanged(&mut self, context: &mut Context) -> Next {
        if self.before.fingerprint() != self.stack.fingerprint() {
            context.actions.require([DiskAction::Verify(self.before.clone())]);
        }
        self.phase = Phase::VerifiedUnchanged;
        Next::Continue
    }

    fn ask_health_unchanged(&mut self) -> Next {
        self.phase = Phase::AskedHealthUnchanged;
        if self.chosen.is_empty() {
            // No ack will be sent.
            return Next::Continue;
        }
        Next::call(AwaitHealth::of_present_files(self.stack.clone()))
    }

    fn check(&mut self, context: &mut Context) -> Result<Next, Failure> {
        let name = StackName::of(&self.stack);
        if self.is_retry {
            context.actions.require(interrupted_reloads::forget_all(&context.flags));
        } else if name.is_given_up(&context.flags) {
            let reason =
                "unknown: --reload was begun twice and its end never seen, as if it had rebooted the machine";
            return Err(Failure::new(FailureKind::Other, reason));
        }
        context.last_tried = Some(name);
        if context.settings.has_check {
            context.actions.require([Action::Run(Command::Check, self.stack.clone())]);
        }
        self.phase = Phase::Checked;
        Ok(Next::Continue)
    }

    fn switch(&mut self, context: &mut Context) -> Next {
        self.is_first = !self.before.has_base()
            && (context.comparison.is_directory_empty || context.flags.is_unsettled_by_first_files());
        let unsettle =
            if self.is_first { context.flags.unsettle_by_first_files() } else { context.flags.unsettle() };
        self.final_flag = context.final_flag_for(&self.stack);
        context.actions.require([DiskAction::Stage { final_flag: self.final_flag.clone() }]);
        // The check and the staging may have taken long, and this is the last moment at which the service has seen nothing.
        self.stop_if_withdrawn(context);
        if self.final_flag.is_some() {
            context.bar_rolled_back_steps(&self.stack);
            context.actions.require(way_back::save(&context.watch.way_back(), &self.before));
        }
        context.actions.require([unsettle]);
        self.phase = Phase::Switched;
        Next::call(Switch::new(self.stack.clone(), self.final_flag.clone()))
    }

    fn reload(&mut self, context: &mut Context) -> Next {
        // Only the best choice that passes `--check` leaves its files.
        if self.is_first && !context.has_left_first_files {
            self.keeps_refused_files = true;
            context.has_left_first_files = true;
            context.has_content = true;
        }
        self.keeps_refused_files |= self.final_flag.is_some();
        self.phase = Phase::Reloaded;
        Next::call(Reload::new(self.stack.clone()))
    }

    fn ack(&mut self, context: &mut Context, effect: Effect) -> Next {
        if effect == Effect::Reloaded {
            context.actions.attempt(interrupted_reloads::forget_all(&context.flags));
        }
        // Once one layer is acked, its files must stay, whatever becomes of the next layer's ack. And a final switch
        // could be undone again once its flag is lowered.
        if effect == Effect::Reloaded && (self.chosen.len() > 1 || self.final_flag.is_some()) {
            context.actions.require([DiskAction::Commit]);
        }
        context.bar_rolled_back_steps(&self.stack);
        if context.watch.will_watch(&self.before, &self.stack, effect) {
            self.replaced = Some(Replaced {
                stack: self.before.clone(),
                can_return: context.flags.is_held(&self.before),
                is_rolled_back: !context.layers.rolled_back_in(&self.before, &self.stack).is_empty(),
            });
            let mut way_back = context.watch.way_back();
            way_back.extend(self.replaced.clone());
            context.actions.require(way_back::save(&way_back, &self.stack));
        }
        context.actions.require(context.flags.hold(&self.stack));
        context.has_content = true;
        for id in &self.chosen {
            let ack = self.stack.get(*id).cloned().map(ChannelAction::Ack);
            context.actions.require(ack.map(|ack| Action::Channel(*id, ack)));
        }
        context.actions.attempt(context.flags.forget_undone(&self.stack));
        self.phase = match effect {
            Effect::Reloaded => Phase::Acked,
            Effect::Nothing => Phase::AckedUnchanged,
        };
        Next::Continue
    }

    /// Whether the directory has the new files in place of rolled-back ones, since this try or an earlier one.
    fn has_left_rolled_back_files(&self, context: &Context) -> bool {
        !context.undone_layers().is_empty() && (self.final_flag.is_some() || context.comparison.is_equal)
    }

    /// Whether the files must stay though their ack has failed. The acks of several layers are saved one by one, and what
    /// those that were saved make together with the rest has passed no check.
    fn has_no_way_back(&self, context: &Context) -> bool {
        let is_between_acks = self.chosen.len() > 1 && !context.holds_applied();
        is_between_acks || self.has_left_rolled_back_files(context)
    }

    /// If only some of the layers could be acked, those must be watched all the same.
    fn watch_acked_layers(&mut self, context: &mut Context) {
        if !self.before.differing_from(&context.layers.applied()).is_empty() {
            context.watch.note_ack(self.replaced.take(), context.now);
            context.save_watch();
        }
    }

    fn undo(&mut self, context: &mut Context, failure: Failure) -> Result<Next, Failure> {
        // The old files may have been rolled back while the new ones were being tried.
        let has_switched = !matches!(self.phase, Phase::Switched);
        if let Some(flag) =
            context.final_flag_for(&self.stack).filter(|_| has_switched && !self.keeps_refused_files)
        {
            self.keeps_refused_files = true;
            context.actions.attempt([DiskAction::RaiseFlag(flag)]);
        }
        context.actions.attempt([if self.keeps_refused_files {
            DiskAction::Commit
        } else {
            DiskAction::Undo
        }]);
        self.watch_acked_layers(context);
        if self.is_first {
            // There is no good content for the service to load again.
            return Err(failure);
        }
        self.phase = Phase::Repaired(failure);
        Ok(Next::call(Repair::default()))
    }
}
