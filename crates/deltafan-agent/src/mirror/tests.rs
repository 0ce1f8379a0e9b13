//! The mirror's decisions, seen as the actions that it asks for.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use deltafan_client::{Change, Manifest, Occasion, Received};
use deltafan_core::{Signature, ValueHash, VersionRange};

use super::*;

const BASE: LayerId = LayerId::BASE;
const OVERLAY: LayerId = LayerId(1);

/// A version with one key.
fn version(number: u32, value: &'static str) -> Received<Manifest> {
    Received {
        version: number.into(),
        content: Manifest::from_changes([Change::put("key".parse().unwrap(), value)]),
        sig: Signature::from_bytes([0; 64]),
        deleted: false,
    }
}

/// The versions of a stack, such as `2+1` for version 2 of the base under version 1 of an overlay.
fn spell(stack: &Stack) -> String {
    stack.versions().iter().map(ToString::to_string).collect::<Vec<_>>().join("+")
}

/// An action in a few words. Answers name their layer only if it is an overlay.
fn describe(action: &Action) -> String {
    match action {
        Action::Disk(DiskAction::Compare(stack)) => format!("compare {}", spell(stack)),
        Action::Disk(DiskAction::RaiseFlag(flag)) => format!("raise {flag}"),
        Action::Disk(DiskAction::LowerFlag(flag)) => format!("lower {flag}"),
        Action::Disk(other) => variant_name(other),
        Action::Run(command, stack) => format!("{} {}", variant_name(command), spell(stack)),
        Action::Channel(layer, action) => {
            let words = match action {
                ChannelAction::Ack(received) => format!("ack {}", received.version),
                ChannelAction::Nack { received, .. } => format!("nack {}", received.version),
                ChannelAction::Report(digest) => format!("report {digest}"),
                other => variant_name(other),
            };
            if *layer == BASE { words } else { format!("{words} of the overlay") }
        }
        other => variant_name(other),
    }
}

/// `SaveWatch(..)` becomes `save watch`.
fn variant_name(value: &impl std::fmt::Debug) -> String {
    let mut name = String::new();
    for letter in format!("{value:?}").chars().take_while(char::is_ascii_alphabetic) {
        if letter.is_ascii_uppercase() && !name.is_empty() {
            name.push(' ');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}

/// A mirror with `--check`, `--reload` and `--health`, and just enough of a disk to reply to it.
struct Bench {
    mirror: Mirror,
    now: Instant,
    settings: Settings,
    stored: Stored,
    /// The fingerprint of the stack that the directory holds.
    directory: ValueHash,
    compared: ValueHash,
    before_switch: Option<ValueHash>,
    final_flag: Option<String>,
    flags: BTreeSet<String>,
    /// The actions that fail, by how their descriptions begin.
    failing: Vec<(&'static str, FailureKind)>,
    /// The agent dies in the first action whose description begins like this.
    dies_in: Option<&'static str>,
    /// Every action since the last input.
    log: Vec<String>,
    /// The reason of the last nack.
    last_reason: String,
}

impl Bench {
    /// An agent that has applied nothing.
    fn new(layers: usize) -> Self {
        let health = HealthSettings {
            interval: Duration::from_secs(1),
            most_failures: 2,
            watch_for: Duration::from_secs(30),
        };
        let settings = Settings {
            channels: (0..layers).map(|layer| format!("layer-{layer}").parse().unwrap()).collect(),
            has_overlays: layers > 1,
            has_check: true,
            has_reload: true,
            health: Some(health),
            keeps_files_of_deleted_channels: true,
            is_once: false,
        };
        let stored = Stored {
            applied: (0..layers).map(|_| None).collect(),
            earlier: vec![Vec::new(); layers],
            watch: Vec::new(),
            has_rebooted: false,
            flags: Vec::new(),
            has_ever_acked: false,
        };
        let now = Instant::now();
        let empty = stored.applied.fingerprint();
        let mut bench = Self {
            mirror: Mirror::new(settings.clone(), stored.clone(), now),
            now,
            settings,
            stored,
            directory: empty,
            compared: empty,
            before_switch: None,
            final_flag: None,
            flags: BTreeSet::new(),
            failing: Vec::new(),
            dies_in: None,
            log: Vec::new(),
            last_reason: String::new(),
        };
        bench.give([]);
        bench
    }

    /// An agent whose layers are all at version 1, which has passed its watch.
    fn at_rest(layers: usize) -> Self {
        let mut bench = Self::new(layers);
        bench.give((0..layers).map(|layer| update(LayerId(layer), version(1, "good"))));
        bench.wait(60);
        bench
    }

    fn offer(&mut self, layer: LayerId, number: u32, value: &'static str) {
        self.give([update(layer, version(number, value))]);
    }

    fn offer_rollback(&mut self, layer: LayerId, number: u32, value: &'static str) {
        self.hear_of_rollback(layer, number);
        self.offer(layer, number, value);
    }

    /// The rollback has this number, and undoes all versions between it and version 1.
    fn hear_of_rollback(&mut self, layer: LayerId, number: u32) {
        let undone = VersionRange { first: 2.into(), last: (number - 1).into() };
        self.mirror.take_rolled_back(layer, [undone].into_iter().collect());
    }

    fn give(&mut self, inputs: impl IntoIterator<Item = Input>) {
        self.log.clear();
        for input in inputs {
            self.mirror.take_input(input, self.now);
        }
        self.run();
    }

    fn wait(&mut self, seconds: u64) {
        self.log.clear();
        let until = self.now + Duration::from_secs(seconds);
        while let Some(deadline) = self.mirror.deadline().filter(|deadline| *deadline <= until) {
            self.now = self.now.max(deadline);
            self.mirror.take_input(Input::Deadline, self.now);
            self.run();
        }
        self.now = self.now.max(until);
    }

    fn restart(&mut self) {
        let is_final = self.final_flag.as_ref().is_some_and(|flag| self.flags.contains(flag));
        self.directory = self.before_switch.take().filter(|_| !is_final).unwrap_or(self.directory);
        self.stored.flags = self.flags.iter().cloned().collect();
        self.mirror = Mirror::new(self.settings.clone(), self.stored.clone(), self.now);
        self.give([]);
    }

    fn run(&mut self) {
        while let Some(action) = self.mirror.next_action(self.now) {
            let description = describe(&action);
            self.log.push(description.clone());
            if self.dies_in.take_if(|start| description.starts_with(*start)).is_some() {
                return;
            }
            let reply = match self.failing.iter().find(|(start, _)| description.starts_with(start)) {
                Some((_, kind)) => Reply::Failed(Failure::new(*kind, description)),
                None => self.perform(action),
            };
            self.mirror.take_reply(reply);
        }
    }

    fn perform(&mut self, action: Action) -> Reply {
        match action {
            Action::Disk(DiskAction::Compare(stack)) => {
                self.compared = stack.fingerprint();
                let is_directory_empty = self.directory == Stack::default().fingerprint();
                return Reply::Compared(Comparison {
                    is_equal: self.directory == self.compared,
                    is_directory_empty,
                });
            }
            Action::Disk(DiskAction::Switch) => {
                self.before_switch = Some(std::mem::replace(&mut self.directory, self.compared));
            }
            Action::Disk(DiskAction::Commit) => self.before_switch = None,
            Action::Disk(DiskAction::Undo) => {
                self.directory = self.before_switch.take().unwrap_or(self.directory)
            }
            Action::Disk(DiskAction::Stage { final_flag }) => self.final_flag = final_flag,
            Action::Disk(DiskAction::RaiseFlag(flag)) => _ = self.flags.insert(flag),
            Action::Disk(DiskAction::LowerFlag(flag)) => _ = self.flags.remove(&flag),
            Action::Disk(DiskAction::SaveWatch(steps)) => self.stored.watch = steps,
            Action::Channel(layer, ChannelAction::KeepEarlier(versions)) => {
                self.stored.earlier[layer.0] = versions
            }
            Action::Channel(layer, ChannelAction::TakeBack { restored, .. }) => {
                self.stored.applied.set(layer, restored)
            }
            Action::Channel(layer, ChannelAction::Ack(received)) => {
                self.stored.applied.set(layer, Some(received));
                self.stored.has_ever_acked = true;
            }
            Action::Channel(_, ChannelAction::Nack { reason, .. }) => self.last_reason = reason,
            Action::SleepUntil(at) => self.now = at,
            Action::Exit(reason) => panic!("the agent exits: {reason}"),
            _ => {}
        }
        Reply::Done
    }

    fn fail(&mut self, start: &'static str, kind: FailureKind) {
        self.failing.push((start, kind));
    }

    fn mend(&mut self) {
        self.failing.clear();
    }

    /// What the service and the center have seen since the last input.
    fn seen(&self) -> Vec<&str> {
        const VISIBLE: [&str; 7] =
            ["check", "reload", "ack", "nack", "repeat ack", "take back", "reject applied"];
        let is_visible = |line: &&str| VISIBLE.iter().any(|start| line.starts_with(start));
        self.log.iter().map(String::as_str).filter(is_visible).collect()
    }

    fn holds(&self, values: &[&'static str]) -> bool {
        let stack: Stack = values.iter().map(|value| Some(version(1, value))).collect();
        self.directory == stack.fingerprint()
    }
}

fn update(layer: LayerId, received: Received<Manifest>) -> Input {
    Input::Update(layer, Offer { received, occasion: Occasion::Received, is_snapshot: false })
}

#[test]
fn an_update_is_acked_only_after_its_check_reload_and_health_and_once_the_way_back_is_stored() {
    let mut bench = Bench::at_rest(1);
    bench.offer(BASE, 2, "new");
    let expected = [
        "skip if withdrawn",
        "compare 2",
        "check 2",
        "stage",
        "skip if withdrawn",
        "raise unsettled",
        "switch",
        "raise reloading.2.0",
        "reload 2",
        "lower reloading.2.0",
        "sleep until",
        "health 2",
        "keep earlier",
        "save watch",
        "ack 2",
        "commit",
        "lower unsettled",
    ];
    assert_eq!(bench.log, expected);
}

#[test]
fn a_version_that_fails_its_check_never_reaches_the_directory() {
    let mut bench = Bench::at_rest(1);
    bench.fail("check 2", FailureKind::Check);
    bench.offer(BASE, 2, "bad");
    assert_eq!(bench.log, ["skip if withdrawn", "compare 2", "check 2", "nack 2"]);
}

#[test]
fn after_a_failed_reload_the_old_files_are_reloaded_and_their_rollback_needs_no_reload() {
    let mut bench = Bench::at_rest(1);
    bench.fail("reload 2", FailureKind::Other);
    bench.offer(BASE, 2, "bad");
    assert_eq!(bench.seen(), ["check 2", "reload 2", "reload 1", "nack 2"]);
    assert!(bench.holds(&["good"]));
    bench.offer_rollback(BASE, 3, "good");
    assert_eq!(bench.seen(), ["ack 3"]);
}

#[test]
fn a_withdrawn_version_gets_no_answer_and_never_reaches_the_service() {
    let mut bench = Bench::at_rest(1);
    bench.fail("skip if withdrawn", FailureKind::Withdrawn);
    bench.offer(BASE, 2, "mistake");
    assert_eq!(bench.log, ["skip if withdrawn"]);
}

#[test]
fn a_version_that_changes_no_file_is_rejected_while_the_service_is_unwell_and_acked_once_it_is_well() {
    let mut bench = Bench::at_rest(1);
    bench.fail("health", FailureKind::Other);
    bench.offer(BASE, 2, "good");
    assert_eq!(bench.seen(), ["nack 2"]);
    bench.mend();
    bench.wait(5);
    assert_eq!(bench.seen(), ["ack 2"]);
}

#[test]
fn an_ack_is_repeated_only_once_the_service_is_well() {
    let mut bench = Bench::at_rest(1);
    bench.fail("health", FailureKind::Other);
    bench.give([Input::Recheck(BASE)]);
    assert_eq!(bench.log, ["health 1"]);
    bench.mend();
    bench.wait(5);
    assert_eq!(bench.seen(), ["repeat ack"]);
    assert_eq!(bench.mirror.deadline(), None);
}

#[test]
fn a_probe_after_the_watch_rejects_an_unwell_version_and_keeps_its_files() {
    let mut bench = Bench::at_rest(1);
    bench.fail("health", FailureKind::Other);
    bench.give([Input::Probe(BASE)]);
    assert_eq!(bench.seen(), ["reject applied"]);
    assert!(bench.holds(&["good"]));
}

#[test]
fn a_version_that_fails_during_its_watch_is_taken_back_even_after_a_restart() {
    let mut bench = Bench::at_rest(1);
    bench.offer(BASE, 2, "leak");
    bench.restart();
    bench.fail("health 2", FailureKind::Other);
    bench.wait(9);
    assert!(bench.seen().is_empty(), "the service gets time to start");
    bench.wait(9);
    assert_eq!(bench.seen(), ["take back", "reload 1"]);
    assert!(bench.holds(&["good"]) && bench.stored.watch.is_empty());
}

#[test]
fn the_files_of_a_rollback_stay_while_the_service_is_slow_to_recover() {
    let mut bench = Bench::at_rest(1);
    bench.offer(BASE, 2, "mistake");
    bench.fail("health", FailureKind::Other);
    bench.offer_rollback(BASE, 3, "good");
    assert_eq!(bench.seen(), ["check 3", "reload 3", "nack 3"]);
    bench.restart();
    assert!(bench.holds(&["good"]));
}

#[test]
fn an_overlay_that_fails_is_blamed_alone_and_checked_again_when_the_base_changes() {
    let mut bench = Bench::at_rest(2);
    bench.fail("check 2+2", FailureKind::Check);
    bench.give([update(BASE, version(2, "new")), update(OVERLAY, version(2, "needs more"))]);
    assert_eq!(
        bench.seen(),
        ["check 2+2", "check 2+1", "reload 2+1", "ack 2", "check 2+2", "nack 2 of the overlay"]
    );
    bench.offer(BASE, 3, "more");
    assert_eq!(
        bench.seen(),
        ["check 3+1", "reload 3+1", "ack 3", "check 3+2", "reload 3+2", "ack 2 of the overlay"]
    );
}

#[test]
fn a_new_edge_waits_to_hear_of_every_overlay() {
    let mut bench = Bench::new(2);
    bench.offer(BASE, 1, "good");
    assert!(bench.log.is_empty() && !bench.mirror.has_content());
    bench.give([Input::Unpublished(vec![OVERLAY])]);
    assert_eq!(bench.seen(), ["check 1+0", "reload 1+0", "ack 1"]);
    assert!(bench.mirror.has_content() && !bench.mirror.is_outdated());
}

#[test]
fn first_files_stay_for_a_service_that_has_yet_to_start() {
    let mut bench = Bench::new(1);
    bench.fail("reload", FailureKind::Other);
    bench.offer(BASE, 1, "good");
    assert_eq!(bench.seen(), ["check 1", "reload 1", "nack 1"]);
    assert!(bench.holds(&["good"]) && bench.mirror.has_content());
}

#[test]
fn a_version_that_the_disk_has_no_room_for_is_tried_again_ever_more_seldom() {
    let mut bench = Bench::at_rest(1);
    bench.fail("stage", FailureKind::Disk);
    bench.offer(BASE, 2, "large");
    assert_eq!(bench.seen(), ["check 2", "nack 2"]);
    bench.wait(1 + 2 + 4);
    assert_eq!(bench.seen(), ["check 2", "nack 2"].repeat(3));
    bench.mend();
    bench.wait(8);
    assert_eq!(bench.seen(), ["check 2", "reload 2", "ack 2"]);
}

#[test]
fn an_agent_that_dies_before_its_ack_goes_back_to_the_last_one_and_reloads() {
    let mut bench = Bench::at_rest(1);
    bench.dies_in = Some("health 2");
    bench.offer(BASE, 2, "new");
    bench.restart();
    assert_eq!(bench.seen(), ["reload 1"]);
    assert!(bench.holds(&["good"]));
}

#[test]
fn a_reload_that_reboots_the_machine_runs_twice_and_no_more() {
    let mut bench = Bench::at_rest(1);
    for _ in 0..2 {
        bench.dies_in = Some("reload 2");
        bench.offer(BASE, 2, "reboots");
        bench.restart();
    }
    bench.offer(BASE, 2, "reboots");
    assert_eq!(bench.seen(), ["nack 2"]);
    bench.offer(BASE, 3, "mended");
    assert_eq!(bench.seen(), ["check 3", "reload 3", "ack 3"]);
}

#[test]
fn an_audit_reports_drift_and_repairs_it() {
    let mut bench = Bench::at_rest(1);
    bench.give([Input::Audit(BASE)]);
    assert_eq!(bench.log[1], format!("report {}", version(1, "good").content.digest()));

    bench.directory = ValueHash::of("changed by hand");
    bench.fail("verify", FailureKind::Other);
    bench.give([Input::Audit(BASE)]);
    assert_eq!(bench.log[1], format!("report {}", "ff".repeat(32)));
    assert_eq!(bench.seen(), ["reload 1"]);
    assert!(bench.holds(&["good"]));
}

#[test]
fn the_deletion_of_a_channel_is_rejected_and_its_files_stay() {
    let mut bench = Bench::at_rest(1);
    bench.give([update(BASE, Received { content: Manifest::default(), deleted: true, ..version(2, "") })]);
    assert_eq!(bench.log, ["nack 2", "drop checked"]);
}

#[test]
fn a_mirror_that_is_leaving_begins_no_update() {
    let mut bench = Bench::at_rest(1);
    bench.mirror.leave();
    bench.offer(BASE, 2, "new");
    assert!(bench.log.is_empty());
}

#[test]
fn a_reload_that_reboots_is_given_up_in_whatever_order_the_layers_come_after_each_reboot() {
    let mut bench = Bench::at_rest(2);
    let base = update(BASE, version(2, "reboots"));
    let both = [base.clone(), update(OVERLAY, version(2, "harmless"))];
    for _ in 0..2 {
        bench.dies_in = Some("reload 2");
        bench.give([base.clone()]);
        bench.restart();
        bench.dies_in = Some("reload 2");
        bench.give(both.clone());
        bench.restart();
    }
    bench.give([base]);
    assert_eq!(bench.seen(), ["nack 2"]);
}

#[test]
fn a_directory_whose_undo_has_failed_is_not_reloaded_until_the_undo_is_made() {
    let mut bench = Bench::at_rest(1);
    bench.fail("reload 2", FailureKind::Other);
    bench.fail("undo", FailureKind::Disk);
    bench.offer(BASE, 2, "bad");
    bench.give([Input::Probe(BASE)]);
    assert_eq!(bench.seen(), ["reject applied"]);
    bench.mend();
    bench.wait(60);
    assert_eq!(bench.seen(), ["reload 1"]);
    assert!(bench.holds(&["good"]));
}

#[test]
fn a_commit_that_has_failed_is_made_before_the_next_update_is_compared() {
    let mut bench = Bench::at_rest(1);
    bench.fail("commit", FailureKind::Disk);
    bench.offer(BASE, 2, "new");
    bench.mend();
    bench.offer(BASE, 3, "newer");
    assert_eq!(bench.log[..3], ["skip if withdrawn", "commit", "compare 3"]);
}

#[test]
fn an_ack_is_not_repeated_while_the_directory_holds_other_files() {
    let mut bench = Bench::at_rest(2);
    bench.dies_in = Some("ack 2 of the overlay");
    bench.give([update(BASE, version(2, "new")), update(OVERLAY, version(2, "new"))]);
    bench.restart();
    bench.give([Input::Recheck(BASE), Input::Recheck(OVERLAY), update(OVERLAY, version(2, "new"))]);
    assert_eq!(bench.seen(), ["check 2+2", "reload 2+2", "ack 2 of the overlay"]);
    bench.wait(5);
    assert_eq!(bench.seen(), ["repeat ack"]);
}

#[test]
fn the_files_of_a_rollback_stay_though_the_disk_is_too_full_for_its_ack() {
    let mut bench = Bench::at_rest(1);
    bench.offer(BASE, 2, "mistake");
    bench.fail("ack", FailureKind::Disk);
    bench.offer_rollback(BASE, 3, "good");
    bench.give([Input::Audit(BASE), Input::Probe(BASE)]);
    assert!(bench.holds(&["good"]));
    bench.mend();
    bench.wait(5);
    assert!(bench.seen().contains(&"ack 3"), "{:?}", bench.log);
}

#[test]
fn a_rollback_that_comes_with_another_layers_update_is_applied_first_and_what_it_undid_never_returns() {
    let mut bench = Bench::at_rest(2);
    bench.offer(OVERLAY, 2, "mistake");
    bench.hear_of_rollback(OVERLAY, 3);
    bench.give([update(BASE, version(2, "leak")), update(OVERLAY, version(3, "good"))]);
    bench.fail("health 2", FailureKind::Other);
    bench.wait(60);
    assert_eq!(bench.seen(), ["take back", "reload 1+3"]);
}

#[test]
fn an_agent_that_dies_anywhere_after_the_switch_to_a_rollback_keeps_its_files() {
    for step in ["raise reloading", "reload 3", "health 3", "ack 3"] {
        let mut bench = Bench::at_rest(1);
        bench.offer(BASE, 2, "mistake");
        bench.wait(60);
        bench.dies_in = Some(step);
        bench.offer_rollback(BASE, 3, "good");
        bench.restart();
        assert!(bench.holds(&["good"]), "{step}");
        bench.offer_rollback(BASE, 3, "good");
        assert_eq!(bench.seen().last(), Some(&"ack 3"), "{step}");
        assert!(bench.flags.is_empty(), "{step}: {:?}", bench.flags);
    }
}

#[test]
fn a_rolled_back_version_does_not_return_whatever_fails_after_it() {
    for failing in ["reload", "health", "ack"] {
        let mut bench = Bench::at_rest(1);
        bench.offer(BASE, 2, "mistake");
        bench.wait(60);
        bench.fail(failing, FailureKind::Other);
        bench.offer_rollback(BASE, 4, "never seen before");
        assert_eq!(bench.seen().last(), Some(&"nack 4"), "{failing}");
        bench.wait(60);
        bench.restart();
        assert!(bench.holds(&["never seen before"]), "{failing}");
    }
}

#[test]
fn a_rollback_that_fails_during_its_watch_is_rejected_and_keeps_its_files() {
    let mut bench = Bench::at_rest(1);
    bench.offer(BASE, 2, "mistake");
    bench.wait(60);
    bench.offer_rollback(BASE, 3, "good");
    bench.restart();
    bench.fail("health", FailureKind::Other);
    bench.wait(60);
    assert_eq!(bench.seen(), ["reject applied"]);
    assert!(bench.holds(&["good"]));
}

#[test]
fn a_watch_goes_back_past_a_rolled_back_version_though_the_rollback_has_failed_its_check() {
    let mut bench = Bench::at_rest(1);
    bench.offer(BASE, 2, "mistake");
    bench.offer(BASE, 3, "worse");
    bench.fail("check 4", FailureKind::Check);
    bench.offer_rollback(BASE, 4, "good");
    bench.fail("health 3", FailureKind::Other);
    bench.wait(10);
    assert_eq!(bench.seen(), ["take back", "reload 1"]);
}

#[test]
fn a_bad_overlay_is_undone_though_the_files_before_it_are_of_a_rollback_that_waits_for_its_ack() {
    let mut bench = Bench::at_rest(2);
    bench.offer(BASE, 2, "mistake");
    bench.wait(60);
    bench.fail("health", FailureKind::Other);
    bench.offer_rollback(BASE, 3, "good");
    bench.fail("reload 3+2", FailureKind::Other);
    bench.offer(OVERLAY, 2, "bad");
    assert!(bench.holds(&["good", "good"]));
}

#[test]
fn the_ack_of_one_layer_is_repeated_while_the_rollback_of_another_stands_rejected() {
    let mut bench = Bench::at_rest(2);
    bench.offer(OVERLAY, 2, "mistake");
    bench.wait(60);
    bench.fail("reload 1+3", FailureKind::Other);
    bench.offer_rollback(OVERLAY, 3, "good");
    bench.mend();
    bench.give([Input::Probe(BASE), Input::Recheck(OVERLAY)]);
    assert_eq!(bench.seen(), ["reload 1+3", "repeat ack"]);
}

#[test]
fn a_rollback_that_waits_for_the_service_is_named_to_the_health_check_and_acked_without_another_reload() {
    let mut bench = Bench::at_rest(1);
    bench.offer(BASE, 2, "mistake");
    bench.wait(60);
    bench.fail("health", FailureKind::Other);
    bench.offer_rollback(BASE, 3, "good");
    bench.mend();
    bench.fail("health 2", FailureKind::Other);
    bench.wait(5);
    assert_eq!(bench.seen(), ["ack 3"]);
}

#[test]
fn a_failed_fix_does_not_bring_back_a_version_whose_rollback_was_heard_of_meanwhile() {
    let mut bench = Bench::at_rest(1);
    bench.offer(BASE, 2, "mistake");
    bench.wait(60);
    // The bench stops in that action, and goes on with it when it is run again.
    bench.dies_in = Some("health 3");
    bench.offer(BASE, 3, "worse");
    bench.hear_of_rollback(BASE, 4);
    bench.fail("health 3", FailureKind::Other);
    bench.run();
    bench.restart();
    assert!(bench.holds(&["worse"]));
    bench.offer_rollback(BASE, 4, "good");
    assert_eq!(bench.seen(), ["check 4", "reload 4", "ack 4"]);
}

#[test]
fn an_update_is_rejected_and_not_left_waiting_while_another_layer_is_deleted_after_its_rollback_failed() {
    let mut bench = Bench::at_rest(2);
    bench.offer(OVERLAY, 2, "mistake");
    bench.fail("reload 1+3", FailureKind::Other);
    bench.offer_rollback(OVERLAY, 3, "good");
    bench.give([update(OVERLAY, Received { content: Manifest::default(), deleted: true, ..version(4, "") })]);
    bench.offer(BASE, 2, "new");
    assert_eq!(bench.seen(), ["nack 2"]);
    bench.offer(OVERLAY, 5, "again");
    assert_eq!(bench.seen().last(), Some(&"ack 2"));
}

#[test]
fn a_nack_says_so_if_the_files_are_in_use_and_only_their_ack_could_not_be_saved() {
    let mut bench = Bench::at_rest(2);
    bench.fail("ack 2 of the overlay", FailureKind::Disk);
    bench.give([update(BASE, version(2, "new")), update(OVERLAY, version(2, "new"))]);
    assert!(bench.holds(&["new", "new"]));
    assert!(bench.last_reason.starts_with("the files are in use"), "{}", bench.last_reason);
    bench.mend();
    bench.wait(5);
    assert!(bench.seen().contains(&"ack 2 of the overlay"), "{:?}", bench.log);
}

#[test]
fn a_rollback_whose_switch_fails_leaves_the_directory_as_it_was() {
    let mut bench = Bench::at_rest(1);
    bench.offer(BASE, 2, "mistake");
    bench.fail("switch", FailureKind::Disk);
    bench.offer_rollback(BASE, 3, "good");
    assert!(bench.holds(&["mistake"]) && bench.flags.is_empty(), "{:?}", bench.flags);
}

#[test]
fn an_agent_that_dies_just_after_saving_its_first_version_reloads_it_and_acks() {
    let mut bench = Bench::new(1);
    bench.dies_in = Some("commit");
    bench.offer(BASE, 1, "good");
    bench.restart();
    assert_eq!(bench.seen(), ["reload 1"]);
    bench.give([Input::Recheck(BASE)]);
    assert_eq!(bench.seen(), ["repeat ack"]);
}

#[test]
fn a_bad_overlay_does_not_end_the_retries_of_a_version_that_the_disk_had_no_room_for() {
    let mut bench = Bench::at_rest(2);
    bench.fail("stage", FailureKind::Disk);
    bench.offer(BASE, 2, "large");
    bench.mend();
    bench.fail("check 1+2", FailureKind::Check);
    bench.fail("check 2+2", FailureKind::Check);
    bench.offer(OVERLAY, 2, "bad");
    bench.wait(5);
    assert!(bench.seen().contains(&"ack 2"), "{:?}", bench.log);
}

#[test]
fn an_overlay_that_was_taken_back_is_not_waited_for_when_the_base_is_taken_back_too() {
    let mut bench = Bench::new(2);
    bench.give([update(BASE, version(1, "leak")), Input::Unpublished(vec![OVERLAY])]);
    bench.give([update(OVERLAY, version(1, "good")), Input::Unpublished(Vec::new())]);
    bench.fail("health", FailureKind::Other);
    bench.wait(60);
    assert_eq!(bench.seen(), ["take back of the overlay", "reload 1+0", "take back"]);
    bench.mend();
    bench.offer(BASE, 2, "mended");
    assert_eq!(bench.seen(), ["check 2+0", "reload 2+0", "ack 2"]);
}

#[test]
fn an_interrupted_reload_is_counted_whichever_flag_an_earlier_one_has_left() {
    let mut bench = Bench::at_rest(1);
    bench.flags.insert("reloading.2.1".into());
    bench.restart();
    bench.dies_in = Some("reload 2");
    bench.offer(BASE, 2, "reboots");
    bench.restart();
    bench.offer(BASE, 2, "reboots");
    assert_eq!(bench.seen(), ["nack 2"]);
}

#[test]
fn the_files_of_a_rollback_stay_though_the_version_that_it_undoes_was_acked_only_at_the_second_try() {
    let mut bench = Bench::at_rest(2);
    bench.fail("ack", FailureKind::Disk);
    bench.offer(OVERLAY, 2, "mistake");
    bench.mend();
    bench.wait(5);
    bench.fail("health", FailureKind::Other);
    bench.offer_rollback(OVERLAY, 3, "good");
    assert!(bench.holds(&["good", "good"]));
}

#[test]
fn a_version_that_was_rolled_back_does_not_return_at_a_start_though_taking_it_back_was_never_saved() {
    let mut bench = Bench::at_rest(1);
    bench.offer(BASE, 2, "mistake");
    bench.fail("health", FailureKind::Other);
    bench.fail("take back", FailureKind::Disk);
    bench.offer_rollback(BASE, 3, "good");
    bench.wait(10);
    assert_eq!(bench.seen().first(), Some(&"take back"));
    bench.restart();
    assert!(bench.holds(&["good"]));
}

#[test]
fn an_overlay_that_is_left_out_is_offered_again_only_if_the_disk_was_at_fault() {
    let mut bench = Bench::new(2);
    bench.give([update(BASE, version(1, "good")), Input::Unpublished(vec![OVERLAY])]);
    bench.fail("stage", FailureKind::Disk);
    bench.offer(OVERLAY, 1, "large");
    assert!(bench.mirror.wants(OVERLAY, Occasion::Repeated));
    bench.mend();
    bench.fail("reload 1+2", FailureKind::Other);
    bench.offer(OVERLAY, 2, "bad");
    assert!(!bench.mirror.wants(OVERLAY, Occasion::Repeated));
}

#[test]
fn a_version_is_watched_though_the_ack_of_the_layer_that_came_with_it_could_not_be_saved() {
    let mut bench = Bench::at_rest(2);
    bench.fail("ack 2 of the overlay", FailureKind::Disk);
    bench.give([update(BASE, version(2, "leak")), update(OVERLAY, version(2, "new"))]);
    bench.fail("check", FailureKind::Disk);
    bench.fail("health 2", FailureKind::Other);
    bench.wait(10);
    assert!(bench.seen().contains(&"take back"), "{:?}", bench.log);
    assert!(bench.holds(&["good", "good"]));
}
