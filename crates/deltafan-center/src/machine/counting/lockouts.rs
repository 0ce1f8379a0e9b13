//! The edges that relays have lately turned away, so that an operator sees more than "offline".
//!
//! These records are kept in memory only. An edge that is locked out tries again within the hour, so a
//! restarted center soon hears of it again.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::time::Duration;

use deltafan_api::EdgeRefusal;
use deltafan_core::protocol::code;
use deltafan_core::{ChannelName, EdgeId};
use deltafan_link::TurnedAway;
use deltafan_server::quota::{Limit, Quota};
use rpds::RedBlackTreeMapSync;

use crate::machine::delivering::relays::Site;
use crate::machine::running::time::WallMs;

const KEPT_FOR: Duration = Duration::from_secs(2 * 60 * 60);
const LIMIT: Limit = Limit { overall: 200_000, per_token: 100_000 };
/// A relay may report the end of an edge's old stream this long after it has refused the edge's next request.
/// A contact within this time therefore does not show that the edge has got back in.
const REPORT_LAG: Duration = Duration::from_secs(2);
/// The codes that are recorded, each with what the operator is told.
const REASONS: [(&str, &str); 5] = [
    (code::TOKEN_EXPIRED, "refused: its token has expired; `deltafan edges readmit` lets it back in"),
    (code::TOKEN_REVOKED, "refused: its token was revoked; `deltafan edges readmit` lets it back in"),
    (
        code::FORBIDDEN,
        "refused: its token does not cover the channel; `deltafan edges readmit --channel` adds it",
    ),
    (
        code::ALREADY_ENROLLED,
        "a second machine was refused this id; if that one replaces the first, `deltafan forget` frees it",
    ),
    (
        code::TOKEN_USED_UP,
        "refused: its enrolment token has expired, was revoked, or has reached its --max-uses",
    ),
];

/// One refusal of an edge, with where and when it happened.
#[derive(Debug, Clone)]
pub(crate) struct Lockout {
    refusal: TurnedAway,
    reason: &'static str,
    relay: Site,
    at: WallMs,
}

impl Lockout {
    pub(crate) fn relay(&self) -> &Site {
        &self.relay
    }

    pub(crate) fn reason(&self) -> &'static str {
        self.reason
    }

    /// Whether this refusal keeps the edge from `channel`. A refused enrolment does not, because it concerns
    /// another machine than the one that has the id.
    pub(crate) fn keeps_from(&self, channel: &ChannelName) -> bool {
        let is_of_an_enrolment = matches!(&*self.refusal.code, code::ALREADY_ENROLLED | code::TOKEN_USED_UP);
        !is_of_an_enrolment && self.refusal.channel.as_ref().is_none_or(|own| own == channel)
    }

    /// Whether an edge that was last heard at this time has got in since.
    pub(crate) fn ended_by(&self, contact: WallMs) -> bool {
        contact.since(self.at) > REPORT_LAG
    }

    pub(crate) fn describe(&self) -> EdgeRefusal {
        let TurnedAway { token, code, channel, .. } = self.refusal.clone();
        EdgeRefusal {
            code,
            reason: self.reason.to_owned(),
            token: token.to_string(),
            channel,
            at: self.at.into(),
        }
    }
}

/// The newest refusal of each edge. A clone is a snapshot, and costs one pointer.
#[derive(Debug, Clone, Default)]
pub(crate) struct Recent(RedBlackTreeMapSync<EdgeId, Lockout>);

impl Recent {
    pub(crate) fn of(&self, edge: &EdgeId, now: WallMs) -> Option<&Lockout> {
        self.0.get(edge).filter(|lockout| now.since(lockout.at) < KEPT_FOR)
    }

    pub(crate) fn ids_after(&self, after: Option<EdgeId>) -> impl Iterator<Item = &EdgeId> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.0.range((start, Bound::Unbounded)).map(|(edge, _)| edge)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Lockouts {
    recent: Recent,
    by_age: BTreeSet<(WallMs, EdgeId)>,
    quota: Quota,
}

impl Lockouts {
    pub(crate) fn recent(&self) -> &Recent {
        &self.recent
    }

    pub(crate) fn note(&mut self, refusal: TurnedAway, relay: Site, now: WallMs) {
        let Some((_, reason)) = REASONS.into_iter().find(|(code, _)| *code == refusal.code) else { return };
        self.drop_some_outdated(now);
        let edge = refusal.edge.clone();
        let before = self.remove(&edge);
        if self.quota.check(Some(&refusal.token), 1, LIMIT).is_err() {
            return;
        }
        if before.is_none() && refusal.code == code::ALREADY_ENROLLED {
            tracing::warn!(%edge, "a second machine tried to enrol under this id");
        }
        self.quota.take(Some(&refusal.token), 1);
        self.by_age.insert((now, edge.clone()));
        self.recent.0.insert_mut(edge, Lockout { refusal, reason, relay, at: now });
    }

    pub(crate) fn remove(&mut self, edge: &EdgeId) -> Option<Lockout> {
        let lockout = self.recent.0.get(edge)?.clone();
        self.recent.0.remove_mut(edge);
        self.by_age.remove(&(lockout.at, edge.clone()));
        self.quota.give_back(Some(&lockout.refusal.token), 1);
        Some(lockout)
    }

    /// Each new record drops up to two old ones, so they go faster than they come and no timer is needed.
    fn drop_some_outdated(&mut self, now: WallMs) {
        let outdated = self.by_age.iter().take(2).filter(|(at, _)| now.since(*at) >= KEPT_FOR);
        let edges: Vec<_> = outdated.map(|(_, edge)| edge.clone()).collect();
        for edge in &edges {
            self.remove(edge);
        }
    }
}
