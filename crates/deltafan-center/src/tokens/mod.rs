//! Issuing, renewing, trading and revoking tokens, and rotating the keys that sign them.
//!
//! Checking a token needs only the keys and the revoked ids, so only those are held in memory. The records
//! of issued tokens stay in the store, and are read to list them.

mod authority;
mod bound;
mod concealed;
mod enrolment;
mod events;
mod holder;
mod proof;
mod record;
mod records;
mod request;
mod revocation;
mod rotation;
mod succession;
mod sweep;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use deltafan_api::{
    ErrorCode, IssuedToken, Refusal, TokenInfo, TokenList, TokenRequest, TokensQuery, page_rows,
};
use deltafan_core::Role;
use deltafan_core::limits::MAX_LABELS;
use deltafan_core::protocol::code;
use deltafan_link::{Renewal, Trade};
use deltafan_server::token::{Claims, MAX_TOKEN_BYTES, Signer, Verifier, unix_seconds};
use tokio::sync::{Mutex, RwLock};

use self::authority::Authority;
pub(crate) use self::authority::Recipient;
use self::enrolment::Rates;
use self::proof::Prover;
pub(crate) use self::record::describe;
use self::record::{ISSUED, Issued, REVOKED, decode, lifetime_seconds, timestamp};
use self::records::Records;
use self::request::{Unfit, claims_for};
use self::table::TokenTable;
use crate::blocking;
use crate::key_ring::KeyRing;
use crate::keys::RootSecret;
use crate::new_event::Actor;
use crate::store::Store;

/// The tokens that are signed in one turn of bulk work.
const SIGNED_PER_TURN: usize = 256;

/// How many tokens the center remembers, and for how long.
#[derive(Clone, Copy)]
pub(crate) struct TokenSettings {
    pub(crate) max_records: usize,
    pub(crate) max_revoked: usize,
    pub(crate) keep_expired: Duration,
    /// For each enrolment token.
    pub(crate) enrolments_per_second: usize,
    pub(crate) forget_ephemeral_after: Duration,
}

/// The active center's tokens and signing keys.
pub(crate) struct Tokens {
    settings: TokenSettings,
    table: Arc<TokenTable>,
    records: Records,
    authority: Arc<Authority>,
    link_ca_der: Arc<[u8]>,
    /// Held from reading the keys, revocations or an edge's records until their change is durable and in force.
    /// Renewals and trades share it.
    changing: RwLock<()>,
    trading: Mutex<()>,
    enrolment_rates: parking_lot::Mutex<Rates>,
}

impl Tokens {
    /// Takes over the store's tokens, and records those that were made with no center running.
    pub(crate) async fn load(
        secret: &RootSecret,
        ring: KeyRing,
        store: Arc<dyn Store>,
        settings: TokenSettings,
    ) -> Result<Self, Refusal> {
        let table = Arc::new(TokenTable::new(store));
        let records = Records::load(Arc::clone(&table), settings.max_records).await?;
        for claims in secret.first_tokens() {
            if ring.update_keys().contains(&claims.update_key) && records.find(&claims.id).await?.is_none() {
                records.add_past_limit(&Issued::new(claims)).await?;
            }
        }
        let (mut rows, mut next) = (Vec::new(), Some(TokenTable::scan_from(REVOKED, "")));
        while let Some(scan) = next {
            let page = table.read(scan).await?;
            rows.extend(page.rows);
            next = page.next;
        }
        let identity = secret.link_identity().clone();
        let prover = Prover::new(secret);
        let authority = blocking::run(move || {
            let revoked = rows
                .iter()
                .map(|row| Ok((String::from_utf8_lossy(&row.key).into_owned(), decode(&row.value)?)));
            revoked
                .collect::<Result<BTreeMap<_, _>, Refusal>>()
                .map(|revoked| Authority::new(identity, prover, ring, revoked))
        });
        Ok(Self {
            settings,
            table,
            records,
            authority: Arc::new(authority.await?),
            link_ca_der: secret.link_identity().ca_der().into(),
            changing: RwLock::default(),
            trading: Mutex::default(),
            enrolment_rates: parking_lot::Mutex::default(),
        })
    }

    pub(crate) fn verifier(&self) -> &Verifier {
        self.authority.verifier()
    }

    pub(crate) fn authority(&self) -> &Authority {
        &self.authority
    }

    /// Issues all of the tokens or none.
    pub(crate) async fn issue(
        &self,
        requests: Vec<TokenRequest>,
        actor: &Actor,
    ) -> Result<Vec<IssuedToken>, Refusal> {
        let (tokens, records) = self.sign_all(requests).await?;
        let event = events::created(&records).by(actor);
        self.records.add(records, event).await?;
        Ok(tokens)
    }

    /// Issues a token even at `--max-tokens`, for an operator who has no other way in.
    pub(crate) async fn issue_past_limit(&self, request: TokenRequest) -> Result<IssuedToken, Refusal> {
        let signed = sign(request, self.authority.ring().signer(), &self.link_ca_der, SystemTime::now());
        let (token, record) =
            signed.map_err(|unfit| Refusal::new(ErrorCode::BadRequest, unfit.to_string()))?;
        let event = events::created(std::slice::from_ref(&record));
        self.records.add_past_limit_recording(&record, Some(event)).await.map(|()| token)
    }

    async fn sign_all(
        &self,
        requests: Vec<TokenRequest>,
    ) -> Result<(Vec<IssuedToken>, Vec<Issued>), Refusal> {
        let (ring, count, now) = (self.authority.ring(), requests.len(), SystemTime::now());
        let mut requests = requests.into_iter().enumerate();
        let mut signed = (Vec::with_capacity(count), Vec::with_capacity(count));
        while signed.0.len() < count {
            let (ring, link_ca_der) = (Arc::clone(&ring), Arc::clone(&self.link_ca_der));
            let sign_some = move || {
                for (index, request) in requests.by_ref().take(SIGNED_PER_TURN) {
                    signed.extend([sign(request, ring.signer(), &link_ca_der, now).map_err(|unfit| {
                        let place = if count > 1 { format!("tokens[{index}]: ") } else { String::new() };
                        Refusal::new(ErrorCode::BadRequest, format!("{place}{unfit}"))
                    })?]);
                }
                Ok::<_, Refusal>((requests, signed))
            };
            (requests, signed) = blocking::run_bulk(sign_some).await?;
        }
        Ok(signed)
    }

    /// Replies to a relay that asks for a fresh copy of a token, or with `trade` for another in its place.
    /// `is_counted` tells whether the ledger has that edge.
    pub(crate) async fn renew(
        self: Arc<Self>,
        token: &str,
        trade: Option<Trade>,
        is_counted: impl Future<Output = Result<bool, Refusal>>,
    ) -> Result<Renewal, Refusal> {
        let shown = match self.verifier().identify(Some(token)) {
            Ok(claims) => claims,
            Err(cause) => return Ok(refused(cause.code(), cause)),
        };
        match (shown.role, trade) {
            (Role::Edge | Role::Relay, None) => self.copy(&shown).await,
            (Role::Edge, Some(trade)) if shown.require_edge(&trade.edge).is_ok() => {
                self.trade(&shown, &trade).await
            }
            (Role::Enroll, Some(trade)) => {
                if !self.enrolment_rates.lock().admits(
                    &shown.id,
                    self.settings.enrolments_per_second,
                    SystemTime::now(),
                ) {
                    return Ok(refused(
                        code::UNAVAILABLE,
                        "this token enrols edges as fast as the center's --enroll-rate allows",
                    ));
                }
                self.enrol(shown, trade, is_counted.await?).await
            }
            (role, _) => Ok(refused(
                code::FORBIDDEN,
                format!("this token, with the role {role}, cannot be renewed or traded so"),
            )),
        }
    }

    async fn copy(&self, old: &Claims) -> Result<Renewal, Refusal> {
        let (_turn, now) = (self.changing.read().await, SystemTime::now());
        if let Err(cause) = self.verifier().recheck(old, now) {
            return Ok(refused(cause.code(), cause));
        }
        let (new, token) = self.sign_afresh(old, old, now);
        match self.records.find(&old.id).await? {
            Some(record) => self.records.replace(&record.renewed(new)).await?,
            None => self.records.add_past_limit(&Issued::new(old.clone()).renewed(new)).await?,
        }
        Ok(Renewal::Token(token))
    }

    /// Signs `claims` with the newest key, for as long as they were made to last. The key of `shown` vouches for it.
    fn sign_afresh(&self, claims: &Claims, shown: &Claims, now: SystemTime) -> (Claims, String) {
        let (ring, issued_at) = (self.authority.ring(), unix_seconds(now));
        let expires_at = lifetime_seconds(claims).map(|lifetime| issued_at + lifetime);
        let update_key = ring.signer().update_key();
        let former = ring.signing_keys().into_iter().find(|key| key.update_key() == shown.update_key);
        let endorsement =
            former.filter(|_| shown.update_key != update_key).map(|key| key.endorse(&update_key));
        let new = Claims { issued_at, expires_at, update_key, endorsement, ..claims.clone() };
        let token = ring.signer().sign(&new);
        (new, token)
    }

    /// One page of the issued tokens.
    pub(crate) async fn list(&self, query: TokensQuery) -> Result<TokenList, Refusal> {
        let limit = page_rows(query.limit);
        let from = query.after.map(|id| id + "\0").unwrap_or_default();
        let (mut tokens, mut next) = (Vec::<TokenInfo>::new(), Some(TokenTable::scan_from(ISSUED, &from)));
        // One more than the limit shows whether another page follows.
        while let Some(scan) = next.filter(|_| tokens.len() <= limit) {
            let page = self.table.read(scan).await?;
            let (is_visible, role, edge) = (self.records.visibility(), query.role, query.edge.clone());
            let add_matches = self.authority.with_revoked(move |revoked| {
                for row in page.rows {
                    let record: Issued = decode(&row.value)?;
                    if tokens.len() <= limit
                        && is_visible(&record)
                        && role.is_none_or(|role| role == record.claims.role)
                        && (edge.is_none() || edge == record.claims.edge)
                    {
                        let revoked_at = revoked.get(&record.claims.id).map(|revoked| revoked.at);
                        tokens.push(record.describe(revoked_at));
                    }
                }
                Ok::<_, Refusal>(tokens)
            });
            (tokens, next) = (add_matches.await?, page.next);
        }
        let has_more = tokens.len() > limit;
        tokens.truncate(limit);
        Ok(TokenList { next: tokens.last().filter(|_| has_more).map(|last| last.id.clone()), tokens })
    }

    /// Runs a change to the keys or the revocations, after those before it.
    async fn change_authority<Made: Send + 'static, Change>(
        self: Arc<Self>,
        change: impl FnOnce(Arc<Self>) -> Change + Send + 'static,
    ) -> Result<Made, Refusal>
    where
        Change: Future<Output = Result<Made, Refusal>> + Send,
    {
        // In a task, because a caller that hangs up must not leave a revocation durable but not in force.
        let task = tokio::spawn(async move {
            let _turn = self.changing.write().await;
            change(Arc::clone(&self)).await
        });
        task.await.unwrap_or_else(|error| Err(Refusal::new(ErrorCode::Internal, error.to_string())))
    }
}

fn refused(code: &str, message: impl ToString) -> Renewal {
    Renewal::Refused { code: code.to_owned(), message: message.to_string() }
}

/// Refuses claims that have grown past what a token may hold.
fn check_size(claims: &Claims, signer: &Signer) -> Result<(), Refusal> {
    let unfit = if claims.labels.len() > MAX_LABELS {
        Some(Unfit::TooManyLabels)
    } else {
        (signer.sign(claims).len() > MAX_TOKEN_BYTES).then_some(Unfit::TooLong)
    };
    unfit.map_or(Ok(()), |unfit| Err(Refusal::new(ErrorCode::BadRequest, unfit.to_string())))
}

fn sign(
    request: TokenRequest,
    signer: &Signer,
    link_ca_der: &[u8],
    now: SystemTime,
) -> Result<(IssuedToken, Issued), Unfit> {
    let claims = claims_for(request, signer.update_key(), now)?;
    let claims = if claims.role == Role::Relay { claims.with_ca(link_ca_der) } else { claims };
    let token = signer.sign(&claims);
    if token.len() > MAX_TOKEN_BYTES {
        return Err(Unfit::TooLong);
    }
    let (id, edge, expires_at) = (claims.id.clone(), claims.edge.clone(), claims.expires_at.map(timestamp));
    Ok((IssuedToken { id, token, edge, expires_at }, Issued::new(claims)))
}
