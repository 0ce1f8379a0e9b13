//! Churn: when the next edge is due to leave, and what is left of those that have.

use std::collections::VecDeque;
use std::time::Duration;

use super::edge::Edge;
use super::orders::{Churn, Departures};
use crate::clock::Moment;

/// Closing resets the connection, which could keep the relay from reading the goodbye.
const LINGER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Turnover {
    /// With the time at which the last edge was due to leave.
    churn: Option<(Churn, Moment)>,
    lingering: VecDeque<(Moment, Edge)>,
    pub(super) departures: Departures,
}

impl Turnover {
    pub(super) fn set(&mut self, churn: Option<Churn>) {
        self.churn = churn.map(|churn| (churn, Moment::now()));
    }

    pub(super) fn is_busy(&self) -> bool {
        self.churn.is_some() || !self.lingering.is_empty()
    }

    /// Gives the terms once for each of `edges` that is due to leave.
    pub(super) fn next_due(&mut self, edges: usize, now: Moment) -> Option<Churn> {
        while self.lingering.pop_front_if(|(until, _)| *until <= now).is_some() {}
        let (churn, last_at) = self.churn.as_mut().filter(|_| edges > 0)?;
        let due_at = last_at.after(churn.mean_life / edges as u32);
        (due_at <= now).then(|| {
            *last_at = due_at;
            *churn
        })
    }

    pub(super) fn see_off(&mut self, edge: Edge, said_goodbye: bool, now: Moment) {
        if said_goodbye {
            self.departures.goodbyes += 1;
            self.lingering.push_back((now.after(LINGER), edge));
        } else {
            self.departures.vanished += 1;
        }
    }
}
