//! Who is calling, and whether they may. A handler reaches the center only through these extractors, so it
//! cannot forget the check.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::FromRequestParts;
use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::{ChannelName, Role};
use deltafan_server::token::{Claims, bearer};
use http::request::Parts;
use serde::Deserialize;

use super::input::Path;
use super::refusal::{ApiResult, ErrorResponse};
use crate::active::{Active, Kept};
use crate::machine::{Request, Scope};
use crate::new_event::Actor;
use crate::permits::Permit;

/// The least role that a call needs.
pub(super) trait RequiredRole: Send {
    /// The roles that the call admits.
    const ADMITTED: &[Role];
}

/// For tokens, keys, backups and forgetting edges.
pub(super) enum Admin {}
/// For reading values, and for writing.
pub(super) enum Publisher {}
/// For status and history.
pub(super) enum Viewer {}
/// For asking about one's own token.
pub(super) enum AnyRole {}

impl RequiredRole for Admin {
    const ADMITTED: &[Role] = &[Role::Admin];
}

impl RequiredRole for Publisher {
    const ADMITTED: &[Role] = &[Role::Admin, Role::Publisher];
}

impl RequiredRole for Viewer {
    const ADMITTED: &[Role] = &[Role::Admin, Role::Publisher, Role::Viewer];
}

impl RequiredRole for AnyRole {
    const ADMITTED: &[Role] = &Role::ALL;
}

/// The holder of a valid token whose role is at least `Required`.
pub(super) struct Caller<Required> {
    pub(super) claims: Arc<Claims>,
    pub(super) center: Arc<Active>,
    _connection: Permit,
    required: PhantomData<fn() -> Required>,
}

impl<Required> Caller<Required> {
    /// Has the state machine serve a request, which counts against the caller's quota.
    pub(super) async fn ask<Body: 'static>(&self, request: Request<Body>) -> Result<Body, Refusal> {
        self.ask_keeping(request, Kept::default()).await
    }

    /// As [`Self::ask`], for a request whose body takes upload memory or names blobs.
    pub(super) async fn ask_keeping<Body: 'static>(
        &self,
        request: Request<Body>,
        kept: Kept,
    ) -> Result<Body, Refusal> {
        self.center.ask(&self.claims.id, request, kept).await
    }

    /// Takes some of the memory that request bodies share.
    pub(super) fn take_upload_memory(&self, size_bytes: usize) -> ApiResult<Permit> {
        Ok(self.center.quotas.upload_bytes.take(&self.claims.id, size_bytes)?)
    }

    /// The caller's name in history.
    pub(super) fn author(&self) -> String {
        self.actor().name
    }

    /// The caller's name and token in events.
    pub(super) fn actor(&self) -> Actor {
        Actor::of(&self.claims)
    }

    /// The channels that the caller may see.
    pub(super) fn scope(&self) -> Scope {
        if self.is::<Admin>() { Scope::All } else { Scope::Only(self.claims.channels.clone()) }
    }

    /// Whether the token's role is at least `Other`.
    pub(super) fn is<Other: RequiredRole>(&self) -> bool {
        Other::ADMITTED.contains(&self.claims.role)
    }
}

impl<Required: RequiredRole, State: Sync> FromRequestParts<State> for Caller<Required> {
    type Rejection = ErrorResponse;

    async fn from_request_parts(parts: &mut Parts, _: &State) -> ApiResult<Self> {
        let center = active_center(parts)?;
        center.await_opening().await?;
        let claims = center.tokens.verifier().verify(bearer(&parts.headers), SystemTime::now())?;
        claims.require_role(Required::ADMITTED)?;
        let _connection = center.quotas.connections.take(&claims.id, 1)?;
        Ok(Self { claims, center, _connection, required: PhantomData })
    }
}

/// A [`Caller`] whose token also covers the channel in the path.
pub(super) struct ChannelCaller<Required> {
    pub(super) channel: ChannelName,
    caller: Caller<Required>,
}

impl<Required> Deref for ChannelCaller<Required> {
    type Target = Caller<Required>;

    fn deref(&self) -> &Caller<Required> {
        &self.caller
    }
}

impl<Required: RequiredRole, State: Send + Sync> FromRequestParts<State> for ChannelCaller<Required> {
    type Rejection = ErrorResponse;

    async fn from_request_parts(parts: &mut Parts, state: &State) -> ApiResult<Self> {
        #[derive(Deserialize)]
        struct InPath {
            channel: ChannelName,
        }

        let caller = Caller::from_request_parts(parts, state).await?;
        let Path(InPath { channel }) = Path::from_request_parts(parts, state).await?;
        caller.claims.require_channel(&channel)?;
        Ok(Self { channel, caller })
    }
}

/// The caller of a call that needs no token.
pub(super) struct Anyone {
    pub(super) center: Arc<Active>,
}

impl<State: Sync> FromRequestParts<State> for Anyone {
    type Rejection = ErrorResponse;

    async fn from_request_parts(parts: &mut Parts, _: &State) -> ApiResult<Self> {
        Ok(Self { center: active_center(parts)? })
    }
}

/// [`to_active`](super::forward::to_active) has put it in the request.
fn active_center(parts: &Parts) -> ApiResult<Arc<Active>> {
    let center = parts.extensions.get::<Arc<Active>>().cloned();
    center.ok_or_else(|| ErrorResponse::new(ErrorCode::Internal, "the call was routed wrongly"))
}
