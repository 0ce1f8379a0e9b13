//! Making new tokens.

use std::sync::Arc;
use std::time::SystemTime;

use deltafan_api::{ErrorCode, IssuedToken, Refusal, TokenRequest};
use deltafan_core::Role;
use deltafan_server::token::{MAX_TOKEN_BYTES, Signer};

use super::authority::Authority;
use super::events;
use super::record::{Issued, timestamp};
use super::records::Records;
use super::request::{Unfit, claims_for};
use crate::blocking;
use crate::key_ring::KeyRing;
use crate::keys::RootSecret;
use crate::new_event::Actor;

/// One piece of bulk work signs this many tokens.
const SIGNED_AT_ONCE: usize = 256;

pub(super) struct Issuer {
    authority: Arc<Authority>,
    records: Arc<Records>,
    /// A relay's token carries this, so that the relay can recognise the center.
    link_ca_der: Arc<[u8]>,
}

/// A new token, and what the store is to keep of it.
struct Signed {
    token: IssuedToken,
    record: Issued,
}

impl Issuer {
    pub(super) fn new(authority: &Arc<Authority>, records: &Arc<Records>, secret: &RootSecret) -> Self {
        Self {
            authority: Arc::clone(authority),
            records: Arc::clone(records),
            link_ca_der: secret.link_identity().ca_der().into(),
        }
    }

    pub(super) async fn issue(
        &self,
        requests: Vec<TokenRequest>,
        actor: &Actor,
    ) -> Result<Vec<IssuedToken>, Refusal> {
        let ring = self.authority.ring();
        let now = SystemTime::now();
        let count = requests.len();
        let mut tokens = Vec::with_capacity(count);
        let mut records = Vec::with_capacity(count);
        let mut requests = requests.into_iter();
        while tokens.len() < count {
            let some: Vec<_> = requests.by_ref().take(SIGNED_AT_ONCE).collect();
            let ring = Arc::clone(&ring);
            let link_ca_der = Arc::clone(&self.link_ca_der);
            let sign_some = move || {
                Vec::from_iter(
                    some.into_iter().map(|request| sign(request, ring.signer(), &link_ca_der, now)),
                )
            };
            for signed in blocking::run_bulk(sign_some).await {
                let signed = signed.map_err(|unfit| {
                    let place = if count > 1 { format!("tokens[{}]: ", tokens.len()) } else { String::new() };
                    Refusal::new(ErrorCode::BadRequest, format!("{place}{unfit}"))
                })?;
                tokens.push(signed.token);
                records.push(signed.record);
            }
        }
        let event = events::created(&records).by(actor);
        self.records.add(records, event).await?;
        Ok(tokens)
    }

    pub(super) async fn issue_past_limit(&self, request: TokenRequest) -> Result<IssuedToken, Refusal> {
        let signed = sign(request, self.authority.ring().signer(), &self.link_ca_der, SystemTime::now())?;
        let event = events::created(std::slice::from_ref(&signed.record));
        self.records.add_past_limit_recording(&signed.record, Some(event)).await?;
        Ok(signed.token)
    }
}

/// Records the tokens that were made along with the root secret, unless their key has been retired.
pub(super) async fn record_first_tokens(
    secret: &RootSecret,
    ring: &KeyRing,
    records: &Records,
) -> Result<(), Refusal> {
    for claims in secret.first_tokens() {
        if ring.update_keys().contains(&claims.update_key) && records.find(&claims.id).await?.is_none() {
            records.add_past_limit(&Issued::new(claims)).await?;
        }
    }
    Ok(())
}

fn sign(
    request: TokenRequest,
    signer: &Signer,
    link_ca_der: &[u8],
    now: SystemTime,
) -> Result<Signed, Unfit> {
    let claims = claims_for(request, signer.update_key(), now)?;
    let claims = if claims.role == Role::Relay { claims.with_ca(link_ca_der) } else { claims };
    let token = signer.sign(&claims);
    if token.len() > MAX_TOKEN_BYTES {
        return Err(Unfit::TooLong);
    }
    let token = IssuedToken {
        id: claims.id.clone(),
        token,
        edge: claims.edge.clone(),
        expires_at: claims.expires_at.map(timestamp),
    };
    Ok(Signed { token, record: Issued::new(claims) })
}
