//! The edges that relays have lately turned away, so that an operator sees more than "offline".
//!
//! They are kept in memory only. An edge that is locked out tries again within the hour, and so is noted again.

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
/// The end of a refused stream may be reported this long after the next refusal.
const REPORT_LAG: Duration = Duration::from_secs(2);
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

    /// Whether this is about the machine that has the id, and keeps that from `channel`.
    pub(crate) fn keeps_from(&self, channel: &ChannelName) -> bool {
        ![code::ALREADY_ENROLLED, code::TOKEN_USED_UP].contains(&&*self.refusal.code)
            && self.refusal.channel.as_ref().is_none_or(|own| own == channel)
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

/// The newest refusal of each edge, as of one moment. A copy is free.
#[derive(Debug, Clone, Default)]
pub(crate) struct Recent(RedBlackTreeMapSync<EdgeId, Lockout>);

impl Recent {
    pub(crate) fn of(&self, edge: &EdgeId, now: WallMs) -> Option<&Lockout> {
        self.0.get(edge).filter(|lockout| now.since(lockout.at) < KEPT_FOR)
    }

    pub(crate) fn ids_after(&self, after: Option<EdgeId>) -> impl Iterator<Item = &EdgeId> {
        self.0
            .range((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
            .map(|(edge, _)| edge)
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
        let outdated = self.by_age.iter().take(2).filter(|(at, _)| now.since(*at) >= KEPT_FOR);
        outdated
            .map(|(_, edge)| edge.clone())
            .collect::<Vec<_>>()
            .iter()
            .for_each(|edge| _ = self.remove(edge));
        let (edge, before) = (refusal.edge.clone(), self.remove(&refusal.edge));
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
}
