//! Trading an enrolment token for one that is bound to an edge id, which one machine may do once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use deltafan_api::Refusal;
use deltafan_core::protocol::code;
use deltafan_core::{EdgeId, Labels, Role};
use deltafan_link::{Renewal, Trade};
use deltafan_server::token::{Claims, unix_seconds};
use parking_lot::Mutex;

use super::authority::Authority;
use super::holder::Holder;
use super::record::Issued;
use super::records::Records;
use super::renewal::{FreshCopy, refused};
use super::request::{CHOSEN_BY_THE_EDGE, DEFAULT_TTL, check_size, new_id};
use super::revocation::Revocations;
use super::{TokenSettings, events};
use crate::machine::{BoundToken, is_id_taken};

/// The enrolments that each token has begun in the present second.
#[derive(Default)]
struct Rates {
    second: u64,
    by_token: HashMap<String, usize>,
}

impl Rates {
    fn admits(&mut self, token: &str, per_second: usize, now: SystemTime) -> bool {
        if self.second != unix_seconds(now) {
            *self = Self { second: unix_seconds(now), ..Self::default() };
        }
        let begun = self.by_token.entry(token.to_owned()).or_default();
        *begun += 1;
        *begun <= per_second
    }
}

pub(super) struct Enrolments {
    authority: Arc<Authority>,
    records: Arc<Records>,
    revocations: Arc<Revocations>,
    rates: Mutex<Rates>,
    per_second: usize,
    forget_ephemeral_after: Duration,
}

impl Enrolments {
    pub(super) fn new(
        authority: &Arc<Authority>,
        records: &Arc<Records>,
        revocations: &Arc<Revocations>,
        settings: &TokenSettings,
    ) -> Self {
        Self {
            authority: Arc::clone(authority),
            records: Arc::clone(records),
            revocations: Arc::clone(revocations),
            rates: Mutex::default(),
            per_second: settings.enrolments_per_second,
            forget_ephemeral_after: settings.forget_ephemeral_after,
        }
    }

    /// Counts one attempt with an enrolment token, and says whether that may go ahead.
    pub(super) fn is_within_rate(&self, shown: &Claims) -> bool {
        self.rates.lock().admits(&shown.id, self.per_second, SystemTime::now())
    }

    /// Gives a machine a token for the id that it asks for, unless that is another machine's. `is_counted` says whether
    /// the ledger has an edge with this id. Call it in an exclusive turn.
    pub(super) async fn enrol(
        &self,
        shown: &Claims,
        trade: &Trade,
        is_counted: bool,
    ) -> Result<Renewal, Refusal> {
        let now = SystemTime::now();
        let edge = &trade.edge;
        if let Err(cause) = self.authority.verifier().recheck(shown, now) {
            return Ok(refused(cause.code(), cause));
        }
        let earlier = self.records.bound_to(edge).await?;
        let newest: Vec<&Issued> = earlier.iter().filter(|record| record.successor.is_none()).collect();
        // A machine that has enrolled before may have missed the reply, so it gets a copy of that token. This must not
        // become a way around expiry or revocation.
        if let Some(&own) = newest.iter().find(|record| record.holder.enrolled_with(&trade.secret))
            && !self.authority.is_revoked(&own.claims.id)
            && !own.claims.is_expired(now)
        {
            let copy = FreshCopy::sign(&self.authority.ring(), &own.claims, shown, now);
            self.records.replace(&own.clone().renewed(copy.claims)).await?;
            return Ok(Renewal::Token(copy.token));
        }
        let bound: Vec<_> = newest.iter().map(|record| bound_token(record, now)).collect();
        if is_id_taken(is_counted, &bound, self.forget_ephemeral_after) {
            let message = format!(
                "another machine has the id {edge}; if this one replaces it, run `deltafan forget {edge}`"
            );
            return Ok(refused(code::ALREADY_ENROLLED, message));
        }
        self.give_id(shown, trade, &earlier, now).await
    }

    /// Spends one use of the enrolment token on an id that is free, and revokes the `earlier` tokens of that id.
    async fn give_id(
        &self,
        shown: &Claims,
        trade: &Trade,
        earlier: &[Issued],
        now: SystemTime,
    ) -> Result<Renewal, Refusal> {
        let mut enrolment = self.records.find(&shown.id).await?.unwrap_or_else(|| Issued::new(shown.clone()));
        enrolment.uses += 1;
        if enrolment.uses > shown.max_uses.unwrap_or_default() {
            let message = "the enrolment token has reached its --max-uses; make a new one";
            return Ok(refused(code::TOKEN_USED_UP, message));
        }
        let ring = self.authority.ring();
        let copy = FreshCopy::sign(&ring, &claims_for(shown, trade), shown, now);
        if let Err(refusal) = check_size(&copy.claims, ring.signer()) {
            return Ok(refused(code::FORBIDDEN, refusal));
        }
        let replaced = earlier.iter().map(|record| record.claims.id.clone()).collect();
        self.revocations.revoke_replaced(replaced).await?;
        let mut record = Issued::new(copy.claims);
        record.holder = Holder::enrolled(&trade.secret);
        self.records.add_and_replace(&record, &enrolment, events::enrolled(shown, &trade.edge)).await?;
        tracing::info!(edge = %trade.edge, token = record.claims.id, by = shown.id, "an edge enrolled");
        Ok(Renewal::Token(copy.token))
    }

    /// Marks the tokens of these edges as forgotten, and returns how many of the edges had one that was not. Call it in
    /// an exclusive turn.
    pub(super) async fn free_ids(&self, edges: &[EdgeId]) -> Result<u64, Refusal> {
        let mut freed = 0;
        let mut changed = Vec::new();
        for edge in edges {
            let mut records = self.records.bound_to(edge).await?;
            records.retain(|record| !record.is_forgotten);
            freed += u64::from(!records.is_empty());
            for mut record in records {
                record.is_forgotten = true;
                changed.push(record);
            }
        }
        self.records.replace_all(&changed).await?;
        Ok(freed)
    }
}

fn bound_token(record: &Issued, now: SystemTime) -> BoundToken {
    BoundToken {
        presence: record.claims.presence,
        is_enrolled: record.holder.is_enrolled(),
        is_forgotten: record.is_forgotten,
        age: Duration::from_secs(unix_seconds(now).saturating_sub(record.claims.issued_at)),
    }
}

/// The claims of an enrolled edge. Their times only give the lifetime, which starts when they are signed.
fn claims_for(enrolment: &Claims, trade: &Trade) -> Claims {
    let labels = enrolment.labels.iter().filter_map(|(name, value)| {
        Some((name, if value == CHOSEN_BY_THE_EDGE { trade.labels.get(name)? } else { value }))
    });
    Claims {
        id: new_id(),
        role: Role::Edge,
        edge: Some(trade.edge.clone()),
        labels: Labels::from_pairs(labels).unwrap_or_default(),
        max_uses: None,
        expires_at: Some(enrolment.issued_at + DEFAULT_TTL.as_secs()),
        ..enrolment.clone()
    }
}
