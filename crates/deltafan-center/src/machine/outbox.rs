//! What the center's parts want said to callers and to relays.

use std::collections::VecDeque;

use deltafan_link::Down;

use super::link::LinkId;
use super::request::{RequestId, Response};

#[derive(Debug, Default)]
pub(crate) struct Outbox {
    responses: VecDeque<(RequestId, Response)>,
    messages: VecDeque<(LinkId, Down)>,
}

impl Outbox {
    pub(crate) fn respond(&mut self, request: RequestId, response: Response) {
        self.responses.push_back((request, response));
    }

    /// The message is dropped if the link has ended.
    pub(crate) fn send(&mut self, link: LinkId, message: Down) {
        self.messages.push_back((link, message));
    }

    pub(crate) fn next_response(&mut self) -> Option<(RequestId, Response)> {
        self.responses.pop_front()
    }

    pub(crate) fn next_message(&mut self) -> Option<(LinkId, Down)> {
        self.messages.pop_front()
    }
}
