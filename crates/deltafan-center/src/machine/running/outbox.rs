//! The responses, messages and events that the center's parts have made, until they are handed out.

use std::collections::VecDeque;

use deltafan_link::Down;

use crate::machine::asking::{RequestId, Response};
use crate::machine::delivering::link::LinkId;
use crate::new_event::NewEvent;

#[derive(Debug, Default)]
pub(crate) struct Outbox {
    responses: VecDeque<(RequestId, Response)>,
    messages: VecDeque<(LinkId, Down)>,
    events: VecDeque<NewEvent>,
}

impl Outbox {
    pub(crate) fn respond(&mut self, request: RequestId, response: Response) {
        self.responses.push_back((request, response));
    }

    /// The message is dropped if the link has ended.
    pub(crate) fn send(&mut self, link: LinkId, message: Down) {
        self.messages.push_back((link, message));
    }

    /// Records an event that belongs to no write. A write's event travels in its commit instead.
    pub(crate) fn record(&mut self, event: NewEvent) {
        self.events.push_back(event);
    }

    pub(crate) fn next_event(&mut self) -> Option<NewEvent> {
        self.events.pop_front()
    }

    pub(crate) fn next_response(&mut self) -> Option<(RequestId, Response)> {
        self.responses.pop_front()
    }

    pub(crate) fn next_message(&mut self) -> Option<(LinkId, Down)> {
        self.messages.pop_front()
    }
}
