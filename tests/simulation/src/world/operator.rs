//! The people and programs that change things at the center's API.

use std::time::Duration;

use deltafan_api::{
    AuditRequest, BlobChange, ErrorCode, Keep, OnFailure, Plan, PublishRequest, Published, RecoverRequest,
    RetryQuery, RollbackRequest, RolloutCommand, RolloutState, Settings, SettingsChange, Wave,
};
use deltafan_center::machine::{self, Idempotency, Read, Request, Writer};
use deltafan_core::{Blob, Change, Value, Version};

use super::{MESSAGES, STATE, World, application::Flaw, channel_of, name_of};
use crate::facts::{self, Channel, Content, Fact, MARKER_KEY, Write};

const KEYS: [&str; 4] = ["a", "b", "c/d", "e"];
const PLANS: [&str; 4] = ["25%,100%", "env=canary,100%", "region=r1,60%,100%", "1%,env=canary,50%,100%"];
const LIST_KEY: &str = "list";
/// It outlasts a run, with all the jumps of its clock.
pub(super) const LONG_TTL: Duration = Duration::from_secs(30 * 86_400);

#[derive(Default)]
pub(super) struct Operator {
    writes: usize,
    /// The version of each write that was answered, oldest first.
    pub(super) answered: Vec<(Channel, Version)>,
    /// The number of each message that was answered, oldest first.
    pub(super) numbers: Vec<u64>,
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
    pub(super) fn publish(&mut self, flaw: Option<Flaw>) -> usize {
        self.publish_by(None, flaw)
    }

    pub(super) fn roll_out(&mut self, flaw: Option<Flaw>) -> usize {
        let plan = Plan {
            waves: Wave::parse_list(PLANS[self.random.usize(..PLANS.len())]).expect("a plan"),
            bake: Duration::from_millis(self.random.u64(..2000)),
            timeout: Duration::from_secs(self.random.u64(3..10)),
            gate: [50.0, 95.0, 100.0][self.random.usize(..3)],
            on_failure: if self.one_in(4) { OnFailure::Pause } else { OnFailure::Rollback },
        };
        self.publish_by(Some(plan), flaw)
    }

    pub(super) fn publish_by(&mut self, rollout: Option<Plan>, flaw: Option<Flaw>) -> usize {
        let write = self.operator.writes;
        let mut marker = format!("w{write}");
        marker.extend(flaw.map(Flaw::mark));
        let mut content = self.operator.last_content.clone();
        content.insert(MARKER_KEY.into(), marker);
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
        let plan = rollout.as_ref().map(|plan| facts::Plan {
            waves: plan.waves.iter().map(ToString::to_string).collect(),
            gate_percent: plan.gate as usize,
            bake_ms: plan.bake.as_millis() as u64,
        });
        let request = PublishRequest { changes, blobs, rollout, ..PublishRequest::default() };
        self.submit(STATE, Write::Publish { content, plan }, machine::Write::publish(request), upload)
    }

    pub(super) fn send_message(&mut self, ttl: Duration) {
        let body = format!("m{}", self.operator.writes);
        let request = machine::Write::message(body.clone().into(), Some(ttl));
        let what = Write::Messages { bodies: vec![body], ttl_ms: ttl.as_millis() as u64 };
        self.submit(MESSAGES, what, request, None);
    }

    /// One of its messages may be a bad one.
    pub(super) fn send_batch(&mut self, ttl: Duration) {
        let mut bodies: Vec<_> = (0..3).map(|part| format!("m{}.{part}", self.operator.writes)).collect();
        if let Some(bad) = bodies.get_mut(self.random.usize(..5)) {
            bad.push('!');
        }
        let request = machine::Write::messages(
            bodies.iter().map(|body| body.clone().into()).collect(),
            Some(ttl),
            None,
            Vec::new(),
        );
        self.submit(MESSAGES, Write::Messages { bodies, ttl_ms: ttl.as_millis() as u64 }, request, None);
    }

    pub(super) fn some_ttl(&mut self) -> Duration {
        if self.one_in(3) { Duration::from_secs(self.random.u64(2..6)) } else { LONG_TTL }
    }

    pub(super) fn cancel_message(&mut self) {
        let number = self.some_message();
        self.submit(MESSAGES, Write::Cancel { number }, machine::Write::cancel(number), None);
    }

    /// One of the last few.
    pub(super) fn some_message(&mut self) -> u64 {
        self.operator.numbers.iter().rev().nth(self.random.usize(..4)).copied().unwrap_or(1)
    }

    pub(super) fn retry(&mut self, channel: Channel) {
        self.ask(move || Request::retry(name_of(channel), RetryQuery::default()), |_, _| {});
    }

    /// Without `to`, the center picks the version.
    pub(super) fn roll_back(&mut self, to: Option<Version>) {
        let request = RollbackRequest { to, ..RollbackRequest::default() };
        self.submit(
            STATE,
            Write::Rollback { to: to.map(Version::get) },
            machine::Write::roll_back(request),
            None,
        );
    }

    pub(super) fn make_public(&mut self) {
        self.note(Fact::Opening);
        self.call(settings_request(SettingsChange { public: Some(true), ..Default::default() }), |_, _| {});
    }

    pub(super) fn make_private(&mut self) {
        let asked_at = self.journal.len();
        let asked_ms = self.wall_ms(self.center.clock_ahead_ms);
        let change = SettingsChange { public: Some(false), ..Default::default() };
        self.call(settings_request(change), move |world, response| {
            if let Some(Ok(_)) = response {
                world.note(Fact::Closed { asked_at, asked_ms });
            }
        });
    }

    pub(super) fn delete_channel(&mut self) {
        self.submit(STATE, Write::Delete, machine::Write::delete(), None);
    }

    fn submit(
        &mut self,
        channel: Channel,
        what: Write,
        request: machine::Write<Published>,
        upload: Option<Value>,
    ) -> usize {
        let write = self.operator.writes;
        self.operator.writes += 1;
        let messages = if let Write::Messages { bodies, .. } = &what { bodies.len() as u64 } else { 1 };
        self.note(Fact::Submitted { write, channel, what });
        let idempotency = Some(Idempotency { key: write.to_string(), fingerprint: [0; 32] });
        // The store then shows which write sent a message.
        let author = if channel == MESSAGES { write.to_string() } else { "ci".to_owned() };
        let writer = Writer { author, idempotency, ..Writer::default() };
        self.try_write(write, Submission { channel, writer, request, messages, upload }, false);
        write
    }

    /// Repeats the request under its idempotency key until there is an answer.
    fn try_write(&mut self, write: usize, submission: Submission, in_doubt: bool) {
        submission.upload.iter().for_each(|blob| self.center.blobs.hold(blob));
        let request = Request::write(
            name_of(submission.channel),
            submission.writer.clone(),
            submission.request.clone(),
        );
        self.call(request, move |world, answer| {
            let serial = world.next_serial();
            submission.upload.iter().for_each(|blob| world.center.blobs.release(blob, serial));
            match answer.filter(|_| !(world.stormy && world.one_in(10))) {
                Some(Ok(published)) => {
                    world.operator.answered.push((channel_of(&published.channel), published.version));
                    if let Some(last) = published.number {
                        world.operator.numbers.extend(last + 1 - submission.messages..=last);
                    }
                    world.note(Fact::Answered {
                        write,
                        version: published.version.get(),
                        digest: published.digest.to_string(),
                        created: published.created,
                    });
                }
                // A restore forgets idempotency keys, so a refusal says nothing of an earlier try.
                Some(Err(refusal)) if !in_doubt || refusal.code != ErrorCode::Unavailable => {
                    world.note(Fact::Remark(format!("write {write}: {refusal}")));
                    if !in_doubt || !world.journal.iter().any(|entry| entry.fact == Fact::Restored) {
                        world.note(Fact::Refused { write });
                    }
                }
                _ => world.after(200..3000, move |world| world.try_write(write, submission, true)),
            }
        });
    }

    pub(super) fn steer_rollout(&mut self, promote: bool) {
        if promote {
            self.note(Fact::Promoted { channel: STATE });
        }
        let command = if promote { machine::Write::promote } else { machine::Write::abort };
        self.call(
            Request::write(name_of(STATE), Writer::default(), command(RolloutCommand::default())),
            |_, _| {},
        );
    }

    pub(super) fn audit(&mut self, channel: Channel) {
        let timeout = Some(Duration::from_secs(3));
        self.ask(move || Request::audit(name_of(channel), AuditRequest { timeout }), |_, _| {});
    }

    /// Does what an operator would about a paused rollout, a divergence and a lock.
    pub(super) fn resolve_incidents(&mut self) {
        self.read(STATE, Read::rollout, |world, rollout| match rollout.state {
            RolloutState::Paused => world.steer_rollout(false),
            RolloutState::RolledBack => world.note(Fact::Happened("rolled back")),
            RolloutState::Done => world.note(Fact::Happened("rolled out")),
            _ => {}
        });
        for keep in [Keep::Fleet, Keep::Center, Keep::Settings].into_iter().skip(self.random.usize(..2)) {
            let request = Request::recover("ci".into(), RecoverRequest { channel: None, all: true, keep });
            let delay_ms = match keep {
                Keep::Fleet => 0..1,
                Keep::Center => 1000..1001,
                Keep::Settings => 1500..1501,
            };
            self.after(delay_ms, move |world| {
                if keep == Keep::Settings {
                    world.note(Fact::Unlocking);
                }
                world.call(request, |world, answer| {
                    if matches!(answer, Some(Ok(done)) if done.channels.iter().any(|it| it.created)) {
                        world.note(Fact::Happened("diverged"));
                    }
                });
            });
        }
    }
}

fn settings_request(change: SettingsChange) -> Request<Settings> {
    let admin = Writer { is_admin: true, ..Writer::default() };
    Request::write(name_of(STATE), admin, machine::Write::settings(change))
}

/// What it takes to make a write's request again.
struct Submission {
    channel: Channel,
    writer: Writer,
    request: machine::Write<Published>,
    /// How many numbers the write takes, if it sends messages.
    messages: u64,
    upload: Option<Value>,
}
