//! Trading an enrolment token for one that is bound to an edge id, which one machine may do once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use deltafan_api::Refusal;
use deltafan_core::protocol::code;
use deltafan_core::{EdgeId, Labels, Role};
use deltafan_link::{Renewal, Trade};
use deltafan_server::token::{Claims, unix_seconds};

use super::holder::Holder;
use super::record::Issued;
use super::request::{DEFAULT_TTL, new_id};
use super::{Tokens, check_size, events, refused};
use crate::machine::{BoundToken, is_id_taken};

/// As a label's value in an enrolment token, it lets the edge choose.
const CHOSEN_BY_THE_EDGE: &str = "*";
/// Revocations go between turns of this many edges.
const FORGOTTEN_AT_ONCE: usize = 64;

/// The enrolments that each token has begun in the present second.
#[derive(Default)]
pub(super) struct Rates {
    second: u64,
    by_token: HashMap<String, usize>,
}

impl Rates {
    pub(super) fn admits(&mut self, token: &str, per_second: usize, now: SystemTime) -> bool {
        if self.second != unix_seconds(now) {
            *self = Self { second: unix_seconds(now), ..Self::default() };
        }
        let begun = self.by_token.entry(token.to_owned()).or_default();
        *begun += 1;
        *begun <= per_second
    }
}

impl Tokens {
    /// `is_counted` says whether the ledger has an edge with this id.
    pub(super) async fn enrol(
        self: Arc<Self>,
        shown: Arc<Claims>,
        trade: Trade,
        is_counted: bool,
    ) -> Result<Renewal, Refusal> {
        self.records.index().await?;
        self.change_authority(async move |tokens| {
            let (now, edge) = (SystemTime::now(), &trade.edge);
            if let Err(cause) = tokens.verifier().recheck(&shown, now) {
                return Ok(refused(cause.code(), cause));
            }
            let earlier = tokens.records.bound_to(edge).await?;
            let newest = || earlier.iter().filter(|it| it.successor.is_none());
            // The reply to its first try was lost. This is no way around expiry or revocation.
            if let Some(own) = newest().find(|it| it.holder.enrolled_with(&trade.secret))
                && !(tokens.verifier().is_revoked(&own.claims.id) || own.claims.is_expired(now))
            {
                let (claims, token) = tokens.sign_afresh(&own.claims, &shown, now);
                return tokens
                    .records
                    .replace(&own.clone().renewed(claims))
                    .await
                    .map(|()| Renewal::Token(token));
            }
            let bound: Vec<_> = newest().map(|record| bound_token(record, now)).collect();
            if is_id_taken(is_counted, &bound, tokens.settings.forget_ephemeral_after) {
                let message = format!(
                    "another machine has the id {edge}; if this one replaces it, run `deltafan forget {edge}`"
                );
                return Ok(refused(code::ALREADY_ENROLLED, message));
            }
            let mut used =
                tokens.records.find(&shown.id).await?.unwrap_or_else(|| Issued::new(Claims::clone(&shown)));
            used.uses += 1;
            if used.uses > shown.max_uses.unwrap_or_default() {
                return Ok(refused(
                    code::TOKEN_USED_UP,
                    "the enrolment token has reached its --max-uses; make a new one",
                ));
            }

            let (claims, token) = tokens.sign_afresh(&claims_for(&shown, &trade), &shown, now);
            if let Err(refusal) = check_size(&claims, tokens.authority.ring().signer()) {
                return Ok(refused(code::FORBIDDEN, refusal));
            }
            tokens.revoke_in_turn(earlier.iter().map(|it| it.claims.id.clone()).collect(), None).await?;
            let mut record = Issued::new(claims);
            record.holder = Holder::enrolled(&trade.secret);
            tokens.records.add_and_replace(&record, &used, events::enrolled(&shown, edge)).await?;
            tracing::info!(%edge, token = record.claims.id, by = shown.id, "an edge enrolled");
            Ok(Renewal::Token(token))
        })
        .await
    }

    /// Lets other machines enrol under these ids. Gives how many of them had a token that kept that from happening.
    pub(crate) async fn forget(&self, edges: &[EdgeId]) -> Result<u64, Refusal> {
        let mut freed = 0;
        for some in edges.chunks(FORGOTTEN_AT_ONCE) {
            self.records.index().await?;
            let (_turn, mut records) = (self.changing.write().await, Vec::new());
            for edge in some {
                let before = records.len();
                records.extend(self.records.bound_to(edge).await?.into_iter().filter(|it| !it.is_forgotten));
                freed += u64::from(records.len() > before);
            }
            records.iter_mut().for_each(|record| record.is_forgotten = true);
            self.records.replace_all(&records).await?;
        }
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
