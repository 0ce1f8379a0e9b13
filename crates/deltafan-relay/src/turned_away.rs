//! Telling the center which edges the relay turns away. The rate is limited, so that no token can flood the center.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use deltafan_core::{ChannelName, EdgeId};
use deltafan_link::{TurnedAway, Up, quic::Sender};
use deltafan_server::token::Claims;
use parking_lot::Mutex;

const PERIOD: Duration = Duration::from_secs(1);
/// The most messages in one period, for one token and for all together.
const PER_TOKEN: u32 = 200;
const OVERALL: u32 = 2000;

/// How many messages the holders of refused tokens have caused in the present period.
#[derive(Default)]
struct Spent {
    since: Option<Instant>,
    overall: u32,
    by_token: HashMap<String, u32>,
}

#[derive(Default)]
pub(crate) struct Refusals {
    center: Mutex<Option<Sender<Up>>>,
    spent: Mutex<Spent>,
}

impl Refusals {
    pub(crate) fn set_center(&self, center: Option<Sender<Up>>) {
        *self.center.lock() = center;
    }

    /// Whether the holder of these claims may cause one more message to the center. If so, the message is counted.
    pub(crate) fn has_room(&self, claims: &Claims) -> bool {
        let mut spent = self.spent.lock();
        if spent.since.is_none_or(|since| since.elapsed() >= PERIOD) {
            *spent = Spent { since: Some(Instant::now()), ..Spent::default() };
        }
        let has_room =
            spent.overall < OVERALL && spent.by_token.get(&claims.id).is_none_or(|own| *own < PER_TOKEN);
        if has_room {
            spent.overall += 1;
            *spent.by_token.entry(claims.id.clone()).or_default() += 1;
        }
        has_room
    }

    /// Tells the center that an edge was refused with `code`. Losing this message does no harm, because the edge will
    /// try again and be reported again.
    pub(crate) fn report(
        &self,
        claims: &Claims,
        edge: Option<&EdgeId>,
        code: &str,
        channel: Option<&ChannelName>,
    ) {
        if let Some(edge) = edge
            && claims.require_edge(edge).is_ok()
            && self.has_room(claims)
            && let Ok(token) = claims.id.parse()
            && let Some(center) = &*self.center.lock()
        {
            let refusal =
                TurnedAway { edge: edge.clone(), token, code: code.to_owned(), channel: channel.cloned() };
            let _ = center.try_send(Up::Refused(refusal));
        }
    }
}
