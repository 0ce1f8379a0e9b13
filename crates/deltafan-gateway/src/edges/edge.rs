//! One client instance, shared by its connections and the relay's shard.

use std::time::Instant;

use deltafan_core::{ChannelName, EdgeId, Labels, Position};
use deltafan_server::HttpError;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::watches::{Step, Watches};
use crate::{View, Who};

/// A client instance. The relay gives it views, and takes its steps.
#[derive(Debug)]
pub struct Edge {
    number: u64,
    id: Option<EdgeId>,
    pub(super) state: Mutex<State>,
    /// Wakes its listeners when the client lacks something, or the edge has ended.
    pub(super) changed: Notify,
}

#[derive(Debug)]
pub(super) struct State {
    pub(super) who: Who,
    pub(super) watches: Watches,
    /// The watches that are counted against its token.
    pub(super) counted: usize,
    pub(super) has_joined: bool,
    /// The relay has been asked to take its steps, and has not yet.
    pub(super) is_queued: bool,
    pub(super) ended: Option<Box<HttpError>>,
    /// It had no watch at the last review, and has had no new listener since.
    pub(super) is_idle: bool,
    /// When it last lost a label.
    pub(super) relabelled_at: Option<Instant>,
    /// Its client has shown that it can confirm what it is sent.
    pub(super) can_confirm: bool,
}

impl State {
    pub(super) fn rejoin_with(&mut self, labels: &Labels) {
        (self.who.labels, self.has_joined) = (labels.clone(), false);
        self.watches.ask_again();
    }
}

impl Edge {
    pub(super) fn new(number: u64, who: Who) -> Self {
        let state = State {
            watches: Watches::default(),
            counted: 0,
            has_joined: false,
            is_queued: false,
            ended: None,
            is_idle: false,
            relabelled_at: None,
            can_confirm: false,
            who,
        };
        Self { number, id: state.who.edge.clone(), state: Mutex::new(state), changed: Notify::new() }
    }

    /// No other edge of this relay has the same.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// `None` for an observer.
    pub fn id(&self) -> Option<&EdgeId> {
        self.id.as_ref()
    }

    /// What the relay must now do for it, in order.
    pub fn take_steps(&self) -> Vec<Step> {
        let mut state = self.state.lock();
        state.is_queued = false;
        if state.ended.is_some() {
            return vec![Step::Part];
        }
        let mut steps = Vec::new();
        if !std::mem::replace(&mut state.has_joined, true) {
            steps.push(Step::Join(state.who.clone()));
        }
        state.watches.advance(&mut steps);
        steps
    }

    /// Takes the version that it is to have, or the reason why it cannot have the channel. Steps may follow.
    pub fn deliver(&self, channel: &ChannelName, view: Result<View, HttpError>) {
        if self.state.lock().watches.deliver(channel, view) {
            self.changed.notify_waiters();
        }
    }

    /// For an audit: what the client last said that it has. `None` while it lacks something.
    pub fn position(&self, channel: &ChannelName) -> Option<Position> {
        self.state.lock().watches.position(channel)
    }
}
