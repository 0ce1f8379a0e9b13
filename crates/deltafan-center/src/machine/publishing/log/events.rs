//! The events that describe a write to a channel.

use deltafan_api::{Cause, RolloutState, Undone};
use deltafan_core::{ChannelName, Version};
use serde_json::{Map, Value, json};

use super::history::VersionRow;
use super::proposal::Edit;
use super::state::Record;
use crate::machine::asking::queries::private_keys::has_private_key;
use crate::machine::counting::rollout::Rollout;
use crate::new_event::{Actor, NewEvent, Pace, counted};

/// Adds the events of the edit's change to the record, and names the channel and the actor in all its events.
/// `actor` is `None` for an internal write.
pub(super) fn complete(edit: &mut Edit, channel: &ChannelName, before: &Record, actor: Option<&Actor>) {
    let mut events = edit.batch.take_events();
    if let Some(after) = &edit.record {
        events.extend(of_record(channel, before, after, actor));
    }
    for event in events {
        let event = event.on(channel);
        edit.batch.record(match actor {
            Some(actor) => event.by(actor),
            None => event,
        });
    }
}

/// The event of a new version. One that only deletes expired messages has none.
pub(super) fn of_version(
    channel: &ChannelName,
    version: Version,
    row: &VersionRow,
    undone: Option<&Undone>,
) -> Option<NewEvent> {
    let sent = row.sent;
    let skipping = if row.skipped_policy { ", skipping its policy" } else { "" };
    let noted = |deed: String| match &row.message {
        Some(note) => format!("{deed}{skipping}: {note}"),
        None => deed + skipping,
    };
    let event = match row.cause {
        Cause::Publish => {
            let keys = counted(row.changes, "key");
            NewEvent::new(
                "version.published",
                noted(format!("published version {version} of {channel} ({keys})")),
            )
            .with("changes", row.changes)
            .paced(Pace::STREAM)
        }
        Cause::Rollback => {
            let restored = row.restored.unwrap_or_default();
            let undoing = undone.map(|undone| format!(", undoing {undone}")).unwrap_or_default();
            let deed = format!(
                "published version {version} of {channel}, with the content of version {restored}{undoing}"
            );
            NewEvent::new("version.restored", noted(deed))
                .with("changes", row.changes)
                .with("restored", restored)
                .with("undone", undone)
        }
        Cause::Message => {
            let number = row.last_message.unwrap_or_default();
            let what = if sent > 1 {
                format!("messages {} to {number}", number + 1 - sent)
            } else {
                format!("message {number}")
            };
            NewEvent::new("message.sent", format!("sent {what} to {channel}"))
                .times(sent)
                .with("number", number)
                .paced(Pace::STREAM)
        }
        Cause::Cancellation => {
            NewEvent::new("message.cancelled", format!("cancelled {} of {channel}", row.message.as_ref()?))
        }
        Cause::Recovery => {
            NewEvent::new("channel.recovered", noted(format!("recovered {channel} as version {version}")))
        }
        Cause::Deletion => NewEvent::new("channel.deleted", format!("deleted {channel}")),
        Cause::Erasure => NewEvent::new("history.erased", format!("{} of {channel}", row.message.as_ref()?)),
        Cause::Expiry => return None,
    };
    // Many publishes in a short time become one event. One that skipped the policy must keep its own.
    let event = if row.skipped_policy { event.with("skipped_policy", true).unpaced() } else { event };
    Some(event.of_version(version).with("note", &row.message))
}

/// The events of a change to the channel's record, apart from its new version.
fn of_record(channel: &ChannelName, before: &Record, after: &Record, actor: Option<&Actor>) -> Vec<NewEvent> {
    let mut events = Vec::new();
    if let Some(rollout) = after.rollout.as_deref().filter(|_| after.rollout != before.rollout) {
        let earlier = before.rollout.as_deref().filter(|earlier| earlier.version() == rollout.version());
        let steps = of_rollout(channel, earlier, rollout, actor, after);
        events.extend(steps.into_iter().map(|event| event.of_version(rollout.version())));
    }
    if let (None, Some(foreign)) = (before.diverged, after.diverged) {
        let deed = format!(
            "found that {channel} has diverged: the fleet holds a version {foreign} that its history lacks; \
             run `deltafan recover {channel}`"
        );
        events.push(NewEvent::new("channel.diverged", deed).of_version(foreign));
    }
    if after.position == before.position && after.settings() != before.settings() {
        let before = json!(before.settings());
        let after = json!(after.settings());
        let changed = after.as_object().into_iter().flatten().filter(|(name, value)| before[name] != **value);
        let changed: Map<String, Value> =
            changed.map(|(name, value)| (name.clone(), value.clone())).collect();
        let told: Vec<_> = changed.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let deed = format!("changed the settings of {channel}: {}", told.join(", "));
        let event = NewEvent::new("channel.configured", deed).about(&changed).paced(Pace::STREAM);
        events.push(event.with("settings", changed));
    }
    events
}

fn of_rollout(
    channel: &ChannelName,
    earlier: Option<&Rollout>,
    rollout: &Rollout,
    actor: Option<&Actor>,
    record: &Record,
) -> Vec<NewEvent> {
    let what = format!("version {} of {channel}", rollout.version());
    let Some(wave) = earlier.map(Rollout::wave) else {
        let waves: Vec<_> = rollout.plan().waves.iter().map(ToString::to_string).collect();
        let deed = format!("began to roll out {what}, in the waves {}", waves.join(", "));
        return vec![NewEvent::new("rollout.started", deed).with("waves", waves)];
    };
    let place = format!("wave {} of {}", wave + 1, rollout.plan().waves.len());
    let stopped = |kind, verb| {
        let reason = rollout.reason().unwrap_or_default();
        // An edge's reason may quote a value, and events go to viewers and to webhooks.
        let mut reasons = Vec::from_iter(rollout.frozen_reasons());
        reasons.retain(|given| !record.secret && !has_private_key(&given.reason));
        let said =
            reasons.first().map(|top| format!("; {} said: {}", counted(top.count, "edge"), top.reason));
        NewEvent::new(kind, format!("{verb} {what} in {place}: {reason}{}", said.unwrap_or_default()))
            .with("reason", reason)
            .with("reasons", reasons)
    };
    let step = match rollout.state() {
        RolloutState::Paused => stopped("rollout.paused", "paused the rollout of"),
        RolloutState::RolledBack => stopped("rollout.rolled_back", "rolled back"),
        _ if actor.is_some() => NewEvent::new("rollout.promoted", format!("promoted {what} past {place}")),
        _ => NewEvent::new("rollout.wave_passed", format!("passed {place} for {what}")),
    };
    let is_done = rollout.state() == RolloutState::Done;
    let done = is_done.then(|| NewEvent::new("rollout.done", format!("finished the rollout of {what}")));
    [step.with("wave", wave)].into_iter().chain(done).collect()
}
