//! The edge that stands for one client instance. The client's connections and the relay's shard both use it.

mod watches;

use std::time::Instant;

use deltafan_core::{ChannelName, EdgeId, Labels, Position};
use deltafan_server::HttpError;
use parking_lot::Mutex;
use tokio::sync::Notify;

pub use self::watches::Step;
use self::watches::Watches;
pub(crate) use self::watches::{Item, Lacking, Receipt};
use crate::{view::View, who::Who};

/// A client instance. The relay gives it views, and takes its steps.
#[derive(Debug)]
pub struct Edge {
    number: u64,
    id: Option<EdgeId>,
    pub(crate) state: Mutex<State>,
    /// Wakes its listeners when the client lacks something, or the edge has ended.
    pub(crate) changed: Notify,
}

#[derive(Debug)]
pub(crate) struct State {
    pub(crate) who: Who,
    pub(crate) watches: Watches,
    /// How many of its watches are counted against its token's quota.
    pub(crate) counted: usize,
    /// The relay has been given a [`Step::Join`] with the present labels.
    pub(crate) has_joined: bool,
    /// The relay has been asked to take its steps, and has not yet.
    pub(crate) is_queued: bool,
    /// Why the edge has ended, if it has.
    pub(crate) ended: Option<Box<HttpError>>,
    /// It had no watch at the last review, and has had no new listener since.
    pub(crate) is_idle: bool,
    /// When it last lost a label.
    pub(crate) relabelled_at: Option<Instant>,
    /// Its client has shown that it can confirm what it is sent.
    pub(crate) can_confirm: bool,
}

impl State {
    /// Fails with the cause if the edge has ended.
    pub(crate) fn check_not_ended(&self) -> Result<(), HttpError> {
        self.ended.as_deref().cloned().map_or(Ok(()), Err)
    }

    /// Starts over as a new subscriber with other labels, since those may put the edge in another wave.
    pub(crate) fn rejoin_with(&mut self, labels: &Labels) {
        self.who.labels = labels.clone();
        self.has_joined = false;
        self.watches.ask_again();
    }
}

impl Edge {
    pub(crate) fn new(number: u64, who: Who) -> Self {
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

    /// A number that no other edge of this relay's gateways has.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The edge's id. An observer has none.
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
        if !state.has_joined {
            state.has_joined = true;
            steps.push(Step::Join(state.who.clone()));
        }
        state.watches.advance(&mut steps);
        steps
    }

    /// Gives the edge the version that it is to have, or the reason why it cannot have the channel. The relay
    /// should take its steps afterwards.
    pub fn deliver(&self, channel: &ChannelName, view: Result<View, HttpError>) {
        if self.state.lock().watches.deliver(channel, view) {
            self.changed.notify_waiters();
        }
    }

    /// The position that the client last showed that it has, for an audit. It is `None` while the client lacks
    /// something.
    pub fn position(&self, channel: &ChannelName) -> Option<Position> {
        self.state.lock().watches.position(channel)
    }
}
