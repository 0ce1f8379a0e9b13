//! Which machine may have a token that the center keeps for an edge: at enrolment, or as a successor.

use std::time::{Duration, SystemTime};

use deltafan_core::ValueHash;
use deltafan_server::token::{Claims, unix_seconds};
use serde::{Deserialize, Serialize};

/// Long enough for a device that is seldom switched on.
const READMISSION: Duration = Duration::from_secs(30 * 24 * 60 * 60);
/// The first half stays, since a client that keeps no renewals starts with its first token every time.
const MAX_REPLACED: usize = 64;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Holder {
    /// The ids of the tokens that can be traded for this one, oldest first.
    replaces: Vec<String>,
    /// The hash of the machine's secret, from its enrolment or from the trade that followed a readmission.
    proof: Option<ValueHash>,
    is_enrolled: bool,
    /// Until this, in Unix seconds, a token that an operator has revoked or that has expired can be traded too.
    readmitted_until: Option<u64>,
    /// The token that a fleet shares was good when this one was offered for it, so revoking that ends the offer.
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

    /// A machine whose secret is known must show it. Any other is the first that comes.
    pub(super) fn readmitted(self, ends_with_shared: bool, now: SystemTime) -> Self {
        Self { readmitted_until: Some(unix_seconds(now + READMISSION)), ends_with_shared, ..self }
    }

    /// For a machine that holds the token `id`, and may have lost its secret. Only an enrolled one cannot do without.
    pub(super) fn holding(self, id: &str) -> Self {
        Self { replaces: vec![id.to_owned()], proof: self.proof.filter(|_| self.is_enrolled), ..self }
    }

    /// The holder once `shown` has been traded, unless that is not allowed.
    pub(super) fn trade(
        &self,
        (shown, is_revoked): (&Claims, bool),
        secret: &str,
        now: SystemTime,
    ) -> Option<Self> {
        let proof = ValueHash::of(secret);
        let is_unclaimed = self.readmitted_until.is_some() && self.proof.is_none();
        let is_allowed = self.replaces(&shown.id)
            && !(is_unclaimed && is_revoked && self.ends_with_shared)
            && self.proof.is_none_or(|own| own == proof)
            && (self.is_readmitted(now) || !(is_unclaimed || shown.is_expired(now)));
        is_allowed.then(|| Self { proof: self.proof.or(is_unclaimed.then_some(proof)), ..self.clone() })
    }
}

#[cfg(test)]
mod tests {
    use deltafan_core::{Role, SigningKey};

    use super::*;

    fn day(number: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(number * 24 * 60 * 60)
    }

    /// It expires on day 100.
    fn token(id: &str) -> Claims {
        let claims = Claims::new(id.into(), Role::Edge, SigningKey::from_seed(&[1; 32]).update_key(), day(0));
        Claims { expires_at: Some(unix_seconds(day(100))), ..claims }
    }

    #[test]
    fn a_change_of_labels_is_no_way_around_expiry_or_the_secret() {
        let (plain, enrolled) = (Holder::default().after("a").after("b"), Holder::enrolled("own").after("a"));
        for (holder, id, secret, on, is_allowed) in [
            (&plain, "a", "any", 99, true),
            (&plain, "b", "other", 99, true),
            (&plain, "c", "any", 99, false),
            (&plain, "a", "any", 100, false),
            (&enrolled, "a", "own", 99, true),
            (&enrolled, "a", "thief", 99, false),
        ] {
            assert_eq!(
                holder.trade((&token(id), true), secret, day(on)).is_some(),
                is_allowed,
                "{id} {secret} {on}"
            );
        }
    }

    #[test]
    fn a_readmission_lets_one_machine_in_and_only_for_a_time() {
        let holder = Holder::default().after("a").readmitted(false, day(10));
        assert_eq!(holder.trade((&token("a"), true), "first", day(41)), None);
        assert_eq!(holder.after("b").trade((&token("a"), true), "first", day(41)), None);
        let taken = holder.trade((&token("a"), true), "first", day(39)).unwrap();
        assert!(taken.trade((&token("a"), true), "first", day(39)).is_some());
        assert_eq!(taken.trade((&token("a"), true), "second", day(39)), None);
        let again = taken.after("b").readmitted(false, day(50));
        assert_eq!(again.trade((&token("a"), true), "second", day(51)), None);
        assert_eq!(again.clone().holding("b").trade((&token("a"), true), "second", day(51)), None);
        assert!(again.holding("b").trade((&token("b"), true), "wiped", day(51)).is_some());

        let shared = Holder::default().after("a").readmitted(true, day(10));
        assert_eq!(
            [false, true].map(|is_revoked| shared.trade((&token("a"), is_revoked), "any", day(11)).is_some()),
            [true, false]
        );

        let enrolled = Holder::enrolled("own").after("a").readmitted(false, day(200));
        assert_eq!(enrolled.trade((&token("a"), true), "thief", day(201)), None);
        assert!(enrolled.trade((&token("a"), true), "own", day(201)).is_some());
    }
}
