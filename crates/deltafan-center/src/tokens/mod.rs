//! Issuing, renewing and revoking tokens, and rotating the keys that sign them.
//!
//! Checking a token needs only the keys and the revoked ids, so only those are held in memory. The records
//! of issued tokens stay in the store, and are read to list them.

mod record;
mod request;
mod rotation;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use deltafan_api::{
    ErrorCode, IssuedToken, Refusal, TokenInfo, TokenList, TokenRequest, TokensQuery, page_rows,
};
use deltafan_core::Role;
use deltafan_link::{Renewal, Trust};
use deltafan_server::token::{Claims, MAX_TOKEN_BYTES, Signer, Verifier, unix_seconds};
use tokio::sync::{Mutex, watch};

pub(crate) use self::record::describe;
use self::record::{ISSUED, Issued, REVOKED, Revoked, decode, lifetime_seconds, timestamp};
use self::request::{Unfit, claims_for};
use crate::blocking;
use crate::key_ring::KeyRing;
use crate::keys::RootSecret;
use crate::store::{Batch, Scan, Store, StoreError, Table};

/// What decides whether a token is good.
pub(crate) struct Authority {
    pub(crate) ring: KeyRing,
    revoked: BTreeMap<String, Revoked>,
}

impl Authority {
    /// The same, as relays are told it.
    pub(crate) fn trust(&self) -> Trust {
        let now = SystemTime::now();
        let needed = self.revoked.iter().filter(|(_, revoked)| revoked.is_needed(now));
        Trust {
            keys: self.ring.update_keys(),
            revoked: std::sync::Arc::new(needed.map(|(id, _)| id.clone()).collect()),
        }
    }

    fn describe(&self, claims: Claims) -> TokenInfo {
        let revoked_at = self.revoked.get(&claims.id).map(|revoked| revoked.at);
        describe(claims, revoked_at)
    }
}

/// The active center's tokens and signing keys.
pub(crate) struct Tokens {
    store: Arc<dyn Store>,
    link_ca_der: Arc<[u8]>,
    verifier: Verifier,
    authority: watch::Sender<Arc<Authority>>,
    /// Held from reading the authority until its successor is durable and in force.
    changing: Mutex<()>,
}

impl Tokens {
    /// Takes over the store's tokens, and records those that were made with no center running.
    pub(crate) async fn load(
        secret: &RootSecret,
        ring: KeyRing,
        store: Arc<dyn Store>,
    ) -> Result<Self, Refusal> {
        let mut unseen = Batch::new();
        for claims in secret.first_tokens() {
            if store.get(Table::Tokens, ISSUED, claims.id.as_bytes()).await?.is_none() {
                Issued::new(claims).write(&mut unseen);
            }
        }
        if !unseen.is_empty() {
            store.commit(unseen).await?;
        }
        let mut revoked = BTreeMap::new();
        for row in store.scan_all(Scan::scope(Table::Tokens, REVOKED)).await? {
            revoked.insert(String::from_utf8_lossy(&row.key).into_owned(), decode(&row.value)?);
        }
        let verifier = Verifier::default();
        verifier.replace(ring.update_keys(), revoked.keys().cloned());
        Ok(Self {
            store,
            link_ca_der: secret.link_identity().ca_der().into(),
            verifier,
            authority: watch::Sender::new(Arc::new(Authority { ring, revoked })),
            changing: Mutex::new(()),
        })
    }

    pub(crate) fn verifier(&self) -> &Verifier {
        &self.verifier
    }

    /// Follows the keys and revocations in force.
    pub(crate) fn watch(&self) -> watch::Receiver<Arc<Authority>> {
        self.authority.subscribe()
    }

    fn authority(&self) -> Arc<Authority> {
        Arc::clone(&self.authority.borrow())
    }

    /// Issues all of the tokens or none.
    pub(crate) async fn issue(&self, requests: Vec<TokenRequest>) -> Result<Vec<IssuedToken>, Refusal> {
        let (authority, link_ca_der) = (self.authority(), Arc::clone(&self.link_ca_der));
        let (tokens, records) = blocking::run(move || {
            let (count, now) = (requests.len(), SystemTime::now());
            let mut records = Batch::new();
            let tokens = requests.into_iter().enumerate().map(|(index, request)| {
                sign(request, authority.ring.signer(), &link_ca_der, now, &mut records).map_err(|unfit| {
                    let place = if count > 1 { format!("tokens[{index}]: ") } else { String::new() };
                    Refusal::new(ErrorCode::BadRequest, format!("{place}{unfit}"))
                })
            });
            tokens.collect::<Result<Vec<_>, _>>().map(|tokens| (tokens, records))
        })
        .await?;
        self.store.commit(records).await?;
        Ok(tokens)
    }

    /// Answers a relay that asks for a fresh copy of an edge's token, or of its own.
    pub(crate) async fn renew(&self, token: &str) -> Renewal {
        let now = SystemTime::now();
        let old = match self.verifier.verify(Some(token), now) {
            Ok(claims) if matches!(claims.role, Role::Edge | Role::Relay) => claims,
            Ok(claims) => {
                let message = format!("a token with the role {} is not renewed; make a new one", claims.role);
                return Renewal::Refused { code: ErrorCode::Forbidden.to_string(), message };
            }
            Err(error) => return Renewal::Refused { code: error.code().into(), message: error.to_string() },
        };
        let authority = self.authority();
        let signer = authority.ring.signer();
        let issued_at = unix_seconds(now);
        let expires_at = lifetime_seconds(&old).map(|lifetime| issued_at + lifetime);
        let update_key = signer.update_key();
        let former = authority.ring.signing_keys().into_iter().find(|key| key.update_key() == old.update_key);
        let endorsement = former.filter(|_| old.update_key != update_key).map(|key| key.endorse(&update_key));
        let new = Claims { issued_at, expires_at, update_key, endorsement, ..Claims::clone(&old) };
        let Ok(record) = self.find(&old.id).await else { return Renewal::Unavailable };
        let mut batch = Batch::new();
        record.unwrap_or_else(|| Issued::new(Claims::clone(&old))).renewed(new.clone()).write(&mut batch);
        match self.store.commit(batch).await {
            Ok(()) => Renewal::Token(signer.sign(&new)),
            Err(_) => Renewal::Unavailable,
        }
    }

    /// Revokes a token that the center has a record of.
    pub(crate) async fn revoke_known(self: Arc<Self>, id: String) -> Result<TokenInfo, Refusal> {
        let record = self.find(&id).await?.ok_or_else(|| {
            let advice = "`deltafan token list` shows the ids, and POST /v1/revocations takes unlisted ones";
            Refusal::new(ErrorCode::NotFound, format!("no token has the id {id:?}; {advice}"))
        })?;
        Arc::clone(&self).revoke(vec![id]).await?;
        Ok(self.authority().describe(record.claims))
    }

    /// Revokes ids, with or without a record: a restore loses those of the newest tokens.
    pub(crate) async fn revoke(self: Arc<Self>, ids: Vec<String>) -> Result<(), Refusal> {
        self.change(async move |tokens, current| {
            let (mut revoked, mut batch) = (current.revoked.clone(), Batch::new());
            for id in ids.into_iter().filter(|id| !current.revoked.contains_key(id)) {
                let claims = tokens.find(&id).await?.map(|record| record.claims);
                let entry = Revoked::new(claims.as_ref(), SystemTime::now());
                entry.write(&id, &mut batch);
                revoked.insert(id, entry);
            }
            Ok((Authority { ring: current.ring.clone(), revoked }, batch))
        })
        .await
    }

    /// One page of the issued tokens.
    pub(crate) async fn list(&self, query: TokensQuery) -> Result<TokenList, Refusal> {
        let (authority, rows) = (self.authority(), page_rows(query.limit));
        let from = query.after.map(|id| id + "\0").unwrap_or_default();
        let mut scan = Some(Scan::range(Table::Tokens, ISSUED, from, [0xff]));
        let mut tokens = Vec::<TokenInfo>::new();
        while let Some(rest) = scan {
            let page = self.store.scan(rest).await?;
            for row in page.rows {
                let Issued { claims, .. } = decode(&row.value)?;
                if query.role.is_some_and(|role| role != claims.role)
                    || (query.edge.is_some() && query.edge != claims.edge)
                {
                    continue;
                }
                if tokens.len() == rows {
                    return Ok(TokenList { next: tokens.last().map(|last| last.id.clone()), tokens });
                }
                tokens.push(authority.describe(claims));
            }
            scan = page.next;
        }
        Ok(TokenList { tokens, next: None })
    }

    async fn find(&self, id: &str) -> Result<Option<Issued>, Refusal> {
        self.store.get(Table::Tokens, ISSUED, id.as_bytes()).await?.map(|value| decode(&value)).transpose()
    }

    /// Commits the successor that `decide` gives, and puts it in force.
    async fn change<Decision>(
        self: Arc<Self>,
        decide: impl FnOnce(Arc<Self>, Arc<Authority>) -> Decision + Send + 'static,
    ) -> Result<(), Refusal>
    where
        Decision: Future<Output = Result<(Authority, Batch), Refusal>> + Send,
    {
        // In a task, because a caller that hangs up must not leave a revocation durable but not in force.
        let task = tokio::spawn(async move {
            let _turn = self.changing.lock().await;
            let (next, batch) = decide(Arc::clone(&self), self.authority()).await?;
            self.store.commit(batch).await?;
            self.verifier.replace(next.ring.update_keys(), next.revoked.keys().cloned());
            self.authority.send_replace(Arc::new(next));
            Ok(())
        });
        task.await.unwrap_or_else(|error| Err(Refusal::new(ErrorCode::Internal, error.to_string())))
    }
}

fn sign(
    request: TokenRequest,
    signer: &Signer,
    link_ca_der: &[u8],
    now: SystemTime,
    records: &mut Batch,
) -> Result<IssuedToken, Unfit> {
    let claims = claims_for(request, signer.update_key(), now)?;
    let claims = if claims.role == Role::Relay { claims.with_ca(link_ca_der) } else { claims };
    let token = signer.sign(&claims);
    if token.len() > MAX_TOKEN_BYTES {
        return Err(Unfit::TooLong);
    }
    let (id, edge, expires_at) = (claims.id.clone(), claims.edge.clone(), claims.expires_at.map(timestamp));
    Issued::new(claims).write(records);
    Ok(IssuedToken { id, token, edge, expires_at })
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        let code = match error {
            StoreError::UnknownOutcome(_) => ErrorCode::OutcomeUnknown,
            StoreError::Unavailable(_) | StoreError::LeaseLost => ErrorCode::Unavailable,
        };
        Self::new(code, format!("{error}; try again shortly"))
    }
}
