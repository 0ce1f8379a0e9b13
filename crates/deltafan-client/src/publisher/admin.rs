//! The calls that operate a deployment: tokens, signing keys, audits, recovery and backups.

use std::time::Duration;

use bytes::Bytes;
use deltafan_api::{
    Audit, AuditRequest, BulkTokenRequest, DEFAULT_AUDIT_TIMEOUT, EdgeTokens, ForgetRequest, Forgotten,
    IssuedToken, IssuedTokens, KeyGenerations, LabelRequest, PublicKeys, ReadmitRequest, RecoverRequest,
    Recovered, RetireRequest, RevokeRequest, TokenInfo, TokenList, TokenRequest, TokensQuery,
};
use deltafan_core::{ChannelName, EdgeId};
use reqwest::{Method, Response};

use super::call::{Call, Effect, next_chunk};
use super::{Publisher, PublisherError};

type Result<T> = std::result::Result<T, PublisherError>;

/// The extra time for calls whose work grows with the store.
const LONG_WORK: Duration = Duration::from_secs(10 * 60);

impl Publisher {
    /// What this publisher's own token may do.
    pub async fn whoami(&self) -> Result<TokenInfo> {
        self.call(Call::get(&["whoami"])).await
    }

    /// Makes a token.
    pub async fn create_token(&self, request: &TokenRequest) -> Result<IssuedToken> {
        self.call(Call::post(Effect::Once, &["tokens"], request)).await
    }

    /// Makes many tokens, or none.
    pub async fn create_tokens(&self, request: &BulkTokenRequest) -> Result<IssuedTokens> {
        self.call(Call::post(Effect::Once, &["tokens", "bulk"], request).held(LONG_WORK)).await
    }

    /// A page of the tokens that were issued.
    pub async fn tokens(&self, query: &TokensQuery) -> Result<TokenList> {
        self.call(Call::get(&["tokens"]).query(query)).await
    }

    /// Revokes a token and its renewals, also on live connections.
    pub async fn revoke_token(&self, id: &str) -> Result<TokenInfo> {
        self.call(Call::new(Method::DELETE, Effect::Idempotent, &["tokens", id])).await
    }

    /// Revokes tokens whether or not the center has a record of them, as after a restore.
    pub async fn revoke_tokens(&self, request: &RevokeRequest) -> Result<()> {
        let call = Call::post(Effect::Idempotent, &["revocations"], request).held(LONG_WORK);
        self.call_with(call, |_| async { Ok(()) }).await
    }

    /// Revokes every token that is bound to an edge.
    pub async fn revoke_edge(&self, edge: &EdgeId) -> Result<EdgeTokens> {
        self.call(
            Call::new(Method::DELETE, Effect::Idempotent, &["edges", edge.as_str(), "tokens"])
                .held(LONG_WORK),
        )
        .await
    }

    /// Changes the labels in the tokens that are bound to an edge.
    pub async fn label_edge(&self, edge: &EdgeId, request: &LabelRequest) -> Result<EdgeTokens> {
        self.call(
            Call::post(Effect::Idempotent, &["edges", edge.as_str(), "labels"], request).held(LONG_WORK),
        )
        .await
    }

    /// Lets an edge trade a token that has expired, was revoked or lacks a channel.
    pub async fn readmit_edge(&self, edge: &EdgeId, request: &ReadmitRequest) -> Result<EdgeTokens> {
        self.call(Call::post(Effect::Once, &["edges", edge.as_str(), "readmit"], request).held(LONG_WORK))
            .await
    }

    /// The public keys that check updates.
    pub async fn public_keys(&self) -> Result<PublicKeys> {
        self.call(Call::get(&["keys"])).await
    }

    /// The active generations of the signing key.
    pub async fn key_generations(&self) -> Result<KeyGenerations> {
        self.call(Call::get(&["keys", "generations"]).held(LONG_WORK)).await
    }

    /// Adds a generation of the signing key.
    pub async fn rotate_keys(&self) -> Result<KeyGenerations> {
        self.call(Call::new(Method::POST, Effect::Once, &["keys", "rotate"]).held(LONG_WORK)).await
    }

    /// Drops every generation of the signing key but the newest.
    pub async fn retire_keys(&self, request: &RetireRequest) -> Result<KeyGenerations> {
        self.call(Call::post(Effect::Idempotent, &["keys", "retire"], request).held(LONG_WORK)).await
    }

    /// Removes edges, or a relay, that are gone for good.
    pub async fn forget(&self, request: &ForgetRequest) -> Result<Forgotten> {
        self.call(Call::post(Effect::Idempotent, &["forget"], request)).await
    }

    /// Has every online edge re-read what it holds, and repairs those that have drifted.
    pub async fn audit(&self, channel: &ChannelName, request: &AuditRequest) -> Result<Audit> {
        let call = Call::post(Effect::Read, &["channels", channel.as_str(), "audit"], request);
        self.call(call.held(request.timeout.unwrap_or(DEFAULT_AUDIT_TIMEOUT))).await
    }

    /// Settles channels that have diverged.
    pub async fn recover(&self, request: &RecoverRequest) -> Result<Recovered> {
        self.call(Call::post(Effect::Idempotent, &["recover"], request).held(LONG_WORK)).await
    }

    /// Starts to fetch a consistent copy of the store and the keys.
    pub async fn backup(&self) -> Result<Download> {
        let call = Call::get(&["backup"]).held(LONG_WORK);
        self.call_with(call, |response| async { Ok(Download { response }) }).await
    }
}

/// A reply that may be too large to hold in memory.
#[derive(Debug)]
pub struct Download {
    pub(super) response: Response,
}

impl Download {
    /// Its whole size, if the center said.
    pub fn size_bytes(&self) -> Option<u64> {
        self.response.content_length()
    }

    /// The next piece, or `None` once all of it has arrived.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        next_chunk(&mut self.response, LONG_WORK).await.map_err(PublisherError::Unreachable)
    }
}
