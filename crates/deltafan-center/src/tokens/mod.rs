//! Issuing, renewing, trading and revoking tokens, and rotating the keys that sign them.
//!
//! Checking a token needs only the keys and the revoked ids, so only those are held in memory, in the [`Authority`].
//! The [`Records`] of issued tokens stay in the store, and are read when they are needed.
//!
//! Each other part does one job on top of those two. [`Tokens`] hands a call to the right part, and decides which
//! calls may run at the same time.

mod authority;
mod concealed;
mod edge_index;
mod enrolment;
mod events;
mod holder;
mod issuing;
mod listing;
mod proof;
mod record;
mod records;
mod renewal;
mod request;
mod revocation;
mod rotation;
mod succession;
mod sweep;
mod table;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use deltafan_api::{
    ErrorCode, IssuedToken, KeyGenerations, LabelRequest, ReadmitRequest, Refusal, TokenInfo, TokenList,
    TokenRequest, TokensQuery,
};
use deltafan_core::protocol::code;
use deltafan_core::{EdgeId, Role, UpdateKey};
use deltafan_link::{Hello, ParentKey, Renewal, Trade};
use deltafan_server::token::{Claims, TokenError, Verifier};
use tokio::sync::RwLock;

use self::authority::Authority;
pub(crate) use self::authority::Recipient;
use self::enrolment::Enrolments;
use self::issuing::Issuer;
pub(crate) use self::record::describe;
use self::records::Records;
use self::renewal::refused;
use self::revocation::Revocations;
use self::rotation::KeyRotation;
use self::succession::Successions;
use self::sweep::Sweeper;
use self::table::TokenTable;
use crate::key_ring::KeyRing;
use crate::keys::RootSecret;
use crate::new_event::Actor;
use crate::store::Store;

/// Forgetting gives up its turn after this many edges, so that a revocation does not wait for all of them.
const FORGOTTEN_AT_ONCE: usize = 64;

/// How many tokens the center remembers, and for how long.
#[derive(Clone, Copy)]
pub(crate) struct TokenSettings {
    pub(crate) max_records: usize,
    pub(crate) max_revoked: usize,
    pub(crate) keep_expired: Duration,
    /// This limit applies to each enrolment token by itself.
    pub(crate) enrolments_per_second: usize,
    pub(crate) forget_ephemeral_after: Duration,
}

/// The active center's tokens and signing keys.
pub(crate) struct Tokens {
    authority: Arc<Authority>,
    records: Arc<Records>,
    issuer: Issuer,
    revocations: Arc<Revocations>,
    rotation: KeyRotation,
    successions: Successions,
    enrolments: Enrolments,
    sweeper: Sweeper,
    /// A change to the keys, the revocations or an edge's records takes an *exclusive turn*: it holds this lock from
    /// reading them until the change is durable and in force. Renewals and trades take *shared turns*.
    turns: RwLock<()>,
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
        let records = Arc::new(Records::load(Arc::clone(&table), settings.max_records).await?);
        issuing::record_first_tokens(secret, &ring, &records).await?;
        let authority = Arc::new(Authority::load(secret, ring, &table).await?);
        let revocations = Arc::new(Revocations::new(&authority, &records, &table, settings.max_revoked));
        Ok(Self {
            issuer: Issuer::new(&authority, &records, secret),
            rotation: KeyRotation::new(&authority, &records, &table),
            successions: Successions::new(&authority, &records, &revocations),
            enrolments: Enrolments::new(&authority, &records, &revocations, &settings),
            sweeper: Sweeper::new(&authority, &records, &table, settings.keep_expired),
            revocations,
            authority,
            records,
            turns: RwLock::default(),
        })
    }

    pub(crate) fn verifier(&self) -> &Verifier {
        self.authority.verifier()
    }

    pub(crate) fn authority(&self) -> &Authority {
        &self.authority
    }

    /// The whole token of a relay below a parent, if its hello proves that it showed the token to that parent.
    pub(crate) fn reveal(&self, hello: &Hello, parent: Option<ParentKey>) -> Result<String, TokenError> {
        concealed::reveal(&self.authority.ring(), hello, parent)
    }

    /// Issues all of the tokens or none.
    pub(crate) async fn issue(
        &self,
        requests: Vec<TokenRequest>,
        actor: &Actor,
    ) -> Result<Vec<IssuedToken>, Refusal> {
        self.issuer.issue(requests, actor).await
    }

    /// Issues a token even at `--max-tokens`, for an operator who has no other way in.
    pub(crate) async fn issue_past_limit(&self, request: TokenRequest) -> Result<IssuedToken, Refusal> {
        self.issuer.issue_past_limit(request).await
    }

    /// One page of the issued tokens.
    pub(crate) async fn list(&self, query: TokensQuery) -> Result<TokenList, Refusal> {
        listing::page(&self.authority, &self.records, query).await
    }

    /// Replies to a relay that asks for a fresh copy of a token, or with `trade` for another in its place.
    /// `is_counted` tells whether the ledger has the edge, and is awaited only for an enrolment.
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
            (Role::Edge | Role::Relay, None) => {
                let _shared_turn = self.turns.read().await;
                renewal::renew(&self.authority, &self.records, &shown).await
            }
            (Role::Edge, Some(trade)) if shown.require_edge(&trade.edge).is_ok() => {
                self.records.index_edges().await?;
                let _shared_turn = self.turns.read().await;
                self.successions.trade(&shown, &trade).await
            }
            (Role::Enroll, Some(trade)) => {
                if !self.enrolments.is_within_rate(&shown) {
                    let message = "this token enrols edges as fast as the center's --enroll-rate allows";
                    return Ok(refused(code::UNAVAILABLE, message));
                }
                let is_counted = is_counted.await?;
                self.records.index_edges().await?;
                self.exclusively(async move |tokens| {
                    tokens.enrolments.enrol(&shown, &trade, is_counted).await
                })
                .await
            }
            (role, _) => {
                let message = format!("this token, with the role {role}, cannot be renewed or traded so");
                Ok(refused(code::FORBIDDEN, message))
            }
        }
    }

    /// Changes the labels in each token that is bound to `edge`. Returns the tokens as they are now.
    pub(crate) async fn label(
        self: Arc<Self>,
        edge: EdgeId,
        request: LabelRequest,
        actor: Actor,
    ) -> Result<Vec<Claims>, Refusal> {
        self.records.index_edges().await?;
        self.exclusively(async move |tokens| tokens.successions.label(&edge, &request, &actor).await).await
    }

    /// Lets `edge` trade a token that no longer serves it. `shown` is the id of the one that it was last refused with.
    pub(crate) async fn readmit(
        self: Arc<Self>,
        edge: EdgeId,
        request: ReadmitRequest,
        shown: Option<String>,
        actor: Actor,
    ) -> Result<TokenInfo, Refusal> {
        self.records.index_edges().await?;
        self.exclusively(async move |tokens| tokens.successions.readmit(edge, request, shown, &actor).await)
            .await
    }

    /// Lets other machines enrol under these ids. Returns how many of the ids were held by a token until now.
    pub(crate) async fn forget(&self, edges: &[EdgeId]) -> Result<u64, Refusal> {
        let mut freed = 0;
        for some in edges.chunks(FORGOTTEN_AT_ONCE) {
            self.records.index_edges().await?;
            let _exclusive_turn = self.turns.write().await;
            freed += self.enrolments.free_ids(some).await?;
        }
        Ok(freed)
    }

    /// Revokes ids, with or without a record, since a restore loses the records of the newest tokens.
    pub(crate) async fn revoke(self: Arc<Self>, ids: Vec<String>, actor: Actor) -> Result<(), Refusal> {
        self.exclusively(async move |tokens| tokens.revocations.revoke_with_successors(ids, &actor).await)
            .await
    }

    /// Revokes a token that the center has a record of.
    pub(crate) async fn revoke_known(
        self: Arc<Self>,
        id: String,
        actor: Actor,
    ) -> Result<TokenInfo, Refusal> {
        let record = self.records.find(&id).await?.ok_or_else(|| {
            let advice = "`deltafan token list` shows the ids, and POST /v1/revocations takes unlisted ones";
            Refusal::new(ErrorCode::NotFound, format!("no token has the id {id:?}; {advice}"))
        })?;
        Arc::clone(&self).revoke(vec![id], actor).await?;
        Ok(self.authority.with_revoked(move |revoked| record.describe(revoked)).await)
    }

    /// Revokes every token that is bound to `edge`.
    pub(crate) async fn revoke_edge(
        self: Arc<Self>,
        edge: EdgeId,
        actor: Actor,
    ) -> Result<Vec<TokenInfo>, Refusal> {
        self.records.index_edges().await?;
        self.exclusively(async move |tokens| tokens.revocations.revoke_edge(&edge, &actor).await).await
    }

    /// Takes back those of a relay's revocations that a center with this root secret made, and that are still needed.
    /// Returns the other texts.
    pub(crate) async fn take_back(self: Arc<Self>, texts: Vec<String>) -> Result<Vec<String>, Refusal> {
        let returned = self.revocations.read_returned(texts).await;
        if !returned.needed.is_empty() {
            self.exclusively(async move |tokens| tokens.revocations.take_back(returned.needed).await).await?;
        }
        Ok(returned.others)
    }

    /// The public halves of the active keys, oldest first.
    pub(crate) fn public_keys(&self) -> Vec<String> {
        self.verifier().keys().iter().map(ToString::to_string).collect()
    }

    /// The active generations of the signing key, with the tokens that need each.
    pub(crate) async fn generations(&self) -> Result<KeyGenerations, Refusal> {
        self.rotation.generations().await
    }

    /// Adds a generation, which signs all tokens from now on.
    pub(crate) async fn rotate(self: Arc<Self>, actor: Actor) -> Result<(), Refusal> {
        self.exclusively(async move |tokens| tokens.rotation.rotate(&actor).await).await
    }

    /// Drops every generation but the newest. Unless forced, refuses while a live token needs one of them.
    /// `caller` is the key that signed the admin's own token.
    pub(crate) async fn retire(
        self: Arc<Self>,
        force: bool,
        caller: UpdateKey,
        actor: Actor,
    ) -> Result<(), Refusal> {
        self.exclusively(async move |tokens| tokens.rotation.retire(force, caller, &actor).await).await
    }

    /// Repeats the rotations and retirements that a relay knows of and the store has lost. A text that is not this
    /// deployment's list of keys is ignored.
    pub(crate) async fn take_back_keys(self: &Arc<Self>, texts: &[String]) -> Result<(), Refusal> {
        for text in texts {
            // Every relay brings a list, and nearly always the present one. That must not cost a turn.
            if let Some(list) = self.rotation.read_if_new(text) {
                Arc::clone(self)
                    .exclusively(async move |tokens| tokens.rotation.take_back(&list).await)
                    .await?;
            }
        }
        Ok(())
    }

    /// Removes what no token needs any more, now and then from time to time. It never returns.
    pub(crate) async fn keep_sweeping(self: Arc<Self>) {
        loop {
            if let Err(error) = Arc::clone(&self).sweep().await {
                tracing::warn!(%error, "cannot remove the records of expired tokens; trying again later");
            }
            self.sweeper.until_due().await;
        }
    }

    async fn sweep(self: Arc<Self>) -> Result<(), Refusal> {
        Arc::clone(&self).exclusively(async |tokens| tokens.sweeper.sweep_revocations().await).await?;
        self.sweeper.sweep_records().await
    }

    /// Runs `change` in an exclusive turn, and to its end even if the caller is dropped. Otherwise a caller that hangs
    /// up could leave a revocation durable but not in force.
    async fn exclusively<Made: Send + 'static, Change>(
        self: Arc<Self>,
        change: impl FnOnce(Arc<Self>) -> Change + Send + 'static,
    ) -> Result<Made, Refusal>
    where
        Change: Future<Output = Result<Made, Refusal>> + Send,
    {
        let task = tokio::spawn(async move {
            let _exclusive_turn = self.turns.write().await;
            change(Arc::clone(&self)).await
        });
        task.await.unwrap_or_else(|error| Err(Refusal::new(ErrorCode::Internal, error.to_string())))
    }
}
