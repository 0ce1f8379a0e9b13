//! Which machine may have a token that the center keeps for an edge: at enrolment, or as a successor.

use std::time::{Duration, SystemTime};

use deltafan_core::ValueHash;
use deltafan_server::token::{Claims, unix_seconds};
use serde::{Deserialize, Serialize};

/// A readmission stays open this long, which is enough for a device that is seldom switched on.
const READMISSION: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// A holder remembers this many replaced tokens. When the list is full, one from the middle goes: a client that keeps
/// no renewals starts with its first token every time, so the oldest must stay.
const MAX_REPLACED: usize = 64;

/// The token that a machine wants to trade.
#[derive(Clone, Copy)]
pub(super) struct Shown<'a> {
    pub(super) claims: &'a Claims,
    pub(super) is_revoked: bool,
}

/// What is known of the machine that may have a token. The names of the fields are part of the stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Holder {
    /// The ids of the tokens that can be traded for this one, oldest first.
    replaces: Vec<String>,
    /// The hash of the machine's secret, from its enrolment or from the trade that followed a readmission.
    proof: Option<ValueHash>,
    is_enrolled: bool,
    /// Until this time, in Unix seconds, a token that an operator has revoked or that has expired can be traded too.
    readmitted_until: Option<u64>,
    /// Whether this token was offered in place of a shared one that was not revoked then. Revoking the shared token
    /// later ends the offer.
    ends_with_shared: bool,
}

impl Holder {
    pub(super) fn enrolled(secret: &str) -> Self {
        Self { proof: Some(ValueHash::of(secret)), is_enrolled: true, ..Self::default() }
    }

    pub(super) fn is_enrolled(&self) -> bool {
        self.is_enrolled
    }

    /// Whether the machine has a secret that tells it from another with a copy of its token.
    pub(super) fn has_proof(&self) -> bool {
        self.proof.is_some()
    }

    pub(super) fn enrolled_with(&self, secret: &str) -> bool {
        self.is_enrolled && self.proof == Some(ValueHash::of(secret))
    }

    pub(super) fn is_readmitted(&self, now: SystemTime) -> bool {
        self.readmitted_until.is_some_and(|until| unix_seconds(now) < until)
    }

    pub(super) fn replaces(&self, id: &str) -> bool {
        self.replaces.iter().any(|own| own == id)
    }

    /// The holder of the token that takes the place of `id`.
    pub(super) fn after(&self, id: &str) -> Self {
        let mut next = self.clone();
        if next.replaces.len() == MAX_REPLACED {
            next.replaces.remove(MAX_REPLACED / 2);
        }
        next.replaces.push(id.to_owned());
        next
    }

    /// Opens a readmission. If the machine's secret is known, it must show that. Otherwise the first machine that
    /// comes gets the token.
    pub(super) fn readmitted(self, now: SystemTime) -> Self {
        Self { readmitted_until: Some(unix_seconds(now + READMISSION)), ends_with_shared: false, ..self }
    }

    /// Makes the readmission end if the shared token is revoked before a machine has claimed it.
    pub(super) fn ending_with_shared(self) -> Self {
        Self { ends_with_shared: true, ..self }
    }

    /// Offers the token only to a machine that holds the token `id`. That machine may have lost its secret, so it need
    /// not show one, unless it enrolled.
    pub(super) fn holding(self, id: &str) -> Self {
        Self { replaces: vec![id.to_owned()], proof: self.proof.filter(|_| self.is_enrolled), ..self }
    }

    /// The holder once `shown` has been traded, or `None` if the trade is not allowed.
    pub(super) fn trade(&self, shown: Shown<'_>, secret: &str, now: SystemTime) -> Option<Self> {
        let proof = ValueHash::of(secret);
        let is_another_machine = self.proof.is_some_and(|own| own != proof);
        if !self.replaces(&shown.claims.id) || is_another_machine {
            return None;
        }
        let is_unclaimed_readmission = self.readmitted_until.is_some() && self.proof.is_none();
        if is_unclaimed_readmission {
            let is_withdrawn = self.ends_with_shared && shown.is_revoked;
            let is_open = self.is_readmitted(now) && !is_withdrawn;
            // The first machine claims it, and from then on only that machine's secret will do.
            return is_open.then(|| Self { proof: Some(proof), ..self.clone() });
        }
        let is_in_time = self.is_readmitted(now) || !shown.claims.is_expired(now);
        is_in_time.then(|| self.clone())
    }
}

#[cfg(test)]
mod tests {
    use deltafan_core::{Role, SigningKey};

    use super::*;

    fn day(number: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(number * 24 * 60 * 60)
    }

    fn revoked(claims: &Claims) -> Shown<'_> {
        Shown { claims, is_revoked: true }
    }

    /// A token that expires on day 100.
    fn token(id: &str) -> Claims {
        let claims = Claims::new(id.into(), Role::Edge, SigningKey::from_seed(&[1; 32]).update_key(), day(0));
        Claims { expires_at: Some(unix_seconds(day(100))), ..claims }
    }

    #[test]
    fn a_change_of_labels_is_no_way_around_expiry_or_the_secret() {
        let plain = Holder::default().after("a").after("b");
        let enrolled = Holder::enrolled("own").after("a");
        for (holder, id, secret, on, is_allowed) in [
            (&plain, "a", "any", 99, true),
            (&plain, "b", "other", 99, true),
            (&plain, "c", "any", 99, false),
            (&plain, "a", "any", 100, false),
            (&enrolled, "a", "own", 99, true),
            (&enrolled, "a", "thief", 99, false),
        ] {
            assert_eq!(
                holder.trade(revoked(&token(id)), secret, day(on)).is_some(),
                is_allowed,
                "{id} {secret} {on}"
            );
        }
    }

    #[test]
    fn a_readmission_lets_one_machine_in_and_only_for_a_time() {
        let holder = Holder::default().after("a").readmitted(day(10));
        assert_eq!(holder.trade(revoked(&token("a")), "first", day(41)), None);
        assert_eq!(holder.after("b").trade(revoked(&token("a")), "first", day(41)), None);
        let taken = holder.trade(revoked(&token("a")), "first", day(39)).unwrap();
        assert!(taken.trade(revoked(&token("a")), "first", day(39)).is_some());
        assert_eq!(taken.trade(revoked(&token("a")), "second", day(39)), None);
        let again = taken.after("b").readmitted(day(50));
        assert_eq!(again.trade(revoked(&token("a")), "second", day(51)), None);
        assert_eq!(again.clone().holding("b").trade(revoked(&token("a")), "second", day(51)), None);
        assert!(again.holding("b").trade(revoked(&token("b")), "wiped", day(51)).is_some());

        let shared = Holder::default().after("a").readmitted(day(10)).ending_with_shared();
        assert!(shared.trade(Shown { claims: &token("a"), is_revoked: false }, "any", day(11)).is_some());
        assert_eq!(shared.trade(revoked(&token("a")), "any", day(11)), None);

        let enrolled = Holder::enrolled("own").after("a").readmitted(day(200));
        assert_eq!(enrolled.trade(revoked(&token("a")), "thief", day(201)), None);
        assert!(enrolled.trade(revoked(&token("a")), "own", day(201)).is_some());
    }
}
