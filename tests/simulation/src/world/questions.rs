//! What people and programs ask the center, and what it replies.

use std::ops::Range;

use deltafan_api::{EdgesQuery, ErrorCode, HistoryQuery, ResultsQuery, StatusQuery};
use deltafan_center::machine::{Read, Request};
use deltafan_core::{EdgeId, Version};

use super::{MESSAGES, STATE, World, name_of};
use crate::facts::{Channel, Counts, Edge, Entry, Fact, Status, WAIT_MS, Write};

const RETRY_MS: Range<u64> = 200..1000;

impl World {
    /// Asks again while the center says that it is unavailable, as one that has just started may.
    pub(super) fn ask<Body: 'static>(
        &mut self,
        request: impl Fn() -> Request<Body> + 'static,
        take: impl FnOnce(&mut Self, Body) + 'static,
    ) {
        self.call(request(), move |world, response| match response {
            Some(Ok(reply)) => take(world, reply),
            Some(Err(refusal)) if refusal.code == ErrorCode::Unavailable => {
                world.after(RETRY_MS, move |world| world.ask(request, take));
            }
            _ => {}
        });
    }

    /// As [`Self::ask`], for a question about one channel.
    pub(super) fn read<Body: 'static>(
        &mut self,
        channel: Channel,
        read: impl Fn() -> Read<Body> + 'static,
        take: impl FnOnce(&mut Self, Body) + 'static,
    ) {
        self.ask(move || Request::read(name_of(channel), read()), take);
    }

    pub(super) fn find_edge(&self, id: &EdgeId) -> Option<Edge> {
        self.edges.iter().position(|node| node.id() == Some(id))
    }

    fn edge_named(&self, id: &EdgeId) -> Edge {
        self.find_edge(id).expect("a known edge")
    }

    pub(super) fn read_some_results(&mut self) {
        let number = self.some_message();
        self.read_results(number);
    }

    pub(super) fn read_all_results(&mut self) {
        let numbers: Vec<_> = self.operator.numbers.iter().rev().take(12).copied().collect();
        for number in numbers {
            self.read_results(number);
        }
    }

    fn read_results(&mut self, number: u64) {
        let asked_at = self.journal.len();
        self.read(
            MESSAGES,
            move || Read::results(number, ResultsQuery::default()),
            move |world, results| {
                let counts = results.counts;
                let not_run =
                    counts.failed + counts.expired + counts.cancelled + counts.unknown + counts.pending;
                world.note(Fact::Results {
                    number,
                    ran: counts.ran,
                    not_run,
                    left: results.left,
                    is_partial: results.partial,
                    asked_at,
                });
                for row in results.edges {
                    let edge = world.edge_named(&row.edge);
                    world.note(Fact::Reported {
                        edge,
                        number,
                        outcome: row.outcome.to_string(),
                        output: row.output,
                    });
                }
            },
        );
    }

    pub(super) fn read_histories(&mut self) {
        [STATE, MESSAGES].into_iter().for_each(|channel| self.read_history(channel));
    }

    fn read_history(&mut self, channel: Channel) {
        // A slow reply could lack the versions that history has dropped meanwhile.
        self.center.jobs_take_no_time = true;
        let (asked_at, request) =
            (self.journal.len(), Request::read(name_of(channel), Read::history(HistoryQuery::default())));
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
                Some(Ok(history)) => history.versions,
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

    /// The last few versions of the channel that were answered, newest first.
    pub(super) fn recent_versions(&self, channel: Channel) -> Vec<Version> {
        let answered = self.operator.answered.iter().rev().filter(|(own, _)| *own == channel);
        answered.take(4).map(|(_, version)| *version).collect()
    }

    pub(super) fn read_ledger_of_recent_versions(&mut self) {
        for version in self.recent_versions(STATE) {
            self.read_ledger_of(STATE, Some(version), |_| {});
        }
    }

    fn read_ledger_of(
        &mut self,
        channel: Channel,
        version: Option<Version>,
        then: impl FnOnce(&mut Self) + 'static,
    ) {
        let asked_at = self.journal.len();
        let query = EdgesQuery { version, ..EdgesQuery::default() };
        self.read(
            channel,
            move || Read::edges(query.clone()),
            move |world, list| {
                for row in list.edges {
                    world.note(Fact::Counted {
                        edge: world.edge_named(&row.edge),
                        of: version.map(Version::get),
                        applied: row.applied_version.get(),
                        state: row.state.to_string(),
                        asked_at,
                    });
                }
                then(world);
            },
        );
    }

    /// Asks about the newest version of either channel, one of its last few, or one message.
    pub(super) fn ask_about_something(&mut self, wait: Option<u64>) {
        let channel = self.some_channel();
        let mut query = StatusQuery::default();
        if channel == MESSAGES && self.random.bool() {
            query.number = Some(self.some_message());
        } else if self.random.bool() {
            let versions = self.recent_versions(channel);
            query.version = self.random.choice(versions);
        }
        self.read_status(channel, query, wait, |_| {});
    }

    /// Waits for every edge to confirm the newest version.
    pub(super) fn wait_for_all(&mut self, channel: Channel) {
        self.read_status(channel, StatusQuery::default(), Some(100), |_| {});
    }

    /// Waits for every edge to confirm each of the last few versions.
    pub(super) fn wait_for_recent_versions(&mut self, channel: Channel) {
        for version in self.recent_versions(channel) {
            let query = StatusQuery { version: Some(version), ..StatusQuery::default() };
            self.read_status(channel, query, Some(100), |_| {});
        }
    }

    /// `wait` is the percentage of acks to wait for.
    pub(super) fn read_status(
        &mut self,
        channel: Channel,
        mut query: StatusQuery,
        wait: Option<u64>,
        then: impl FnOnce(&mut Self) + 'static,
    ) {
        query.wait = wait.map(|percent| percent as f64);
        query.timeout = Some(WAIT_MS as f64 / 1000.0);
        let number = query.number;
        let began = self.now;
        let asked_at = self.journal.len();
        self.ask(
            move || Request::status(name_of(channel), query.clone()),
            move |world, status| {
                world.note(Fact::Status(Status {
                    channel,
                    version: status.version.get(),
                    counts: plain(status.counts),
                    regions: status.regions.iter().map(|region| plain(region.counts)).collect(),
                    wait,
                    reached: status.reached,
                    is_rolled_back: status.rolled_back,
                    number,
                    asked_at,
                    took_ms: (world.now - began).as_millis() as u64,
                }));
                then(world);
            },
        );
    }
}

fn plain(counts: deltafan_api::Counts) -> Counts {
    Counts {
        total: counts.total,
        acked: counts.acked,
        failed: counts.failed,
        pending: counts.pending,
        offline: counts.offline,
        held: counts.held,
        expected: counts.expected,
        left: counts.left,
        ack_rate: counts.ack_rate,
    }
}
