//! Edges that come, and go for good: new machines, pods, deaths, `forget` and enrolment.

use deltafan_api::{ErrorCode, ForgetRequest};
use deltafan_center::machine::{Request, is_id_taken};

use super::{MESSAGES, STATE, World, application::Disk};
use crate::facts::{Channel, Edge, Fact, Forgetting, Presence};

impl World {
    /// The subscribers that are not gone for good.
    pub(super) fn living(&self) -> Vec<Edge> {
        (0..self.edges.len()).filter(|edge| !self.edges[*edge].is_gone).collect()
    }

    pub(super) fn living_edges_of(&self, channel: Channel) -> Vec<Edge> {
        let mut edges = self.living();
        edges.retain(|edge| self.edges[*edge].channel == channel && self.edges[*edge].id().is_some());
        edges
    }

    pub(super) fn some_channel(&mut self) -> Channel {
        if self.one_in(4) { MESSAGES } else { STATE }
    }

    /// Has `event` happen to some edge, if the channel that is picked has one.
    pub(super) fn with_some_edge(&mut self, event: impl FnOnce(&mut Self, Edge)) {
        let channel = self.some_channel();
        let edges = self.living_edges_of(channel);
        if let Some(edge) = self.random.choice(edges) {
            event(self, edge);
        }
    }

    /// The edge dies without a word, and never starts again.
    pub(super) fn destroy_edge(&mut self, edge: Edge) {
        self.kill_edge(edge);
        self.note_gone(edge);
    }

    /// The edge says goodbye, as at a reboot, and never starts again.
    pub(super) fn retire_edge(&mut self, edge: Edge) {
        self.stop_edge(edge);
        self.note_gone(edge);
    }

    /// A pod is soon replaced by one with a fresh id. Any other edge stays away until an operator replaces it.
    fn note_gone(&mut self, edge: Edge) {
        let node = &mut self.edges[edge];
        node.is_gone = true;
        let channel = node.channel;
        if node.habits.presence == Presence::Ephemeral {
            self.after(0..3000, move |world| world.add_edge(channel, Presence::Ephemeral));
        } else if self.random.bool() {
            self.after(2000..20_000, move |world| {
                if world.stormy {
                    world.replace_edge(edge);
                }
            });
        }
    }

    pub(super) fn replace_a_pod(&mut self) {
        let mut pods = self.living();
        pods.retain(|edge| self.edges[*edge].habits.presence == Presence::Ephemeral);
        match self.random.choice(pods) {
            Some(pod) if self.random.bool() => self.destroy_edge(pod),
            Some(pod) => self.retire_edge(pod),
            None => self.add_edge(STATE, Presence::Ephemeral),
        }
    }

    /// Replaces a pod every few seconds, until the storm is over.
    pub(super) fn churn(&mut self) {
        if self.stormy {
            self.replace_a_pod();
            self.after(2000..8000, Self::churn);
        }
    }

    /// The call to forget may overtake the edge's last reports.
    pub(super) fn stop_and_forget(&mut self, edge: Edge) {
        self.retire_edge(edge);
        self.after(0..200, move |world| world.forget(edge, |_| {}));
    }

    /// Makes one call, and later looks whether the edge has come back.
    pub(super) fn forget(&mut self, edge: Edge, then: impl FnOnce(&mut Self) + 'static) {
        let node = &self.edges[edge];
        let channel = node.channel;
        let request = ForgetRequest { edges: node.id().cloned().into_iter().collect(), ..Default::default() };
        let asked_at = self.journal.len();
        self.note(Fact::ForgetAsked { edge });
        self.call(Request::forget(request), move |world, response| {
            let outcome = match response {
                Some(Ok(_)) => Forgetting::Done,
                Some(Err(refusal)) if refusal.code == ErrorCode::NotFound => Forgetting::Done,
                Some(Err(refusal)) if refusal.code == ErrorCode::Conflict => Forgetting::Refused,
                _ => Forgetting::Unknown,
            };
            world.note(Fact::ForgetEnded { edge, outcome, asked_at });
            world.after(0..5000, move |world| world.read_ledger(channel, |_| {}));
            world.after(0..3000, then);
        });
    }

    /// Frees the id of an edge that is gone, and gives it to a new machine.
    fn replace_edge(&mut self, edge: Edge) {
        self.forget(edge, move |world| world.enrol(edge));
    }

    /// A new machine asks for the edge's id. It is switched on only in place of an edge that is gone.
    pub(super) fn enrol(&mut self, edge: Edge) {
        let id = self.edges[edge].id().expect("an observer does not enrol").clone();
        let asked_at = self.journal.len();
        self.call(Request::is_counted(id), move |world, response| {
            let Some(Ok(is_counted)) = response else { return };
            // The fleet shares one token, so only the ledger holds ids.
            let is_granted = !is_id_taken(is_counted, &[], world.center.settings.forget_ephemeral_after);
            world.note(Fact::Enrolment { edge, is_granted, asked_at });
            let node = &mut world.edges[edge];
            if is_granted && node.is_gone {
                node.is_gone = false;
                node.disk = Disk::default();
                world.note(Fact::LostDisk { edge });
                world.start_edge(edge);
            }
        });
    }

    /// Forgets every edge that is gone, replaces some, and sees that each channel has an edge.
    pub(super) fn clear_away_the_dead(&mut self) {
        for edge in 0..self.edges.len() {
            let node = &self.edges[edge];
            if !node.is_gone {
                continue;
            }
            if node.habits.presence != Presence::Ephemeral && self.random.bool() {
                self.replace_edge(edge);
            } else {
                self.forget(edge, |_| {});
            }
        }
        for channel in [STATE, MESSAGES] {
            if self.living_edges_of(channel).is_empty() {
                self.add_edge(channel, Presence::Steady);
            }
        }
    }
}
