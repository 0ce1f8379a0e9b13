//! Writes down the versions and the steps of rollouts that the center's store takes.
//!
//! The rows tell of every version at the moment that it becomes durable, even if nobody was answered or sent it.

use deltafan_api::{RolloutState, WaveState};
use deltafan_center::store::{Batch, Table, Write};
use deltafan_core::{Admission, Digest, Version};
use serde::{Deserialize, de::DeserializeOwned};

use super::{MESSAGES, STATE, World};
use crate::facts::{Cause, Channel, Fact, Rollout, Rule, Stage, Wave};

#[derive(Deserialize)]
struct VersionRow {
    digest: Digest,
    author: String,
    message: Option<String>,
    cause: deltafan_api::Cause,
    restored: Option<Version>,
    last_message: Option<u64>,
}

#[derive(Deserialize)]
struct ChannelRow {
    rollout: Option<RolloutRow>,
}

#[derive(Deserialize)]
struct RolloutRow {
    version: Version,
    state: RolloutState,
    waves: Vec<WaveRow>,
}

#[derive(Deserialize)]
struct WaveRow {
    admission: Admission,
    state: WaveState,
    promoted: bool,
}

impl World {
    /// Returns the channel that the batch changes, if any.
    pub(super) fn note_commit(&mut self, batch: &Batch) -> Option<Channel> {
        let mut changed = None;
        let mut rollout = None;
        for write in batch.writes() {
            let Write::Put { table, scope, key, value } = write else { continue };
            let channel = if scope == STATE { STATE } else { MESSAGES };
            if *table == Table::Versions {
                let version = u64::from_be_bytes(*key.first_chunk().expect("the key is a number"));
                let row: VersionRow = decode(value);
                let cause = self.cause_of(channel, &row);
                self.note(Fact::Stored { channel, version, digest: row.digest.to_string(), cause });
            } else if *table == Table::Channels {
                changed = Some(channel);
                rollout = decode::<ChannelRow>(value).rollout.map(plain_rollout);
            }
        }
        if let Some(rollout) = rollout
            && self.center.stored_rollout.as_ref() != Some(&rollout)
        {
            self.center.stored_rollout = Some(rollout.clone());
            self.note(Fact::RolloutStored(rollout));
        }
        changed
    }

    fn cause_of(&self, channel: Channel, row: &VersionRow) -> Cause {
        use deltafan_api::Cause as Stored;
        let kept_the_fleet = row.message.as_ref().is_some_and(|note| note.contains("fleet"));
        match row.cause {
            Stored::Publish => Cause::Publish,
            Stored::Message => Cause::Messages {
                write: row.author.parse().expect("a message's author is the number of its write"),
                last: row.last_message.expect("a message has a number"),
            },
            Stored::Rollback => Cause::Rollback { to: row.restored.expect("a rollback has a target").get() },
            Stored::Recovery if kept_the_fleet => Cause::KeptFleet { version: self.center.fetched[channel] },
            Stored::Recovery => Cause::KeptCenter,
            Stored::Deletion => Cause::Deletion,
            Stored::Expiry | Stored::Cancellation | Stored::Erasure => Cause::Upkeep,
        }
    }
}

/// A row is a format byte, and then MessagePack.
fn decode<Row: DeserializeOwned>(value: &[u8]) -> Row {
    rmp_serde::from_slice(&value[1..]).expect("the row has the stored format")
}

fn plain_rollout(row: RolloutRow) -> Rollout {
    let stage = match row.state {
        RolloutState::Running => Stage::Running,
        RolloutState::Paused => Stage::Paused,
        RolloutState::Done => Stage::Done,
        RolloutState::RolledBack => Stage::RolledBack,
    };
    let plain_wave = |wave: &WaveRow| Wave {
        rule: plain_rule(row.version, &wave.admission),
        has_passed_gate: wave.state == WaveState::Passed && !wave.promoted,
    };
    Rollout { version: row.version.get(), stage, waves: row.waves.iter().map(plain_wave).collect() }
}

pub(super) fn plain_rule(version: Version, admission: &Admission) -> Rule {
    Rule {
        version: version.get(),
        labels: admission.labels.iter().map(ToString::to_string).collect(),
        regions: admission.regions.iter().map(ToString::to_string).collect(),
        max_rank: admission.max_rank,
        origin: admission.origin,
    }
}
