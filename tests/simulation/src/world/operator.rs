//! The people and programs at the center's API.

use std::{ops::Range, time::Duration};

use deltafan_api::{
    AuditRequest, BlobChange, EdgesQuery, ErrorCode, HistoryQuery, Keep, OnFailure, Plan, PublishRequest,
    RecoverRequest, ResultsQuery, RetryQuery, RollbackRequest, RolloutCommand, RolloutState, StatusQuery,
    Wave,
};
use deltafan_center::machine::{self, Idempotency, Read, Reply, Request, Writer};
use deltafan_core::{Blob, Change, EdgeId, Value, Version};

use super::{MESSAGES, STATE, World, channel_of, name_of};
use crate::facts::{Channel, Content, Counts, Edge, Entry, Fact, MARKER_KEY, Status, Write};

const KEYS: [&str; 4] = ["a", "b", "c/d", "e"];
const PLANS: [&str; 4] = ["25%,100%", "env=canary,100%", "region=r1,60%,100%", "1%,env=canary,50%,100%"];
const RETRY_MS: Range<u64> = 200..1000;
const LIST_KEY: &str = "list";
const WAIT_SECONDS: f64 = 8.0;

#[derive(Default)]
pub(super) struct Operator {
    writes: usize,
    /// The version of each write that was answered, oldest first.
    answered: Vec<(Channel, Version)>,
    last_message: u64,
    /// The next publish differs a little from this, so that deltas are smaller than snapshots.
    last_content: Content,
    pub(super) list: Option<List>,
}

/// How the operator publishes a value that is long enough to travel as a patch.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum List {
    InMemory,
    Blob,
}

impl World {
    /// `flaw` ends the marker; the application says what it means.
    pub(super) fn publish(&mut self, flaw: &str, in_waves: bool) -> usize {
        let (mut content, write) = (self.operator.last_content.clone(), self.operator.writes);
        content.insert(MARKER_KEY.into(), format!("w{write}{flaw}"));
        for key in KEYS {
            match self.random.u8(..5) {
                0 => content.remove(key),
                1 => content.insert(key.into(), self.random.u8(..3).to_string()),
                _ => None,
            };
        }
        if self.operator.list.is_some() && self.one_in(2) {
            let random = &mut self.random;
            let list = content
                .entry(LIST_KEY.into())
                .or_insert_with(|| (0..2000).map(|_| random.alphanumeric()).collect());
            list.insert_str(random.usize(..list.len()), &format!("w{write} "));
        } else if self.one_in(8) {
            content.remove(LIST_KEY);
        }
        self.operator.last_content.clone_from(&content);
        let change = |key: &str| Change {
            key: key.parse().expect("a key"),
            value: content.get(key).map(|value| value.clone().into()),
        };
        let mut changes: Vec<Change> = KEYS.into_iter().chain([MARKER_KEY, LIST_KEY]).map(change).collect();
        let large = changes.pop_if(|list| list.value.is_some() && self.operator.list == Some(List::Blob));
        let upload = large.as_ref().and_then(|list| list.value.clone()).map(Value::from);
        let name = |(list, value): (Change, &Value)| {
            BlobChange::new(list.key, Blob { sha256: value.hash(), bytes: value.len() })
        };
        let blobs = large.zip(upload.as_ref()).map(name).into_iter().collect();
        let rollout = in_waves.then(|| Plan {
            waves: Wave::parse_list(PLANS[self.random.usize(..PLANS.len())]).expect("a plan"),
            bake: Duration::from_millis(self.random.u64(..2000)),
            timeout: Duration::from_secs(self.random.u64(3..10)),
            gate: [50.0, 95.0, 100.0][self.random.usize(..3)],
            on_failure: if self.one_in(4) { OnFailure::Pause } else { OnFailure::Rollback },
        });
        let waves = rollout.iter().flat_map(|plan| &plan.waves).map(ToString::to_string).collect();
        let request = PublishRequest { changes, blobs, rollout, ..PublishRequest::default() };
        self.submit(STATE, Write::Publish { content, waves }, machine::Write::Publish(request), upload)
    }

    pub(super) fn send_message(&mut self, expires_soon: bool) {
        let body = format!("m{}", self.operator.writes);
        let ttl = Some(if expires_soon { Duration::from_secs(2) } else { Duration::from_secs(30 * 86_400) });
        let request = machine::Write::Message { body: body.clone().into(), ttl };
        self.submit(MESSAGES, Write::Message { body, expires_soon }, request, None);
    }

    pub(super) fn cancel_message(&mut self) {
        let number = self.some_message();
        self.submit(MESSAGES, Write::Cancel { number }, machine::Write::Cancel(number), None);
    }

    fn some_message(&mut self) -> u64 {
        self.operator.last_message.saturating_sub(self.random.u64(..3)).max(1)
    }

    pub(super) fn retry(&mut self, channel: Channel) {
        self.read(channel, Read::Retry(RetryQuery::default()), |_, _| {});
    }

    pub(super) fn read_some_results(&mut self) {
        let number = self.some_message();
        self.read_results(number);
    }

    pub(super) fn read_all_results(&mut self) {
        let last = self.operator.last_message;
        (last.saturating_sub(12) + 1..=last).for_each(|number| self.read_results(number));
    }

    fn read_results(&mut self, number: u64) {
        self.read(MESSAGES, Read::Results(number, ResultsQuery::default()), move |world, reply| {
            let Reply::Results(results) = reply else { return };
            for row in results.edges {
                let (edge, outcome) = (world.edge_named(&row.edge), row.outcome.to_string());
                world.note(Fact::Reported { edge, number, outcome, output: row.output });
            }
        });
    }

    fn edge_named(&self, id: &EdgeId) -> Edge {
        self.edges.iter().position(|node| node.id() == Some(id)).expect("a known edge")
    }

    pub(super) fn roll_back(&mut self) {
        self.submit(STATE, Write::Rollback, machine::Write::Rollback(RollbackRequest::default()), None);
    }

    pub(super) fn delete_channel(&mut self) {
        self.submit(STATE, Write::Delete, machine::Write::Delete, None);
    }

    fn submit(
        &mut self,
        channel: Channel,
        what: Write,
        request: machine::Write,
        upload: Option<Value>,
    ) -> usize {
        let write = self.operator.writes;
        self.operator.writes += 1;
        self.note(Fact::Submitted { write, channel, what });
        let idempotency = Some(Idempotency { key: write.to_string(), fingerprint: [0; 32] });
        let writer = Writer { author: "ci".into(), idempotency, ..Writer::default() };
        self.try_write(write, (Request::Write(name_of(channel), writer, request), upload), false);
        write
    }

    /// Repeats the request under its idempotency key until there is an answer.
    fn try_write(&mut self, write: usize, (request, upload): (Request, Option<Value>), in_doubt: bool) {
        upload.iter().for_each(|blob| self.center.blobs.hold(blob));
        self.call(request.clone(), move |world, answer| {
            let serial = world.next_serial();
            upload.iter().for_each(|blob| world.center.blobs.release(blob, serial));
            match answer.filter(|_| !(world.stormy && world.one_in(10))) {
                Some(Ok(Reply::Published(published))) => {
                    world.operator.answered.push((channel_of(&published.channel), published.version));
                    world.operator.last_message = published.number.unwrap_or(world.operator.last_message);
                    world.note(Fact::Answered {
                        write,
                        version: published.version.get(),
                        digest: published.digest.to_string(),
                        created: published.created,
                        number: published.number,
                    });
                }
                // A restore forgets idempotency keys, so a refusal says nothing of an earlier try.
                Some(Err(refusal)) if !in_doubt || refusal.code != ErrorCode::Unavailable => {
                    world.note(Fact::Remark(format!("write {write}: {refusal}")));
                    if !in_doubt || !world.journal.iter().any(|entry| entry.fact == Fact::Restored) {
                        world.note(Fact::Refused { write });
                    }
                }
                _ => world.after(200..3000, move |world| world.try_write(write, (request, upload), true)),
            }
        });
    }

    pub(super) fn steer_rollout(&mut self, promote: bool) {
        if promote {
            self.note(Fact::Promoted { channel: STATE });
        }
        let command = if promote { machine::Write::Promote } else { machine::Write::Abort };
        self.call(
            Request::Write(name_of(STATE), Writer::default(), command(RolloutCommand::default())),
            |_, _| {},
        );
    }

    /// Asks again while the center says that it is unavailable, as one that has just started may.
    pub(super) fn read(
        &mut self,
        channel: Channel,
        read: Read,
        take: impl FnOnce(&mut Self, Reply) + 'static,
    ) {
        self.call(Request::Read(name_of(channel), read.clone()), move |world, response| match response {
            Some(Ok(reply)) => take(world, reply),
            Some(Err(refusal)) if refusal.code == ErrorCode::Unavailable => {
                world.after(RETRY_MS, move |world| world.read(channel, read, take));
            }
            _ => {}
        });
    }

    pub(super) fn audit(&mut self, channel: Channel) {
        self.read(channel, Read::Audit(AuditRequest { timeout: Some(Duration::from_secs(3)) }), |_, _| {});
    }

    /// Does what an operator would about a paused rollout, a divergence and a lock.
    pub(super) fn resolve_incidents(&mut self) {
        self.read(STATE, Read::Rollout, |world, reply| match reply {
            Reply::Rollout(rollout) if rollout.state == RolloutState::Paused => world.steer_rollout(false),
            Reply::Rollout(rollout) if rollout.state == RolloutState::RolledBack => {
                world.note(Fact::Happened("rolled back"))
            }
            Reply::Rollout(rollout) if rollout.state == RolloutState::Done => {
                world.note(Fact::Happened("rolled out"))
            }
            _ => {}
        });
        for keep in [Keep::Fleet, Keep::Center, Keep::Settings].into_iter().skip(self.random.usize(..2)) {
            let request = Request::Recover {
                author: "ci".into(),
                request: RecoverRequest { channel: None, all: true, keep },
            };
            let delay_ms = match keep {
                Keep::Fleet => 0..1,
                Keep::Center => 1000..1001,
                Keep::Settings => 1500..1501,
            };
            self.after(delay_ms, |world| {
                world.call(request, |world, answer| {
                    if matches!(answer, Some(Ok(Reply::Recovered(done))) if done.channels.iter().any(|it| it.created)) {
                        world.note(Fact::Happened("diverged"));
                    }
                });
            });
        }
    }

    pub(super) fn read_histories(&mut self) {
        [STATE, MESSAGES].into_iter().for_each(|channel| self.read_history(channel));
    }

    fn read_history(&mut self, channel: Channel) {
        // A slow reply could lack the versions that history has dropped meanwhile.
        self.center.jobs_take_no_time = true;
        let (asked_at, request) =
            (self.journal.len(), Request::Read(name_of(channel), Read::History(HistoryQuery::default())));
        self.call(request, move |world, response| {
            let deletes = |entry: &Entry| {
                matches!(entry.fact, Fact::Submitted { channel: own, what: Write::Delete, .. } if own == channel)
            };
            let versions = match response {
                // The center died, and is asked again when it starts.
                None => return,
                Some(Err(refusal)) if refusal.code == ErrorCode::Unavailable => {
                    return world.after(RETRY_MS, move |world| world.read_history(channel));
                }
                Some(Ok(Reply::History(history))) => history.versions,
                // A deleted channel shows no history.
                _ if world.journal.iter().any(deletes) => return,
                _ => Vec::new(),
            };
            let versions = versions.iter().map(|row| (row.version.get(), row.digest.expect("only viewers get none").to_string())).collect();
            world.note(Fact::History { channel, versions, asked_at });
        });
        self.center.jobs_take_no_time = false;
    }

    pub(super) fn read_ledger(&mut self, channel: Channel, then: impl FnOnce(&mut Self) + 'static) {
        self.read_ledger_of(channel, None, then);
    }

    pub(super) fn read_ledger_of_some_version(&mut self) {
        let versions = self.operator.answered.iter().rev().filter(|(channel, _)| *channel == STATE).take(4);
        for (channel, version) in versions.copied().collect::<Vec<_>>() {
            self.read_ledger_of(channel, Some(version), |_| {});
        }
    }

    fn read_ledger_of(
        &mut self,
        channel: Channel,
        version: Option<Version>,
        then: impl FnOnce(&mut Self) + 'static,
    ) {
        self.read(
            channel,
            Read::Edges(EdgesQuery { version, ..EdgesQuery::default() }),
            move |world, reply| {
                let Reply::Edges(list) = reply else { return };
                for row in list.edges {
                    world.note(Fact::Counted {
                        edge: world.edge_named(&row.edge),
                        of: version.map(Version::get),
                        applied: row.applied_version.get(),
                        state: row.state.to_string(),
                        reason: row.reason,
                    });
                }
                then(world);
            },
        );
    }

    /// Asks about the newest version of either channel, or about one of the last few that were answered.
    pub(super) fn ask_about_some_version(&mut self, wait: Option<u64>) {
        let recent =
            self.operator.answered.iter().rev().nth(self.random.usize(..4)).filter(|_| self.random.bool());
        let (channel, version) = match recent {
            Some(&(channel, version)) => (channel, Some(version)),
            None => (if self.one_in(4) { MESSAGES } else { STATE }, None),
        };
        self.read_status(channel, version, wait, |_| {});
    }

    /// `wait` is the percentage of acks to wait for.
    pub(super) fn read_status(
        &mut self,
        channel: Channel,
        version: Option<Version>,
        wait: Option<u64>,
        then: impl FnOnce(&mut Self) + 'static,
    ) {
        let query = StatusQuery {
            version,
            wait: wait.map(|percent| percent as f64),
            timeout: Some(WAIT_SECONDS),
            ..Default::default()
        };
        let asked_at = self.journal.len();
        self.read(channel, Read::Status(query), move |world, reply| {
            let Reply::Status(status) = reply else { return };
            world.note(Fact::Status(Status {
                channel,
                version: status.version.get(),
                counts: plain(status.counts),
                regions: status.regions.iter().map(|region| plain(region.counts)).collect(),
                wait,
                reached: status.reached,
                number: status.number,
                asked_at,
            }));
            then(world);
        });
    }
}

fn plain(counts: deltafan_api::Counts) -> Counts {
    let deltafan_api::Counts { total, acked, failed, pending, offline, held, expected, ack_rate, .. } =
        counts;
    Counts { total, acked, failed, pending, offline, held, expected, ack_rate }
}
