//! Who is calling, and whether they may. A handler reaches the center only through these extractors, so it
//! cannot forget the check.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::FromRequestParts;
use deltafan_api::ErrorCode;
use deltafan_core::{ChannelName, Role};
use deltafan_server::token::{Claims, bearer};
use http::request::Parts;
use serde::Deserialize;

use super::input::Path;
use super::response::{self, ApiResult, ErrorResponse};
use super::viewers;
use crate::active::{Active, Kept};
use crate::machine::{Request, Scope};
use crate::new_event::Actor;
use crate::permits::Permit;

/// The roles that a call admits.
pub(super) trait Needs: Send {
    const ROLES: &[Role];
}

/// Tokens, keys, backups and forgetting edges.
pub(super) enum Admin {}
/// Reading values, and writing.
pub(super) enum Publisher {}
/// Status and history.
pub(super) enum Viewer {}
/// Asking about one's own token.
pub(super) enum AnyRole {}

impl Needs for Admin {
    const ROLES: &[Role] = &[Role::Admin];
}

impl Needs for Publisher {
    const ROLES: &[Role] = &[Role::Admin, Role::Publisher];
}

impl Needs for Viewer {
    const ROLES: &[Role] = &[Role::Admin, Role::Publisher, Role::Viewer];
}

impl Needs for AnyRole {
    const ROLES: &[Role] = &Role::ALL;
}

/// The holder of a good token with a role that `N` admits.
pub(super) struct Caller<N> {
    pub(super) claims: Arc<Claims>,
    pub(super) center: Arc<Active>,
    _connection: Permit,
    needs: PhantomData<fn() -> N>,
}

impl<N> Caller<N> {
    /// The state machine's response to a request.
    pub(super) async fn ask(&self, request: Request) -> ApiResult {
        self.ask_holding(request, Kept::default()).await
    }

    /// As [`Self::ask`], for a request whose body takes upload memory or names blobs.
    pub(super) async fn ask_holding(&self, request: Request, kept: Kept) -> ApiResult {
        let channel = if let Request::Read(channel, _) = &request { Some(channel.clone()) } else { None };
        let mut reply = self.center.ask(&self.claims.id, request, kept).await?;
        if !self.is::<Publisher>() {
            viewers::withhold(&mut reply, channel.as_ref(), &self.center, &self.claims.id).await?;
        }
        response::of_reply(reply).await
    }

    /// Takes some of the memory that request bodies share.
    pub(super) fn take_upload_memory(&self, size_bytes: usize) -> ApiResult<Permit> {
        Ok(self.center.quotas.upload_bytes.take(&self.claims.id, size_bytes)?)
    }

    /// What history calls this caller.
    pub(super) fn author(&self) -> String {
        self.actor().name
    }

    /// What events call this caller.
    pub(super) fn actor(&self) -> Actor {
        Actor::of(&self.claims)
    }

    /// The channels that the caller may see.
    pub(super) fn scope(&self) -> Scope {
        if self.is::<Admin>() { Scope::All } else { Scope::Only(self.claims.channels.clone()) }
    }

    /// Whether the token also has a role that `Other` admits.
    pub(super) fn is<Other: Needs>(&self) -> bool {
        Other::ROLES.contains(&self.claims.role)
    }
}

impl<N: Needs, S: Sync> FromRequestParts<S> for Caller<N> {
    type Rejection = ErrorResponse;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        let center = parts.extensions.get::<Arc<Active>>().cloned();
        let center =
            center.ok_or_else(|| ErrorResponse::new(ErrorCode::Internal, "the call was routed wrongly"))?;
        center.await_opening().await?;
        let claims = center.tokens.verifier().verify(bearer(&parts.headers), SystemTime::now())?;
        claims.require_role(N::ROLES)?;
        let _connection = center.quotas.connections.take(&claims.id, 1)?;
        Ok(Self { claims, center, _connection, needs: PhantomData })
    }
}

/// A [`Caller`] whose token also covers the channel in the path.
pub(super) struct ChannelCaller<N> {
    pub(super) channel: ChannelName,
    caller: Caller<N>,
}

impl<N> Deref for ChannelCaller<N> {
    type Target = Caller<N>;

    fn deref(&self) -> &Caller<N> {
        &self.caller
    }
}

impl<N: Needs, S: Send + Sync> FromRequestParts<S> for ChannelCaller<N> {
    type Rejection = ErrorResponse;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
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
